"""What each op reads and writes, and which waits complete the asynchronous ones."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from cute.dialects.ir.types import TensorType
from cute.dialects.lowering.driver import named_arguments
from cute.tile.analysis import views
from cute.tile.analysis.mma_tiling import tiling_of
from cute.tile.ir.editing import InsertionPoint
from cute.tile.ir.graph import Kernel, Node, Var
from cute.tile.ir.types import BufferType, FragmentType

MMA_QUEUE, COPY_QUEUE = "mma", "copy"
"""Asynchronous ops complete in the order of their queue, which a `tile.async_wait` names."""

_MEMORY_TYPES = ('"gmem"', '"smem"', '"generic"', "matrix_desc", "tensor_map", '"tma_store')


class ByteRange(NamedTuple):
    start: int
    end: int

    def overlaps(self, other: ByteRange) -> bool:
        return self.start < other.end and other.start < self.end


class Effect(NamedTuple):
    """An access through a value. `kind` is "read", or the op's `write_kind`."""

    node: Node
    through: Var
    kind: str

    @property
    def writes(self) -> bool:
        return self.kind != "read"

    @property
    def is_shared(self) -> bool:
        """Whether it is to shared memory that thread-level code allocated."""
        return '"smem"' in self.through.type or "matrix_desc" in self.through.type

    @property
    def argument(self) -> Var | None:
        """The kernel's tensor that it goes through a view of, if that is known."""
        var = self.through
        while var.node.block and var.node.is_pure and var.node.operands:
            if var.node.name == "cute.int_to_ptr":  # Any argument may have gone into the address.
                return None
            var = var.node.operands[0]
        return var if not var.node.block and isinstance(var.kind, TensorType) else None


def effects_of(node: Node) -> list[Effect]:
    """An op's accesses through tensors, pointers and descriptors, apart from those to registers."""
    if node.is_tile_op:
        definition = node.definition
        named = ((name, node[name]) for name in (*definition.reads, *definition.writes))
        return [_effect(node, name, var) for name, var in named if var and not var.is_tile]
    if node.blocks or node.carries or (node.is_pure and node.name != "cute.ptr_to_int"):
        return []
    read = node.operands if node.name in ("cute.load", "cute.load_vector", "cute.gemm") else []
    if node.name == "cute.copy":
        read = [named_arguments(node.op, node.operands)["src"]]
    reached = (var for var in node.operands if any(x in var.type for x in _MEMORY_TYPES))
    return [Effect(node, var, "read" if var in read else "write") for var in reached]


def _effect(node: Node, name: str, through: Var) -> Effect:
    definition = node.definition
    kind = definition.write_kind(node, name) if name in definition.writes else "read"
    return Effect(node, through, kind)


def has_effects(node: Node) -> bool:
    """Whether it must run even if nothing uses its results. For loops and branches, False."""
    if node.is_tile_op:
        return bool(node.definition.writes or node.definition.has_other_effects)
    assert node.block
    is_control_flow = node.blocks or node is node.block.nodes[-1]
    return not (is_control_flow or node.is_pure or node.name in ("cute.load", "cute.load_vector"))


def global_writes(node: Node) -> list[Effect]:
    return [each for each in effects_of(node) if each.writes and not each.is_shared]


def after_last_global_write(node: Node) -> InsertionPoint:
    """The earliest place before `node`, in its block, that follows all earlier global writes.

    LLVM sinks arithmetic towards the store that uses it, but cannot sink loads past a barrier. So
    a barrier right before a store could keep every loaded value in a register.
    """
    assert node.block
    earlier = reversed(node.block.nodes[: node.block.nodes.index(node)])
    last = next((x for x in earlier if any(map(global_writes, (x, *x.walk())))), None)
    return InsertionPoint.after(last, node) if last else InsertionPoint.before(node)


def buffer_effects(node: Node, kind: type = BufferType) -> list[Effect]:
    """An op's accesses to buffers, or to fragments. Each goes `through` a whole allocation."""
    if not node.is_tile_op or node.name == "tile.subview" or views.is_view(node):
        return []
    pairs = zip(node.operand_names, node.operands, strict=True)
    whole = ((name, views.allocation_of(var)) for name, var in pairs if var.is_tile)
    return [_effect(node, name, var) for name, var in whole if isinstance(var.kind, kind)]


def fragment_effects(node: Node) -> list[Effect]:
    return buffer_effects(node, FragmentType)


def can_overlap_mma(node: Node) -> bool:
    """Whether an asynchronous MMA whose fragments it does not use may be in flight meanwhile."""
    if node.name == "scf.if":
        return all(not x.name.endswith("mma") and can_overlap_mma(x) for x in node.walk())
    if node.name == "tile.mma":
        return tiling_of(node).is_async
    may_overlap = node.definition.overlaps_mma or node.name in ("cute.load", "scf.yield")
    if may_overlap or (node.is_pure and not node.is_tile_op):
        return not any(each.is_shared for each in effects_of(node))
    return False


def completions(kernel: Kernel) -> dict[Node, list[Node]]:
    """For each `tile.async_wait`, the ops that it completes. Each loop is taken to run once."""
    queues: dict[str, list[list[Node]]] = defaultdict(list)
    uncommitted: list[Node] = []
    found = {}
    names = ("tile.async_mma", "tile.async_copy", "tile.async_commit", "tile.async_wait")
    for node in kernel.ops(*names):
        if node.name == "tile.async_mma":
            queues[MMA_QUEUE] += [] if node["state"] else [[node]]
        elif node.name == "tile.async_copy":
            uncommitted += [] if node["state"] else [node]  # Else a pipeline completes it.
        elif node.name == "tile.async_commit":
            queues[COPY_QUEUE].append(uncommitted)
            uncommitted = []
        else:
            queue = queues[node["queue"]]
            count = max(len(queue) - node["pending"], 0)
            found[node] = [each for group in queue[:count] for each in group]
            del queue[:count]
    return found
