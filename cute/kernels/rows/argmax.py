"""`argmax` along the last axis."""

from __future__ import annotations

import math

import cute
from cute import tile
from cute.kernels.arrays import ArrayT, Result
from cute.kernels.operators import Launch, Operator
from cute.kernels.rows.blocks import Rows, Summary
from cute.kernels.rows.config import RowConfig
from cute.kernels.rows.launching import (
    FLOATS,
    INTEGERS,
    check_rows,
    is_peeled,
    row_launcher,
    spec_of,
)
from cute.runtime.dlpack import Array
from cute.tile import Tile

NO_COLUMN = 2**31 - 1


def first_max(x: Tile, columns: Tile) -> Summary:
    row_max = x.max(1, keepdims=True)
    wins = (x == row_max) | (x != x)
    return row_max, tile.where(wins, columns, NO_COLUMN).min(1, keepdims=True)


@cute.kernel
def argmax_kernel(config: RowConfig, x: cute.Tensor, positions: cute.Tensor) -> None:
    rows, dtype = Rows(config, x), x.element_type
    lowest = dtype(dtype.limits.low if issubclass(dtype, cute.Integer) else -math.inf)
    read = rows.reader(x, fill=lowest)
    _, column = rows.reduce(
        lambda chunk: first_max(read(chunk), chunk.columns),
        first_max,
        (lowest, cute.Int32(NO_COLUMN)),
    )
    rows.write_per_row(positions, column)


def _results(x: Array) -> list[Result]:
    check_rows("x", x, FLOATS + INTEGERS)
    if x.shape[-1] == 0:
        raise cute.ArgumentError(
            f"the rows of `x`, of the shape {x.shape}, have no greatest element",
            fix="pass at least one column.",
        )
    return [Result(cute.Int64, x.shape[:-1])]


def _plan(x: Array, positions: Array) -> Launch | None:
    specs = spec_of(x), spec_of(positions, kept=0)
    peels = is_peeled(x, [x])  # Aligned rows are no faster for a tighter tile.
    return row_launcher(x, argmax_kernel, *specs, keeps=0, may_peel=[x], may_tighten=peels)


_forward = Operator("argmax", "(Tensor x) -> Tensor", _results, _plan)


def argmax(x: ArrayT) -> ArrayT:
    """Find the position of the greatest element along the last axis.

    Args:
        x: An array of floats or integers.

    Returns:
        An int64 array with the shape of `x` less its last axis. It has the position of each row's
        first greatest element, or of its first NaN.

    Raises:
        ArgumentError: If the last axis is empty, or the type is not supported.
    """
    return _forward(x.detach() if getattr(x, "requires_grad", False) else x)
