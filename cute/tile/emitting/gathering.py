"""`all_gather`: each block of a cluster sends its tile into the shared memory of all of them.

The stores are asynchronous and report to an mbarrier of the receiver. A cluster barrier in their
place would also wait for all the global writes of the block's threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from cute import arch
from cute.core.numeric import Int32, Int64
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import only_if
from cute.dialects.ir.vectors import regrouped
from cute.isa.nvidia.targets import BANK_BYTES
from cute.tile.emitting.basics import Cell, when
from cute.tile.emitting.emitter import Emitter
from cute.tile.emitting.shared import Shared
from cute.tile.planning.arrangement import Arrangement
from cute.tile.planning.graph import Node
from cute.tile.planning.views import readers

_BARRIER_BYTES = 8


@dataclass
class _Inbox:
    """Its room is never reused, since other blocks write it at times of their own."""

    tiles: Shared
    barrier: Shared
    phase: Cell

    @contextmanager
    def received(self) -> Iterator[None]:
        arch.mbarrier_wait(self.barrier.pointer(0, _BARRIER_BYTES), phase := self.phase.value)
        self.phase.value = phase ^ 1
        yield


class Gathers:
    """Sets up a kernel's `all_gather`s at its start. `is_repeated` if its whole body is."""

    def __init__(self, emitter: Emitter, *, is_repeated: bool) -> None:
        ops = list(emitter.plan.root.inner())
        self._inboxes = {x: _inbox(emitter, x) for x in ops if x.name == "tile.all_gather"}
        self._run_once = [x for x in self._inboxes if not (is_repeated or any(x.outwards()))]
        if not self._inboxes:
            return
        emitter.hooks.rules |= dict.fromkeys(self._inboxes, self._gather)
        with only_if(emitter.threads.index == 0):
            for inbox in self._inboxes.values():
                arch.mbarrier_init(inbox.barrier.pointer(0, _BARRIER_BYTES), 1)
            arch.mbarrier_init_fence()
        arch.cluster_arrive_relaxed()
        # The wait is put off until the first gather, unless something else may use the barrier.
        first, *_ = self._inboxes
        is_only_user = not any(node.name == "isa.cluster_arrive" for node in ops)
        self._first_to_wait = first if is_only_user and first in self._run_once else None
        if not self._first_to_wait:
            arch.cluster_wait()

    def _gather(self, emitter: Emitter, node: Node) -> Shared:
        inbox, thread, x = self._inboxes[node], emitter.threads.index, emitter.fragment(node["x"])
        barrier, place = inbox.barrier.pointer(0, _BARRIER_BYTES), inbox.tiles.arrangement
        if node is self._first_to_wait:
            arch.cluster_wait()
        if node not in self._run_once:  # All must have read what the last turn brought.
            arch.cluster_arrive()
            arch.cluster_wait()
        with only_if(thread == 0):
            arch.mbarrier_arrive_and_expect_tx(barrier, prod(place.shape) * place.item)
        with when(x.held.is_first(thread)):
            for number, word in enumerate(regrouped(x.values, Int32).scalars()):
                value, half = divmod(number, place.item // BANK_BYTES)
                offset = (
                    place([arch.block_idx_in_cluster(), *x.held(thread, value)]) + half * BANK_BYTES
                )
                target = inbox.tiles.pointer(Int32(offset), BANK_BYTES)
                for block in range(place.shape[0]):
                    current().emit(
                        "isa.store_async",
                        dst=target.value,
                        value=value_of(word, Int32),
                        barrier=barrier.value,
                        block=value_of(block, Int32),
                    )
        # Waiting only at the first use lets the gathers of several tiles travel together.
        uses = filter(None, (each.within(node.result.block) for each in readers(node.result)))
        emitter.hooks.around[min(uses, key=lambda use: use.position)].insert(0, inbox.received)
        return inbox.tiles


def _inbox(emitter: Emitter, node: Node) -> _Inbox:
    node.blame()
    var, allocate = node.result, emitter.threads.allocate
    tiles = allocate(Arrangement.plain(var.shape, var.dtype.memory_bits // 8), var.dtype, str(var))
    barrier = allocate(Arrangement.plain((1,), _BARRIER_BYTES), Int64, f"the barrier of {var}")
    return _Inbox(tiles, barrier, Cell(0))
