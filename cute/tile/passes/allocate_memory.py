"""The allocate-memory pass: first fit, in program order, by the buffers' live ranges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from math import inf

from cute.core.tuples import round_up
from cute.dialects.ir.builder import current
from cute.errors import ArchitectureError
from cute.tile.analysis import views
from cute.tile.analysis.effects import ByteRange, Effect, buffer_effects, completions
from cute.tile.analysis.roles import LOAD
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import arguments_of, erase, redefine, update
from cute.tile.ir.graph import Kernel, Node, Var
from cute.tile.ir.shared_layout import SharedLayout
from cute.tile.ir.types import buffer
from cute.tile.lowering.launch import blocks_per_multiprocessor

_DOUBLE_BUFFERED = 2


def allocate_memory(kernel: Kernel, backend: TileBackend) -> None:
    """Give each buffer an offset in shared memory. Those that are never live together share it."""
    memory, ends = (
        _SharedMemory(kernel.attribute("cute.shared_bytes")),
        live_ends(kernel, buffer_effects),
    )
    for pipeline in kernel.ops("tile.make_pipeline"):
        if pipeline.named.pop("may_double", False):
            _double_if_free(pipeline, ends)
    dropped, staging = list[tuple[Node, Var | None]](), dict[object, Var]()
    for node in kernel.ops("tile.alloc"):
        memory.free_before(node.position)
        if depths := node.get("depths"):
            boxes = node.result.users[0].block, node.result.users[0].role, node.result.kind, depths
            if not _choose_depth(node, memory):
                dropped.append((node, staging.get(boxes)))
                continue
            staging[boxes] = node.result
        memory.take(node, inf if node.get("permanent") else ends[node.result])
    for node, other in dropped:
        _drop_staging(node, other)
    kernel.named["shared_bytes"] = memory.peak


def _drop_staging(node: Node, other: Var | None) -> None:
    """A store with no room for a buffer shares that of an `other` one with the same boxes.

    If there is none, the threads make the store themselves.
    """
    (store,) = node.result.users
    if other:
        update(store, staging=other)
    else:
        own = ("staging", "descriptor", "deferred", "engine")
        redefine(
            store, "tile.store", **{k: x for k, x in arguments_of(store).items() if k not in own}
        )
    erase(node)


def _double_if_free(pipeline: Node, ends: dict[Var, float]) -> None:
    """With one stage, an outer loop's load stalls the producer until the iteration before ends.

    A second stage must not cost the multiprocessor a block.
    """
    kernel = pipeline.kernel
    indices = (
        x.result
        for state in pipeline.result.users
        for y in state.results
        for x in y.users
        if x.results
    )
    stages = (each for index in indices for each in views.stage_views(index))
    kinds = {x: x.kind for x in map(views.allocation_of, stages)}
    barriers = pipeline["barriers"]
    kinds[barriers] = barriers.kind
    before = _resident_blocks(kernel, ends)
    for var, kind in kinds.items():
        layout = SharedLayout.row_major((4,), kind.layout.item) if var is barriers else kind.layout
        var.set_kind(buffer(kind.dtype, layout, 1 if var is barriers else _DOUBLE_BUFFERED))
    if before and _resident_blocks(kernel, ends) == before:
        pipeline.named["stages"] = _DOUBLE_BUFFERED
    else:
        for var, kind in kinds.items():
            var.set_kind(kind)


def _resident_blocks(kernel: Kernel, ends: dict[Var, float]) -> int:
    """How many fit in a multiprocessor with the buffers as they are now."""
    memory = _SharedMemory(kernel.attribute("cute.shared_bytes"))
    for node in kernel.ops("tile.alloc"):
        memory.free_before(node.position)
        if memory.place(node).end > memory.capacity:
            return 0
        memory.take(node, inf if node.get("permanent") else ends[node.result])
    return blocks_per_multiprocessor(kernel, memory.peak)


def _end_of(node: Node) -> int:
    return _end_of(node.blocks[-1].nodes[-1]) if node.blocks else node.position


def live_ends(kernel: Kernel, effects: Callable[[Node], list[Effect]]) -> dict[Var, float]:
    """The position of the last op that may use each allocation that `effects` names."""
    waits = {op: wait for wait, ops in completions(kernel).items() for op in ops}
    ends, main, filled = defaultdict[Var, float](int), kernel.main_block, list[Var]()
    for node in kernel.ops():
        for var in (each.through for each in effects(node)):
            if node.name == "tile.async_copy" and node.role == LOAD:
                filled.append(var)  # It fills a pipeline's stage before the consumers read that.
                continue
            is_concurrent = kernel.body is not main and not node.ancestor_in(main)
            home = var.block if var.node.ancestor_in(main) else main
            last = waits.get(node, node).ancestor_in(home)
            ends[var] = max(ends[var], inf if is_concurrent or not last else _end_of(last))
    ends |= {var: inf for var in filled if var not in ends}  # Its readers were dead code.
    return ends


def _choose_depth(node: Node, memory: _SharedMemory) -> bool:
    """More than double buffering must not cost the multiprocessor a second block."""
    var, kind = node.result, node.result.kind
    is_alone = 2 * memory.peak > memory.capacity
    for depth in node.named.pop("depths"):
        var.set_kind(buffer(kind.dtype, kind.layout, kind.stages * depth))
        if (is_alone or depth <= _DOUBLE_BUFFERED) and memory.place(node).end <= memory.capacity:
            return True
    return False


def _purpose(node: Node) -> str:
    var, use = node.result, node.get("use")
    tile = next((user["x"] for user in var.users if user.get("x") not in (None, var)), var)
    return {
        "address": "the address of tensor memory",
        "barriers": "a pipeline's barriers",
        "scales": "the MMA's copy of its scale factors",
        "conversion": f"{tile}, as it moves between warps",
        "print": f"{tile}, to print it",
        "store": f"storing {tile}",
    }.get(use, f"{var.kind.stages} stages of {var}" if var.kind.stages > 1 else str(var))


class _SharedMemory:
    """The first `reserved` bytes belong to thread-level code."""

    def __init__(self, reserved: int) -> None:
        self.peak, self.capacity, self._reserved = (
            reserved,
            current().target.shared.capacity,
            reserved,
        )
        self._live: dict[Node, tuple[ByteRange, float]] = {}

    def free_before(self, position: int) -> None:
        self._live = {node: each for node, each in self._live.items() if each[1] >= position}

    def place(self, node: Node) -> ByteRange:
        """The lowest free range. In a loop, a permanent buffer must also avoid the earlier ones."""
        taken, kind = [each for each, _ in self._live.values()], node.result.kind
        ends = sorted({self._reserved, *(each.end for each in taken)})
        ends = [self.peak] if node.get("permanent") and node.is_in_loop else ends
        starts = (round_up(end, kind.layout.alignment) for end in ends)
        ranges = (ByteRange(start, start + kind.bytes) for start in starts)
        return next(each for each in ranges if not any(map(each.overlaps, taken)))

    def take(self, node: Node, until: float) -> None:
        if (found := self.place(node)).end > self.capacity:
            node.set_location()
            held = [(self._reserved, "what SmemAllocator gave")] * bool(self._reserved)
            held += [(x.result.kind.bytes, _purpose(x)) for x in self._live]
            raise ArchitectureError(
                f"shared memory has no room for the {node.result.kind.bytes:,} bytes of "
                f"{_purpose(node)}\nA block on {current().target.name} can have {self.capacity:,}."
                + "".join(f"\n{size:,} hold {purpose}." for size, purpose in held),
                fix="use smaller tiles or fewer stages.",
            )
        node.named["offset"], self._live[node] = found.start, (found, until)
        self.peak = max(self.peak, found.end)
