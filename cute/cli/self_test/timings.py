"""How fast the library is on a GPU, beside PyTorch's own kernels where it has them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

from cute import kernels
from cute.cli.self_test.checks import Check, Machine

_CALLS, _BATCHES = 20, 5


def _seconds(function: Callable[[], Any]) -> float:
    """The time of a call: the median over batches, after one that compiles and warms up."""
    import torch

    events = [torch.cuda.Event(enable_timing=True) for _ in range(_BATCHES + 1)]
    for event in events:
        for _ in range(_CALLS):
            function()
        event.record()
    events[-1].synchronize()
    milliseconds: float = median(a.elapsed_time(b) for a, b in pairwise(events))
    return milliseconds / 1e3 / _CALLS


def _rates(
    amount: float, unit: str, ours: Callable[[], Any], theirs: Callable[[], Any] | None = None
) -> str:
    seconds = _seconds(ours)
    text = f"{seconds * 1e6:.0f} us, {amount / seconds:.0f} {unit}"
    return text + (f"; PyTorch: {amount / _seconds(theirs):.0f} {unit}" if theirs else "")


def _random(*shape: int) -> Any:
    import torch

    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _gemm(machine: Machine, size: int) -> str:
    a, b = _random(size, size), _random(size, size).T
    return _rates(2 * size**3 / 1e12, "TFLOP/s", partial(kernels.gemm, a, b), lambda: a @ b)


def _attention(machine: Machine, causal: bool) -> str:
    from torch.nn.functional import scaled_dot_product_attention

    q, k, v = _random(3, 4, 16, 4096, 128)
    flops = 4 * q.numel() * q.shape[2] / (2 if causal else 1)
    theirs = partial(scaled_dot_product_attention, q, k, v, is_causal=causal)
    return _rates(flops / 1e12, "TFLOP/s", partial(kernels.attention, q, k, v, causal), theirs)


def _mla_decode(machine: Machine) -> str:
    import torch

    batch, heads, pages = 64, 128, 64
    q, cache = _random(batch, heads, 576), _random(batch * pages, 64, 576)
    table = torch.arange(batch * pages, dtype=torch.int32, device="cuda").view(batch, pages)
    lengths = torch.full((batch,), 64 * pages, dtype=torch.int32, device="cuda")
    flops = 2 * batch * heads * 64 * pages * (576 + 512)
    return _rates(flops / 1e12, "TFLOP/s", partial(kernels.mla_decode, q, cache, table, lengths))


def _softmax(machine: Machine) -> str:
    x = _random(16384, 8192)
    return _rates(2 * x.nbytes / 1e9, "GB/s", partial(kernels.softmax, x), lambda: x.softmax(-1))


def checks(machine: Machine) -> Iterator[Check]:
    """All are of bfloat16. The CPU's speed would say nothing about the GPU that it stands for."""
    if machine.has_gpu:
        yield Check("gemm 4096^3", _gemm, (4096,), is_quick=True)
        yield Check("gemm 8192^3", _gemm, (8192,))
        yield Check("attention 4x16x4096x128", _attention, (False,))
        yield Check("causal attention 4x16x4096x128", _attention, (True,))
        yield Check("mla_decode 64x128 heads, 4096", _mla_decode)
        yield Check("softmax 16384x8192", _softmax, is_quick=True)
