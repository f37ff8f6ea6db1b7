"""cp.async. A copy reads and writes nothing until it is waited for."""

from __future__ import annotations

from cute.core.numeric import select
from cute.executor import clocks, global_races, races
from cute.executor.async_completion import AsyncOp, start_async_op
from cute.executor.heap import deallocate, enqueue
from cute.executor.language import Field, String, Word, clear, libc, native
from cute.executor.mbarriers import take_arrival
from cute.executor.shared_memory import access_shared
from cute.executor.state import Pending, Thread


class Copy(Pending):
    """Without a `source` it writes zeros."""

    target = Field()
    source = Field()
    bytes = Field()
    number = Field()


class Arrival(AsyncOp):
    """An mbarrier arrival, which happens after the first `copies` copies of its thread."""

    copies = Field()


@native
def record_source_read(copy: Copy, epoch: Word) -> None:
    thread = copy.thread
    if thread.cluster.launch.is_checked:
        now = global_races.record_of(thread, copy.site, global_races.CP_ASYNC, thread.actor, epoch)
        global_races.check_global(thread, thread.clock, now, copy.source, copy.bytes, 0)


@native
def cp_async(
    thread: Thread,
    site: String,
    target: Word,
    source: Word,
    origin: Word,
    reads: Word,
    size: Word,
    uses_l1: Word,
) -> None:
    copy = enqueue(Copy, thread.copies, thread, site)
    copy.target = access_shared(thread, site, target, size, races.CP_ASYNC)
    copy.source, copy.bytes = select(reads, source, 0), size
    copy.number, thread.copies_made = thread.copies_made, thread.copies_made + 1
    if reads:
        global_races.access_global(thread, site, source, origin, size, global_races.CP_ASYNC)
        record_source_read(copy, races.IN_FLIGHT)


@native
def cp_async_commit(thread: Thread, site: String) -> None:
    thread.copies.groups += 1


@native
def finish_oldest_copy(thread: Thread, epoch: Word) -> None:
    copy = Copy(thread.copies.first)
    thread.copies.first = copy.next
    if copy.source:
        libc("memcpy", copy.target, copy.source, copy.bytes)
        record_source_read(copy, epoch)
    else:
        clear(copy.target, copy.bytes)
    if thread.cluster.launch.clock_length:
        races.finish_copy(thread, copy.target - thread.block.shared, copy.bytes, epoch)
    deallocate(thread.cluster, copy, Copy.size)


@native
def cp_async_wait(thread: Thread, site: String, pending: Word) -> None:
    queue = thread.copies
    while queue.first.exists and queue.first.group < queue.groups - pending:
        finish_oldest_copy(thread, clocks.epoch_of(thread))


@native
def complete_arrival(arrival: Arrival) -> None:
    thread = arrival.thread
    while (copy := Copy(thread.copies.first)).exists and copy.number < arrival.copies:
        finish_oldest_copy(thread, arrival.epoch)
    take_arrival(thread, arrival.site, arrival.barrier)
    deallocate(thread.cluster, arrival, Arrival.size)


@native
def cp_async_arrive(thread: Thread, site: String, barrier: Word) -> None:
    arrival = start_async_op(Arrival, complete_arrival, thread, site, thread.block, barrier)
    arrival.copies = thread.copies_made
    arrival.engine, arrival.epoch = thread.actor, clocks.epoch_of(thread)
    if thread.cluster.launch.clock_length:
        clocks.tick(thread)
