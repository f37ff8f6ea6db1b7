"""Asynchronous operations that report to an mbarrier. One lands when its cluster would stall."""

from __future__ import annotations

from typing import TypeVar

from cute.errors import RaceError
from cute.executor import clocks
from cute.executor.heap import enqueue
from cute.executor.language import Field, String, Word, module, native
from cute.executor.mbarriers import MBarrier, settle_mbarrier, use_mbarrier
from cute.executor.reports import fault
from cute.executor.state import Block, Cluster, Pending, Thread

_Landing = TypeVar("_Landing", bound="Landing")


class Landing(Pending):
    """`land` is the function that makes it take effect, and frees it.

    Those who then see the end of the barrier's phase are ordered after `engine` at `epoch`.
    """

    land = Field()
    block = Field(Block)
    barrier = Field(MBarrier)
    engine = Field()
    epoch = Field()


def start_landing(
    kind: type[_Landing], land: native, thread: Thread, site: String, block: Block, barrier: Word
) -> _Landing:
    made = enqueue(kind, thread.cluster.landings, thread, site)
    made.land, made.block, made.barrier = land, block, use_mbarrier(thread, site, block, barrier)
    return made


@native
def land_one(cluster: Cluster, only_if_wanted: Word) -> Word:
    """Let the oldest land, or the oldest that a thread waits for. Says whether one did."""
    queue = cluster.landings
    before, landing = Pending(), Landing(queue.first)
    while landing.exists and only_if_wanted and not landing.barrier.is_wanted:
        before, landing = Pending(landing), Landing(landing.next)
    if not landing.exists:
        return False
    if before.exists:
        before.next = landing.next
    else:
        queue.first = landing.next
    if not landing.next.exists:
        queue.last = before
    barrier = landing.barrier
    if cluster.launch.clock_length:
        gathering = clocks.gathering_of(cluster, barrier.meeting)
        gathering[landing.engine] = max(gathering[landing.engine], landing.epoch)
    module.get().call_at(landing.land, landing.address)
    settle_mbarrier(cluster, barrier)
    return True


@native
def check_all_landed(cluster: Cluster, block: Block) -> None:
    landing = Landing(cluster.landings.first)
    while landing.exists:
        if landing.block.address == block.address:
            text = "starts a load that is still running when its block exits"
            fix = "wait on its mbarrier, and make that expect all the bytes."
            fault(landing.thread, landing.site, RaceError, text, fix=fix)
        landing = Landing(landing.next)
