"""Loads, stores and atomics on a region of a tensor or of a user's shared tile."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from cute.dialects.ir.builder import current
from cute.dialects.ir.control import only_if
from cute.dialects.ir.definitions import OPS
from cute.dialects.ir.vectors import TensorSSA
from cute.tile.analysis.regions import ATTRIBUTES, OPERANDS, PADDING, MemoryRegion
from cute.tile.backends.cpu import memory as cpu_memory
from cute.tile.ir.definition import Anchor, Priority, TileOp, define
from cute.tile.ir.editing import InsertionPoint, replace_uses
from cute.tile.ir.graph import Node
from cute.tile.ir.padding import AxisGroup, Padding, elementwise, tiles_of
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.ir.types import registers
from cute.tile.lowering import global_memory, shared_memory
from cute.tile.lowering.global_memory import ThreadAccesses
from cute.tile.lowering.helpers import picker, when

_WITH_HINT = {**ATTRIBUTES, "evict_first": bool}


class RegionAccess(TileOp):
    """An op that names a `MemoryRegion`. It records its `vector_size` with its layout."""

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        return elementwise([each for each in tiles_of(node) if each is not node["memory"]])

    def apply_padding(self, node: Node, padding: Padding) -> None:
        node.named["extents"] = padding.true_shape(MemoryRegion(node).tile)

    def anchors(self, node: Node) -> Iterator[Anchor]:
        region = MemoryRegion(node)
        for var in dict.fromkeys([region.tile, *node.results]):
            yield Anchor(Priority.COALESCED, var, region.coalesced())

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        node.named["vector_size"] = MemoryRegion(node).vector_size


def follow_by_conversion(node: Node, layout: RegisterLayout, method: str | None = None) -> None:
    """Make the users of an op's result read a copy of it in `layout`."""
    kind = registers(node.result.dtype, layout)
    copy = InsertionPoint.after(node).add("tile.convert_layout", kind, x=node.result, method=method)
    replace_uses(node.result, copy.result)


@define(
    "tile.load",
    {**OPERANDS, "fill": "any?", "window": "coord?", "rows": "i32?"},
    "tile",
    _WITH_HINT,
    decisions={**PADDING, "stays": bool, "most_stages": int},
)
class Load(RegionAccess):
    """Read a tile, with `fill` for what is outside or masked.

    A `window` says that its indices are those of `tile.im2col`, which an engine may not need. It
    has the first pixel, and then the geometry of each spatial axis from the last. With `rows`,
    all but that many of the first rows may hold anything.
    """

    reads = ("memory",)
    overlaps_mma = True

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        super().assign_layouts(node, layouts)
        wanted = node.result.layout
        loaded = wanted if node.get("stays") else MemoryRegion(node).layout_to_access(wanted)
        if loaded != wanted:
            node.result.set_kind(registers(node.result.dtype, loaded))
            follow_by_conversion(node, wanted)

    def lower(self, node: Node, gpu: Any) -> TensorSSA:
        return global_memory.load(gpu, MemoryRegion(node), node.result.layout)

    def lower_on_cpu(self, node: Node, cpu: Any) -> Any:
        return cpu_memory.load(cpu, node)


@define(
    "tile.async_copy",
    {
        **OPERANDS,
        "fill": "any?",
        "dst": "tile",
        "state": "state?",
        "descriptor": "state?",
        "window": "coord?",
        "rows": "i32?",
    },
    attributes=_WITH_HINT,
    decisions={
        **PADDING,
        "engine": str,
        "role": str,
        "pipeline": int,
        "multicast": tuple,
        "stage": int,
        "stays": bool,
        "most_stages": int,
        "prefetch": bool,
    },
)
class AsyncCopy(RegionAccess):
    """Start to load a tile into the buffer `dst`, by `engine`.

    With a pipeline's `state`, it completes at that pipeline's barrier, and the blocks along the
    `multicast` axes of the cluster each load a part for all. Otherwise it joins the copy queue.
    """

    reads, writes = ("memory",), ("dst",)

    def operand_layout(self, node: Node, name: str) -> RegisterLayout:
        return MemoryRegion(node).coalesced()

    def lower(self, node: Node, gpu: Any) -> None:
        """Without a copy engine, it goes through the threads' registers."""
        layout = (region := MemoryRegion(node)).coalesced()
        values = global_memory.load(gpu, region, layout)
        shared_memory.write(gpu[node["dst"]], layout, gpu.thread, (True, values))


@define(
    "tile.store",
    {**OPERANDS, "x": "tile"},
    attributes=_WITH_HINT,
    decisions={**PADDING, "layout": RegisterLayout},
)
class Store(RegionAccess):
    """Write a tile, but for what is outside or masked."""

    writes = ("memory",)

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        super().assign_layouts(node, layouts)
        node.named["layout"] = layouts.current(node["x"])

    def lower(self, node: Node, gpu: Any) -> None:
        region, layout = MemoryRegion(node), node["layout"]
        tile = gpu.read(node["x"], layout)
        if region.is_whole:
            shared_memory.write(gpu[region.memory], layout, gpu.thread, (True, tile))
            return
        pick, accesses = picker(tile), ThreadAccesses(gpu, region, layout, region.vector_size)
        with when(layout.is_first(gpu.thread)):
            for values, target, predicate in accesses:
                with when(predicate):
                    target.store(pick(values))

    def lower_on_cpu(self, node: Node, cpu: Any) -> None:
        cpu_memory.store(cpu, node)


@define(
    "tile.staged_store",
    {**OPERANDS, "x": "tile", "staging": "tile", "descriptor": "state?", "deferred": "state?"},
    attributes={**_WITH_HINT, "engine": str, "layout": RegisterLayout},
    decisions={**PADDING, "function": str},
)
class StagedStore(RegionAccess):
    """A store that each warp writes to its own part of `staging`, from where `engine` sends it.

    With a `function`, it is a reduction: each element is atomically combined with memory.
    """

    writes = ("memory", "staging")
    overlaps_mma = True

    def write_kind(self, node: Node, name: str) -> str:
        return "private" if name == "staging" else str(node.get("function", "write"))


class UniformWrite(TileOp):
    """Stands for `thread_op`, with the same operands, where all threads would run that alike."""

    thread_op: str

    def lower(self, node: Node, gpu: Any) -> None:
        operands = {name: node[name] and gpu[node[name]] for name in OPS[node.name].operands}
        with only_if(gpu.thread == 0):
            current().emit(self.thread_op, **operands)


@define("tile.store_scalar", OPS["cute.store"].operands)
class StoreScalar(UniformWrite):
    """A `cute.store` that all threads would make alike. The block makes it once."""

    thread_op, writes = "cute.store", ("pointer",)


@define("tile.store_vector", OPS["cute.store_vector"].operands)
class StoreVector(UniformWrite):
    """A `cute.store_vector` that all threads would make alike. The block makes it once."""

    thread_op, writes = "cute.store_vector", ("tensor",)


@define("tile.copy_vector", OPS["cute.copy"].operands | {"atom": "any"})
class CopyVector(UniformWrite):
    """A `cute.copy` that all threads would make alike. The block makes it once."""

    thread_op, reads, writes = "cute.copy", ("src",), ("dst",)


@define("tile.require_disjoint", {"read": "tensor", "written": "tensor"})
class RequireDisjoint(TileOp):
    """The host refuses a call in which these two arguments overlap."""

    has_other_effects = True

    def lower(self, node: Node, gpu: Any) -> None:
        """The check is part of the launch."""
