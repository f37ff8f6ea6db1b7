"""`cute.kernels.compile` gives what the library's own calls give."""

import pytest
import torch

import cute
from cute import kernels
from cute.runtime import make_fake_compact_tensor
from tests.export.support import needs_cc
from tests.helpers import refused


def rows(dtype, *shape):
    order = range(len(shape))[::-1]
    return make_fake_compact_tensor(dtype, shape, stride_order=order, assumed_align=16)


def half(*shape):
    return torch.randn(shape).half()


def qkv():
    return [half(1, 2, 32, 64) for _ in "qkv"]


CASES = {
    "softmax": lambda: [torch.randn(3, 5, 40)[:, 1:4, 1:]],
    "layernorm": lambda: [half(3, 64), half(64), half(64)],
    "cross_entropy": lambda: [torch.randn(4, 9), torch.tensor([0, 8, 3, -100])],
    "argmax": lambda: [torch.randn(4, 9)],
    "transpose": lambda: [half(2, 5, 9)],
    "gemm": lambda: [half(2, 20, 37), half(37, 24)],  # `a` is first copied to aligned rows.
    "pack_int4": lambda: [half(128, 16)],
    "attention": qkv,
    "attention_varlen": lambda: [
        *(half(20, 1, 64) for _ in "qkv"),
        *[torch.tensor([0, 7, 20])] * 2,
    ],
    "paged_attention": lambda: [
        half(1, 1, 2, 64),
        *(half(2, 16, 1, 64) for _ in "kv"),
        torch.tensor([[1, 0]]),
        torch.tensor([20]),
    ],
    "block_sparse_attention": lambda: [*qkv(), torch.ones(1, 1).bool()],
    "select_blocks": lambda: [torch.randn(3, 8), 2],
    "mla_decode": lambda: [
        half(1, 16, 576),
        half(2, 64, 576),
        torch.tensor([[1, 0]]),
        torch.tensor([70]),
    ],
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_operator(name, place):
    given = [x.to(place) if torch.is_tensor(x) else x for x in CASES[name]()]
    function = getattr(kernels, name)
    found, expected = (
        kernels.compile(function, *given)(*filter(torch.is_tensor, given)),
        function(*given),
    )
    expected = expected[:2] if name == "pack_int4" else expected
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_tuples_written_arguments_and_several_operators(place):
    def block(x, weights, other, out):
        return kernels.gemm(kernels.gemm_int4(x, weights, activation="relu"), other, out)

    x, dense, other, out = (half(*s).to(place) for s in [(4, 128), (128, 64), (64, 8), (4, 8)])
    weights = kernels.pack_int4(dense)
    compiled = kernels.compile(block, x, weights, other, out)
    assert compiled(x, weights.packed, weights.scales, other, out) is None
    assert torch.equal(out, block(x, weights, other, None))


@pytest.mark.slow
def test_a_result_that_is_part_of_an_allocation(place):
    given = [each.to(place) for each in qkv()]
    found = kernels.compile(kernels.attention, *given, return_lse=True)(*given)
    torch.testing.assert_close(found, kernels.attention(*given, return_lse=True), rtol=0, atol=0)


@needs_cc
@pytest.mark.slow
def test_symbolic_rows_in_a_bundle(place, tmp_path):
    batch, count, arch = cute.sym_int(), cute.sym_int(), "cpu" if place == "cpu" else None
    variants = [
        kernels.compile(
            kernels.cross_entropy, rows(cute.Float32, *x, 40), rows(cute.Int64, *x), arch=arch
        )
        for x in [(count,), (batch, count)]
    ]
    cute.export.save(variants, tmp_path, "loss")
    loss = cute.export.load(tmp_path, "loss")
    for shape in [(1,), (700,), (700,), (3, 1), (1, 3), (5, 7)]:
        x, target = torch.randn(*shape, 40, device=place), torch.randint(40, shape, device=place)
        expected = torch.nn.functional.cross_entropy(x.view(-1, 40), target.view(-1))
        torch.testing.assert_close(loss(x, target), expected)
    with refused(cute.ArgumentError, "extent is 0"):
        loss(x[:0], target[:0])


@pytest.mark.slow
def test_a_gemm_is_explained_and_exported_with_no_gpu(tmp_path):
    a, b = rows(cute.BFloat16, 256, 8192), rows(cute.BFloat16, 8192, 256)
    builds = [kernels.compile(kernels.gemm, a, b, arch=arch) for arch in ("sm_80", "sm_90a")]
    cute.export.save(builds, tmp_path, "gemm", shared_library=False)
    for each, instruction in zip(builds, ("mma.sync", "wgmma"), strict=True):
        assert instruction in each.ptx and each.explain().kernels[0].accesses
        assert (tmp_path / f"gemm.{each.arch}.cubin").read_bytes() == each.cubin


@needs_cc
@pytest.mark.slow
def test_variants_may_differ_in_their_workspace(place, tmp_path):
    """Only the misaligned `a` is first copied, and its address alone tells it from the other."""
    flat, b = half(20 * 64 + 1).to(place), half(64, 24).to(place)
    operands = [flat[:-1].view(20, 64), flat[1:].view(20, 64)]
    variants = [kernels.compile(kernels.gemm, a, b) for a in operands]
    assert [len(each._outputs) for each in variants] == [1, 2]
    cute.export.save(variants, tmp_path, "gemm")
    gemm = cute.export.load(tmp_path, "gemm")
    for a in operands * 2:
        assert torch.equal(gemm(a, b), kernels.gemm(a, b))
    with refused(cute.ArgumentError, "workspace has 16 bytes"):
        gemm.tvm_ffi(a, b, a.new_empty(20, 24), a.new_empty(16, dtype=torch.uint8))


def test_a_size_that_the_plan_reads_must_be_stated():
    n = cute.sym_int(symbol="n")
    for function, *given in [
        (kernels.softmax, rows(cute.Float32, 4, n)),
        (kernels.gemm, rows(cute.Float16, n, 64), rows(cute.Float16, 64, 64)),
    ]:
        with refused(cute.ArgumentError, "symbolic size n", "state that size"):
            kernels.compile(function, *given, arch="sm_90a")
    with refused(cute.ArgumentError, "does not take"):
        kernels.compile(kernels.softmax, rows(cute.Int32, 4, 4))


@pytest.mark.slow
def test_containers_of_arguments_and_results():
    def function(**given):
        y = kernels.softmax(given["x"])
        return y, {"again": y, "nested": [kernels.transpose(y)]}

    x = torch.randn(2, 4)
    y = x.softmax(1)
    torch.testing.assert_close(kernels.compile(function, x=x)(x), (y, y, y.T))


def test_only_the_library_can_be_compiled():
    x = half(2, 16)
    for function in (lambda x: x + 1, lambda x: torch.relu(x), lambda x: x.float()):
        with refused(cute.ArgumentError, "only the library's functions"):
            kernels.compile(function, x)
    with refused(cute.ArgumentError, "also calls PyTorch's operators"):
        kernels.compile(kernels.linear_cross_entropy, x, x, torch.tensor([0, 1]))
    with refused(cute.ArgumentError, "`x_0`"):
        kernels.compile(lambda x, x_0: None, [x], x)
