"""Sorting integers with a bitonic network, whose steps stay in a thread or a warp if they can."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod
from typing import Any

from cute.core.numeric import operate, select
from cute.dialects.ir.vectors import TensorSSA, from_scalars
from cute.tile.analysis.axis_layouts import (
    axis_major,
    is_lane_bit,
    span_in_warp,
    with_extent,
    within_each_warp,
)
from cute.tile.backends.cpu import sweeps
from cute.tile.backends.cpu.loops import sweep
from cute.tile.backends.cpu.sorting import sort_row
from cute.tile.backends.cpu.values import Array, extents, spread, squeezed
from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.editing import InsertionPoint, redefine
from cute.tile.ir.graph import Node, Var
from cute.tile.ir.padding import AxisGroup, elementwise, tiles_of
from cute.tile.ir.register_layout import Coordinates, Digit, RegisterLayout, count, weighted
from cute.tile.ir.types import registers
from cute.tile.lowering.positions import by_position
from cute.tile.ops.reindex import reindexed

_LANE_BIT, _WARP_BIT, _CONVERSION = 1, 3, 2
"""The relative costs of sorting across one more bit of each kind, and of converting the tile."""
_FEW_VALUES = 4


@define("tile.sort", {"x": "tile"}, "tile", {"axis": int}, pure=True)
class Sort(TileOp):
    """The least integers along `axis`, in ascending order. Both extents are powers of two.

    infer-layouts expands it into a `tile.sort_values` and `tile.compare_exchange` ops. They sort
    runs as long as the result, and then keep the lesser half of each two runs until one is left.
    """

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        return elementwise(tiles_of(node), but=node["axis"])

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        at, axis = InsertionPoint.before(node), node["axis"]
        source, run = _layout_to_sort(layouts.current(node["x"]), axis), node.result.shape[axis]
        kind = registers(node.result.dtype, _renumbered(source, axis))
        own = min(count(each for each in source.values if each.axis == axis), run)
        x = at.add("tile.sort_values", kind, x=node["x"], layout=source, axis=axis, run=own).result
        for half in (1 << bit for bit in range(own.bit_length() - 1, run.bit_length() - 1)):
            x = _merged(at, _exchanged(at, x, axis, half, 2 * half - 1), axis, half)
        while x.shape[axis] > run:
            x = _merged(at, _lesser_halves(at, _gathered(at, x, axis, run), axis, run), axis, run)
        redefine(node, "tile.convert_layout", x=x)

    def lower_on_cpu(self, node: Node, cpu: Any) -> Array:
        whole, shape = node["x"].shape, extents(node["x"].shape)
        axis = len(extents(whole[: node["axis"]]))
        array = sweeps.stored(cpu.space, cpu.view(node["x"]), shape, axis)

        def row(at: Coordinates, _: int) -> None:
            sort_row(array([*at[:axis], 0, *at[axis:]]), array.dtype, shape[axis])

        sweep(shape[:axis] + shape[axis + 1 :], None, 1, row)
        cpu.space.work += prod(shape) * shape[axis].bit_length()
        strides = squeezed(spread(array.strides, whole), node.result.shape)
        return Array(array.dtype, array.start, strides, array.buffer)


def _layout_to_sort(layout: RegisterLayout, axis: int) -> RegisterLayout:
    def cost(each: RegisterLayout) -> int:
        along = (pair for pair in weighted(each.threads) if pair[1].axis == axis)
        return sum(_LANE_BIT if is_lane_bit(*pair) else _WARP_BIT for pair in along)

    best = axis_major(layout.shape, axis, count(layout.threads))
    is_better = best.size < layout.size or cost(best) + _CONVERSION <= cost(layout)
    return best if is_better else layout


def _renumbered(layout: RegisterLayout, axis: int) -> RegisterLayout:
    """The order of a sort's input is immaterial, so a thread's values can count as neighbours."""
    strides = (1 << bit for bit in range(layout.shape[axis]))
    values, threads = (
        tuple(each._replace(stride=next(strides)) if each.axis == axis else each for each in some)
        for some in (layout.values, layout.threads)
    )
    return RegisterLayout(layout.shape, threads, values)


def _exchanged(at: InsertionPoint, x: Var, axis: int, bit: int, flip: int) -> Var:
    other = reindexed(at, x, axis, x.shape[axis], flip=flip)
    return at.add("tile.compare_exchange", x.kind, a=x, b=other, axis=axis, bit=bit).result


def _merged(at: InsertionPoint, x: Var, axis: int, run: int) -> Var:
    """Sort runs that are bitonic."""
    while run := run // 2:
        x = _exchanged(at, x, axis, run, run)
    return x


def _gathered(at: InsertionPoint, x: Var, axis: int, run: int) -> Var:
    """Once each warp is down to one run, all take the others' in one exchange, if they are few."""
    whole = within_each_warp(x.layout, axis)
    if span_in_warp(x.layout, axis) > run or whole.size > _FEW_VALUES:
        return x
    return at.add("tile.convert_layout", registers(x.dtype, whole), x=x).result


def _lesser_halves(at: InsertionPoint, x: Var, axis: int, run: int) -> Var:
    """From each two sorted runs, one bitonic run of their least elements.

    If two lanes hold the two runs, each computes half of the result.
    """
    extent, pair = x.shape[axis] // 2, Digit(2, axis, run)
    threads, values = list(x.layout.threads), list(x.layout.values)
    inside = [each for each in values if each.axis == axis and each.stride < run]
    if inside and any(d == pair and is_lane_bit(w, d) for w, d in weighted(threads)):
        threads[threads.index(pair)] = moved = max(inside)
        values.remove(moved)

    def halved(digit: Digit) -> Digit | None:
        is_above = digit.axis == axis and digit.stride > run
        return None if digit == pair else digit._replace(stride=digit.stride >> is_above)

    layout = RegisterLayout(x.shape, (*threads,), (*values,))
    kind = registers(x.dtype, layout.changed(with_extent(x.shape, axis, extent), halved))
    a, b = (reindexed(at, x, axis, extent, skip=run, flip=flip) for flip in (0, 2 * run - 1))
    return at.add("tile.compare_exchange", kind, a=a, b=b, axis=axis, bit=0).result


def _ordered(a: Any, b: Any) -> tuple[Any, Any]:
    """For 64 bits, a second comparison would cost more than the exclusive ors."""
    least = operate("min", a, b)
    return least, a ^ b ^ least if a.width > 32 else operate("max", a, b)


def _odd_even_merge_sort(extent: int) -> Iterator[tuple[int, int]]:
    """The pairs that Batcher's network orders, which are fewer than a bitonic one's."""
    for level in range(extent.bit_length() - 1):
        half = 1 << level
        for gap in (half >> bit for bit in range(level + 1)):
            for low in range(extent - gap):
                if low & gap == gap % half and low // (2 * half) == (low + gap) // (2 * half):
                    yield low, low + gap


@define(
    "tile.sort_values",
    {"x": "tile"},
    "tile",
    {"layout": RegisterLayout, "axis": int, "run": int},
    pure=True,
)
class SortValues(TileOp):
    """Take the registers that `x` has in `layout` as the result's, and sort each `run` of those."""

    overlaps_mma = True

    def lower(self, node: Node, gpu: Any) -> TensorSSA:
        layout, axis, run = node.result.layout, node["axis"], node["run"]
        values, pairs = gpu.read(node["x"], node["layout"]).scalars(), [*_odd_even_merge_sort(run)]
        for first in (at for at in map(layout.of_value, range(layout.size)) if at[axis] % run == 0):
            places = ([*first[:axis], first[axis] + n, *first[axis + 1 :]] for n in range(run))
            numbers = [layout.owner(at, 0)[1] for at in places]
            for low, high in ((numbers[a], numbers[b]) for a, b in pairs):
                values[low], values[high] = _ordered(values[low], values[high])
        return from_scalars(values, layout.size)


@define(
    "tile.compare_exchange",
    {"a": "tile", "b": "tile"},
    "tile",
    {"axis": int, "bit": int},
    pure=True,
)
class CompareExchange(TileOp):
    """The greater element where the position along `axis` has `bit` set, and else the lesser."""

    overlaps_mma = True

    def lower(self, node: Node, gpu: Any) -> TensorSSA:
        def kept(is_upper: Any, a: Any, b: Any) -> Any:
            if isinstance(is_upper, bool):
                return _ordered(b, a)[1] if is_upper else operate("min", a, b)
            return select((b < a) ^ is_upper, b, a)

        layout = node.result.layout
        is_upper = by_position(layout, node["axis"], gpu.thread, lambda x: x & node["bit"] != 0)
        a, b = (gpu.read(each, layout).scalars() for each in node.operands)
        return from_scalars(list(map(kept, is_upper, a, b)), layout.size)
