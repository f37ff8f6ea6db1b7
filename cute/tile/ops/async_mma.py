"""Asynchronous MMAs, and the fragments that they work on."""

from __future__ import annotations

from typing import Any

from cute.core.tensor import Tensor
from cute.dialects.ir.builder import current
from cute.dialects.ir.types import VectorType, text_of
from cute.dialects.ir.vectors import TensorSSA
from cute.tensor import make_rmem_tensor
from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.graph import Node
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.ops.gemm import EXTRAS

_OPTIONAL = {"accumulate_if": "i1?", "state": "state?", "completion": "state?"}


@define(
    "tile.alloc_fragment",
    {"x": "tile?", "base": "i32?"},
    "tile",
    decisions={"stages": int, "column": int, "holds_scales": bool},
)
class Fragment(TileOp):
    """Mutable storage for an asynchronous MMA, which starts as `x` or else is undefined.

    It is in registers; or in tensor memory, `column` columns from `base`, and can have `stages`.
    """

    overlaps_mma = True

    def lower(self, node: Node, gpu: Any) -> Tensor:
        kind = VectorType(node.result.dtype, node.result.layout.size)
        if node["x"]:
            values = gpu.read(node["x"], node.result.layout)
        else:  # Else LLVM would keep what the registers held in the iteration before.
            values = TensorSSA(current().value("ub.poison", text_of(kind)), kind)
        made = make_rmem_tensor(kind.shape, kind.dtype)
        made.store(values)
        return made


@define("tile.fragment_load", {"fragment": "tile"}, "tile")
class FragmentLoad(TileOp):
    """What a fragment holds now."""

    overlaps_mma = True

    def lower(self, node: Node, gpu: Any) -> Any:
        return gpu[node["fragment"]].load().reshape(node.result.layout.size)


@define("tile.keep_alive", {"fragment": "tile"})
class KeepAlive(TileOp):
    """Do nothing, but make the assembler keep a fragment's values until here."""

    has_other_effects = overlaps_mma = True


@define("tile.fragment_store", {"x": "tile", "fragment": "tile"})
class FragmentStore(TileOp):
    """Replace what a fragment holds."""

    writes = ("fragment",)
    overlaps_mma = True

    def operand_layout(self, node: Node, name: str) -> RegisterLayout:
        layout: RegisterLayout = node["fragment"].layout
        return layout

    def lower(self, node: Node, gpu: Any) -> None:
        gpu[node["fragment"]].store(gpu.read(node["x"], node["fragment"].layout))


@define(
    "tile.async_mma",
    {"a": "tile", "b": "tile", "acc": "tile"} | EXTRAS | _OPTIONAL,
    attributes={"atom": str, "split": tuple, "accumulate": bool},
    decisions={"ping_pong": bool, "delayed_wait": bool}
    | {"stage": int, "cta_group": int, "columns": int},
)
class AsyncMma(TileOp):
    """Start to compute `a @ b` in the fragment `acc`, or with `accumulate` to add it there.

    With `accumulate_if`, it adds only if that holds. With a pipeline's `state`, that pipeline's
    commit covers it. Otherwise it joins the MMA queue, and may report to the mbarrier `completion`.

    With `delayed_wait`, it is waited for one iteration later. With
    `ping_pong`, each warpgroup first waits for the `tile.ping_pong` of the one before it.
    With `columns`, it computes only that many, and leaves the others as they are.
    """

    writes = ("acc",)
    overlaps_mma = True


@define("tile.mma_fence")
class MmaFence(TileOp):
    """Fragments that have been written are ready for asynchronous MMAs from here on."""

    has_other_effects = overlaps_mma = True


@define("tile.ping_pong", attributes={"step": str})
class PingPong(TileOp):
    """With the `step` "next", let the next warpgroup start its MMAs.

    The steps "start" and "finish" open and close the round of warpgroups, once in a kernel.
    """

    has_other_effects = overlaps_mma = True
