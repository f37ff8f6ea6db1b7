"""Barriers, fences, and the waits for the queues of asynchronous ops."""

from __future__ import annotations

from typing import Any

from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.graph import Node
from cute.tile.lowering.helpers import when
from cute.tile.lowering.launch import outputs_alias


@define("tile.barrier", decisions={"if_aliased": bool})
class Barrier(TileOp):
    """The threads of this role wait for each other; with `if_aliased`, only if outputs overlap."""

    has_other_effects = True

    def lower(self, node: Node, gpu: Any) -> None:
        with when(outputs_alias(gpu) if node.get("if_aliased") else True):
            gpu.barrier()


@define("tile.mbarrier", {"memory": "tile"}, "state")
class Mbarrier(TileOp):
    """Initialize an mbarrier in `memory`, for one arrival in each phase."""


@define("tile.mbarrier_wait", {"mbarrier": "state"})
class MbarrierWait(TileOp):
    """Wait for an mbarrier's next phase."""

    has_other_effects = overlaps_mma = True


@define("tile.async_commit")
class AsyncCommit(TileOp):
    """Close a group of the copy queue."""

    has_other_effects = True


@define(
    "tile.async_wait", None, None, {"queue": str, "pending": int}, decisions={"after_work": bool}
)
class AsyncWait(TileOp):
    """Wait until at most `pending` groups of the `queue` are in flight.

    `after_work` says that the ops before it are to run beside those groups, so it must stay put.
    """

    has_other_effects = overlaps_mma = True


@define("tile.proxy_fence")
class ProxyFence(TileOp):
    """Order this thread's accesses to shared memory before those of asynchronous engines."""

    has_other_effects = True


@define("tile.store_fence", decisions={"if_aliased": bool})
class StoreFence(TileOp):
    """Order the block's global writes so far, by threads or by TMA, before later ones of either."""

    has_other_effects = True


@define("tile.store_wait")
class StoreWait(TileOp):
    """Wait until this thread's staged stores have read their buffers."""

    has_other_effects = True
