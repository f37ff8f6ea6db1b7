"""Release-acquire ordering: an acquire synchronizes only with the releases that it observes.

A `Flag` is an address that has been released to. Its release sequence starts with a store and goes
on through read-modify-writes; a read observes every release of the sequence so far.

Within a block or a cluster, the sequence is one vector clock, which an acquire joins. Clocks have
no entries for other clusters, so between clusters the order is a graph. A `Release` points to the
one before it, and to the `Import`s that its own cluster had acquired. The graph is searched only
when two clusters have accesses that conflict.
"""

from __future__ import annotations

from typing import Any

from cute.core.numeric import select
from cute.executor import clocks
from cute.executor.clocks import BLOCK, CLUSTER, GRID
from cute.executor.heap import allocate, deallocate
from cute.executor.language import Field, Struct, Word, Words, libc, native
from cute.executor.shadow import Line, allocate_for_launch, lock, unlock
from cute.executor.state import Clock, Cluster, History, Import, Thread

_BUCKETS = 1024
_WHOLE_CLUSTER = -1


class Flag(Struct):
    """`sequence` counts its release sequences. `last` ends the present one, at the grid's scope."""

    next = Field("Flag")
    ptr = Field()
    sequence = Field()
    last = Field("Release")
    releaser = Field()


class Released(Struct):
    """A copy-on-write clock. It is shared unless `is_private`."""

    clock = Field(Clock)
    is_private = Field()


class LocalSequence(Released):
    """What one block, or the whole cluster, has released to a flag in its present sequence."""

    next = Field("LocalSequence")
    flag = Field(Flag)
    rank = Field()
    sequence = Field()
    last = Field("Release")


class Release(Released):
    """All that one cluster has released in a sequence so far, at the grid's scope.

    `serial` grows with time. `next` is the cluster's release before this one, to any flag.
    """

    history = Field(History)
    imports = Field(Import)
    serial = Field()
    next = Field("Release")
    previous = Field("Release")
    first = Field("Release")
    is_observed = Field()
    # Search state
    search = Field()
    queued = Field("Release")
    root = Field(Import)


class Search(Struct):
    """A breadth-first search for a release by `history` that follows `epoch` of `actor`."""

    number = Field()
    history = Field(History)
    actor = Field()
    epoch = Field()
    last = Field(Release)
    found = Field(Release)


def _same(a: Any, b: Any) -> Any:
    return a.address == b.address


def _identity(thread: Thread) -> Any:
    return thread.cluster.index * thread.cluster.launch.actors + thread.actor + 1


@native
def find_flag(line: Line, ptr: Word) -> Flag:
    flag = line.flags
    while flag.exists and flag.ptr != ptr:
        flag = flag.next
    return Flag(flag)


@native
def local_sequence(thread: Thread, flag: Flag, scope: Word) -> LocalSequence:
    cluster, rank = thread.cluster, select(scope == BLOCK, thread.block.rank, _WHOLE_CLUSTER)
    if not cluster.sequences.exists:
        cluster.sequences = allocate(cluster, 8 * _BUCKETS)
    bucket = cluster.sequences.at(flag.ptr >> 2 & _BUCKETS - 1)
    local = LocalSequence(bucket[0])
    while local.exists and not (_same(local.flag, flag) and local.rank == rank):
        local = local.next
    if not local.exists:
        local = LocalSequence(allocate(cluster, LocalSequence.size))
        local.flag, local.rank, local.next, bucket[0] = flag, rank, bucket[0], local
    if local.sequence != flag.sequence:
        if local.is_private:
            deallocate(cluster, local.clock, clocks.clock_bytes(cluster.launch))
        local.sequence, local.clock, local.is_private, local.last = flag.sequence, 0, False, 0
    return local


def _length(cluster: Cluster, scope: Any) -> Any:
    """Other clusters have no use for the half of a clock that is about proxy fences."""
    return cluster.launch.clock_length * select(scope == GRID, 1, 2)


@native
def copy_clock(cluster: Cluster, clock: Clock, scope: Word) -> Word:
    size = _length(cluster, scope) * Clock.size
    made = allocate_for_launch(cluster.worker, size) if scope == GRID else allocate(cluster, size)
    libc("memcpy", made, clock, size)
    return made


@native
def add_clock(thread: Thread, released: Released, scope: Word, clock: Clock) -> None:
    """One fence can come before atomics on many addresses, which share a copy of its clock."""
    cluster, is_from_fence = thread.cluster, not _same(clock, thread.clock)
    if not released.clock.exists and is_from_fence:
        if not thread.fence_copies[scope]:
            thread.fence_copies[scope] = copy_clock(cluster, clock, scope)
        released.clock = thread.fence_copies[scope]
    elif not is_from_fence or released.clock.address != thread.fence_copies[scope]:
        if not released.is_private:
            start = select(released.clock.exists, released.clock.address, clock.address)
            released.clock, released.is_private = copy_clock(cluster, start, scope), True
        clocks.join_entries(released.clock, clock, _length(cluster, scope))


@native
def release_to_grid(thread: Thread, flag: Flag, clock: Clock) -> None:
    cluster, last = thread.cluster, flag.last
    launch, history = cluster.launch, cluster.history
    lock(cluster.worker, launch.address_of("releases_lock"))
    launch.releases += 1
    # The cluster's own last release can still grow, until another cluster has seen it.
    if not last.exists or not _same(last.history, history) or last.is_observed:
        local = local_sequence(thread, flag, CLUSTER)
        made = Release(allocate_for_launch(cluster.worker, Release.size))
        made.history, made.previous, made.next = history, last, history.releases
        made.first = last.first.address if last.exists else made.address
        if local.last.exists:
            made.clock = local.last.clock
        history.releases = local.last = flag.last = made
        history.first_serial = history.first_serial or launch.releases
    flag.last.serial, flag.last.imports = launch.releases, history.imports
    add_clock(thread, flag.last, GRID, clock)
    unlock(launch.address_of("releases_lock"))


@native
def release_at(thread: Thread, line: Line, ptr: Word, widest: Word, is_release: Word) -> None:
    """An atomic write. If it is relaxed, it releases only what came before a fence."""
    cluster = thread.cluster
    if not is_release:
        clocks.gather_fences(thread)
    scopes = select(is_release, -1, thread.fence_scopes & cluster.fence_scopes)
    for scope in range(widest + 1):
        if scopes >> scope & 1:
            if not (flag := find_flag(line, ptr)).exists:
                flag = Flag(allocate_for_launch(cluster.worker, Flag.size))
                flag.ptr, flag.next, line.flags = ptr, line.flags, flag
            flag.releaser = _identity(thread)
            clock = thread.clock if is_release else clocks.fence_clock(thread, scope)
            if scope == GRID:
                release_to_grid(thread, flag, clock)
            elif scope == BLOCK or cluster.launch.cluster_blocks > 1:
                add_clock(thread, local_sequence(thread, flag, scope), scope, clock)
    if is_release:
        clocks.tick(thread)


@native
def end_sequence(thread: Thread, line: Line, ptr: Word) -> None:
    """An atomic store starts a new sequence, unless its own thread made the last release."""
    flag = find_flag(line, ptr)
    if flag.exists and flag.releaser != _identity(thread):
        flag.sequence, flag.last, flag.releaser = flag.sequence + 1, 0, 0


@native
def record_import(thread: Thread, release: Release, is_acquired: Word) -> None:
    """Add to the cluster's imports, or to those that wait for a fence. Polling adds only one."""
    cluster, epoch = thread.cluster, thread.clock[thread.actor]
    last = Import(thread.last_imports[is_acquired])
    if last.exists and last.epoch == epoch and _same(last.release.first, release.first):
        if release.serial > last.release.serial:
            last.release = release
    elif not last.exists or not _same(last.release, release):
        made = Import(allocate_for_launch(cluster.worker, Import.size))
        made.actor, made.epoch, made.release = thread.actor, epoch, release
        places = cluster.history.address_of("imports"), cluster.address_of("unfenced_imports")
        first = Words(select(is_acquired, *places))
        made.next, first[0], thread.last_imports[is_acquired] = first[0], made, made


@native
def observe_at(thread: Thread, line: Line, ptr: Word, widest: Word, is_acquire: Word) -> None:
    """An atomic read. If it is relaxed, what it observes is acquired only by a later fence."""
    cluster, flag = thread.cluster, find_flag(line, ptr)
    if not flag.exists:
        return
    for scope in range(min(widest, CLUSTER) + 1):
        released = local_sequence(thread, flag, scope).clock
        if is_acquire:
            clocks.acquire(thread, released)
        elif released.exists:
            observed = clocks.clock_in(cluster, thread.observed_clocks.at(scope))
            clocks.join(cluster.launch, observed, released)
    release = flag.last
    if release.exists and _same(release.history, cluster.history):
        release = release.previous
    if release.exists and widest == GRID:
        release.is_observed = True
        record_import(thread, release, is_acquire)


@native
def acquire_observed(thread: Thread, widest: Word) -> None:
    """A fence. It also serves reads by other threads, if a barrier orders them before it."""
    for scope in range(min(widest, CLUSTER) + 1):
        clocks.acquire(thread, thread.observed_clocks[scope])
    if widest != GRID:
        return
    link, clock = Words(thread.cluster.address_of("unfenced_imports")), thread.clock
    while (seen := Import(link[0])).exists:
        is_known = seen.acquired.exists and clock[seen.acquired.actor] >= seen.acquired.epoch
        if clock[seen.actor] >= seen.epoch and not is_known:
            record_import(thread, seen.release, True)
            seen.acquired = thread.last_imports[True]
        if seen.actor == thread.actor and seen.epoch == clock[seen.actor]:
            link[0] = seen.next  # Whoever comes after the read also comes after this fence.
        else:
            link = Words(seen.address_of("next"))


@native
def enqueue_release(search: Search, release: Release, root: Import) -> Word:
    """Returns whether it was queued.

    Releases older than the target cluster's first one are pruned.
    """
    if not release.exists or release.search == search.number:
        return False
    if release.serial < search.history.first_serial:
        return False
    release.search, release.root, release.queued = search.number, root, 0
    search.last.queued, search.last = release, release
    return True


@native
def search_imports(search: Search, first: Import, clock: Clock, root: Import) -> None:
    """Look in the sequence of each import that `clock` follows. `root` is what led to these."""
    each = first
    while each.exists and not search.found.exists:
        release, way = each.release, select(root.exists, root.address, each.address)
        if clock[each.actor] >= each.epoch and enqueue_release(search, release, way):
            own = search.history.releases
            while own.exists and (
                not _same(own.first, release.first) or own.serial > release.serial
            ):
                own = own.next
            if own.exists and own.clock[search.actor] >= search.epoch:
                search.found = own
        each = each.next


@native
def is_released(cluster: Cluster, clock: Clock, history: History, actor: Word, epoch: Word) -> Word:
    """Whether releases to the grid order an epoch of `history`'s `actor` before `clock`."""
    launch, known, way = cluster.launch, cluster.found_release, cluster.found_through
    is_known = known.exists and _same(known.history, history) and known.clock[actor] >= epoch
    if is_known and clock[way.actor] >= way.epoch:
        return True
    lock(cluster.worker, launch.address_of("releases_lock"))
    launch.searches += 1
    search, release = Search.on_stack(), Release.on_stack()
    search.number, search.last = launch.searches, release
    search.history, search.actor, search.epoch = history, actor, epoch
    search_imports(search, cluster.history.imports, clock, 0)
    while not search.found.exists and (release := release.queued).exists:
        enqueue_release(search, release.previous, release.root)
        search_imports(search, release.imports, release.clock, release.root)
    if search.found.exists:
        cluster.found_release, cluster.found_through = search.found, search.last.root
    unlock(launch.address_of("releases_lock"))
    return search.found.exists
