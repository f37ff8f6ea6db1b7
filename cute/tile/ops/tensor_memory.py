"""The ops that only tensor memory needs. The Blackwell back end creates and lowers them."""

from __future__ import annotations

from cute.tile.ir.definition import TileOp, define


@define("tile.alloc_tensor_memory", {"slot": "tile"}, "i32", {"columns": int, "cta_group": int})
class AllocTensorMemory(TileOp):
    """Take `columns` of tensor memory for the block. All threads get its address through `slot`."""


@define("tile.free_tensor_memory", {"base": "i32"})
class FreeTensorMemory(TileOp):
    """Give the block's tensor memory back, once all its users have finished."""

    has_other_effects = True
