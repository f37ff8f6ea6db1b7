"""A persistent block's result waits in spare registers, and leaves during the next main loop.

The tensor cores then stand idle between two tiles for little more than it takes to round the sums.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from cute.core.layout import Layout
from cute.core.numeric import Boolean, Int32
from cute.core.tensor import Tensor
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Scope, current
from cute.dialects.ir.control import only_if
from cute.dialects.ir.vectors import TensorSSA, regrouped
from cute.tensor import make_rmem_tensor
from cute.tile.emitting.basics import Cell
from cute.tile.emitting.emitter import Emitter
from cute.tile.emitting.staging import Staging
from cute.tile.planning import views
from cute.tile.planning.graph import Node, Var
from cute.tile.planning.memory import Part
from cute.tile.planning.plan import Plan

_FOR_SCALARS = 48
"""The registers that are left for addresses, counters and a block's coordinates."""


def open_outbox(emitter: Emitter, store: Node, registers: int) -> Outbox | None:
    """If each block runs one wgmma loop before `store`, and that leaves some of `registers`."""
    plan = emitter.plan
    if len(plan.streams) != 1:
        return None
    loop, sums = plan.streams[0].channels[-1].owner, plan.streams[0].gemm.result
    is_on_the_way = loop.block is plan.root.blocks[0] and loop.position < store.position
    words = registers - _FOR_SCALARS - plan.held(sums).size * sums.dtype.width // 32
    if is_on_the_way and words > 0 and _in_registers_during(loop, plan) == {sums}:
        return Outbox(emitter, loop, store, words)
    return None


def _in_registers_during(loop: Node, plan: Plan) -> set[Var]:
    """At most these tiles."""
    end = loop.blocks[0].nodes[-1].position
    made = (x for node in plan.root.inner() if node.position < end for x in node.results)
    roots = {views.root_of(x) for x in made if x.is_tile}
    return {x for x in roots if not x.channel} - {*plan.shared, *plan.formulas}


class Outbox:
    """The last boxes of `store`, as many as fit in `words`. Each turn of `loop` sends one.

    The loop is emitted before the store is planned, so it gets gaps, which `finish` fills.
    """

    def __init__(self, emitter: Emitter, loop: Node, store: Node, words: int) -> None:
        self.store, self._capacity = store, words
        self._words, self._left = make_rmem_tensor(words, Int32), Cell(0)
        self._starts = [Cell(0) for _ in Part(store).axes]
        self._staging: Staging | None = None
        self._kept, self._box_words = range(0), 0
        self._gaps: list[tuple[Scope, bool]] = []
        emitter.after(loop.blocks[0].nodes[-1], partial(self._leave_gap, for_all=False))
        emitter.after(loop, partial(self._leave_gap, for_all=True))

    def _leave_gap(self, *, for_all: bool) -> None:
        builder, has_boxes = current(), value_of(self._left.value > 0, Boolean)
        block = builder.operation("scf.if", (), [has_boxes], regions=2).regions[0].blocks.append()
        # With no parent, it reuses no value that is computed after it.
        self._gaps.append((Scope(builder.scope.function, block), for_all))

    def post(self, staging: Staging, boxes: list[TensorSSA], starts: list[Any]) -> None:
        """The first box always goes at once, so that the last block's result leaves no later."""
        self._staging, self._box_words = staging, staging.box.size * boxes[0].dtype.width // 32
        self._kept = range(max(len(boxes) - self._capacity // self._box_words, 1), len(boxes))
        for number, values in enumerate(boxes):
            if number in self._kept:
                self._registers(number).store(regrouped(values, Int32))
            else:
                staging.send(number, values, starts)
        for cell, start in zip(self._starts, starts, strict=True):
            cell.value = start
        self._left.value = len(self._kept)

    def _registers(self, number: int) -> Tensor:
        start = self._kept.index(number) * self._box_words
        return Tensor(self._words.iterator + start, Layout(self._box_words))

    def finish(self) -> None:
        self.store.blame()
        self._leave_gap(for_all=True)
        builder = current()
        for scope, for_all in self._gaps:
            with builder.entering(scope):
                if self._staging:
                    self._send(self._staging, for_all=for_all)
                builder.operation("scf.yield")

    def _send(self, staging: Staging, *, for_all: bool) -> None:
        left, starts = self._left.value, [each.value for each in self._starts]
        for number in self._kept:
            remaining = self._kept.stop - number
            with only_if(left >= remaining if for_all else left == remaining):
                values = regrouped(self._registers(number).load(), staging.part.tile.dtype)
                staging.send(number, values, starts)
        self._left.value = 0 if for_all else left - 1
