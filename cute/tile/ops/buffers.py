"""Buffers in shared memory."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Int32
from cute.core.tensor import AddressSpace, PointerType
from cute.dialects.ir.builder import current
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.types import text_of
from cute.tile.backends.cpu.values import extents
from cute.tile.ir.definition import ReadsInCurrentLayout, TileOp, define
from cute.tile.ir.graph import Node
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.lowering import shared_memory
from cute.tile.lowering.shared_memory import SharedArray

_MOST_ALIGNMENT = 1024


@define("tile.alloc_shared", result="tile")
class AllocShared(TileOp):
    """A user's array in shared memory. assign-memory makes it a `tile.alloc`."""

    def lower_on_cpu(self, node: Node, cpu: Any) -> Any:
        return cpu.space.array(node.result.dtype, extents(node.result.shape))


@define(
    "tile.alloc",
    result="tile",
    decisions={"use": str, "mutable": bool, "permanent": bool, "depths": tuple, "offset": int},
)
class Alloc(TileOp):
    """A buffer, at the byte `offset` of shared memory that allocate-memory chooses.

    `use` says what one is for that the user did not ask for. A `mutable` one may be written more
    than once, and no other buffer shares the bytes of a `permanent` one after it is made. With
    `depths`, allocate-memory multiplies its stages by the first of them that fits.
    """

    def lower(self, node: Node, gpu: Any) -> SharedArray:
        """The CPU's checker keeps accesses inside the buffer, and quotes this line for it."""
        var, start = node.result, node["offset"]
        alignment = min(start & -start or _MOST_ALIGNMENT, _MOST_ALIGNMENT)
        kind = PointerType(var.dtype, AddressSpace.smem, alignment)
        count = var.kind.bytes // var.layout.item
        array = current().emit("cute.alloc_smem", text_of(kind), start=start, count=count)
        return SharedArray(var.layout, var.dtype, Pointer(array, kind).toint())


@define("tile.subview", {"buffer": "tile", "index": "i32"}, "tile", pure=True)
class Subview(TileOp):
    """One stage of a buffer."""

    overlaps_mma = True

    def lower(self, node: Node, gpu: Any) -> Any:
        is_whole, array = node["buffer"].kind.stages == 1, gpu[node["buffer"]]
        return array if is_whole else array.stage(gpu.number(node["index"], Int32))


@define("tile.buffer_store", {"x": "tile", "dst": "tile"}, decisions={"layout": RegisterLayout})
class BufferStore(ReadsInCurrentLayout):
    """Fill a buffer from the threads' registers."""

    writes = ("dst",)
    overlaps_mma = True

    def lower(self, node: Node, gpu: Any) -> None:
        values = gpu.read(node["x"], node["layout"])
        shared_memory.write(gpu[node["dst"]], node["layout"], gpu.thread, (True, values))
