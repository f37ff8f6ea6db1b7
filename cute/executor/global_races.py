"""Finding races in global memory, between the threads of a block and between blocks.

Each granule of shadow memory has a record of its last plain write, of two reads since, and of two
atomic writes since. A record is one word: an `Event`, which many accesses share, and an actor.

A store of the value that another thread has stored is harmless in any order. Such a redundant store
is recorded as a read: it conflicts only with writes that change the value.
"""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Int64, select
from cute.dialects.targets.cpu.abi import ABSENT, Use
from cute.errors import RaceError
from cute.executor import races
from cute.executor.global_memory import check_in_tensor, distance, nearest_tensor
from cute.executor.language import (
    Field,
    String,
    Struct,
    Word,
    Words,
    as_word,
    inlined,
    libc,
    native,
    pick,
)
from cute.executor.releases import is_released
from cute.executor.reports import log, name_of_actor, stop
from cute.executor.shadow import (
    LINE_BYTES,
    PLANES,
    Line,
    allocate_for_launch,
    lock_line,
    plane_of,
    split_granules,
    unlock,
)
from cute.executor.shared_memory import check_aligned
from cute.executor.state import EVENT_BUCKETS, Clock, History, Launch, Thread

OBSERVES = 8
"""Flags an atomic whose result is used.

What follows it also follows the writes that it has read.
"""
CP_ASYNC = int(Use.READS) | 16
TMA_LOAD = int(Use.READS) | 32
TMA_STORE = int(Use.WRITES) | 32
TMA_REDUCTION = int(Use.WRITES | Use.ATOMIC) | 32
BLOCK_SCOPE, CLUSTER_SCOPE = 64, 128
"""Flags for an atomic whose scope is narrower than the grid."""

_WRITE, _READS, _ATOMICS = 0, 1, 3
"""The first plane of each kind of record."""
_HAS_REDUNDANT_STORE, _EVENT_SHIFT = 1 << 16, 14
_EVENTS_TO_COMPARE = 8

_VERBS = {
    Use.READS: "reads it",
    Use.WRITES: "writes it",
    CP_ASYNC: "reads it with cp.async",
    TMA_LOAD: "reads it with a TMA load",
    TMA_STORE: "writes it with a TMA store",
    TMA_REDUCTION: "updates it with a TMA reduction",
}
_AWAIT_STORE = "commit the store and wait for its group, without read=True; then use a barrier."
_ORDER_STORE = f"put a barrier before the store; or, if it is meant to come first, {_AWAIT_STORE}"
_WITHIN_A_BLOCK = {
    CP_ASYNC: "commit the copy and wait for its group; then, for other threads, use a barrier.",
    TMA_LOAD: "wait on the load's mbarrier before its source is written.",
    TMA_STORE: _AWAIT_STORE,
    TMA_REDUCTION: _AWAIT_STORE,
}
_BETWEEN_THREADS = "put a barrier between them that both threads pass, or make both atomic."
_WIDER_SCOPE = 'give both atomics a scope that includes both blocks, such as scope="gpu".'
_BETWEEN_BLOCKS = (
    "give each block its own elements, or make both accesses atomic. To pass data between blocks, "
    'write a flag with sem="release" once the first access has ended, and read it with '
    'sem="acquire" before the second.'
)


class Event(Struct):
    """What one line of a kernel does in one cluster, at one epoch.

    `issuer` is the thread that started an engine's access, and `ABSENT` for a thread's own.
    """

    next = Field("Event")
    history = Field(History)
    site = Field(String)
    use = Field()
    epoch = Field()
    issuer = Field()


def _event(record: Any) -> Event:
    return Event(record >> _EVENT_SHIFT & -8)


def _actor(record: Any) -> Any:
    return record & _HAS_REDUNDANT_STORE - 1


@native
def record_of(thread: Thread, site: String, use: Word, actor: Word, epoch: Word) -> Word:
    """The record of an access by `thread`, or by an engine that it starts."""
    cluster, issuer = thread.cluster, select(actor == thread.actor, ABSENT, thread.actor)
    bucket = cluster.events.at((site.address ^ site.address >> 6) + use + epoch & EVENT_BUCKETS - 1)
    event = Event(bucket[0])
    for _ in range(_EVENTS_TO_COMPARE):
        if event.exists:
            is_alike = (event.site.address == site.address) & (event.use == use)
            if is_alike & (event.epoch == epoch) & (event.issuer == issuer):
                return event.address << _EVENT_SHIFT | actor
            event = event.next
    event = Event(allocate_for_launch(cluster.worker, Event.size))
    event.history, event.site, event.use, event.epoch = cluster.history, site, use, epoch
    event.issuer, event.next, bucket[0] = issuer, bucket[0], event
    return event.address << _EVENT_SHIFT | actor


@native
def own_record(thread: Thread, site: String, use: Word) -> Word:
    return record_of(thread, site, use, thread.actor, thread.clock[thread.actor])


def _issuer(record: Any) -> Any:
    issuer = _event(record).issuer
    return select(issuer == ABSENT, _actor(record), issuer)


def _block_number(launch: Launch, record: Any) -> Any:
    """The linear index in the grid of the block that made the access."""
    number = _event(record).history.index * launch.actors + _issuer(record)
    return number // (launch.actors // launch.cluster_blocks)


@native
def log_record(thread: Thread, record: Word) -> None:
    event, worker = _event(record), thread.cluster.worker
    name = name_of_actor(worker, event.history.index, _issuer(record))
    verb = String(pick(event.use, _VERBS, "uses it in an atomic"))
    log(worker, "\n{} {}\nat {}", name, verb, event.site)


@native
def report_global_race(thread: Thread, now: Word, earlier: Word, address: Word) -> None:
    launch, worker = thread.cluster.launch, thread.cluster.worker
    number = nearest_tensor(launch, 0, address)
    if launch.tensor_count and not distance(launch.spans.at(number), address):
        tensor = launch.tensors.at(number)
        offset = (address - tensor.first) // tensor.element_bytes
        log(worker, "a race on global memory, at element offset {} of `{}`", offset, tensor.name)
    else:
        log(worker, "a race on global memory, at the address 0x{:x}", address)
    log_record(thread, now)
    log(worker, "\nand is not ordered after this:")
    log_record(thread, earlier)
    # A TMA store is checked when it ends, so it can be `now` even if it was issued first.
    fix = pick(_event(earlier).use, _WITHIN_A_BLOCK, _BETWEEN_THREADS)
    fix = pick(_event(now).use, dict.fromkeys((TMA_STORE, TMA_REDUCTION), _ORDER_STORE), fix)
    if _event(now).use & _event(earlier).use & Use.ATOMIC:
        fix = as_word(_WIDER_SCOPE)
    elif _block_number(launch, now) != _block_number(launch, earlier):
        fix = as_word(_BETWEEN_BLOCKS)
    stop(worker, RaceError, fix)


def _is_local(thread: Thread, record: Any) -> Any:
    return _event(record).history.address == thread.cluster.history.address


@native
def is_ordered(thread: Thread, clock: Clock, record: Word) -> Word:
    event, actor = _event(record), _actor(record)
    if _is_local(thread, record) and clock[actor] >= event.epoch:
        return True
    return is_released(thread.cluster, clock, event.history, actor, event.epoch)


@native
def are_mutually_atomic(thread: Thread, now: Word, earlier: Word) -> Word:
    """Whether both are atomics, and the scope of each includes the other's thread."""
    launch, first, second = thread.cluster.launch, _event(earlier).use, _event(now).use
    if not first & second & Use.ATOMIC:
        return False
    if (first | second) & BLOCK_SCOPE:
        return _block_number(launch, now) == _block_number(launch, earlier)
    return not (first | second) & CLUSTER_SCOPE or _is_local(thread, earlier)


@native
def follows_redundant_store(thread: Thread, clock: Clock) -> Word:
    """A granule cannot list every thread that stored its value, so any redundant store counts."""
    cluster = thread.cluster
    for step in range(cluster.launch.actors):
        other = cluster.threads.at((thread.actor + step) % cluster.launch.actors)
        if 0 < other.first_redundant_store <= clock[other.actor]:
            return True
    return False


@inlined
def _record_in(line: Line, plane: Any, index: Any) -> Any:
    return Words(line.planes[plane])[index] if line.planes[plane] else Int64(0)


@native
def keep_record(
    thread: Thread, clock: Clock, now: Word, line: Line, first: Word, index: Word
) -> None:
    """Put `now` in one of two planes, in place of the accesses that it follows.

    If it follows neither, one is evicted. One from another cluster is kept, as it is likelier to
    race.
    """
    chosen: Word = Int64(0)
    local_plane: Word = Int64(0)
    for plane in range(first + 1, first - 1, -1):
        if earlier := _record_in(line, plane, index):
            if _is_local(thread, earlier):
                event, actor = _event(earlier), _actor(earlier)
                is_weaker = _event(now).use & ~event.use & Use.ATOMIC
                local_plane = local_plane or plane
                if not is_weaker and (actor == _actor(now) or clock[actor] >= event.epoch):
                    Words(line.planes[plane])[index], chosen = 0, plane
        else:
            chosen = plane
    plane_of(thread.cluster.worker, line, chosen or local_plane or first + 1)[index] = now


@native
def check_granule(
    thread: Thread, clock: Clock, now: Word, line: Line, address: Word, value: Word
) -> None:
    use, index = _event(now).use, (address & LINE_BYTES - 1) >> line.granule_bits
    writes, is_atomic = use & Use.WRITES != 0, use & Use.ATOMIC != 0
    if written := _record_in(line, _WRITE, index):
        is_after = is_ordered(thread, clock, written) != 0
        if not is_after or written & _HAS_REDUNDANT_STORE:
            size = Int64(1) << line.granule_bits
            if value and libc("memcmp", address, value, size, result="i32") == 0:
                Words(line.planes[_WRITE])[index], writes = written | _HAS_REDUNDANT_STORE, False
                thread.first_redundant_store = (
                    thread.first_redundant_store or thread.clock[thread.actor]
                )
            elif not is_after and (
                writes
                or not written & _HAS_REDUNDANT_STORE
                or not follows_redundant_store(thread, clock)
            ):
                report_global_race(thread, now, written, address)
    for plane in range(select(writes, _READS, _ATOMICS), PLANES):
        if earlier := _record_in(line, plane, index):
            is_exempt = is_atomic and are_mutually_atomic(thread, now, earlier) != 0
            if not is_exempt and not is_ordered(thread, clock, earlier):
                report_global_race(thread, now, earlier, address)
            if (writes and not is_atomic) or (use & OBSERVES and plane >= _ATOMICS):
                Words(line.planes[plane])[index] = 0
    if writes and not is_atomic:
        plane_of(thread.cluster.worker, line, _WRITE)[index] = now
    else:
        keep_record(thread, clock, now, line, select(writes, _ATOMICS, _READS), index)


@native
def check_in_line(
    thread: Thread, clock: Clock, now: Word, line: Line, address: Word, size: Word, value: Word
) -> None:
    """As `check_global`, for a caller that has locked the line."""
    if (address | size) & (Int64(1) << line.granule_bits) - 1:
        split_granules(thread.cluster.worker, line, races.lowest_bit(address | size))
    start = Int64(0)
    while start < min(size, LINE_BYTES - (address & LINE_BYTES - 1)):
        check_granule(thread, clock, now, line, address + start, value and value + start)
        start += Int64(1) << line.granule_bits


@native
def check_global(
    thread: Thread, clock: Clock, now: Word, address: Word, size: Word, value: Word
) -> None:
    """Check and record an aligned access that `clock` is ordered before.

    A plain write gives the address of its `value`. That is stored here, under the line's lock, so
    that the next write is compared with it.
    """
    line = lock_line(thread.cluster.worker, address)
    check_in_line(thread, clock, now, line, address, size, value)
    if value:
        libc("memcpy", address, value, size)
    unlock(line.address_of("lock"))


@native
def access_global(
    thread: Thread, site: String, address: Word, origin: Word, size: Word, use: Word
) -> Word:
    """Check an access. Races of writes and atomics are looked for when their values are known."""
    check_in_tensor(thread, site, address, origin, size, use)
    check_aligned(thread, site, address, size)
    if thread.cluster.launch.is_checked and use == Use.READS:
        check_global(thread, thread.clock, own_record(thread, site, use), address, size, 0)
    return address
