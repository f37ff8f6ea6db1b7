"""`transpose`: a copy with the last two axes exchanged."""

from __future__ import annotations

import cute
from cute import tile
from cute.kernels.arrays import ArrayT, Result
from cute.kernels.operators import Launch, Operator
from cute.kernels.rows.blocks import coordinates
from cute.kernels.rows.config import TransposeConfig, choose_transpose_config
from cute.kernels.rows.launching import launcher, spec_of
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array


@cute.kernel
def transpose_kernel(config: TransposeConfig, x: cute.Tensor, y: cute.Tensor) -> None:
    matrix, j, i = coordinates(cute.arch.block_idx()[0], config.counts(x))
    row, column = i * config.rows, j * config.width
    values = tile.load(x, (*coordinates(matrix, x.shape[:-2]), row, column), config[:2])
    tile.store(y, values.T, (matrix, column, row))


def _results(x: Array) -> list[Result]:
    if len(x.shape) < 2 or x.dtype.memory_bits < 8:
        raise cute.ArgumentError(
            f"cannot transpose an array of {x.dtype} with the shape {x.shape}",
            fix="pass two or more dimensions, of elements with 8 bits or more.",
        )
    return [Result(x.dtype, (*x.shape[:-2], x.shape[-1], x.shape[-2]))]


def _plan(x: Array, y: Array) -> Launch | None:
    if 0 in x.shape:
        return None
    machine = machine_of(x.device)
    config = choose_transpose_config(machine, x.shape, x.dtype.memory_bits // 8)
    return launcher(machine, transpose_kernel, config, spec_of(x, kept=2), spec_of(y, kept=2))


_forward = Operator(
    "transpose", "(Tensor x) -> Tensor", _results, _plan, backward=lambda ctx, dy: dy.mT
)


def transpose(x: ArrayT) -> ArrayT:
    """Copy an array with its last two axes exchanged.

    Args:
        x: An array of (..., M, N), with elements of 8 bits or more.

    Returns:
        A new row-major array of (..., N, M).

    Raises:
        ArgumentError: If `x` has fewer than two axes, or narrower elements.
    """
    return _forward(x)
