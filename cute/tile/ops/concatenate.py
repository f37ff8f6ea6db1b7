"""Joining two tiles along an axis."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from cute.core.numeric import select
from cute.dialects.ir.vectors import TensorSSA, from_scalars
from cute.tile.backends.cpu import sweeps
from cute.tile.backends.cpu.values import Array, extents, spread, squeezed
from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.editing import InsertionPoint, redefine
from cute.tile.ir.graph import Node
from cute.tile.ir.padding import Axis, AxisGroup, elementwise, tiles_of
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.lowering.positions import by_position
from cute.tile.ops.reindex import reindexed

_OPERANDS = {"a": "tile", "b": "tile"}


@define("tile.concatenate", _OPERANDS, "tile", {"axis": int}, pure=True)
class Concatenate(TileOp):
    """`a` and then `b` along `axis`. infer-layouts makes it a `tile.splice` of two views."""

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        return *elementwise(tiles_of(node), but=node["axis"]), [Axis(node.result, node["axis"])]

    def forward(self, node: Node, layout: RegisterLayout) -> RegisterLayout | None:
        times, rest = divmod(node.result.shape[axis := node["axis"]], layout.shape[axis])
        return None if rest else layout.repeated(axis, times)

    def backward(self, node: Node, layout: RegisterLayout) -> RegisterLayout | None:
        return layout.cut(node["a"].shape) if node["a"].shape == node["b"].shape else None

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        at, axis = InsertionPoint.before(node), node["axis"]
        extent, position = node.result.shape[axis], node["a"].shape[axis]
        a = reindexed(at, node["a"], axis, extent)
        b = reindexed(at, node["b"], axis, extent, shift=-position)
        redefine(node, "tile.splice", a=a, b=b, axis=axis, position=position)

    def lower_on_cpu(self, node: Node, cpu: Any) -> Array:
        shape, axis = node.result.shape, node["axis"]
        least = squeezed(list(map(min, node["a"].shape, node["b"].shape)), shape)
        dense = max((at for at, extent in enumerate(least) if extent > 1), default=None)
        whole: Array = cpu.space.array(node.result.dtype, extents(shape), dense)
        strides = spread(whole.strides, shape)
        for var, position in ((node["a"], 0), (node["b"], node["a"].shape[axis])):
            start = whole.start + position * strides[axis]
            part = replace(whole, start=start, strides=squeezed(strides, var.shape))
            sweeps.assign(cpu.space, part, cpu.view(var), extents(var.shape))
        return whole


@define("tile.splice", _OPERANDS, "tile", {"axis": int, "position": int}, pure=True)
class Splice(TileOp):
    """The elements of `a` before `position` along `axis`, and those of `b` from there on."""

    overlaps_mma = True

    def lower(self, node: Node, gpu: Any) -> TensorSSA:
        layout = node.result.layout
        is_first = by_position(layout, node["axis"], gpu.thread, lambda x: x < node["position"])
        a, b = (gpu.read(each, layout).scalars() for each in node.operands)
        return from_scalars(list(map(select, is_first, a, b)), layout.size)
