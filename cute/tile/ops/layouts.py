"""Ops that fix a tile's register layout, change it, or hand the tile to thread-level code."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cute.dialects.ir.types import VectorType
from cute.dialects.ir.vectors import TensorSSA
from cute.tile.ir.definition import Anchor, Priority, TileOp, define
from cute.tile.ir.graph import Node
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.ir.types import registers

_LAYOUT: dict[str, type] = {"layout": RegisterLayout}


@define("tile.convert_layout", {"x": "tile"}, "tile", decisions={"method": str}, pure=True)
class ConvertLayout(TileOp):
    """The same tile, in the layout of the result's type.

    `method` is "registers", "shuffles" or "shared". For the last, `x` becomes a scratch buffer.
    """

    overlaps_mma = True

    def lower(self, node: Node, gpu: Any) -> Any:
        return gpu.read(node["x"], node.result.layout)


class Pinned(TileOp):
    """An op whose tiles have the user's own `layout`."""

    def anchors(self, node: Node) -> Iterator[Anchor]:
        if node.result.is_tile:
            yield Anchor(Priority.PINNED, node.result, node["layout"])
        if x := node.get("x"):
            yield Anchor(Priority.PINNED_INPUT, x, node["layout"])

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        if node.result.is_tile:
            node.result.set_kind(registers(node.result.dtype, node["layout"]))


@define("tile.pin", {"x": "tile"}, "tile", _LAYOUT, pure=True)
class Pin(Pinned):
    """The same tile, in a given thread-value layout."""

    overlaps_mma = True

    def lower(self, node: Node, gpu: Any) -> Any:
        return gpu.read(node["x"], node["layout"])

    def lower_on_cpu(self, node: Node, cpu: Any) -> Any:
        return cpu.view(node["x"])


@define("tile.to_threads", {"x": "tile"}, "vector", _LAYOUT, pure=True)
class ToThreads(Pinned):
    """This thread's values of a tile."""

    def lower(self, node: Node, gpu: Any) -> Any:
        return gpu.read(node["x"], node["layout"]).value


@define("tile.from_threads", {"values": "vector"}, "tile", _LAYOUT, pure=True)
class FromThreads(Pinned):
    """The tile of each thread's values."""

    def lower(self, node: Node, gpu: Any) -> TensorSSA:
        return TensorSSA(gpu[node["values"]], VectorType(node.result.dtype, node["layout"].size))
