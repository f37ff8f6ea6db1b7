"""`softmax`, and the sum of exponentials that it shares with the cross entropy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import cute
from cute import tile
from cute.kernels.arrays import Result
from cute.kernels.operators import Launch, Operator
from cute.kernels.rows.blocks import Part, Rows, Summary, wide_type, widened
from cute.kernels.rows.config import RowConfig
from cute.kernels.rows.launching import check_rows, form_of, row_launcher
from cute.runtime.dlpack import Array
from cute.tile import Tile


def _exp(x: Tile) -> Any:
    return cute.exp(x, fastmath=True)


def exponentials(x: Tile) -> Summary:
    """Each row's peak, and ``exp(x - peak)``. The peak is finite even if a row is all -inf."""
    lowest = float(np.finfo(f"float{wide_type(x.dtype).width}").min)
    peak = tile.maximum(widened(x.max(1, keepdims=True)), lowest)
    return peak, _exp(widened(x) - peak)


def peak_and_total(rows: Rows, parts: Callable[[Part], Summary]) -> Summary:
    """For whole rows, from the `exponentials` of their parts."""

    def summarise(part: Part) -> Summary:
        peak, values = parts(part)
        return peak, values.sum(1, keepdims=True)

    def merge(peaks: Tile, totals: Tile) -> Summary:
        peak, factors = exponentials(peaks)
        return peak, (factors * totals).sum(1, keepdims=True)

    found: Summary = rows.reduce(summarise, merge, (rows.dtype(-math.inf), rows.dtype(0)))
    return found


def probabilities(rows: Rows, read: Callable[[Part], Tile]) -> Callable[[Part], Tile]:
    parts = rows.kept(lambda part: exponentials(read(part)))
    peak, total = peak_and_total(rows, parts)

    def rescaled(part: Part) -> Any:
        own_peak, values = parts(part)
        return values * (_exp(own_peak - peak) / total)

    return rescaled


@cute.kernel
def softmax_kernel(config: RowConfig, x: cute.Tensor, y: cute.Tensor) -> None:
    rows = Rows(config, x)
    rows.write(y, probabilities(rows, rows.reader(x, fill=-math.inf)))


@cute.kernel
def softmax_backward_kernel(
    config: RowConfig, y: cute.Tensor, dy: cute.Tensor, dx: cute.Tensor
) -> None:
    rows = Rows(config, y)
    read_y, read_dy = rows.reader(y), rows.reader(dy)
    (mean,) = rows.sums(lambda part: [widened(read_y(part)) * widened(read_dy(part))])
    rows.write(dx, lambda part: widened(read_y(part)) * (widened(read_dy(part)) - mean))


def _results(x: Array, *_: Array) -> list[Result]:
    check_rows("x", x)
    return [Result(x.dtype, x.shape)]


def _plan(x: Array, y: Array) -> Launch | None:
    return row_launcher(x, softmax_kernel, form_of(x), form_of(y))


def _plan_backward(y: Array, dy: Array, dx: Array) -> Launch | None:
    return row_launcher(y, softmax_backward_kernel, *map(form_of, (y, dy, dx)), keeps=2)


_backward = Operator(
    "softmax_backward", "(Tensor y, Tensor dy) -> Tensor", _results, _plan_backward
)
_forward = Operator(
    "softmax",
    "(Tensor x) -> Tensor",
    _results,
    _plan,
    backward=lambda ctx, dy: _backward(*ctx.saved_tensors, dy),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def softmax(x: Any) -> Any:
    """``exp(x) / exp(x).sum()`` along the last axis, as a new array of the type of `x`.

    A row with a NaN or ``+inf``, or with nothing but ``-inf``, becomes all NaN.
    """
    return _forward(x)
