"""What the tests of attention share."""

import pytest
import torch

from cute.kernels import variants

TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 5e-4}


@pytest.fixture
def heads(device):
    generator = torch.Generator().manual_seed(0)

    def make(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=generator).to(device, dtype)

    return make


@pytest.fixture
def machine(monkeypatch):
    """Plans for another target, and for few multiprocessors, as a large job would find them."""

    def use(arch="sm_90a", multiprocessors=3):
        real = variants.machine_of

        def machine_of(device):
            own = real(device).arch
            older = arch if device[0] == variants.dlpack.CPU else own.removesuffix("a")
            return variants.Machine(own if arch == "sm_90a" else older, multiprocessors)

        variants.forget()
        for name in ("dense", "latent", "selected", "sparse"):
            monkeypatch.setattr(f"cute.kernels.attending.{name}.machine_of", machine_of)

    yield use
    variants.forget()


def band(queries, keys, low=None, high=None, device="cpu"):
    """Query i sees the keys from ``i + low`` to ``i + high``."""
    offsets = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]
    return (offsets >= (-queries if low is None else low)) & (
        offsets <= (keys if high is None else high)
    )


def exact(q, k, v, sees=None, scale=None):
    """The result and the log-sum-exp in float64. `sees` marks the keys of each query."""
    q, k, v = (each.double() for each in (q, k, v))
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    sees = torch.ones_like(scores, dtype=torch.bool) if sees is None else sees.to(q.device)
    is_blind = ~sees.any(-1, keepdim=True)
    scores = scores.masked_fill(~sees & ~is_blind, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(is_blind, -torch.inf)
    return (scores.softmax(-1) @ v).masked_fill(is_blind, 0), lse[..., 0]


def error(result, wanted):
    return (result.double() - wanted.double()).norm()


def check_close(result, wanted):
    assert result.shape == wanted.shape
    assert error(result, wanted) <= TOLERANCE[result.dtype] * wanted.double().norm()


def check(result, wanted):
    """Rows that should be zero must also be so exactly."""
    check_close(result, wanted)
    assert not result[(wanted == 0).all(-1)].any()
