"""mbarriers. Their state is kept beside shared memory, which holds only its address."""

from __future__ import annotations

from cute.dialects.targets.cpu.abi import Use
from cute.errors import BarrierError
from cute.executor import clocks, races
from cute.executor.fibers import suspend
from cute.executor.heap import allocate
from cute.executor.language import Embedded, Field, Registers, String, Struct, Word, Words, native
from cute.executor.reports import fault
from cute.executor.shared_memory import (
    access_in_block,
    block_of_rank,
    offset_of,
    record_remote_access,
)
from cute.executor.state import BarrierClocks, Block, Cluster, Thread, Wait

_BYTES, _REGISTER_BYTES = 8, 4
_MAX_COUNT = 2**20 - 1


class MBarrier(Struct):
    """`phase` counts completed phases.

    `is_awaited` says that a thread waits for the current one.
    """

    offset = Field()
    count = Field()
    arrivals_due = Field()
    bytes_due = Field()
    phase = Field()
    is_awaited = Field()
    sync = Embedded(BarrierClocks)


@native
def mbarrier_init(thread: Thread, site: String, address: Word, count: Word) -> None:
    ptr = access_in_block(thread, site, thread.block, address, _BYTES, races.MBARRIER_SETUP)
    if not 1 <= count <= _MAX_COUNT:
        fix = f"use a count from 1 to {_MAX_COUNT}."
        fault(thread, site, BarrierError, "sets up an mbarrier for {} arrivals", count, fix=fix)
    slot = thread.block.mbarriers.at(offset_of(address) // _BYTES)
    if not slot[0]:
        slot[0] = allocate(thread.cluster, MBarrier.size)
    barrier = MBarrier(slot[0])
    barrier.offset, barrier.count, barrier.arrivals_due = offset_of(address), count, count
    barrier.bytes_due = barrier.phase = 0
    Words(ptr)[0] = barrier


@native
def use_mbarrier(thread: Thread, site: String, block: Block, address: Word) -> MBarrier:
    ptr = access_in_block(thread, site, block, address, _BYTES, races.MBARRIER)
    barrier = MBarrier(block.mbarriers[offset_of(address) // _BYTES])
    if not barrier.exists:
        text = "uses an mbarrier, at byte {} of shared memory, that is not set up"
        fix = "call mbarrier_init, and then let all who use it pass a block or cluster barrier."
        fault(thread, site, BarrierError, text, offset_of(address), fix=fix)
    if Words(ptr)[0] != barrier.address:
        text = "uses an mbarrier, at byte {} of shared memory, that has been written over"
        fix = "keep other data out of its 8 bytes."
        fault(thread, site, BarrierError, text, offset_of(address), fix=fix)
    return barrier


@native
def try_complete_phase(cluster: Cluster, barrier: MBarrier) -> None:
    if not barrier.arrivals_due and not barrier.bytes_due:
        barrier.arrivals_due, barrier.phase, barrier.is_awaited = (
            barrier.count,
            barrier.phase + 1,
            0,
        )
        clocks.end_phase(cluster, barrier.sync)


@native
def take_arrival(thread: Thread, site: String, barrier: MBarrier) -> None:
    if not barrier.arrivals_due:
        text = "arrives at an mbarrier that has all its {} arrivals, and waits only for {} bytes"
        fix = "arrive from one thread, under elect_one, or set it up for more arrivals."
        fault(thread, site, BarrierError, text, barrier.count, barrier.bytes_due, fix=fix)
    barrier.arrivals_due -= 1


@native
def count_arrival(thread: Thread, site: String, barrier: MBarrier) -> None:
    take_arrival(thread, site, barrier)
    clocks.release(thread, barrier.sync)
    try_complete_phase(thread.cluster, barrier)


@native
def mbarrier_arrive(thread: Thread, site: String, address: Word) -> None:
    count_arrival(thread, site, use_mbarrier(thread, site, thread.block, address))


@native
def mbarrier_arrive_at(thread: Thread, site: String, address: Word, rank: Word) -> None:
    block = block_of_rank(thread, site, rank)
    record_remote_access(thread, site, block)
    count_arrival(thread, site, use_mbarrier(thread, site, block, address))


@native
def expect_bytes(
    thread: Thread, site: String, barrier: MBarrier, size: Word, arrives: Word
) -> None:
    barrier.bytes_due += size
    if arrives:
        count_arrival(thread, site, barrier)
    else:
        try_complete_phase(thread.cluster, barrier)


@native
def mbarrier_expect(thread: Thread, site: String, address: Word, size: Word, arrives: Word) -> None:
    expect_bytes(thread, site, use_mbarrier(thread, site, thread.block, address), size, arrives)


@native
def mbarrier_expect_at(
    thread: Thread, site: String, address: Word, size: Word, rank: Word, arrives: Word
) -> None:
    block = block_of_rank(thread, site, rank)
    record_remote_access(thread, site, block)
    expect_bytes(thread, site, use_mbarrier(thread, site, block, address), size, arrives)


@native
def store_async(
    thread: Thread, site: String, target: Word, value: Word, address: Word, rank: Word
) -> None:
    """st.async. It completes at once, but the checker still requires readers to wait for the
    barrier.
    """
    block = block_of_rank(thread, site, rank)
    record_remote_access(thread, site, block)
    ptr = access_in_block(thread, site, block, target, _REGISTER_BYTES, Use.WRITES)
    Registers(ptr)[0] = value
    barrier = use_mbarrier(thread, site, block, address)
    clocks.release(thread, barrier.sync)
    expect_bytes(thread, site, barrier, -_REGISTER_BYTES, False)


@native
def has_ended(thread: Thread, barrier: MBarrier, parity: Word) -> Word:
    if (barrier.phase ^ parity) & 1:
        clocks.acquire(thread, barrier.sync.released)
        return True
    barrier.is_awaited = True
    return False


@native
def mbarrier_test(thread: Thread, site: String, address: Word, parity: Word) -> Word:
    return has_ended(thread, use_mbarrier(thread, site, thread.block, address), parity)


@native
def mbarrier_wait(thread: Thread, site: String, address: Word, parity: Word) -> None:
    barrier = use_mbarrier(thread, site, thread.block, address)
    while not has_ended(thread, barrier, parity):
        suspend(thread, site, Wait.MBARRIER, barrier, barrier.address_of("phase"), barrier.phase)
