"""`tile.gemm`: accumulators stay in registers while a packed panel of B streams from L1."""

from __future__ import annotations

from functools import partial
from typing import Any

from cute.core.numeric import DType
from cute.dialects.targets import native as c
from cute.tile.backends.cpu.functions import multiply_add
from cute.tile.backends.cpu.loops import Vectors, fold, repeat, strips
from cute.tile.backends.cpu.prefetching import LINE_BYTES
from cute.tile.backends.cpu.sweeps import Reader, Workspace, as_vector, read, stored, write
from cute.tile.backends.cpu.values import (
    Array,
    Expression,
    View,
    bytes_of,
    extents,
    spread,
    squeezed,
)
from cute.tile.ir.register_layout import Shape

_VECTORS_ACROSS = 2
_MAX_ROWS = 12


def converted(view: View, dtype: DType) -> View:
    return view if view.dtype is dtype else Expression("convert", dtype, [view])


def _with_all_axes(array: Array, shape: Shape) -> Array:
    return Array(array.dtype, array.start, tuple(spread(array.strides, shape)))


def _rows(space: Workspace, a: View, shape: Shape) -> Array:
    """A tensor's rows are copied, as its stride may put them all in the same cache sets."""
    if not (isinstance(a, Array) and all(type(step) is int for step in a.strides)):
        dense = a.dense_axis if isinstance(a, Array) else None
        a = stored(space, a, extents(shape), dense)
    return _with_all_axes(a, shape)


def _panels(space: Workspace, b: View, shape: Shape, width: int) -> Any:
    """Pack B into panels. The result gives the address of row k of the panel at a column."""
    (depth, columns), own, item = shape, extents(shape), bytes_of(b.dtype)
    per_column = depth * item + LINE_BYTES // width * (width * item <= LINE_BYTES)
    start = space.allocate(-(-columns // width) * width * per_column)
    reader = Reader(space, b, own, len(own) - 1 if columns > 1 else None)

    def address(k: Any, column: Any) -> Any:
        return start + column * per_column + k * (width * item)

    def copy(k: Any, lanes: int, column: Any) -> None:
        write(address(k, column), reader(list(squeezed((k, column), shape)), lanes))

    def copy_row(k: Any) -> None:
        for bounds in strips(columns, width):
            repeat(bounds, partial(copy, k, bounds[2]))

    repeat((0, depth, 1), copy_row)
    return address


def accumulate(space: Workspace, acc: Array, a: View, b: View, shape: Shape) -> None:
    """Add to `acc`, which is row-major. `shape` is (M, N, K)."""
    (m, n, depth), dtype, processor = shape, acc.dtype, space.processor
    width = _VECTORS_ACROSS * processor.vector_bytes // bytes_of(dtype)
    height = min(processor.registers // _VECTORS_ACROSS - 2, _MAX_ROWS)
    left = _rows(space, converted(a, dtype), (m, depth))
    right, acc = (
        _panels(space, converted(b, dtype), (depth, n), width),
        _with_all_axes(acc, (m, n)),
    )
    space.work += m * n * depth * _VECTORS_ACROSS // width

    def block(rows: int, lanes: int, j: Any, i: Any) -> None:
        addresses = [acc([i, j]) + row * acc.strides[0] for row in range(rows)]

        def step(k: Any, totals: Vectors) -> Vectors:
            b_row, first = read(right(k, j), dtype, lanes), left([i, k])
            scalars = (c.load(first, dtype, offset=row * left.strides[0]) for row in range(rows))
            pairs = zip(scalars, totals, strict=True)
            return [multiply_add(b_row, as_vector(x, lanes), total) for x, total in pairs]

        totals = fold((0, depth, 1), [read(each, dtype, lanes) for each in addresses], step)
        for address, total in zip(addresses, totals, strict=True):
            write(address, total)

    def panel(lanes: int, j: Any) -> None:
        for down in strips(m, height):
            repeat(down, partial(block, down[2], lanes, j))

    for across in strips(n, width):
        repeat(across, partial(panel, across[2]))
