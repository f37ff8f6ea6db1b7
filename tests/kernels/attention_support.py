"""What the attention tests share."""

import pytest
import torch
from torch.nn.functional import pad

from cute.kernels import variants
from cute.kernels.arrays import Result

TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 1e-2}
"""Only the gradient of sinks is in float32. It is a sum of products of 16-bit numbers."""


@pytest.fixture
def heads(device):
    generator = torch.Generator().manual_seed(0)

    def make(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=generator).to(device, dtype)

    return make


@pytest.fixture
def machine(monkeypatch):
    """Plans for another target, and for few multiprocessors, as a large job would find them.

    Scratch arrays start as NaNs, which a kernel that read an unwritten element would pass on.
    """

    def scratch(result, like):
        made = result.allocate(like)
        return made.fill_(torch.nan) if made.is_floating_point() else made

    def use(arch="sm_90a", multiprocessors=3):
        real = variants.machine_of

        def machine_of(device):
            own = real(device).arch
            older = arch if device[0] == variants.dlpack.CPU else own.removesuffix("a")
            return variants.Machine(own if arch == "sm_90a" else older, multiprocessors)

        variants.clear_caches()
        monkeypatch.setattr(Result, "scratch", scratch)
        for name in ("planning", "mla"):
            monkeypatch.setattr(f"cute.kernels.fmha.{name}.machine_of", machine_of)

    yield use
    variants.clear_caches()


def band_mask(queries, keys, low=None, high=None, device="cpu"):
    """Query i sees the keys from ``i + low`` to ``i + high``."""
    offsets = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]
    return (offsets >= (-queries if low is None else low)) & (
        offsets <= (keys if high is None else high)
    )


def exact(q, k, v, visible=None, scale=None, modify=None, sinks=None):
    """The result and the log-sum-exp in float64.

    `visible` marks the keys of each query, and `modify` is a function of the scaled scores.
    """
    q, k, v = (each.double() for each in (q, k, v))
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    visible = torch.ones_like(scores, dtype=torch.bool) if visible is None else visible.to(q.device)
    scores = modify(scores) if modify else scores
    if sinks is not None:
        column = sinks.double()[:, None, None].expand(*scores.shape[:3], 1)
        visible = pad(visible.expand_as(scores), (0, 1), value=True)
        scores, v = torch.cat([scores, column], -1), pad(v, (0, 0, 0, 1))
    is_fully_masked = ~visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~visible & ~is_fully_masked, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(is_fully_masked, -torch.inf)
    return (scores.softmax(-1) @ v).masked_fill(is_fully_masked, 0), lse[..., 0]


def error(result, wanted):
    return (result.double() - wanted.double()).norm()


def check_close(result, wanted):
    assert result.shape == wanted.shape
    assert error(result, wanted) <= TOLERANCE[result.dtype] * wanted.double().norm()


def check(result, wanted):
    """Rows that should be zero must also be so exactly."""
    check_close(result, wanted)
    assert not result[(wanted == 0).all(-1)].any()


def with_gradients(function, inputs, grad_out):
    inputs = [each.detach().requires_grad_() for each in inputs]
    out = function(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, grad_out.to(out.dtype))


def check_with_gradients(function, reference, inputs, grad_out):
    wanted = with_gradients(reference, [x.double() for x in inputs], grad_out)
    for own, right in zip(with_gradients(function, inputs, grad_out), wanted, strict=True):
        check_close(own, right)


def cases(*checked, on_a_gpu=()):
    """Parameters that start with an indirect `device`. The `checked` ones also run on the CPU."""
    cpu = [pytest.param("cpu", *each, marks=pytest.mark.slow) for each in checked]
    return cpu + [
        pytest.param("cuda", *each, marks=pytest.mark.gpu) for each in (*checked, *on_a_gpu)
    ]
