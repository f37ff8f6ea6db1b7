"""`all_gather`: each block of a cluster sends its tile into the shared memory of all of them."""

from __future__ import annotations

from cute.tile.ir.definition import ReadsInCurrentLayout, TileOp, define
from cute.tile.ir.register_layout import RegisterLayout


@define("tile.all_gather", {"x": "tile"}, "tile", decisions={"layout": RegisterLayout})
class AllGather(ReadsInCurrentLayout):
    """The tile of each block of the cluster."""

    result_is_buffer = True


@define(
    "tile.cluster_send",
    {"x": "tile", "dst": "tile", "mbarrier": "state"},
    attributes={"layout": RegisterLayout, "sync": str},
)
class ClusterSend(TileOp):
    """Send `x` to this block's place in `dst`, in every block of the cluster.

    `sync` is what it does first at the cluster's barrier: "none", "wait", or "arrive_and_wait".
    """

    has_other_effects = True
