"""`softmax`, and the sum of exponentials that it shares with the cross entropy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import cute
from cute import tile
from cute.kernels.arrays import ArrayT, Result
from cute.kernels.operators import Launch, Operator
from cute.kernels.rows.blocks import Chunk, Rows, Summary, wide_type, widened
from cute.kernels.rows.config import RowConfig
from cute.kernels.rows.launching import check_rows, row_launcher, spec_of
from cute.runtime.dlpack import Array
from cute.tile import Tile


def _exp(x: Tile) -> Any:
    return cute.exp(x, fastmath=True)


def exponentials(x: Tile) -> Summary:
    """Each row's maximum, and ``exp(x - row_max)``.

    The maximum is finite even if a row is all -inf.
    """
    lowest = float(np.finfo(f"float{wide_type(x.dtype).width}").min)
    row_max = tile.maximum(widened(x.max(1, keepdims=True)), lowest)
    return row_max, _exp(widened(x) - row_max)


def max_and_sum(rows: Rows, chunks: Callable[[Chunk], Summary]) -> Summary:
    """The maximum and the sum of exponentials of whole rows, from those of their chunks."""

    def summarize(chunk: Chunk) -> Summary:
        row_max, values = chunks(chunk)
        return row_max, values.sum(1, keepdims=True)

    def merge(row_maxes: Tile, totals: Tile) -> Summary:
        row_max, factors = exponentials(row_maxes)
        return row_max, (factors * totals).sum(1, keepdims=True)

    found: Summary = rows.reduce(summarize, merge, (rows.dtype(-math.inf), rows.dtype(0)))
    return found


class Softmax(NamedTuple):
    """`read` gives chunks of ``exp(x - row_max) / total``."""

    read: Callable[[Chunk], Tile]
    row_max: Tile
    total: Tile


def probabilities(rows: Rows, read: Callable[[Chunk], Tile]) -> Softmax:
    chunks = rows.cached(lambda chunk: exponentials(read(chunk)))
    row_max, total = max_and_sum(rows, chunks)

    def rescaled(chunk: Chunk) -> Any:
        chunk_max, values = chunks(chunk)
        return values * (_exp(chunk_max - row_max) / total)

    return Softmax(rescaled, row_max, total)


@cute.kernel
def softmax_kernel(config: RowConfig, x: cute.Tensor, y: cute.Tensor) -> None:
    rows = Rows(config, x)
    rows.write(y, probabilities(rows, rows.reader(x, fill=-math.inf)).read)


@cute.kernel
def softmax_backward_kernel(
    config: RowConfig, y: cute.Tensor, dy: cute.Tensor, dx: cute.Tensor
) -> None:
    rows = Rows(config, y)
    read_y, read_dy = rows.reader(y), rows.reader(dy)
    (mean,) = rows.sums(lambda chunk: [widened(read_y(chunk)) * widened(read_dy(chunk))])
    rows.write(dx, lambda chunk: widened(read_y(chunk)) * (widened(read_dy(chunk)) - mean))


def _results(x: Array, *_: Array) -> list[Result]:
    check_rows("x", x)
    return [Result(x.dtype, x.shape)]


def _plan(x: Array, y: Array) -> Launch | None:
    specs = spec_of(x), spec_of(y)
    return row_launcher(x, softmax_kernel, *specs, may_peel=(x, y), may_tighten=True)


def _plan_backward(y: Array, dy: Array, dx: Array) -> Launch | None:
    arrays = y, dy, dx
    return row_launcher(y, softmax_backward_kernel, *map(spec_of, arrays), keeps=2, may_peel=arrays)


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


def softmax(x: ArrayT) -> ArrayT:
    """Compute ``exp(x) / exp(x).sum()`` along the last axis.

    Args:
        x: An array of floats.

    Returns:
        A new array with the shape and type of `x`. A row with a NaN or ``+inf``, or with nothing
        but ``-inf``, becomes all NaN.

    Raises:
        ArgumentError: If `x` has no axes, or its type is not supported.

    Example:
        >>> cute.kernels.softmax(torch.zeros(1, 4))
        tensor([[0.2500, 0.2500, 0.2500, 0.2500]])
    """
    return _forward(x)
