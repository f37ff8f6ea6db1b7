"""Multiplying an array by a scalar on the device, for which PyTorch uses no vectors."""

from __future__ import annotations

import cute
from cute import tile
from cute.kernels.arrays import Result
from cute.kernels.layers.tiling import Tiling
from cute.kernels.operators import Launch, Operator
from cute.kernels.rows.blocks import widened
from cute.kernels.rows.launching import launcher, spec_of
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array


@cute.kernel
def scale_kernel(tiling: Tiling, x: cute.Tensor, factor: cute.Tensor, y: cute.Tensor) -> None:
    chunk = tiling.chunk(x)
    chunk.store(y, widened(chunk.load(x)) * widened(tile.load(factor, (0, 0), (1, 1))))


def _plan(x: Array, factor: Array, y: Array) -> Launch | None:
    if 0 in x.shape:
        return None
    specs = spec_of(x), spec_of(factor, kept=0), spec_of(y)
    return launcher(machine_of(x.device), scale_kernel, Tiling.of(x.shape[-1]), *specs)


scaled = Operator(
    "scaled", "(Tensor x, Tensor factor) -> Tensor", lambda x, _: [Result(x.dtype, x.shape)], _plan
)
