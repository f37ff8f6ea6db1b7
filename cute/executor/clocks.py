"""Happens-before, as vector clocks.

An actor is a thread or an engine: the TMA loads of one mbarrier, the reads or the writes of one
warp's TMA stores, the wgmmas of one warpgroup, or the setting up of one block's mbarriers. Each
counts epochs. The first half of a clock holds, for each actor of the cluster, its last epoch that
is ordered before the clock's owner. The second half holds the last that is so ordered through a
proxy fence, as TMA and wgmma need.
"""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Int64
from cute.dialects.ir.vectors import where
from cute.dialects.targets.cpu.abi import code
from cute.executor.heap import allocate
from cute.executor.language import String, Word, Words, clear, libc, native
from cute.executor.state import SCOPES, BarrierClocks, Block, Clock, Cluster, Launch, Thread, Warp
from cute.isa.nvidia.targets import MAX_BLOCK_THREADS, WARP_SIZE

_LANES = 16
_LOAD_ENGINES = 64
"""Further mbarriers share these engines, which can hide a race but never reports a false one."""
_STORE_ENGINES = MAX_BLOCK_THREADS // WARP_SIZE
ENGINES_PER_BLOCK = 144
_TENSOR_ENGINES_PER_WARP = 4
BLOCK, CLUSTER, GRID = (code("scope", name) for name in ("cta", "cluster", "gpu"))


def _engines_of(launch: Launch, block: Block) -> Any:
    return launch.actors + block.rank * ENGINES_PER_BLOCK


def load_engine(launch: Launch, block: Block, mbarrier_offset: Any) -> Any:
    return _engines_of(launch, block) + mbarrier_offset // 8 % _LOAD_ENGINES


def store_engine(thread: Thread) -> Any:
    return _engines_of(thread.cluster.launch, thread.block) + _LOAD_ENGINES + thread.warp.number


def writing_engine(thread: Thread) -> Any:
    """A TMA store writes global memory some time after it has read shared memory."""
    return store_engine(thread) + _STORE_ENGINES


def wgmma_engine(thread: Thread) -> Any:
    first = _engines_of(thread.cluster.launch, thread.block) + _LOAD_ENGINES + 2 * _STORE_ENGINES
    return first + thread.warp.number // 4


def setup_engine(thread: Thread) -> Any:
    return _engines_of(thread.cluster.launch, thread.block) + ENGINES_PER_BLOCK - 1


def tensor_engine(thread: Thread, kind: Any) -> Any:
    """One of a warp's engines for tcgen05. They come last, and only if the kernel needs them."""
    launch = thread.cluster.launch
    first = launch.actors + launch.cluster_blocks * ENGINES_PER_BLOCK
    return first + thread.actor // WARP_SIZE * _TENSOR_ENGINES_PER_WARP + kind


def count_tensor_engines(launch: Launch) -> Any:
    return launch.actors // WARP_SIZE * _TENSOR_ENGINES_PER_WARP + _LANES - 1 & -_LANES


def clock_bytes(launch: Launch) -> Any:
    return 2 * launch.clock_length * Clock.size


@native
def clock_in(cluster: Cluster, ptr: Word) -> Clock:
    """The clock that the field at `ptr` points to. It is made on first use."""
    field = Words(ptr)
    if not field[0]:
        field[0] = allocate(cluster, clock_bytes(cluster.launch))
    return Clock(field[0])


def arrivals_of(cluster: Cluster, sync: BarrierClocks) -> Any:
    return clock_in(cluster, sync.address_of("arrivals"))


@native
def next_epoch(cluster: Cluster, engine: Word) -> Word:
    epochs = clock_in(cluster, cluster.address_of("engine_epochs"))
    epochs[engine] += 1
    return epochs[engine]


@native
def join_entries(into: Clock, other: Clock, count: Word) -> None:
    for index in range(0, count, _LANES):
        a, b = into.vector(index, _LANES), other.vector(index, _LANES)
        into[index] = where(a > b, a, b)


def join(launch: Launch, into: Clock, other: Clock) -> None:
    join_entries(into, other, 2 * launch.clock_length)


@native
def common_clock(cluster: Cluster, warp: Warp) -> Clock:
    """The minimum of the lanes' clocks: what happens before every lane of the warp."""
    common = clock_in(cluster, cluster.address_of("scratch_clock"))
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
    thread.cluster.has_used_clocks = True


@native
def release(thread: Thread, sync: BarrierClocks) -> None:
    cluster = thread.cluster
    if cluster.launch.clock_length:
        join(cluster.launch, arrivals_of(cluster, sync), thread.clock)
        tick(thread)


@native
def fence_clock(thread: Thread, scope: Word) -> Clock:
    """The thread's clock at its last fence of `scope` or a wider one."""
    size = clock_bytes(thread.cluster.launch)
    clock = Clock(thread.fence_clocks.address + scope * thread.cluster.launch.actors * size)
    if not thread.fence_scopes >> scope & 1:
        thread.fence_scopes |= Int64(1) << scope
        clear(clock, size)
    return clock


@native
def release_relaxed(thread: Thread, sync: BarrierClocks, scope: Word) -> None:
    """A relaxed arrival releases only the accesses that precede a fence."""
    cluster = thread.cluster
    if thread.fence_scopes >> scope & 1:
        join(cluster.launch, arrivals_of(cluster, sync), fence_clock(thread, scope))


@native
def end_phase(cluster: Cluster, sync: BarrierClocks) -> None:
    if sync.arrivals.exists:
        released = clock_in(cluster, sync.address_of("released"))
        libc("memcpy", released, sync.arrivals, clock_bytes(cluster.launch))


@native
def acquire(thread: Thread, clock: Clock) -> None:
    if clock.exists:
        join(thread.cluster.launch, thread.clock, clock)
        thread.has_acquired = thread.cluster.has_used_clocks = True


@native
def release_fence(thread: Thread, widest: Word) -> None:
    for scope in range(widest + 1):
        clock = fence_clock(thread, scope)
        thread.earlier_fences[scope], thread.fence_copies[scope] = clock[thread.actor], 0
        libc("memcpy", clock, thread.clock, clock_bytes(thread.cluster.launch))
        thread.cluster.fence_scopes |= Int64(1) << scope
    thread.has_acquired = False
    tick(thread)


@native
def gather_fences(thread: Thread) -> None:
    """Inherit the fences of other threads that happen before this one (fence cumulativity).

    So all of a block's threads can write and fence, and after a barrier one can set a flag.
    """
    cluster = thread.cluster
    if not thread.has_acquired or not cluster.fence_scopes:
        return
    thread.has_acquired = False
    for actor in range(cluster.launch.actors):
        other, known = cluster.threads.at(actor), thread.clock[actor]
        for scope in range(SCOPES):
            if other.fence_scopes >> scope & 1:
                theirs, own = fence_clock(other, scope), fence_clock(thread, scope)
                if own[actor] < theirs[actor] < known:
                    join(cluster.launch, own, theirs)
                    thread.fence_copies[scope] = 0
                elif own[actor] < other.earlier_fences[scope] < known:
                    own[actor], thread.fence_copies[scope] = other.earlier_fences[scope], 0


@native
def mbarrier_init_fence(thread: Thread, site: String) -> None:
    """This fence orders only the initialization of mbarriers."""
    if thread.cluster.launch.clock_length:
        engine = setup_engine(thread)
        fence_clock(thread, CLUSTER)[engine] = thread.clock[engine]
        thread.fence_copies[CLUSTER] = 0


@native
def async_proxy_fence(thread: Thread, site: String, space: Word) -> None:
    length = thread.cluster.launch.clock_length
    if length and space != code("space", "global"):
        libc("memcpy", thread.clock.at(length), thread.clock, length * Clock.size)
        tick(thread)
