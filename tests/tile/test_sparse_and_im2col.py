"""2:4 sparse GEMMs, and the loads of convolutions."""

import runpy
from math import prod

import pytest
import torch

import cute
from cute import tile
from tests.test_gallery import FOLDER
from tests.tile.support import compiled, instructions, numbers, run
from tests.tile.test_primitives import results  # noqa: F401

slow, gpu = pytest.mark.slow, pytest.mark.gpu
prune = runpy.run_path(str(FOLDER / "sparse_gemm.py"))["prune"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.int8, marks=slow)])
def test_a_sparse_operand_is_its_dense_one(results, dtype):  # noqa: F811
    values, metadata, dense = prune(numbers(32, 128, dtype=dtype))
    b = numbers(128, 16, dtype=dtype, seed=1)
    expected = dense.float() @ b.float()
    found = results(
        lambda a, m, b: tile.gemm(a, b, metadata=m), values, metadata, b, like=[expected]
    )
    assert torch.equal(*found, expected)


@pytest.mark.parametrize(
    ("arch", "device"),
    [
        *(pytest.param(each, "cpu", marks=slow) for each in ("sm_80", "sm_90a")),
        *(pytest.param(each, "cuda", marks=gpu) for each in ("sm_80", "sm_90a")),
    ],
)
@pytest.mark.parametrize("is_computed", [False, True])
def test_sparse_mmas_in_a_ragged_loop(checked, arch, device, is_computed):
    def kernel(values, metadata, b, c):
        acc = tile.zeros((64, 64))
        for k in tile.pipelined(cute.ceil_div(values.shape[1], 128), stages=2):
            a = tile.load(values, (0, k * 128), (64, 128))
            places = tile.load(metadata, (0, k * 16), (64, 16))
            if is_computed:
                a, right = -a, -tile.load(b, (0, k * 256), (64, 256)).T
            else:
                right = tile.load(b, (k * 256, 0), (256, 64))
            acc = tile.gemm(a, right, acc, metadata=places)
        tile.store(c, acc, (0, 0))

    (values, metadata, dense), b = prune(numbers(56, 384)), numbers(384, 64, seed=1)
    stored, c = b.T.contiguous() if is_computed else b, torch.zeros(56, 64)
    function = run(kernel, values, metadata, stored, c, arch=arch, device=device)
    assert torch.equal(c, dense.float() @ b.float())
    assert "mma.sp" in function.ptx or "wgmma.mma_async.sp" in function.ptx
    assert function.binary


def case(*arguments, arch="sm_90a"):
    return [
        pytest.param(*arguments, arch, "cpu", marks=slow),
        pytest.param(*arguments, arch, "cuda", marks=gpu),
    ]


@pytest.mark.parametrize(
    ("extents", "size", "stride", "padding", "dilation", "arch", "device"),
    [
        *case((9, 7), (3, 2), (2, 1), (1, 2), (1, 3)),
        *case((40,), (5,), (3,), (2,), (2,)),
        *case((4, 5, 6), (2, 1, 3), (1, 2, 1), (1, 0, 1), (1, 1, 1)),
        *case((9, 7), (3, 3), (1, 1), (1, 1), (1, 1), arch="sm_80"),
    ],
)
def test_a_convolution(checked, extents, size, stride, padding, dilation, arch, device):
    window = {"filter": size, "stride": stride, "padding": padding, "dilation": dilation}

    def kernel(x, w, y):
        (i, j, _), acc = cute.arch.block_idx(), tile.zeros((64, 32))
        for tap in tile.pipelined(prod(size), stages=2):
            patches = tile.im2col(x, (i * 64, tap, 0), (64, 32), **window)
            acc = tile.gemm(patches, tile.load(w, (j * 32, tap, 0), (32, None, 32)).T, acc)
        tile.store(y, acc, (i * 64, j * 32))

    x, w = numbers(3, *extents, 24), numbers(64, *size, 24, seed=1)
    convolve = getattr(torch, f"conv{len(extents)}d")
    images, filters = (each.movedim(-1, 1).float() for each in (x, w))
    expected = convolve(images, filters, None, stride, padding, dilation).movedim(1, -1)
    y = torch.zeros(expected.numel() // 64, 64)
    options = {"cluster": (1, 2)} if arch == "sm_90a" and len(extents) == 2 else {}
    grid = cute.ceil_div(len(y), 64), 2
    function = run(kernel, x, w.flatten(1, -2), y, arch=arch, device=device, grid=grid, **options)
    assert torch.equal(y, expected.reshape(y.shape))
    has_tma = ".target sm_8" not in function.ptx
    assert ("im2col" in function.ptx) == has_tma != bool(instructions(function)["cp.async.cg"])


def sparse(k=32, words=2, dtype=cute.Uint16):
    a, b = tile.zeros((16, 16), cute.Float16), tile.zeros((k, 8), cute.Float16)
    return tile.gemm(a, b, metadata=tile.zeros((16, words), dtype))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: sparse(k=16), "cannot multiply"),
        (lambda x: sparse(words=4), "does not describe"),
        (lambda x: sparse(dtype=cute.Int32), "metadata of Int32"),
        (lambda x: tile.im2col(x, (0, 0), (8, 8), filter=3), "cannot take patches"),
        (lambda x: tile.im2col(x, (0, 0, 0), (8, 8), filter=(3, 3, 3)), "`filter` cannot be"),
        (lambda x: tile.im2col(x, (0, 0, 0), (8, 8), filter=3, stride=0), "`stride` cannot be"),
        (lambda x: tile.im2col(x, (0, 0, 0), (8, 8), filter=3, padding=1 << 40), "`padding` can"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    def kernel(x):
        mistake(x)

    with pytest.raises(cute.CuteError, match=message) as raised:
        compiled(kernel, numbers(1, 4, 4, 8))
    assert "test_sparse_and_im2col.py" in str(raised.value)
