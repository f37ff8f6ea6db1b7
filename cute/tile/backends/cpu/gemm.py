"""`tile.gemm`: accumulators stay in registers, a few rows of A in L1, and a packed B in L2."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

from cute.core.numeric import DTYPES, DType, Int8, Int32, Uint32
from cute.dialects.ir.vectors import TensorSSA, full
from cute.dialects.targets import native as c
from cute.tile.backends.cpu import amx, dot_products
from cute.tile.backends.cpu.dot_products import SIGN_BITS, DotProduct
from cute.tile.backends.cpu.loops import Vectors, fold, repeat, strips
from cute.tile.backends.cpu.prefetching import LINE_BYTES, prefetch
from cute.tile.backends.cpu.sweeps import Reader, Workspace, as_vector, assign, stored, write
from cute.tile.backends.cpu.values import (
    Array,
    Expression,
    Splat,
    View,
    bytes_of,
    extents,
    parts,
    spread,
    squeezed,
)
from cute.tile.ir.register_layout import Shape

_MAX_ROWS = 12
_MAX_ROWS_IN_PLACE = 6
"""A tensor's stride may put all its rows in the same cache sets, which have at least 8 ways."""
_MAX_PREFETCHED_BYTES = 8 * LINE_BYTES
_MAX_FUSED_PARTS = 3
"""Code for the initial value is emitted once for each row of a block, so it must be short."""


def converted(view: View, dtype: DType) -> View:
    return view if view.dtype is dtype else Expression("convert", dtype, [view])


def _with_all_axes(array: Array, shape: Shape) -> Array:
    return Array(array.dtype, array.start, tuple(spread(array.strides, shape)))


def _last_axis(shape: Shape) -> int | None:
    """The number of a matrix's second axis among its `extents`."""
    return len(extents(shape)) - 1 if shape[1] > 1 else None


def _rows(space: Workspace, a: View, shape: Shape, dot: DotProduct, height: int) -> Array:
    """A as a matrix of words, which is contiguous along K."""
    a, axis = converted(a, dot.a), _last_axis(shape)
    if dot.flips_a:
        a = Expression("xor", dot.a, [a, Splat(dot.a(-128 if dot.a is Int8 else 128))])
    is_few = height <= _MAX_ROWS_IN_PLACE
    if not (isinstance(a, Array) and a.dense_axis == axis and (a.buffer or is_few)):
        a = stored(space, a, extents(shape), axis)
    return Array(dot.word, a.start, (spread(a.strides, shape)[0], bytes_of(dot.word)), a.buffer)


@dataclass(frozen=True)
class _Panels:
    """B as a matrix of words with `depth` rows, in panels of `width` columns."""

    word: DType
    start: Any
    depth: int
    width: int
    per_column: int

    def at(self, column: Any) -> Array:
        """The panel that starts at `column`."""
        item = bytes_of(self.word)
        return Array(self.word, self.start + column * self.per_column, (self.width * item, item))


def _packed(space: Workspace, b: View, shape: Shape, dot: DotProduct, width: int) -> _Panels:
    b, item, depth, columns = (
        converted(b, dot.b),
        bytes_of(dot.word),
        shape[0] // dot.group,
        shape[1],
    )
    per_column = depth * item + LINE_BYTES // width * (width * item <= LINE_BYTES)
    start = space.allocate(-(-columns // width) * width * per_column)
    panels = _Panels(dot.word, start, depth, width, per_column)
    if (
        isinstance(b, Array)
        and min(depth, columns) > 1
        and b.dense_axis == 0
        and not b.is_broadcast
    ):
        _transpose_into(space, panels, b, columns)
    else:
        _interleave_into(space, panels, b, shape)
    return panels


def _transpose_into(space: Workspace, panels: _Panels, b: Array, columns: int) -> None:
    """B is contiguous along K, so it already consists of words."""

    def copy(count: int, column: Any) -> None:
        words = Array(panels.word, b([0, column]), (bytes_of(panels.word), b.strides[1]))
        assign(space, panels.at(column), words, (panels.depth, count))

    for bounds in strips(columns, panels.width):
        repeat(bounds, partial(copy, bounds[2]))


def _interleave_into(space: Workspace, panels: _Panels, b: View, shape: Shape) -> None:
    reader, group = Reader(space, b, extents(shape), _last_axis(shape)), shape[0] // panels.depth

    def copy(k: Any, lanes: int, column: Any) -> None:
        rows = [reader(list(squeezed((k * group + n, column), shape)), lanes) for n in range(group)]
        if group > 1:
            bits = DTYPES[f"u{b.dtype.width}"]
            rows = [x.bitcast(bits).to(Uint32) << n * bits.width for n, x in enumerate(rows)]
        write(panels.at(column)([k, 0]), reduce(or_, rows))

    def copy_row(k: Any) -> None:
        for bounds in strips(shape[1], panels.width):
            repeat(bounds, partial(copy, k, bounds[2]))

    repeat((0, panels.depth, 1), copy_row)


def _vectors(address: Any, dtype: DType, columns: int, lanes: int) -> Vectors:
    firsts, item = range(0, columns, lanes), bytes_of(dtype)
    return [c.load(address, dtype, min(lanes, columns - x), offset=x * item) for x in firsts]


def _excess(space: Workspace, panels: _Panels, dot: DotProduct, shape: Shape, lanes: int) -> Array:
    """What flipping the top bits of A adds to each column of the result."""
    sums = space.array(Int32, shape[1:])

    def of_panel(columns: int, j: Any) -> None:
        def step(k: Any, totals: Vectors) -> Vectors:
            b_row = _vectors(panels.at(j)([k, 0]), dot.word, columns, lanes)
            return list(map(partial(dot.apply, full(lanes, SIGN_BITS, Uint32)), b_row, totals))

        zeros = [full(lanes, 0, Int32)] * (columns // lanes)
        for number, total in enumerate(fold((0, panels.depth, 1), zeros, step)):
            write(sums([j + number * lanes]), total)

    for across in strips(shape[1], panels.width):
        repeat(across, partial(of_panel, across[2]))
    return Array(Int32, sums.start, squeezed((0, *sums.strides), shape))


def _split(row: TensorSSA, lanes: int) -> Vectors:
    pieces = (range(x, min(x + lanes, row.shape)) for x in range(0, row.shape, lanes))
    return [row.gathered(each, len(each)) for each in pieces]


def _fold_in_pairs(count: int, first: Vectors, step: Callable[[Any, Vectors], Vectors]) -> Vectors:
    if count % 2:
        return fold((0, count, 1), first, step)
    return fold((0, count, 2), first, lambda k, totals: step(k + 1, step(k, totals)))


def multiply(space: Workspace, out: Array, a: View, b: View, acc: View, shape: Shape) -> None:
    """Write ``a @ b + acc`` to `out`, which is row-major and may be `acc`. `shape` is (M, N, K)."""
    dot = dot_products.choose(space.processor, a.dtype, b.dtype, out.dtype, shape)
    (_on_amx if dot.amx_instruction else _on_vectors)(space, dot, out, a, b, acc, shape)


def _on_amx(
    space: Workspace, dot: DotProduct, out: Array, a: View, b: View, acc: View, shape: Shape
) -> None:
    m, n, k = shape
    left = _rows(space, a, (m, k), dot, amx.BLOCK)
    right = _packed(space, b, (k, n), dot, amx.BLOCK)
    is_zero = isinstance(acc, Splat) and acc.value.is_constant and not acc.value
    if acc is not out and not is_zero:
        assign(space, out, acc, (m, n))
    space.work += m * n * right.depth // amx.SIDE**2
    amx.accumulate(dot.amx_instruction, out, left, right.at, (m, n, right.depth), from_zero=is_zero)


def _on_vectors(
    space: Workspace, dot: DotProduct, out: Array, a: View, b: View, acc: View, shape: Shape
) -> None:
    (m, n, k), dtype, processor = shape, out.dtype, space.processor
    lanes = processor.vector_bytes // bytes_of(dtype)
    across = min(4 if processor.vector_bytes == LINE_BYTES else 2, -(-n // lanes))
    height = min((processor.registers - across - 2) // across, _MAX_ROWS)
    left = _rows(space, a, (m, k), dot, height)
    right = _packed(space, b, (k, n), dot, across * lanes)
    if dot.flips_a:
        acc = Expression("sub", dtype, [acc, _excess(space, right, dot, (m, n), lanes)])
    if len(list(parts(acc))) > _MAX_FUSED_PARTS:
        assign(space, out, acc, extents((m, n)))
        acc = out
    initial, out = (
        Reader(space, acc, extents((m, n)), _last_axis((m, n))),
        _with_all_axes(out, (m, n)),
    )
    space.work += m * n * right.depth // lanes
    # Each block prefetches its share of the next rows of A, if those are still in their tensor.
    share = -(-right.depth * bytes_of(dot.word) // n)

    def block(rows: int, i: Any, columns: int, j: Any) -> None:
        a_rows = [left([i + row, 0]) for row in range(rows)]
        for start in a_rows if left.buffer is None and m > rows else ():
            size = min(columns * share, _MAX_PREFETCHED_BYTES)
            prefetch(start + rows * left.strides[0] + j * share, size)

        def step(k: Any, totals: Vectors) -> Vectors:
            b_row = _vectors(right.at(j)([k, 0]), dot.word, columns, lanes)
            a_column = (c.load(start + k * left.strides[1], dot.word) for start in a_rows)
            pairs = zip(((x, y) for x in a_column for y in b_row), totals, strict=True)
            return [dot.apply(as_vector(x, y.shape), y, total) for (x, y), total in pairs]

        starts = (list(squeezed((i + row, j), (m, n))) for row in range(rows))
        first = [x for at in starts for x in _split(initial(at, columns), lanes)]
        totals = iter(_fold_in_pairs(right.depth, first, step))
        for row in range(rows):
            for column in range(0, columns, lanes):
                write(out([i, j]) + out.strides[0] * row + column * bytes_of(dtype), next(totals))

    def strip(rows: int, i: Any) -> None:
        for columns in strips(n, right.width):
            repeat(columns, partial(block, rows, i, columns[2]))

    for rows in strips(m, height):
        repeat(rows, partial(strip, rows[2]))
