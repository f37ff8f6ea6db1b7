"""The ops that only tensor memory needs. The Blackwell back end creates and lowers them."""

from __future__ import annotations

from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.graph import Node
from cute.tile.ir.register_layout import RegisterLayout


@define("tile.alloc_tensor_memory", {"slot": "tile"}, "i32", {"columns": int, "cta_group": int})
class AllocTensorMemory(TileOp):
    """Take `columns` of tensor memory for the block. All threads get its address through `slot`."""


@define("tile.free_tensor_memory", {"base": "i32"})
class FreeTensorMemory(TileOp):
    """Give the block's tensor memory back, once all its users have finished."""

    has_other_effects = True


@define("tile.store_scales", {"x": "tile", "dst": "tile"}, attributes={"layout": RegisterLayout})
class StoreScales(TileOp):
    """One warp fills a buffer with scale factors, in the order that `tile.copy_scales` reads."""

    writes = ("dst",)

    def operand_layout(self, node: Node, name: str) -> RegisterLayout:
        layout: RegisterLayout = node["layout"]
        return layout


@define("tile.copy_scales", {"x": "tile", "fragment": "tile"}, decisions={"cta_group": int})
class CopyScales(TileOp):
    """Start to copy a buffer of scale factors to a fragment, in order with this warp's MMAs."""

    writes = ("fragment",)
