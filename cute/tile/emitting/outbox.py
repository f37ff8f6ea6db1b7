"""A persistent block's result waits in spare registers, and leaves during the next main loop.

The tensor cores then stand idle between two tiles for little more than it takes to round the sums.
"""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from math import prod
from typing import Any

from cute.core import leaves
from cute.core.facts import Facts
from cute.core.layout import Layout
from cute.core.numeric import Boolean, Int32
from cute.core.tensor import Tensor
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Scope, current
from cute.dialects.ir.vectors import TensorSSA, regrouped
from cute.tensor import make_rmem_tensor
from cute.tile.emitting.basics import Cell, counting
from cute.tile.emitting.emitter import Emitter
from cute.tile.emitting.staging import Staging
from cute.tile.planning import views
from cute.tile.planning.graph import Node
from cute.tile.planning.memory import Part
from cute.tile.planning.plan import Plan

_FOR_SCALARS = 48
"""For addresses, counters and coordinates. A plain product uses about 26."""
_FEWEST_WORDS = 32
"""With less to spare, an epilogue such as GELU spills for what the outbox adds."""
_NARROWEST = 16
"""Narrower elements are unpacked to be staged, and LLVM does that before the loop."""


def open_outbox(emitter: Emitter, stores: list[Node], registers: int) -> Outbox | None:
    """For the largest of `stores` that can wait, if the kernel streams one product."""
    plan = emitter.plan
    if len(plan.streams) != 1:
        return None
    loop, sums = plan.streams[0].channels[-1].owner, plan.streams[0].gemm.result
    words = registers - _FOR_SCALARS - plan.held(sums).size * sums.dtype.width // 32
    if loop.block is not plan.root.blocks[0] or words < _FEWEST_WORDS:
        return None
    others = [node for node in plan.root.inner() if _fills_registers(node, plan)]
    others.remove(sums.node)
    suitable = [each for each in stores if _can_wait(each, loop, others)]
    store = max(suitable, key=lambda each: prod(each["x"].shape), default=None)
    return Outbox(emitter, loop, store, words) if store else None


def _fills_registers(node: Node, plan: Plan) -> bool:
    made = (x for x in node.results if node.is_tile_op and x.is_tile and not views.is_view(x))
    return any(x not in plan.shared and x not in plan.formulas for x in made)


def _can_wait(store: Node, loop: Node, others: list[Node]) -> bool:
    """The outbox's registers are free only after the loop, and where the store is sure to follow.

    So that is where all the `others` must make their tiles.
    """
    assert store.block
    end = loop.blocks[0].nodes[-1].position
    return (
        store["x"].dtype.width >= _NARROWEST
        and end < store.position
        and all(end < x.position < store.position and x.within(store.block) for x in others)
    )


class Outbox:
    """The last boxes of `store`, as many as fit in `words`. Each turn of `loop` sends one.

    The loop is emitted before the store is planned, so it gets gaps, which `finish` fills.
    """

    def __init__(self, emitter: Emitter, loop: Node, store: Node, words: int) -> None:
        self.store, self._capacity = store, words
        self._words, self._unsent = make_rmem_tensor(words, Int32), Cell(0)
        self._starts = [Cell(0) for _ in Part(store).axes]
        self._staging: Staging | None = None
        self._kept, self._box_words = range(0), 0
        self._gaps: list[tuple[Scope, bool]] = []
        emitter.after(loop.blocks[0].nodes[-1], partial(self._leave_gap, for_all=False))
        emitter.after(loop, partial(self._leave_gap, for_all=True))

    def _leave_gap(self, *, for_all: bool) -> None:
        builder, has_boxes = current(), value_of(self._unsent.value > 0, Boolean)
        block = builder.operation("scf.if", (), [has_boxes], regions=2).regions[0].blocks.append()
        # With no parent, it reuses no value that is computed after it.
        self._gaps.append((Scope(builder.scope.function, block), for_all))

    def post(self, staging: Staging, boxes: list[TensorSSA], starts: list[Any]) -> None:
        """The first box goes at once: after the last tile, nothing would hide its delay."""
        self._staging, self._box_words = staging, staging.box.size * boxes[0].dtype.width // 32
        self._kept = range(max(len(boxes) - self._capacity // self._box_words, 1), len(boxes))
        for number, values in enumerate(boxes):
            if number in self._kept:
                self._registers(number).store(regrouped(values, Int32))
            else:
                staging.send(number, {number: values}, starts)
        for cell, start in zip(self._starts, starts, strict=True):
            cell.value = start
        self._unsent.value = len(self._kept)

    def _registers(self, number: int) -> Tensor:
        start = self._kept.index(number) * self._box_words
        return Tensor(self._words.iterator + start, Layout(self._box_words))

    def finish(self) -> None:
        self.store.blame()
        self._leave_gap(for_all=True)
        builder = current()
        for scope, for_all in self._gaps:
            with builder.entering(scope):
                if self._staging and self._kept:
                    self._send(self._staging, for_all=for_all)
                builder.operation("scf.yield")

    def _send(self, staging: Staging, *, for_all: bool) -> None:
        unsent, starts = self._unsent.value, [each.value for each in self._starts]
        dtype, end = staging.part.tile.dtype, self._kept.stop
        boxes = {each: regrouped(self._registers(each).load(), dtype) for each in self._kept}
        with counting(end - unsent, end) if for_all else nullcontext(end - unsent) as number:
            staging.send(leaves.knowing(number, Facts(self._kept.start, end - 1)), boxes, starts)
        self._unsent.value = 0 if for_all else unsent - 1
