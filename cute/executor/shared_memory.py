"""Accesses to a block's shared memory, by its own threads and by the rest of its cluster."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import select
from cute.dialects.targets.cpu.abi import ARRAY_SHIFT, Use, mapped, unmapped
from cute.errors import MemoryAccessError, RaceError
from cute.executor import clocks, races
from cute.executor.heap import allocate
from cute.executor.language import String, Word, as_word, native
from cute.executor.reports import array_at, fault, log, log_allocation, log_element, stop
from cute.executor.state import Block, Cluster, Launch, RemoteAccess, SharedArray, Thread

_EXIT_FIX = "end the kernel with a cluster barrier, or with the pipeline's producer_tail."


def offset_of(address: Any) -> Any:
    """A shared address without the number of its array."""
    return address << ARRAY_SHIFT >> ARRAY_SHIFT


def verb_for(use: Any) -> String:
    return String(select(use & Use.WRITES, as_word("writes"), as_word("reads")))


@native
def report_outside(
    thread: Thread, site: String, array: SharedArray, offset: Word, use: Word
) -> None:
    worker = thread.cluster.worker
    log(worker, "out of bounds: {} {} ", thread, verb_for(use))
    log_element(worker, array, offset)
    if not array.exists:
        log(worker, ", of which the block has {}", thread.cluster.launch.shared_bytes)
    log(worker, "\nat {}", site)
    log_allocation(worker, array)
    stop(worker, MemoryAccessError, "guard the access with a predicate, or allocate more.")


@native
def end_of_barriers(launch: Launch, array: SharedArray, end: Word) -> Word:
    """A pipeline's full and empty mbarriers may be declared as two equal, adjacent arrays."""
    after = array_at(launch, end)
    if after.exists and after.count == array.count and after.element_bytes == array.element_bytes:
        return 2 * end - array.start
    return end


@native
def check_inside(thread: Thread, site: String, address: Word, size: Word, use: Word) -> Word:
    """The offset of an access that stays in shared memory and, if checked, in its own array."""
    launch, offset, number = thread.cluster.launch, offset_of(address), address >> ARRAY_SHIFT
    array = SharedArray(
        select(
            (number > 0) & (number <= launch.array_count), launch.arrays.at(number - 1).address, 0
        )
    )
    is_outside = offset < 0 or offset + size > launch.shared_bytes
    if launch.is_checked and array.exists:
        end = array.start + array.count * array.element_bytes
        if use == races.MBARRIER or use == races.MBARRIER_SETUP:
            end = end_of_barriers(launch, array, end)
        # The last array has whatever more the launch asked for.
        is_outside |= (offset < array.start) | (offset + size > end) & (
            end < launch.allocated_bytes
        )
    if is_outside:
        report_outside(thread, site, array, offset, use)
    return offset


@native
def check_aligned(thread: Thread, site: String, address: Word, alignment: Word) -> None:
    if past := address & alignment - 1:
        text = "makes a misaligned access: it is {} bytes past a {}-byte boundary"
        fix = "promise only the alignment that holds, or use narrower accesses."
        fault(thread, site, MemoryAccessError, text, past, alignment, fix=fix)


@native
def block_of_rank(thread: Thread, site: String, rank: Word) -> Block:
    cluster = thread.cluster
    if not 0 <= rank < cluster.launch.cluster_blocks:
        text, fix = "names block {} of a cluster of {}", "launch with a `cluster` that has it."
        fault(thread, site, MemoryAccessError, text, rank, cluster.launch.cluster_blocks, fix=fix)
    return Block(cluster.blocks.at(rank))


@native
def check_running(thread: Thread, site: String, block: Block) -> None:
    """Before one block uses another's memory, it must know that the other has started."""
    if thread.cluster.launch.is_checked and block.address != thread.block.address:
        text = "uses the shared memory of the cluster's block {}, which may {}"
        if not thread.block.cluster_waits:
            fix = "pass a cluster barrier first."
            fault(thread, site, RaceError, text, block.rank, String("not have started"), fix=fix)
        if not block.live_warps:
            fault(thread, site, RaceError, text, block.rank, String("have exited"), fix=_EXIT_FIX)


@native
def record_remote_access(thread: Thread, site: String, block: Block) -> None:
    """Record a thread's access to another block's shared memory.

    A multicast is the receiver's to wait for.
    """
    if not thread.cluster.launch.clock_length or block.address == thread.block.address:
        return
    check_running(thread, site, block)
    if not block.remote_accesses.exists:
        block.remote_accesses = allocate(
            thread.cluster, thread.cluster.launch.actors * RemoteAccess.size
        )
    access = block.remote_accesses.at(thread.actor)
    access.site, access.epoch = site, thread.clock[thread.actor]
    access.cluster_arrivals = thread.cluster_arrivals


@native
def check_remote_accesses(cluster: Cluster, block: Block) -> None:
    """Check that a block outlives the accesses to its memory.

    Even a relaxed cluster barrier ensures that.
    """
    for actor in range(select(block.remote_accesses.exists, cluster.launch.actors, 0)):
        access = block.remote_accesses.at(actor)
        is_awaited = access.epoch <= block.exits.arrivals[actor]
        if not is_awaited and access.cluster_arrivals >= block.cluster_waits:
            text = "uses the shared memory of the cluster's block {}, which may have exited"
            fault(
                cluster.threads.at(actor), access.site, RaceError, text, block.rank, fix=_EXIT_FIX
            )


@native
def access_in_block(
    thread: Thread, site: String, block: Block, address: Word, size: Word, use: Word
) -> Word:
    """Check an ordinary access of up to 16 bytes, and return where they are kept."""
    offset = check_inside(thread, site, address, size, use)
    check_aligned(thread, site, offset, size)
    if thread.cluster.launch.clock_length:
        actor, epoch = (
            thread.actor,
            select(use == races.CP_ASYNC, races.IN_FLIGHT, thread.clock[thread.actor]),
        )
        if use == races.MBARRIER_SETUP:
            actor = clocks.setup_engine(thread)
            thread.clock[actor] = epoch = clocks.next_epoch(thread.cluster, actor)
        now = races.access_by(thread, site, use, actor, epoch)
        races.check_bytes(now, thread.clock, block, offset, size)
    return block.shared + offset


@native
def access_shared(thread: Thread, site: String, address: Word, size: Word, use: Word) -> Word:
    return access_in_block(thread, site, thread.block, address, size, use)


@native
def map_shared(thread: Thread, site: String, address: Word, rank: Word) -> Word:
    block_of_rank(thread, site, rank)
    return mapped(address, rank)


@native
def access_mapped(thread: Thread, site: String, pointer: Word, size: Word, use: Word) -> Word:
    address, rank = unmapped(pointer)
    block = block_of_rank(thread, site, rank)
    record_remote_access(thread, site, block)
    return access_in_block(thread, site, block, address, size, use)
