"""The library for Blackwell, on the executor and through ptxas. None of this has run on a card."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch.nn.functional import layer_norm, scaled_dot_product_attention

import cute
from cute import kernels
from tests.kernels.compiles import compiled_kernels
from tests.kernels.test_microscaling import check_ragged

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("checked")]
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture(params=["sm_100a", "sm_120a"])
def arch(request, monkeypatch):
    monkeypatch.setenv("CUTE_ARCH", request.param)
    return request.param


def assert_no_spills(compiled):
    assert set(re.findall(r"(\d+) bytes spill stores", compiled.ptxas_report)) == {"0"}


@pytest.fixture
def no_spills(arch, monkeypatch):
    """Afterwards, all that was compiled must assemble, and spill nothing."""
    with compiled_kernels(monkeypatch) as made:
        yield
    assert {each.arch for each in made} == {arch}
    for each in made:
        assert_no_spills(each)


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_close(result, exact):
    assert (result.double() - exact).norm() < 6e-3 * exact.norm()


@pytest.mark.parametrize("number", [13, 14])
def test_example(no_spills, number, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runpy.run_path(str(next(EXAMPLES.glob(f"{number}_*.py"))), run_name="__main__")


def test_mla_decode(no_spills):
    q, cache, table = random(1, 72, 576), random(3, 64, 576), torch.tensor([[2, 0, 1]]).int()
    keys = cache[table[0]].flatten(0, 1)[:150].double()
    exact = (q.double() @ keys.T / 24).softmax(2) @ keys[:, :512]
    assert_close(kernels.mla_decode(q, cache, table, torch.tensor([150]).int()), exact)


def test_the_other_gemms(no_spills):
    a, b = random(128, 128), random(2, 128, 72)
    grouped = torch.cat([a[:30].double() @ b[0].double(), a[30:].double() @ b[1].double()])
    assert_close(kernels.grouped_gemm(a, b, torch.tensor([30, 98])), grouped)
    sparse = kernels.block_sparse_gemm(a, b[0], torch.tensor([[False, True]]), block=(128, 64))
    assert_close(sparse, a[:, 64:].double() @ b[0, 64:].double())
    whole = (7 * b[0].sign()).bfloat16()
    packed = kernels.pack_int4(whole, group_size=32)
    assert_close(kernels.gemm_int4(a, packed), a.double() @ whole.double())


def test_gemm(no_spills):
    a, b = random(200, 320), random(320, 136)
    assert_close(kernels.gemm(a, b), a.double() @ b.double())


@pytest.mark.parametrize(("name", "depth"), [("mxfp8", 384), ("nvfp4", 352), ("mxfp4", 352)])
def test_block_scaled_gemm(arch, monkeypatch, name, depth):
    """MXFP4's rows of 11 factors are not aligned, so threads load them and issue the MMAs."""
    with compiled_kernels(monkeypatch) as made:
        check_ragged(name, shape=(300, 136, depth))
    assert_no_spills(made[-1])
    assert ("tcgen05.mma.cta_group::2" in made[-1].ptx) == (arch == "sm_100a" and name != "mxfp4")


def assert_close_with_gradients(result, exact, inputs):
    assert_close(result, exact)
    upstream = random(*result.shape, 1)[..., 0]
    ours, theirs = (torch.autograd.grad(x, inputs, upstream.to(x.dtype)) for x in (result, exact))
    for gradient, wanted in zip(ours, theirs, strict=True):
        assert_close(gradient, wanted.double())


def test_attention_and_its_gradients(no_spills):
    q, k, v = (random(1, 1, n, 64).requires_grad_() for n in (150, 160, 160))
    exact = scaled_dot_product_attention(q.double(), k.double(), v.double())
    assert_close_with_gradients(kernels.attention(q, k, v), exact, (q, k, v))


def test_block_sparse_attention_with_long_heads(no_spills):
    q, k, v = (each.requires_grad_() for each in random(3, 1, 1, 150, 256))
    mask = torch.tensor([[True, False], [True, True]])
    visible = mask.repeat_interleave(128, 0).repeat_interleave(128, 1)[:150, :150]
    exact = scaled_dot_product_attention(q.double(), k.double(), v.double(), visible)
    assert_close_with_gradients(kernels.block_sparse_attention(q, k, v, mask), exact, (q, k, v))


@pytest.mark.parametrize("width", [1024, 3072, 131072])
def test_layernorm_and_its_gradients(no_spills, width):
    x = random(5, width).requires_grad_()
    weight, bias = (each.requires_grad_() for each in random(2, width, dtype=torch.float32))
    exact = layer_norm(x.double(), (width,), weight.double(), bias.double())
    assert_close_with_gradients(kernels.layernorm(x, weight, bias), exact, (x, weight, bias))


@pytest.mark.parametrize(
    ("function", "shapes", "options"),
    [
        (kernels.gemm, [(4096, 4096)] * 2, {}),
        (kernels.gemm, [(4096, 4096)] * 2, {"activation": "gelu", "out_dtype": torch.float32}),
        (kernels.attention, [(2, 16, 4096, 128)] * 3, {}),
    ],
    ids=["gemm", "epilogue", "attention"],
)
def test_large_problems_use_tma_and_spill_nothing(arch, function, shapes, options):
    fakes = (
        cute.runtime.make_fake_compact_tensor(
            cute.BFloat16, shape, stride_order=tuple(range(len(shape)))[::-1], assumed_align=16
        )
        for shape in shapes
    )
    compiled = kernels.compile(function, *fakes, **options, arch=arch)
    assert "cp.async.bulk.tensor" in compiled.ptx
    assert ("tcgen05.mma" in compiled.ptx) == (arch == "sm_100a") != ("mma.sync" in compiled.ptx)
    assert_no_spills(compiled)
