"""The specialize-warps pass.

Each role that ops name gets warps of its own. Its program is those ops and their backward slice,
which finds their addresses and conditions. The block's own threads keep everything else. A buffer
that one role fills for others becomes a pipeline, and each reader waits for its stage where it
first uses it. Every role keeps the order of the sequential program, so they cannot deadlock.
"""

from __future__ import annotations

from collections import defaultdict
from math import prod

from cute.core.numeric import Int64
from cute.dialects.ir.builder import current
from cute.tile.analysis import views
from cute.tile.analysis.effects import has_effects
from cute.tile.analysis.roles import (
    COMPUTE,
    EVERY_ROLE,
    LOAD,
    crosses_roles,
    readers_by_role,
    role_of,
    user_roles,
)
from cute.tile.analysis.slices import backward_slice, program_of, stages_of
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint, Slice, keep_only, update
from cute.tile.ir.graph import LOOPS, Kernel, Node, Var, position_of
from cute.tile.ir.shared_layout import SharedLayout
from cute.tile.ir.types import PIPELINE, STATE, buffer

_LAST_BARRIER = 15
"""The user's roles take named barriers from here down. Ping-pong takes them from 1 up."""


def make_pipeline(at: InsertionPoint, stages: int, blocks: int, warps: int) -> Var:
    """One whose stages are released by that many `warps`, in each of that many `blocks`."""
    kind = buffer(Int64, SharedLayout.row_major((2 * stages,), 8))
    barriers = at.add("tile.alloc", kind, use="barriers", permanent=True).result
    given = {"stages": stages, "blocks": blocks, "releases": warps * blocks}
    return at.add("tile.make_pipeline", PIPELINE, barriers=barriers, **given).result


def _warps_of(kernel: Kernel) -> dict[str, int]:
    own = {name: each.warps for name, each in user_roles(kernel).items()}
    return {COMPUTE: kernel.threads // current().target.warp_size, **own, LOAD: 1}


class _Transfer:
    """The ops that fill one stage together, and for each role the ops that read the stage."""

    def __init__(self, writers: list[Node]) -> None:
        self.writers, self.role = writers, role_of(writers[0])
        self.tiles = [each["dst"] for each in writers]
        self.readers = [readers_by_role(each) for each in self.tiles]
        self.spans = {role: self._span(role) for each in self.readers for role in each}
        requests = user_roles(writers[0].kernel).values()
        asked = (each.stages for each in requests if each.name in (self.role, *self.spans))
        self.stages = stages_of(writers[0]) if self.role == LOAD else max(asked)
        self.is_multicast = any(each.get("multicast") for each in writers)

    def _span(self, role: str) -> tuple[Node, Node]:
        """The first and the last op of the writers' block in which `role` reads the stage."""
        readers = (each for found in self.readers for each in found.get(role, ()))
        tops = [top for each in readers if (top := each.ancestor_in(self.tiles[0].block))]
        return min(tops, key=position_of), max(tops, key=position_of)

    def is_live_at(self, node: Node) -> bool:
        top, ends = node.ancestor_in(self.tiles[0].block), self.spans.values()
        last = max((each.position for _, each in ends), default=0)
        return top is not None and self.writers[0].position <= top.position <= last

    def can_borrow_from(self, owner: _Transfer) -> bool:
        """Whether it can use the stages of a transfer in an inner loop, before or after that loop.

        An MMA may keep its operands beyond its place in the program, so none may read this one.
        """
        first, block = owner.writers[0], self.tiles[0].block
        loop = first.ancestor_in(block)
        readers = (x for found in self.readers for own in found.values() for x in own)
        return (
            loop is not None
            and loop.name in LOOPS
            and self.role == owner.role
            and [x.kind for x in self.tiles] == [x.kind for x in owner.tiles]
            and self.spans.keys() <= owner.spans.keys()
            and self.is_multicast <= owner.is_multicast
            and all(each.name != "tile.mma" for each in readers)
        )


class _Pipeline:
    """A ring of stages. The first of its `transfers` sets its size, and the others borrow it."""

    def __init__(self, transfers: list[_Transfer], setup: InsertionPoint) -> None:
        self.transfers, owner = transfers, transfers[0]
        self.role, self.is_multicast = owner.role, owner.is_multicast
        self._buffers = [
            InsertionPoint(setup.next, x.node.location)
            .add("tile.alloc", buffer(x.dtype, x.layout, owner.stages))
            .result
            for x in owner.tiles
        ]

    def declare(self, setup: InsertionPoint) -> Var:
        kernel, owner = setup.next.kernel, self.transfers[0]
        blocks, warps = prod(kernel.cluster) if self.is_multicast else 1, _warps_of(kernel)
        self._pipeline = make_pipeline(
            setup, owner.stages, blocks, sum(warps[x] for x in owner.spans)
        )
        if self.role != LOAD:
            self._pipeline.node.named["commits"] = warps[self.role]
        elif (copy := owner.writers[0]).is_in_loop and not any(
            x.get("stages") for x in copy.ancestors()
        ):
            self._pipeline.node.named["may_double"] = True
        return self._pipeline

    def _state(self, start: InsertionPoint, role: str, *, is_producer: bool) -> Var:
        given = {"pipeline": self._pipeline, "is_producer": is_producer, "role": role}
        return start.add("tile.pipeline_state", STATE, **given).result

    def add_producer(self, start: InsertionPoint) -> None:
        state = self._state(start, self.role, is_producer=True)
        for writers in (each.writers for each in self.transfers):
            at = InsertionPoint.before(writers[0])
            index = at.add("tile.pipeline_acquire", "i32", state=state).result
            for writer, whole in zip(writers, self._buffers, strict=True):
                at = InsertionPoint.before(writer)
                stage = at.add("tile.subview", writer["dst"].kind, buffer=whole, index=index).result
                is_copy = writer.name == "tile.async_copy"
                update(writer, dst=stage, state=state if is_copy else None, pipeline=None)
            InsertionPoint.after(writers[-1]).add("tile.pipeline_commit", state=state)
        if self.is_multicast:
            at = InsertionPoint.at_end(start.block, start.block.owner)
            at.add("tile.pipeline_drain", state=state, role=self.role)

    def add_consumers(self, start: InsertionPoint) -> None:
        for role in self.transfers[0].spans:
            state = self._state(start, role, is_producer=False)
            for each in self.transfers:
                self._consume(each, role, state)

    def _consume(self, transfer: _Transfer, role: str, state: Var) -> None:
        """A role releases every stage of the ring, even one that it does not read."""
        first, last = transfer.spans.get(role) or next(iter(transfer.spans.values()))
        at = InsertionPoint(first, first.location, role)
        index = at.add("tile.pipeline_wait", "i32", state=state).result
        for old, whole, readers in zip(
            transfer.tiles, self._buffers, transfer.readers, strict=True
        ):
            at.location = old.node.location
            stage = at.add("tile.subview", old.kind, buffer=whole, index=index).result
            views.redirect_readers(old, stage, readers.get(role, ()))
        (at := InsertionPoint.after(last)).role = role
        at.add("tile.pipeline_release", state=state, index=index)
        at.add("tile.pipeline_advance", state=state)


def _pipelines(writers: list[list[Node]], setup: InsertionPoint) -> list[_Pipeline]:
    """With the user's roles, buffers live for the whole kernel, so transfers share them."""
    transfers = [_Transfer(each) for each in writers]
    rings = {each: [each] for each in transfers}
    for each in transfers if user_roles(setup.next.kernel) else ():
        for owner, ring in rings.items():
            is_free = not any(
                a.is_live_at(b.writers[0]) for x in ring for a, b in ((x, each), (each, x))
            )
            if len(rings[each]) == 1 and is_free and each.can_borrow_from(owner):
                ring += rings.pop(each)
                break
    return [_Pipeline(each, setup) for each in rings.values()]


def _writers_of_pipelines(kernel: Kernel) -> list[list[Node]]:
    grouped: dict[int | Node, list[Node]] = defaultdict(list)
    for node in kernel.ops("tile.async_copy", "tile.buffer_store"):
        if node.get("role") == LOAD or crosses_roles(node["dst"]):
            grouped[node.get("pipeline", node)].append(node)
    return list(grouped.values())


def specialize_warps(kernel: Kernel, backend: TileBackend) -> None:
    """Move the ops that have a role into warps of their own, and join the roles by pipelines."""
    if not ((writers := _writers_of_pipelines(kernel)) or user_roles(kernel)):
        return
    *program, _ = program_of(kernel)
    setup, warps = InsertionPoint.at_end(kernel.body), _warps_of(kernel)
    pipelines = _pipelines(writers, setup)
    setup.add("tile.init_pipelines", pipelines=[each.declare(setup) for each in pipelines])
    is_multicast = any(each.is_multicast for each in pipelines)
    roles = setup.add("tile.warp_specialize", sync_cluster=is_multicast).blocks[0]
    total = warps.pop(COMPUTE)
    main = InsertionPoint.at_end(roles).add("tile.role", name=COMPUTE, first_warp=0, warps=total)
    InsertionPoint.at_end(main.blocks[0]).put(*program)
    start = InsertionPoint.at_start(main.blocks[0])
    for each in pipelines:
        each.add_consumers(start)
    for each in pipelines:
        each.add_producer(start)
    if all(each.role != LOAD for each in pipelines):
        del warps[LOAD]
    for number, (name, count) in enumerate(warps.items()):
        given = {"name": name, "first_warp": total, "warps": count}
        barrier = None if name == LOAD else _LAST_BARRIER - number
        role = InsertionPoint.at_start(roles).add("tile.role", **given, barrier=barrier)
        at = InsertionPoint.at_end(role.blocks[0])
        at.clone(main.blocks[0].nodes[:-1], {}, only=_program_of(name, main))
        total += count
    keep_only(_program_of(COMPUTE, main), main)
    kernel.named["block_threads"] = total * current().target.warp_size
    for node in (each for each in kernel.ops() if each.is_tile_op):
        node.named.pop("role", None)
    for node in kernel.ops("isa.barrier_sync"):  # `sync_threads` is for the block's own threads.
        if len(node.operands) == 1:
            node.operands.append(InsertionPoint.before(node).constant(kernel.threads))


def _program_of(role: str, main: Node) -> Slice:
    main.kernel.reindex()
    own = (each for each in main.walk() if role_of(each) in (role, EVERY_ROLE))
    return backward_slice((each for each in own if has_effects(each)), main)
