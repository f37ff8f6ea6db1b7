"""The block-sparse, grouped and 4-bit GEMMs against float64."""

import numpy as np
import pytest
import torch

import cute
from cute.kernels import block_sparse_gemm, gemm_int4, grouped_gemm, pack_int4
from tests.helpers import refused
from tests.kernels.gemm_support import check, matmul_f64, only_on_a_gpu


def spread(x, sizes, shape):
    return x.repeat_interleave(sizes[0], 0).repeat_interleave(sizes[1], 1)[: shape[0], : shape[1]]


@pytest.mark.parametrize(
    ("block", "shape", "options"),
    [
        ((128, 128), (128, 128), {"cluster": (1, 2), "multiprocessors": 10, "split": True}),
        ((48, 32), (16, 64), {"transposed": True}),
    ],
    ids=str,
)
def test_blocks_that_are_masked_are_not_read(matrix, tiled, block, shape, options):
    tiled(shape, **options)
    a, b = matrix(300, 456), matrix(456, 264)
    mask = torch.rand(cute.ceil_div(tuple(a.shape), block)[::-1], device=a.device).T < 0.4
    mask[0], mask[1, 1], mask[-1, -1] = False, True, True
    kept = spread(mask, block, a.shape)
    result = block_sparse_gemm(a.where(kept, torch.nan), b, mask, block)
    check(result, matmul_f64(a * kept, b))


def by_groups(a, b, sizes):
    *runs, rest = a.split([*sizes, len(a) - sum(sizes)])
    zeros = a.new_zeros(len(rest), b.shape[2], dtype=torch.double)
    return torch.cat([*map(matmul_f64, runs, b), zeros])


@pytest.mark.parametrize(
    ("shape", "options"),
    [((128, 128), {"cluster": (1, 2)}), ((16, 64), {"transposed": True})],
    ids=str,
)
def test_groups_of_any_size(matrix, tiled, shape, options):
    tiled(shape, **options)
    a = matrix(300, 72)
    for sizes in ([129, 0, 1, 170], [0, 0, 256, 0], [1, 1, 1, 1], [0], []):
        b = matrix(len(sizes), 72, 136, order="column")
        counts = torch.tensor(sizes, dtype=torch.int32, device=a.device)
        check(grouped_gemm(a, b, counts), by_groups(a, b, sizes))


@pytest.mark.parametrize("sizes", [[5, -1], [5, 4], [1 << 32, 0]], ids=str)
def test_group_sizes_that_cannot_be(sizes):
    a, b = np.ones((8, 8), np.float16), np.ones((2, 8, 8), np.float16)
    with pytest.raises(cute.CuteError, match="group sizes are negative, or exceed"):
        grouped_gemm(a, b, np.array(sizes))


def unpacked(weights):
    """As the docstring of `Int4Weights` has it."""
    packed, scales, depth, group_size = weights
    k = torch.arange(depth, device=packed.device)
    words = packed[k // 256, :, k % 256 // 32 * 8 + k % 8].int()
    nibbles = words >> (k % 32 // 8 * 4)[:, None] & 15
    return (nibbles - 8) * scales[k // group_size].double()


@pytest.mark.parametrize(
    ("dtype", "group_size", "shape", "split"),
    [
        (torch.bfloat16, 128, (16, 128), True),
        (torch.float16, 32, (16, 64), False),
        (torch.bfloat16, 64, (32, 64), False),
        (torch.bfloat16, 256, (64, 64), False),
    ],
    ids=str,
)
@pytest.mark.slow
def test_four_bit_weights(matrix, tiled, dtype, group_size, shape, split):
    tiled(shape, transposed=True, multiprocessors=8, split=split)
    a, b, bias = (matrix(*each, dtype=dtype) for each in [(19, 600), (600, 136), (1, 136)])
    b[:256, 3] = 0
    weights = pack_int4(b, group_size)
    steps = spread(weights.scales.double(), (group_size, 1), b.shape)
    assert ((unpacked(weights) - b).abs() <= 0.5001 * steps).all()
    greatest = b[:group_size].abs().amax(0).double()
    torch.testing.assert_close(7 * steps[0], greatest, rtol=2**-8, atol=0)
    # Packing never gives -8, but other packers do.
    weights.packed.random_(-(1 << 15), 1 << 15)
    result = gemm_int4(a, weights, bias=bias, activation="relu")
    check(result, (matmul_f64(a, unpacked(weights)) + bias).relu())


def test_empty_operands(matrix):
    for m, n, k in [(0, 8, 8), (8, 0, 8), (8, 8, 0)]:
        a, b = matrix(m, k), matrix(k, n)
        mask = a.new_ones(cute.ceil_div((m, k), (128, 128)), dtype=torch.bool)
        results = (
            block_sparse_gemm(a, b, mask),
            grouped_gemm(a, b[None], torch.tensor([m], device=a.device)),
            gemm_int4(a, pack_int4(b)),
        )
        assert all(torch.equal(each, a.new_zeros(m, n)) for each in results)


def test_a_block_that_is_far_wider_than_k_ends_with_it(matrix):
    a, b = matrix(50, 104), matrix(104, 40)
    mask = torch.ones(1, 1, dtype=torch.bool, device=a.device)
    check(block_sparse_gemm(a, b, mask, (1 << 29, 1 << 29)), matmul_f64(a, b))


def test_torch_compile_sees_one_graph(matrix):
    def layers(a, b, mask, sizes):
        weights = pack_int4(b)
        return block_sparse_gemm(a, b, mask), grouped_gemm(a, b[None], sizes), gemm_int4(a, weights)

    a, b = matrix(8, 8), matrix(8, 8)
    given = a, b, a.new_ones(1, 1, dtype=torch.bool), torch.tensor([8], device=a.device)
    results = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")(*given)
    for result, right in zip(results, (b, b, unpacked(pack_int4(b))), strict=True):
        check(result, matmul_f64(a, right))


@only_on_a_gpu
def test_grouped_gemm_reads_its_sizes_when_a_graph_is_replayed(matrix):
    a, b = matrix(4000, 512), matrix(4, 512, 1024)
    sizes = torch.zeros(4, dtype=torch.int64, device="cuda")
    grouped_gemm(a, b, sizes)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = grouped_gemm(a, b, sizes)
    sizes.copy_(torch.tensor([1001, 7, 0, 2992]))
    graph.replay()
    check(result, by_groups(a, b, sizes.tolist()))


X = np.ones((32, 64), np.float16)
MASK = np.ones((1, 1), bool)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: block_sparse_gemm(X, X.T, MASK, (16, 16)), "`mask` needs (2, 4)"),
        (lambda: block_sparse_gemm(X, X.T, MASK, (128, 8)), "a block cannot be"),
        (lambda: block_sparse_gemm(X, X.T, X[:1, :1]), "`mask` holds Float16"),
        (lambda: grouped_gemm(X, X.T, np.array([1])), "`b` has the shape"),
        (lambda: grouped_gemm(X, X.T[None], np.array([1, 2])), "`group_sizes` needs (1,)"),
        (lambda: grouped_gemm(X, X.T[None], [32]), "must be an array"),
        (lambda: pack_int4(X, 48), "a group cannot have 48"),
        (lambda: pack_int4(X, [32]), "a group cannot have [32]"),
        (lambda: pack_int4(X, 32.0), "a group cannot have 32.0"),
        (lambda: gemm_int4(X, X.T), "`weights` is a ndarray"),
        (lambda: gemm_int4(X, pack_int4(X[:, :0])), "`a` needs (32, 32)"),
    ],
)
def test_bad_operands(call, phrase):
    with refused(cute.ArgumentError, phrase):
        call()
