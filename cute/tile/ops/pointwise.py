"""A function of each element."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from cute.core.numeric import Int32, Integer, Uint16
from cute.dialects.ir.vectors import TensorSSA
from cute.tile.analysis import views
from cute.tile.backends.cpu import sweeps
from cute.tile.backends.cpu.values import Expression, View, extents
from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.graph import Node, Var
from cute.tile.ir.padding import AxisGroup, elementwise, tiles_of
from cute.tile.ir.register_layout import CoordinateMap, RegisterLayout, identity
from cute.tile.lowering import pointwise


def _is_masked_data(var: Var) -> bool:
    """Whether it is data, of which some bits have been picked."""
    source = views.unconverted(var)
    is_masked = source.node.name == "tile.pointwise" and source.node["function"] == "and"
    return is_masked and not views.is_rematerialized(source)


@define(
    "tile.pointwise",
    {"a": "tile", "b": "tile?", "c": "tile?"},
    "tile",
    {"function": str},
    decisions={"keep_narrow": bool},
    pure=True,
)
class Pointwise(TileOp):
    """Apply `function` to each element.

    A conversion with `keep_narrow` is computed again rather than reused from an earlier one, so
    that only the narrow values are live in between.
    """

    overlaps_mma = True

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        return elementwise(tiles_of(node))

    def is_cheap(self, node: Node) -> bool:
        return issubclass(node.result.dtype, Integer)

    def forward(self, node: Node, layout: RegisterLayout) -> RegisterLayout:
        return layout

    backward = forward

    def lower(self, node: Node, gpu: Any) -> TensorSSA:
        return self.rematerialize(node, gpu, node.result.layout, identity)

    def rematerialize(
        self, node: Node, gpu: Any, layout: RegisterLayout, at: CoordinateMap
    ) -> TensorSSA:
        function, (first, *rest) = node["function"], node.operands
        if function == "floordiv" and first.node.name == "tile.iota":
            by = gpu.read_or_scalar(rest[0], layout, at)
            if isinstance(by, Int32) and by.is_constant and int(by) > 0:
                # Equal quotients become one value, which LLVM would not see in a vector.
                quotients: TensorSSA = gpu.read(first, layout, lambda x: [at(x)[0] // int(by)])
                return quotients
        operands = [gpu.read(first, layout, at), *(gpu.read_or_scalar(x, layout, at) for x in rest)]
        if function == "rshift" and first.dtype is Uint16 and at is identity:
            pair = layout.values[0] if layout.values else None
            if pair and pair.extent == 2 and not views.varies(rest[0], pair.axis or 0):
                return pointwise.shifted_pairs(*operands)
        if function in ("or", "xor") and _is_masked_data(first):
            operands[1] = pointwise.in_a_register(operands[1])
        if node.get("keep_narrow") and pointwise.is_in_pairs(operands[0]):
            operands = [pointwise.hidden_copy(operands[0])]
        return pointwise.apply(function, node.result.dtype, operands)

    def lower_on_cpu(self, node: Node, cpu: Any) -> View:
        var, operands = node.result, list(map(cpu.view, node.operands))
        expression = Expression(node["function"], var.dtype, operands, var in cpu.fusion.cached)
        view = sweeps.folded(cpu.space, expression, shape := extents(var.shape))
        is_stored = view is expression and var in cpu.fusion.stored
        return sweeps.in_memory(cpu.space, view, shape) if is_stored else view
