"""The library for Blackwell, on the executor and through ptxas. None of this has run on a card."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import cute
from cute import kernels

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("checked")]


@pytest.fixture(params=["sm_100a", "sm_120a"])
def arch(request, monkeypatch):
    monkeypatch.setenv("CUTE_ARCH", request.param)
    return request.param


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_close(result, exact):
    assert (result.double() - exact).norm() < 6e-3 * exact.norm()


def test_gemm(arch):
    a, b = random(200, 320), random(320, 136)
    assert_close(kernels.gemm(a, b), a.double() @ b.double())


def test_attention_and_its_gradients(arch):
    q, k, v = (random(1, 1, n, 64).requires_grad_() for n in (150, 160, 160))
    exact = scaled_dot_product_attention(q.double(), k.double(), v.double())
    result, upstream = kernels.attention(q, k, v), random(1, 1, 150, 64)
    assert_close(result, exact)
    ours, theirs = (
        torch.autograd.grad(x, (q, k, v), upstream.to(x.dtype)) for x in (result, exact)
    )
    for gradient, wanted in zip(ours, theirs, strict=True):
        assert_close(gradient, wanted.double())


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(kernels.gemm, [(4096, 4096)] * 2), (kernels.attention, [(2, 16, 4096, 128)] * 3)],
    ids=["gemm", "attention"],
)
def test_large_problems_use_tma_and_spill_nothing(arch, function, shapes):
    fakes = (
        cute.runtime.make_fake_compact_tensor(
            cute.BFloat16, shape, stride_order=tuple(range(len(shape)))[::-1], assumed_align=16
        )
        for shape in shapes
    )
    compiled = kernels.compile(function, *fakes, arch=arch)
    assert "cp.async.bulk.tensor" in compiled.ptx
    assert ("tcgen05.mma" in compiled.ptx) == (arch == "sm_100a") != ("mma.sync" in compiled.ptx)
    assert compiled.ptxas_report.count("spill stores") == compiled.ptxas_report.count(
        " 0 bytes spill stores"
    )
