"""Inclusive scans: over each thread's values, then over lanes by shuffles, then over warps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cute import arch
from cute.core.numeric import select
from cute.dialects.ir.builder import current
from cute.dialects.ir.types import TileType
from cute.tile.analysis import axis_layouts
from cute.tile.analysis.axis_layouts import Level
from cute.tile.backends.cpu.loops import Vectors, fold, sweep
from cute.tile.backends.cpu.sweeps import as_vector
from cute.tile.backends.cpu.values import Array, extents
from cute.tile.ir.definition import define
from cute.tile.ir.editing import InsertionPoint, erase, replace_operand, replace_uses
from cute.tile.ir.graph import Node, Var
from cute.tile.ir.padding import Padding
from cute.tile.ir.register_layout import Coordinates, RegisterLayout
from cute.tile.ir.types import registers
from cute.tile.ops import map as functions
from cute.tile.ops.map import OPERANDS, RESULTS, Element, WithFunction, with_same_function
from cute.tile.ops.reindex import reindexed

Combine = Callable[[Element, Element], Element]


def chosen(condition: Any, a: Element, b: Element) -> Element:
    return tuple(map(partial(select, condition), a, b))


@define(
    "tile.scan",
    OPERANDS,
    RESULTS,
    {"axis": int, "reverse": bool},
    decisions={"layout": RegisterLayout},
    regions=1,
    pure=True,
)
class Scan(WithFunction):
    """Combine each element with all those before it along `axis`, in order, by the region.

    Once it has a `layout`, it scans only each run of elements that one warp holds. Further ops
    scan the totals of those segments, and combine each segment with the total before it.
    """

    def apply_padding(self, node: Node, padding: Padding) -> None:
        """Padding that comes last changes no result, so a reverse scan becomes a forward one."""
        axis = node["axis"]
        if not (node["reverse"] and padding.is_padded(node["x"], axis)):
            super().apply_padding(node, padding)
            return
        at, backwards = (
            InsertionPoint.before(node),
            range(padding.true_shape(node["x"])[axis])[::-1],
        )
        for x in dict.fromkeys(node.operands):
            replace_operand(
                node, x, padding.extended(at, padding.sliced(at, x, {axis: backwards}), x)
            )
        node.named["reverse"] = False
        super().apply_padding(node, padding)
        for result in node.results:
            padding.extend_result(result, result.shape, {axis: backwards})

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        at, axis = InsertionPoint.before(node), node["axis"]
        layout = axis_layouts.for_ordered_combining(node.result.layout, axis)
        made = _in_segments(node, node.operands, layout)
        if axis_layouts.span_in_warp(layout, axis) < layout.shape[axis]:
            made = _across_warps(node, made, layout)
        for old, new in zip(node.results, made, strict=True):
            if new.kind != old.kind:
                new = at.add("tile.convert_layout", old.kind, x=new).result
            replace_uses(old, new)
        erase(node)

    def lower(self, node: Node, gpu: Any) -> Any:
        layout, axis, reverse = node["layout"], node["axis"], node["reverse"]
        elements = functions.elements_of(node, gpu, layout)
        scanner = _Scanner(partial(functions.call, node, gpu), gpu.thread, reverse)
        levels = axis_layouts.levels(layout, axis)
        for segment in axis_layouts.segments(layout, axis):
            values = segment[::-1] if reverse else segment
            made = scanner.scan([elements[value] for value in values], levels)
            for value, element in zip(values, made, strict=True):
                elements[value] = element
        return functions.as_results(elements)

    def lower_on_cpu(self, node: Node, cpu: Any) -> list[Array]:
        return scanned_on_cpu(node, cpu, reverse=node["reverse"])


def _in_segments(node: Node, operands: Sequence[Var], layout: RegisterLayout) -> list[Var]:
    attributes = {"axis": node["axis"], "reverse": node["reverse"], "layout": layout}
    return with_same_function(node, "tile.scan", operands, layout, **attributes)


def _across_warps(node: Node, scanned: list[Var], layout: RegisterLayout) -> list[Var]:
    """Every warp scans all the totals for itself, so that one exchange is enough."""
    at, axis, reverse = InsertionPoint.before(node), node["axis"], node["reverse"]
    extent, span = layout.shape[axis], axis_layouts.span_in_warp(layout, axis)
    ends, ones = axis_layouts.of_totals(layout, axis), (1,) * len(layout.shape)
    last = {
        "starts": axis_layouts.with_extent((0,) * len(ones), axis, 0 if reverse else span - 1),
        "steps": axis_layouts.with_extent(ones, axis, span),
    }
    totals = []
    for x in scanned:
        view = at.add("tile.slice", TileType(x.dtype, ends.shape), x=x, **last).result
        totals.append(at.add("tile.convert_layout", registers(x.dtype, ends), x=view).result)
    totals = _in_segments(node, totals, axis_layouts.within_each_warp(ends, axis))
    before = [reindexed(at, x, axis, extent, repeat=span, shift=2 * reverse - 1) for x in totals]
    combined = with_same_function(node, "tile.map", [*before, *scanned], layout)
    pairs = zip(*((combined, scanned) if reverse else (scanned, combined)), strict=True)
    cut = {"axis": axis, "position": extent - span if reverse else span}
    return [at.add("tile.splice", a.kind, a=a, b=b, **cut).result for a, b in pairs]


class _Scanner:
    """Scans one segment. Each level joins runs that are scanned already, by their totals."""

    def __init__(self, combine: Combine, thread: Any, reverse: bool) -> None:
        self._combine, self._thread, self._reverse = combine, thread, reverse

    def scan(self, elements: list[Element], levels: list[Level]) -> list[Element]:
        runs = [([each], each) for each in elements]
        for at, level in enumerate(levels, 1):
            if level.lane_step:
                runs = [self._over_lanes(*run, level, is_last=at == len(levels)) for run in runs]
            else:
                starts = range(0, len(runs), level.extent)
                runs = [self._over_values(runs[first : first + level.extent]) for first in starts]
        return runs[0][0]

    def _over_values(
        self, runs: list[tuple[list[Element], Element]]
    ) -> tuple[list[Element], Element]:
        (made, total), *later = runs
        for run, own in later:
            made += [self._combine(total, each) for each in run]
            total = made[-1] if run[-1] is own else self._combine(total, own)
        return made, total

    def _over_lanes(
        self, run: list[Element], own: Element, level: Level, *, is_last: bool
    ) -> tuple[list[Element], Element]:
        """A Kogge-Stone scan of the lanes' totals."""
        (extent, step), total = level, own
        index = self._thread // step % extent
        position = extent - 1 - index if self._reverse else index
        shuffle = arch.shuffle_sync_down if self._reverse else arch.shuffle_sync_up
        for distance in (1 << bit for bit in range(extent.bit_length() - 1)):
            earlier = tuple(shuffle(x, distance * step) for x in total)
            total = chosen(position >= distance, self._combine(earlier, total), total)
        before = () if run[0] is own else tuple(shuffle(x, step) for x in total)
        run = [
            total if x is own else chosen(position > 0, self._combine(before, x), x) for x in run
        ]
        if not is_last:
            lane = self._thread % current().target.warp_size
            last = lane + ((0 if self._reverse else extent - 1) - index) * step
            total = tuple(arch.shuffle_sync(x, last) for x in total)
        return run, total


def scanned_on_cpu(node: Node, cpu: Any, *, reverse: bool) -> list[Array]:
    """Scan copies of the operands in place, an element at a time."""
    arrays, shape = functions.stored_operands(node, cpu), extents(node["x"].shape)
    axis = len(extents(node["x"].shape[: node["axis"]]))

    def row(at: Coordinates, _: int) -> None:
        def place(count: Any) -> Coordinates:
            return [*at[:axis], shape[axis] - 1 - count if reverse else count, *at[axis:]]

        def step(count: Any, carried: Vectors) -> Vectors:
            own = functions.read_element(arrays, place(count))
            total = functions.call(node, cpu, tuple(x[0] for x in carried), own)
            functions.write_element(arrays, place(count), total)
            return [as_vector(x, 1) for x in total]

        first = functions.read_element(arrays, place(0))
        fold((1, shape[axis], 1), [as_vector(x, 1) for x in first], step)

    sweep(shape[:axis] + shape[axis + 1 :], None, 1, row)
    cpu.space.work += shape[axis] * len(arrays)
    return arrays
