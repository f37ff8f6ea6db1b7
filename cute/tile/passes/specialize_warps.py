"""The specialize-warps pass.

Each role that copies name gets a warp of its own. Its program is those copies and their backward
slice, which finds their addresses and conditions. The user's threads keep everything else, and
wait for each pipeline's stage where they first use it.
"""

from __future__ import annotations

from collections import defaultdict
from math import prod

from cute.core.numeric import Int64
from cute.dialects.ir.builder import current
from cute.tile.analysis import views
from cute.tile.analysis.slices import backward_slice, program_of, stages_of
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint, erase, erase_unused, update
from cute.tile.ir.graph import Kernel, Node, Var, position_of
from cute.tile.ir.shared_layout import SharedLayout
from cute.tile.ir.types import PIPELINE, STATE, buffer


def make_pipeline(at: InsertionPoint, stages: int, blocks: int) -> Var:
    """One whose stages are released by each of the user's warps, in that many `blocks`."""
    kind = buffer(Int64, SharedLayout.row_major((2 * stages,), 8))
    barriers = at.add("tile.alloc", kind, use="barriers", permanent=True).result
    releases = at.next.kernel.threads // current().target.warp_size * blocks
    given = {"stages": stages, "blocks": blocks, "releases": releases}
    return at.add("tile.make_pipeline", PIPELINE, barriers=barriers, **given).result


class _Pipeline:
    """The copies that fill one stage together, and the ops between which the stage is read."""

    def __init__(self, copies: list[Node], setup: InsertionPoint) -> None:
        self.copies, self._stages = copies, stages_of(copies[0])
        self._tiles = tiles = [copy["dst"] for copy in copies]
        self._first = min(map(views.first_use, tiles), key=position_of)
        self._last = max(map(views.last_use, tiles), key=position_of)
        self.is_multicast = any(copy.get("multicast") for copy in copies)
        self._buffers = [
            InsertionPoint.before(setup.next, x.node)
            .add("tile.alloc", buffer(x.dtype, x.layout, self._stages))
            .result
            for x in tiles
        ]

    def declare(self, setup: InsertionPoint) -> Var:
        blocks = prod(setup.next.kernel.cluster) if self.is_multicast else 1
        self._pipeline = make_pipeline(setup, self._stages, blocks)
        return self._pipeline

    def _state(self, at: InsertionPoint, *, is_producer: bool) -> Var:
        made = at.add(
            "tile.pipeline_state", STATE, pipeline=self._pipeline, is_producer=is_producer
        )
        return made.result

    def add_consumer(self, start: InsertionPoint) -> None:
        state, at = self._state(start, is_producer=False), InsertionPoint.before(self._first)
        index = at.add("tile.pipeline_wait", "i32", state=state).result
        for old, whole in zip(self._tiles, self._buffers, strict=True):
            at.location = old.node.location
            views.redirect_readers(
                old, at.add("tile.subview", old.kind, buffer=whole, index=index).result
            )
        at = InsertionPoint.after(self._last)
        at.add("tile.pipeline_release", state=state, index=index)
        at.add("tile.pipeline_advance", state=state)

    def add_producer(self, start: InsertionPoint) -> list[Node]:
        """The ops are added around the copies, and returned with them, for the caller to move."""
        self.producer = state = self._state(start, is_producer=True)
        acquire = InsertionPoint.before(self.copies[0]).add(
            "tile.pipeline_acquire", "i32", state=state
        )
        stages = [
            InsertionPoint.before(copy).add(
                "tile.subview", copy["dst"].kind, buffer=x, index=acquire.result
            )
            for copy, x in zip(self.copies, self._buffers, strict=True)
        ]
        for copy, stage in zip(self.copies, stages, strict=True):
            update(copy, dst=stage.result, state=state, role=None, pipeline=None)
        commit = InsertionPoint.after(self.copies[-1]).add("tile.pipeline_commit", state=state)
        return [acquire, *stages, *self.copies, commit]


def specialize_warps(kernel: Kernel, backend: TileBackend) -> None:
    """Move the copies that have a role into producer warps, which feed the others by pipelines."""
    grouped: dict[tuple[str, int], list[Node]] = defaultdict(list)
    for copy in (each for each in kernel.ops("tile.async_copy") if each.get("role")):
        grouped[copy["role"], copy["pipeline"]].append(copy)
    if not grouped:
        return
    *program, _ = program_of(kernel)
    setup, warp_size = InsertionPoint.at_end(kernel.body), current().target.warp_size
    pipelines = {key: _Pipeline(copies, setup) for key, copies in grouped.items()}
    setup.add("tile.init_pipelines", pipelines=[x.declare(setup) for x in pipelines.values()])
    is_multicast = any(each.is_multicast for each in pipelines.values())
    roles = setup.add("tile.warp_specialize", sync_cluster=is_multicast).blocks[0]
    warps = kernel.threads // warp_size
    main = InsertionPoint.at_end(roles).add("tile.role", name="compute", first_warp=0, warps=warps)
    InsertionPoint.at_end(main.blocks[0]).put(*program)
    start = InsertionPoint.at_start(main.blocks[0])
    for each in pipelines.values():
        each.add_consumer(start)
    for name in dict.fromkeys(role for role, _ in pipelines):
        role = InsertionPoint.at_start(roles).add("tile.role", name=name, first_warp=warps, warps=1)
        _fill_role(role, main, [each for (own, _), each in pipelines.items() if own == name])
        warps += 1
    kernel.named["block_threads"] = warps * warp_size
    erase_unused(kernel, lambda node: node.is_pure or node.name == "tile.alloc")
    for node in kernel.ops("isa.barrier_sync"):  # `sync_threads` is for the user's threads alone.
        if len(node.operands) == 1:
            node.operands.append(InsertionPoint.before(node).constant(kernel.threads))


def _fill_role(role: Node, main: Node, pipelines: list[_Pipeline]) -> None:
    at = InsertionPoint.at_end(role.blocks[0])
    moved = [node for each in pipelines for node in each.add_producer(at)]
    shared = [node for node in role.kernel.ops() if node.get("role") == "all"]
    at.clone(main.blocks[0].nodes[:-1], {}, only=backward_slice([*moved, *shared], main))
    erase(*moved)
    for each in (each for each in pipelines if each.is_multicast):
        at.add("tile.pipeline_drain", state=each.producer)
