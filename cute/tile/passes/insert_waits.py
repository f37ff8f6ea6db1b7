"""The insert-waits pass.

An asynchronous op stays in flight until an op needs its result or cannot run beside it, and at most
to the end of its block. Waits that span iterations come from the passes that reorder loops.
"""

from __future__ import annotations

from cute.tile.analysis import views
from cute.tile.analysis.effects import (
    COPY_QUEUE,
    MMA_QUEUE,
    buffer_effects,
    can_overlap_mma,
    effects_of,
    fragment_effects,
)
from cute.tile.analysis.mma_tiling import tiling_of
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint
from cute.tile.ir.graph import Block, Kernel, Node, Var

_WORK = ("tile.pointwise", "tile.reduce")
_PREPARATIONS = (
    "tile.alloc",
    "tile.pipeline_wait",
    "tile.subview",
    "tile.fragment_load",
    "tile.mbarrier_wait",
)
"""Ops that get the next op's operands ready. They share its wait."""


def insert_waits(kernel: Kernel, backend: TileBackend) -> None:
    """Wait for each asynchronous MMA and copy as late as possible."""
    started = kernel.ops("tile.async_mma", "tile.async_copy")
    for block in dict.fromkeys(node.block for node in started if node.block):
        mmas, copies = _PendingMmas(), _PendingCopies()
        for node in list(block.nodes):
            mmas.visit(node, block)
            copies.visit(node)


class _PendingMmas:
    """They complete in order. Each has the releases of pipeline stages that must wait for it."""

    def __init__(self) -> None:
        self._releases: dict[Node, list[Node]] = {}
        self._preparations: list[Node] = []
        self._has_overlapped_work = False

    def visit(self, node: Node, block: Block) -> None:
        if node.name == "tile.pipeline_release":
            if readers := [mma for mma in self._releases if node["index"] in _stages_read(mma)]:
                self._releases[readers[-1]].append(node)
        elif node.name in _PREPARATIONS or views.is_view(node):
            self._preparations.append(node)
        elif self._releases:
            may_overlap = node is not block.nodes[-1] and can_overlap_mma(node)
            if count := self._needed_by(node) if may_overlap else len(self._releases):
                # A stage is released before the wait for the next.
                self._wait(count, InsertionPoint.before([*self._preparations, node][0], node))
            self._has_overlapped_work |= bool(self._releases) and node.name in _WORK
        if self._preparations[-1:] != [node]:
            self._preparations = []
        if node.name == "tile.async_mma" and not (node.get("delayed_wait") or node["state"]):
            self._releases[node] = []

    def _needed_by(self, node: Node) -> int:
        """How many must complete, because they use fragments that `node` does."""
        own = [
            effect
            for each in (*self._preparations, node, *node.walk())
            for effect in fragment_effects(each)
        ]

        def conflicts(mma: Node) -> bool:
            # MMAs in registers with one accumulator run in order. schedule-mma gives them one atom.
            is_chained = node.name == "tile.async_mma" and node["acc"] is mma["acc"]
            is_chained = is_chained and tiling_of(node).accumulates_in_registers
            effects = (each for each in own if not (is_chained and each.node is node))
            pairs = ((a, b) for a in effects for b in fragment_effects(mma))
            return any(a.through is b.through and (a.writes or b.writes) for a, b in pairs)

        return max((at + 1 for at, mma in enumerate(self._releases) if conflicts(mma)), default=0)

    def _wait(self, count: int, at: InsertionPoint) -> None:
        releases = [x for mma in list(self._releases)[:count] for x in self._releases.pop(mma)]
        after_work, self._has_overlapped_work = self._has_overlapped_work or None, False
        at.add(
            "tile.async_wait", queue=MMA_QUEUE, pending=len(self._releases), after_work=after_work
        )
        at.put(*releases)


def _stages_read(mma: Node) -> list[Var]:
    return [views.root_of(mma[name]).node.get("index") for name in "ab"]


class _PendingCopies:
    """Those that belong to no pipeline. They travel together, and are waited for together."""

    def __init__(self) -> None:
        self._buffers: set[Var] = set()

    def visit(self, node: Node) -> None:
        # After a send, other blocks may go on, and write what the copies read.
        is_send = node.name == "tile.cluster_send"
        if self._buffers and (is_send or not self._can_pass(node)):
            at, self._buffers = InsertionPoint.before(node), set()
            at.add("tile.async_commit")
            at.add("tile.async_wait", queue=COPY_QUEUE, pending=0)
            at.add("tile.barrier") if is_send else None
        if node.name == "tile.async_copy" and node["dst"].node.name != "tile.subview":
            self._buffers.add(node["dst"])

    def _can_pass(self, node: Node) -> bool:
        """Whether it neither uses a buffer, nor could change a source or let others do so."""
        if not node.is_tile_op:
            return node.is_pure
        uses_buffer = any(each.through in self._buffers for each in buffer_effects(node))
        return not (uses_buffer or any(each.writes for each in effects_of(node)))
