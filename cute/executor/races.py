"""Finding races in shared memory, and reads of uninitialized bytes.

Each 16 bytes that are used have a list of the accesses that a later one could still race with: the
last writes, and the reads since. Lanes of a warp that did the same thing share an entry.
"""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Int64, select
from cute.dialects.targets.cpu.abi import Use
from cute.errors import MemoryAccessError, RaceError
from cute.executor.heap import allocate, deallocate
from cute.executor.language import Field, String, Struct, Word, Words, as_word, native, pick
from cute.executor.releases import is_released
from cute.executor.reports import array_at, log, log_allocation, log_element, stop
from cute.executor.state import Block, Clock, Thread

CELL_BYTES = 16
_GROUP = 32
"""How many neighbouring threads can share an entry, whatever the size of a warp."""
IN_FLIGHT = 2**32 - 1
"""The epoch of a cp.async until its wait."""

_ASYNC_PROXY = 8
CP_ASYNC = int(Use.WRITES) | 16
MBARRIER = int(Use.WRITES | Use.ATOMIC) | 32
MBARRIER_SETUP = int(Use.WRITES) | 128
TMA_LOAD = int(Use.WRITES) | _ASYNC_PROXY
TMA_STORE = int(Use.READS) | _ASYNC_PROXY
WGMMA = int(Use.READS) | _ASYNC_PROXY | 64
TCGEN05 = int(Use.READS) | _ASYNC_PROXY | 256
CANCEL_RESPONSE = TMA_LOAD | 512

_VERBS = {
    Use.READS: "reads it",
    Use.WRITES: "writes it",
    CP_ASYNC: "writes it with cp.async",
    MBARRIER: "uses it as an mbarrier",
    MBARRIER_SETUP: "sets it up as an mbarrier",
    TMA_LOAD: "writes it with a TMA load",
    TMA_STORE: "reads it with a TMA store",
    WGMMA: "reads it with wgmma",
    TCGEN05: "reads it with tcgen05.mma or tcgen05.cp",
    CANCEL_RESPONSE: "writes it with clusterlaunchcontrol.try_cancel",
}
_ORDERINGS = {
    MBARRIER_SETUP: "follow it with mbarrier_init_fence, and a barrier of all who use it.",
    CP_ASYNC: "commit the copy and wait for its group; then, for other threads, use a barrier.",
    TMA_LOAD: "wait on the load's mbarrier, in the right phase, and make it expect all the bytes.",
    TMA_STORE: "commit the store and wait for its group; then, for other threads, use a barrier.",
    WGMMA: "commit the wgmma and wait for its group before this memory is written or released.",
    TCGEN05: "follow it with tcgen05.commit, and wait on that mbarrier before writing this memory.",
    CANCEL_RESPONSE: "wait on the request's mbarrier, and make it expect 16 bytes.",
}
_FENCES = [
    f'call fence_proxy("async.shared") in the {role} threads, before the barrier.'
    for role in ("writing", "reading")
]


class Access(Struct):
    """`actors` is a mask from `first_actor` on, and `bytes` one of the cell's bytes."""

    next = Field("Access")
    use = Field()
    bytes = Field()
    first_actor = Field()
    actors = Field()
    epoch = Field()
    thread = Field(Thread)
    site = Field(String)


def access_by(thread: Thread, site: String, use: Any, actor: Any, epoch: Any) -> Access:
    """An access to check. Its actor is `thread` itself, or an engine that `thread` starts."""
    made = Access.on_stack()
    made.thread, made.site, made.use, made.epoch = thread, site, use, epoch
    made.first_actor, made.actors = actor & -_GROUP, Int64(1) << actor % _GROUP
    return made


@native
def lowest_bit(mask: Word) -> Word:
    index = Int64(0)
    while mask >> index & 1 == 0:
        index += 1
    return index


@native
def log_access(access: Access, thread: Thread) -> None:
    verb = String(pick(access.use, _VERBS, "uses it in an atomic"))
    log(thread.cluster.worker, "\n{} {}\nat {}", thread, verb, access.site)


@native
def report_race(now: Access, earlier: Access, actor: Word, offset: Word, lacks_fence: Word) -> None:
    cluster = now.thread.cluster
    worker, array = cluster.worker, array_at(cluster.launch, offset)
    is_engine = actor >= cluster.launch.actors
    if lacks_fence:
        log(worker, "a proxy fence is missing for ")
    elif earlier.use & _ASYNC_PROXY or earlier.epoch == IN_FLIGHT:
        log(worker, "an asynchronous operation is not waited for: it may still be using ")
    else:
        log(worker, "a race on ")
    log_element(worker, array, offset)
    log_access(now, now.thread)
    log(worker, "\nand is not ordered after this:")
    log_access(
        earlier, select(is_engine, earlier.thread.address, cluster.threads.at(actor).address)
    )
    log_allocation(worker, array)
    fence = select(earlier.use & Use.WRITES, *map(as_word, _FENCES))
    ordering = pick(earlier.use, _ORDERINGS, "put a barrier between them that both threads pass.")
    stop(worker, RaceError, pick(lacks_fence, {1: fence}, ordering))


@native
def report_uninitialized(now: Access, offset: Word) -> None:
    cluster = now.thread.cluster
    worker, array = cluster.worker, array_at(cluster.launch, offset)
    log_element(worker, array, offset)
    log(worker, " is read, but nothing has written it")
    log_access(now, now.thread)
    log_allocation(worker, array)
    stop(worker, MemoryAccessError, "write it first, with a barrier if another thread does.")


@native
def check_order(now: Access, clock: Clock, earlier: Access, offset: Word) -> None:
    """Stop unless every actor of `earlier` is ordered before `now`."""
    needs_fence = now.use & ~earlier.use & _ASYNC_PROXY != 0 and earlier.use != MBARRIER_SETUP
    cluster = now.thread.cluster
    fenced = clock.at(cluster.launch.clock_length)
    actors, actor = earlier.actors, earlier.first_actor
    while actors:
        if actors & 1:
            if clock[actor] < earlier.epoch and not is_released(
                cluster, clock, cluster.history, actor, earlier.epoch
            ):
                report_race(now, earlier, actor, offset, False)
            if needs_fence and fenced[actor] < earlier.epoch:
                report_race(now, earlier, actor, offset, True)
        actors, actor = actors >> 1, actor + 1


@native
def check_cell(now: Access, clock: Clock, block: Block, cell: Word, bytes: Word) -> None:
    cluster, use = now.thread.cluster, now.use
    replaces_all = use & (Use.WRITES | Use.ATOMIC) == Use.WRITES
    link, uninitialized, is_recorded = Words(block.accesses.at(cell)), bytes, False
    while (earlier := Access(link[0])).exists:
        if common := earlier.bytes & bytes:
            if (use | earlier.use) & Use.WRITES and not use & earlier.use & Use.ATOMIC:
                check_order(now, clock, earlier, cell * CELL_BYTES + lowest_bit(common))
            if earlier.use & Use.WRITES:
                uninitialized &= ~common
            if replaces_all:
                earlier.bytes &= ~bytes
            elif (
                earlier.use == use
                and earlier.bytes == bytes
                and earlier.first_actor == now.first_actor
            ):
                if earlier.epoch == now.epoch and earlier.site.address == now.site.address:
                    earlier.actors, is_recorded = earlier.actors | now.actors, True
                else:
                    earlier.actors &= ~now.actors
        if earlier.bytes and earlier.actors:
            link = Words(earlier.address_of("next"))
        else:
            link[0] = earlier.next
            deallocate(cluster, earlier, Access.size)
    if uninitialized and use & Use.READS:
        report_uninitialized(now, cell * CELL_BYTES + lowest_bit(uninitialized))
    if not is_recorded:
        recorded = Access(allocate(cluster, Access.size))
        Words(recorded)[0] = Words(now).vector(0, Access.size // 8)
        recorded.bytes, link[0] = bytes, recorded


def _bytes_in_cell(offset: Any, size: Any) -> Any:
    return (Int64(1) << size) - 1 << offset % CELL_BYTES


@native
def check_bytes(now: Access, clock: Clock, block: Block, offset: Word, size: Word) -> None:
    """Check and record an access that `clock` is ordered before.

    One of under 16 bytes must be aligned.
    """
    for start in range(offset, offset + size, CELL_BYTES):
        mask = _bytes_in_cell(start, min(size, CELL_BYTES))
        check_cell(now, clock, block, start // CELL_BYTES, mask)


@native
def finish_copy(thread: Thread, offset: Word, size: Word, epoch: Word) -> None:
    """A cp.async that has ended counts as a write by its thread, at `epoch`."""
    access = Access(thread.block.accesses[offset // CELL_BYTES])
    while access.exists:
        if access.bytes & _bytes_in_cell(offset, size):
            access.epoch = epoch
        access = access.next
