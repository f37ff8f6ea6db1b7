"""Printing a tile."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from cute.core.layout import Layout
from cute.core.tensor import Tensor
from cute.dialects.ir.control import only_if
from cute.dialects.ir.printing import printf
from cute.frontend.printing import print_elements
from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.editing import InsertionPoint, update
from cute.tile.ir.graph import Node
from cute.tile.ir.padding import AxisGroup
from cute.tile.ir.shared_layout import SharedLayout


@define("tile.print", {"x": "tile"}, attributes={"label": str})
class Print(TileOp):
    """Print a tile, once for each block."""

    has_other_effects = True

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        return ()

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        """One thread prints it, from a copy in shared memory."""
        x = node["x"]
        rows = SharedLayout.row_major(x.shape, x.dtype.memory_bits // 8)
        copy = InsertionPoint.before(node).to_buffer(x, rows, layouts.current(x), use="print")
        update(node, x=copy)

    def lower(self, node: Node, gpu: Any) -> None:
        x, heading = node["x"], f"{node['label']}: " if node["label"] else ""
        with only_if(gpu.thread == 0):
            start = gpu[x].pointer(0, x.layout.item)
            printf("{}{}", heading, x.kind if x.shape else start.read())
            if x.shape:
                shape = x.shape if len(x.shape) > 1 else (1, *x.shape)
                print_elements(Tensor(start, Layout(shape, Layout(shape[::-1]).stride[::-1])))
