"""Happens-before, as vector clocks.

An actor is a thread or an engine: the TMA loads of one mbarrier, the TMA stores of one warp, the
wgmmas of one warpgroup, or the setting up of one block's mbarriers. Each counts epochs. The first
half of a clock holds, for each actor, its last epoch that is ordered before the clock's owner. The
second half holds the last that is so ordered through a proxy fence, as TMA and wgmma need.
"""

from __future__ import annotations

from typing import Any

from cute.dialects.ir.vectors import where
from cute.dialects.targets.cpu.abi import code
from cute.executor.heap import allocate
from cute.executor.language import String, Word, Words, clear, libc, native
from cute.executor.state import Block, Clock, Cluster, Launch, Meeting, Thread, Warp
from cute.isa.nvidia.targets import MAX_BLOCK_THREADS, WARP_SIZE

_LANES = 16
_LOAD_ENGINES = 64
"""Further mbarriers share these, which can hide a race but never makes one up."""
_STORE_ENGINES = MAX_BLOCK_THREADS // WARP_SIZE
ENGINES_PER_BLOCK = 128


def _engines_of(launch: Launch, block: Block) -> Any:
    return launch.actors + block.rank * ENGINES_PER_BLOCK


def load_engine(launch: Launch, block: Block, mbarrier_offset: Any) -> Any:
    return _engines_of(launch, block) + mbarrier_offset // 8 % _LOAD_ENGINES


def store_engine(thread: Thread) -> Any:
    return _engines_of(thread.cluster.launch, thread.block) + _LOAD_ENGINES + thread.warp.number


def wgmma_engine(thread: Thread) -> Any:
    first = _engines_of(thread.cluster.launch, thread.block) + _LOAD_ENGINES + _STORE_ENGINES
    return first + thread.warp.number // 4


def setup_engine(thread: Thread) -> Any:
    return _engines_of(thread.cluster.launch, thread.block) + ENGINES_PER_BLOCK - 1


def clock_bytes(launch: Launch) -> Any:
    return 2 * launch.clock_length * Clock.size


@native
def clock_in(cluster: Cluster, place: Word) -> Clock:
    """The clock that the field at `place` points to. It is made on first use."""
    field = Words(place)
    if not field[0]:
        field[0] = allocate(cluster, clock_bytes(cluster.launch))
    return Clock(field[0])


def gathering_of(cluster: Cluster, meeting: Meeting) -> Any:
    return clock_in(cluster, meeting.place_of("gathering"))


@native
def next_epoch(cluster: Cluster, engine: Word) -> Word:
    epochs = clock_in(cluster, cluster.place_of("engine_epochs"))
    epochs[engine] += 1
    return epochs[engine]


@native
def join(launch: Launch, into: Clock, other: Clock) -> None:
    for index in range(0, 2 * launch.clock_length, _LANES):
        a, b = into.vector(index, _LANES), other.vector(index, _LANES)
        into[index] = where(a > b, a, b)


@native
def common_clock(cluster: Cluster, warp: Warp) -> Clock:
    """What is ordered before every lane of the warp."""
    common = clock_in(cluster, cluster.place_of("scratch_clock"))
    libc("memcpy", common, warp.lanes.clock, clock_bytes(cluster.launch))
    for lane in range(1, WARP_SIZE):
        other = warp.lanes.at(lane).clock
        for index in range(0, 2 * cluster.launch.clock_length, _LANES):
            a, b = common.vector(index, _LANES), other.vector(index, _LANES)
            common[index] = where(a < b, a, b)
    return Clock(common)


@native
def epoch_of(thread: Thread) -> Word:
    return thread.clock[thread.actor] if thread.cluster.launch.clock_length else 0


def tick(thread: Thread) -> None:
    thread.clock[thread.actor] += 1


@native
def release(thread: Thread, meeting: Meeting) -> None:
    cluster = thread.cluster
    if cluster.launch.clock_length:
        join(cluster.launch, gathering_of(cluster, meeting), thread.clock)
        tick(thread)


@native
def release_relaxed(thread: Thread, meeting: Meeting, spans_blocks: Word) -> None:
    """A relaxed operation passes on only what came before the thread's last fence.

    That goes to the thread's own block, and to `meeting` if both it and a fence span the cluster.
    """
    cluster = thread.cluster
    if thread.has_fenced:
        join(cluster.launch, gathering_of(cluster, thread.block.atomics), thread.clock_at_fence)
    if thread.has_fenced_cluster and spans_blocks:
        join(cluster.launch, gathering_of(cluster, meeting), thread.clock_at_fence)


@native
def end_phase(cluster: Cluster, meeting: Meeting) -> None:
    if meeting.gathering.exists:
        released = clock_in(cluster, meeting.place_of("released"))
        libc("memcpy", released, meeting.gathering, clock_bytes(cluster.launch))


@native
def acquire(thread: Thread, clock: Clock) -> None:
    if clock.exists:
        join(thread.cluster.launch, thread.clock, clock)


@native
def release_fence(thread: Thread, spans_blocks: Word) -> None:
    launch = thread.cluster.launch
    if launch.clock_length:
        thread.has_fenced = True
        thread.has_fenced_cluster |= spans_blocks
        libc("memcpy", thread.clock_at_fence, thread.clock, clock_bytes(launch))
        tick(thread)


@native
def mbarrier_init_fence(thread: Thread, site: String) -> None:
    """It orders the setting up of mbarriers, and nothing else."""
    launch = thread.cluster.launch
    if launch.clock_length:
        if not thread.has_fenced and not thread.has_fenced_cluster:
            clear(thread.clock_at_fence, clock_bytes(launch))
        thread.has_fenced_cluster, engine = True, setup_engine(thread)
        thread.clock_at_fence[engine] = thread.clock[engine]


@native
def async_proxy_fence(thread: Thread, site: String, space: Word) -> None:
    length = thread.cluster.launch.clock_length
    if length and space != code("space", "global"):
        libc("memcpy", thread.clock.at(length), thread.clock, length * Clock.size)
        tick(thread)
