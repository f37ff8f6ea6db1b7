"""The ops that only TMA needs. The NVIDIA back end creates and lowers them."""

from __future__ import annotations

from cute.tile.ir.definition import TileOp, define


@define(
    "tile.tensor_map",
    {"tensor": "tensor", "rows": "i32?"},
    "state",
    {"order": tuple, "box": tuple, "row_bytes": int},
    decisions={"limits": tuple, "bounded": tuple, "corners": tuple, "blocks": int},
    pure=True,
)
class TensorMap(TileOp):
    """A TMA descriptor of a tensor with its modes in `order`. The host encodes it.

    If it has `limits`, each that is not 0 cuts that mode of the tensor short.

    Each of the `bounded` modes adds two more after the tensor's own, so that a copy can choose
    where that mode ends. With `corners` it is for im2col, as a `TensorMapType` is.

    With `rows`, the box is just high enough for `blocks` of them to cover that many.
    """


@define("tile.clear_if_empty", {"dst": "tile", "descriptor": "state"})
class ClearIfEmpty(TileOp):
    """Fill `dst` with zeros if the described tensor has no elements, as TMA then loads nothing."""

    has_other_effects = True


@define("tile.deferred_store", None, "state", {"first_box": int, "words": int, "modes": int})
class DeferredStore(TileOp):
    """`words` registers, in which a staged store leaves its boxes from `first_box` on."""


@define("tile.send_deferred", {"deferred": "state"}, attributes={"all": bool})
class SendDeferred(TileOp):
    """Send one of the boxes that a deferred store has left, or all of them."""

    has_other_effects = True
