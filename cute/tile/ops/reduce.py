"""Reductions: over each thread's values, then over lanes by shuffles, then over warps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod
from typing import Any

from cute import arch
from cute.core.numeric import BFloat16, Float, Float16
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.reductions import ReductionOp, combine, combine_all
from cute.dialects.ir.vectors import TensorSSA, from_scalars
from cute.tile.analysis.regions import default_layout
from cute.tile.backends.cpu.fusion import changes_nothing
from cute.tile.backends.cpu.reductions import reduced
from cute.tile.backends.cpu.values import extents
from cute.tile.ir.definition import Anchor, Priority, TileOp, define
from cute.tile.ir.editing import InsertionPoint, arguments_of, update
from cute.tile.ir.graph import Node
from cute.tile.ir.padding import Axis, AxisGroup, Padding, elementwise, tiles_of
from cute.tile.ir.register_layout import Digit, RegisterLayout, count, weighted
from cute.tile.ir.types import registers
from cute.tile.lowering import pointwise


def _is_shuffled(weight: int, digit: Digit, axis: int) -> bool:
    """Whether a digit of the thread's number tells apart pairs of lanes along `axis`."""
    return (digit.axis, digit.extent) == (axis, 2) and not current().target.warp_size % (2 * weight)


def _without(layout: RegisterLayout, axis: int) -> RegisterLayout:
    return layout.projected((*layout.shape[:axis], 1, *layout.shape[axis + 1 :]))


def _combined(op: ReductionOp, values: list[Any]) -> Any:
    """One instruction takes the extremes of two pairs of 16-bit floats."""
    dtype = values[0].dtype
    if op is ReductionOp.ADD or dtype not in (Float16, BFloat16) or len(values) % 2:
        return combine_all(op, values)
    pairs = [from_scalars(values[at : at + 2], 2) for at in range(0, len(values), 2)]
    while len(pairs) > 1:
        pairs = [*pairs[2:], pointwise.apply(op.value, dtype, pairs[:2])]
    return combine_all(op, pairs[0].scalars())


def _symmetric(op: ReductionOp, a: Any, b: Any) -> Any:
    """Both lanes must get the same bits, which they would not if one product were fused in."""
    if op is not ReductionOp.ADD or not isinstance(a, Float):
        return combine(op, a, b)
    x, y = (value_of(each, a.dtype) for each in (a, b))
    return scalar(current().pure("arith.addf", x.type, x, y), a.dtype)


@define(
    "tile.reduce",
    {"x": "tile"},
    "tile",
    {"function": str, "axis": int},
    decisions={"layout": RegisterLayout},
    pure=True,
)
class Reduce(TileOp):
    """Combine the elements along `axis` by `function`.

    Once it has a `layout`, it combines only within each warp. If several warps share the axis, its
    result has one partial result for each, and a second reduction combines those.
    """

    overlaps_mma = True

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        return *elementwise(tiles_of(node), but=node["axis"]), [Axis(node["x"], node["axis"])]

    def apply_padding(self, node: Node, padding: Padding) -> None:
        super().apply_padding(node, padding)
        at = InsertionPoint.before(node)
        update(node, x=padding.filled(at, node["x"], node["axis"], node["function"]))

    def anchors(self, node: Node) -> Iterator[Anchor]:
        layout = default_layout(x := node["x"])
        yield Anchor(Priority.REDUCED, x, layout)
        yield Anchor(Priority.REDUCED, node.result, self.forward(node, layout), prod(x.shape))

    def forward(self, node: Node, layout: RegisterLayout) -> RegisterLayout:
        return _without(layout, node["axis"])

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        layout, axis, dtype = layouts.current(node["x"]), node["axis"], node.result.dtype
        result, threads, across_warps = _without(layout, axis), [], list[Digit]()
        for weight, digit in weighted(layout.threads):
            if _is_shuffled(weight, digit, axis):
                digit = Digit(2)
            elif digit.axis == axis:
                across_warps.append(digit := digit._replace(stride=count(across_warps)))
            threads.append(digit)
        node.named["layout"] = layout
        node.result.set_kind(registers(dtype, result))
        if across_warps:
            gathered = result.repeated(axis, count(across_warps))
            kind = registers(dtype, RegisterLayout(gathered.shape, (*threads,), result.values))
            partial = InsertionPoint.before(node).add(node.name, kind, **arguments_of(node))
            update(node, x=partial.result, layout=gathered)

    def lower(self, node: Node, gpu: Any) -> TensorSSA:
        op, layout, axis = ReductionOp(node["function"]), node["layout"], node["axis"]
        result = _without(layout, axis)
        rows: list[list[Any]] = [[] for _ in range(result.size)]
        for value, each in enumerate(gpu.read(node["x"], layout).scalars()):
            rows[result.owner(layout.of_value(value), 0)[1]].append(each)
        partials = [_combined(op, row) for row in rows]
        for weight, digit in weighted(layout.threads):
            if _is_shuffled(weight, digit, axis):
                partials = [_symmetric(op, x, arch.shuffle_sync_bfly(x, weight)) for x in partials]
        return from_scalars(partials, result.size)

    def lower_on_cpu(self, node: Node, cpu: Any) -> Any:
        if changes_nothing(node):
            return cpu.view(node["x"])
        if node not in cpu.reduced:  # Else it was computed in the same sweep as its partner.
            nodes, shape = [node, *filter(None, [cpu.fusion.partners.get(node)])], node["x"].shape
            names, tiles = [x["function"] for x in nodes], [cpu.view(x["x"]) for x in nodes]
            axis = len(extents(shape[: node["axis"]]))
            made = reduced(cpu.space, names, tiles, extents(shape), axis)
            cpu.reduced.update(zip(nodes, made, strict=True))
        return cpu.reduced[node]
