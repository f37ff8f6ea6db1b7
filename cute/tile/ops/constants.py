"""Tiles that are made from scalars, and the scalar in a tile of one element."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from cute.core.numeric import Int32
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.vectors import TensorSSA, from_scalars
from cute.tile.backends.cpu.values import Ramp, Splat, extents
from cute.tile.ir.definition import ReadsInCurrentLayout, TileOp, define
from cute.tile.ir.graph import Node
from cute.tile.ir.padding import AxisGroup, elementwise
from cute.tile.ir.register_layout import CoordinateMap, RegisterLayout


@define("tile.full", {"scalar": "any"}, "tile", pure=True)
class Full(TileOp):
    """A scalar in every element."""

    overlaps_mma = True

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        return elementwise(node.results)

    def is_cheap(self, node: Node) -> bool:
        return True

    def rematerialize(self, node: Node, gpu: Any, layout: RegisterLayout, at: CoordinateMap) -> Any:
        return gpu.number(node["scalar"], node.result.dtype)

    def lower_on_cpu(self, node: Node, cpu: Any) -> Splat:
        return Splat(cpu.number(node["scalar"], node.result.dtype))


@define("tile.iota", result="tile", pure=True)
class Iota(TileOp):
    """0, 1, 2, ..."""

    overlaps_mma = True

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        return elementwise(node.results)

    def is_cheap(self, node: Node) -> bool:
        return True

    def rematerialize(
        self, node: Node, gpu: Any, layout: RegisterLayout, at: CoordinateMap
    ) -> TensorSSA:
        """Most of a thread's values differ from an earlier one by a constant."""
        table = layout.table(lambda thread, value: at(layout(thread, value))[0])
        bases: dict[bytes, Any] = {np.zeros_like(table[:, 0]).tobytes(): Int32(0)}

        def element(value: int) -> Any:
            first = int(table[0, value])
            if (pattern := (table[:, value] - first).tobytes()) not in bases:
                bases[pattern] = Int32(at(layout(gpu.thread, value))[0]) - first
            return bases[pattern] + first

        return from_scalars(list(map(element, range(layout.size))), layout.size)

    def lower_on_cpu(self, node: Node, cpu: Any) -> Ramp:
        return Ramp(Int32, 0, (1,) * len(extents(node.result.shape)))


@define("tile.item", {"x": "tile"}, "any", decisions={"layout": RegisterLayout}, pure=True)
class Item(ReadsInCurrentLayout):
    """The only element, as a scalar."""

    overlaps_mma = True

    def lower(self, node: Node, gpu: Any) -> Any:
        return value_of(gpu.read(node["x"], node["layout"])[0], node["x"].dtype)

    def lower_on_cpu(self, node: Node, cpu: Any) -> Any:
        return value_of(cpu.view(node["x"]).value, node["x"].dtype)
