"""Block and cluster barriers, and register reallocation between warps (setmaxnreg)."""

from __future__ import annotations

from cute.core.numeric import Int64, select
from cute.dialects.targets.cpu.abi import ABSENT
from cute.errors import BarrierError
from cute.executor import clocks
from cute.executor.fibers import suspend
from cute.executor.language import String, Word, native
from cute.executor.reports import fault, log, stop
from cute.executor.state import Block, Cluster, NamedBarrier, Thread, Wait
from cute.executor.warps import (
    Collective,
    all_lanes,
    broadcast_result,
    check_converged,
    converge,
    converge_full_warp,
    has,
)
from cute.isa.nvidia.targets import NAMED_BARRIERS


@native
def threads_needed(block: Block, barrier: NamedBarrier) -> Word:
    """Warps arrive as a unit, and those that have exited are not waited for."""
    return select(
        barrier.expected == ABSENT, block.live_warps * block.warps.lane_count, barrier.expected
    )


@native
def try_complete_barrier(cluster: Cluster, block: Block, barrier: NamedBarrier) -> None:
    if barrier.arrived and barrier.arrived >= threads_needed(block, barrier):
        if cluster.launch.is_checked and barrier.expected == ABSENT and block.exited.exists:
            text = "a barrier of the whole block is divergent\n{} waits\nat {}\nbut {} has exited"
            log(cluster.worker, text, barrier.last_thread, barrier.last_site, block.exited)
            fix = "let every thread reach it: move it out of the branch, or return only after it."
            stop(cluster.worker, BarrierError, fix)
        barrier.arrived, barrier.phase = 0, barrier.phase + 1
        clocks.end_phase(cluster, barrier.sync)


@native
def arrive_at_barrier(thread: Thread, site: String, name: Word, threads: Word) -> NamedBarrier:
    """Each lane's `result` becomes the phase that it has arrived for."""
    cluster, warp, warp_size = thread.cluster, thread.warp, thread.warp.lane_count
    if name >= NAMED_BARRIERS or (threads != ABSENT and (threads % warp_size or not threads)):
        fix = f"use a barrier below {NAMED_BARRIERS}, and a multiple of 32 threads."
        fault(thread, site, BarrierError, "names barrier {} for {} threads", name, threads, fix=fix)
    barrier = thread.block.barriers.at(name)
    instruction = Collective.BARRIER + name * Collective.VARIANT
    if lanes := converge(thread, site, instruction, all_lanes(thread)):
        if cluster.launch.is_checked:
            check_converged(thread, site, warp.launched)
            for lane in range(warp_size):
                if has(lanes, lane):
                    clocks.release(warp.lanes.at(lane), barrier.sync)
        whole = cluster.launch.block_warps * warp_size
        counts = [select(each == ABSENT, whole, each) for each in (threads, barrier.expected)]
        if barrier.arrived and counts[0] != counts[1]:
            text = (
                "warps disagree about barrier {}\n{} counts {} threads\nat {}\n{} counts {}\nat {}"
            )
            earlier = barrier.last_thread, counts[1], barrier.last_site
            log(cluster.worker, text, name, thread, counts[0], site, *earlier)
            stop(cluster.worker, BarrierError, "give each group of warps a barrier_id of its own.")
        broadcast_result(thread, lanes, barrier.phase)
        barrier.arrived, barrier.expected = barrier.arrived + warp_size, threads
        barrier.last_thread, barrier.last_site = thread, site
        try_complete_barrier(cluster, thread.block, barrier)
    return NamedBarrier(barrier)


@native
def barrier_arrive(thread: Thread, site: String, name: Word, threads: Word) -> None:
    arrive_at_barrier(thread, site, name, threads)


@native
def barrier_sync(thread: Thread, site: String, name: Word, threads: Word) -> None:
    barrier = arrive_at_barrier(thread, site, name, threads)
    if barrier.phase == thread.result:
        suspend(thread, site, Wait.BARRIER, name, barrier.address_of("phase"), thread.result)
    clocks.acquire(thread, barrier.sync.released)


@native
def try_complete_cluster_barrier(cluster: Cluster) -> None:
    if cluster.arrived and cluster.arrived == cluster.live:
        cluster.arrived, cluster.phase = 0, cluster.phase + 1
        clocks.end_phase(cluster, cluster.sync)


@native
def check_barrier_order(thread: Thread, site: String, unmatched_arrivals: Word) -> None:
    if thread.cluster_arrivals - thread.cluster_waits != unmatched_arrivals:
        text = "uses the cluster's barrier out of order, after {} arrivals and {} waits"
        counts = thread.cluster_arrivals, thread.cluster_waits
        fault(thread, site, BarrierError, text, *counts, fix="alternate arrive and wait.")


@native
def cluster_arrive(thread: Thread, site: String, is_relaxed: Word) -> None:
    cluster = thread.cluster
    check_barrier_order(thread, site, 0)
    if is_relaxed:
        clocks.release_relaxed(thread, thread.block.relaxed_arrivals, clocks.BLOCK)
        clocks.release_relaxed(thread, cluster.sync, clocks.CLUSTER)
    else:
        clocks.release(thread, cluster.sync)
    thread.cluster_arrivals += 1
    cluster.arrived += 1
    try_complete_cluster_barrier(cluster)


@native
def cluster_wait(thread: Thread, site: String) -> None:
    cluster, phase = thread.cluster, thread.cluster_waits
    check_barrier_order(thread, site, 1)
    if cluster.phase == phase:
        suspend(thread, site, Wait.CLUSTER, 0, cluster.address_of("phase"), phase)
    thread.cluster_waits = phase + 1
    thread.block.cluster_waits = max(thread.block.cluster_waits, phase + 1)
    clocks.acquire(thread, cluster.sync.released)
    clocks.acquire(thread, thread.block.relaxed_arrivals.arrivals)


@native
def leave_barriers(thread: Thread) -> None:
    """A thread that exits is no longer waited for."""
    cluster, block, warp = thread.cluster, thread.block, thread.warp
    block.exited = thread
    warp.live &= ~(Int64(1) << thread.lane)
    warp.version += 1
    if not warp.live:
        block.live_warps -= 1
        for name in range(NAMED_BARRIERS):
            try_complete_barrier(cluster, block, block.barriers.at(name))
    cluster.live -= 1
    cluster.arrived -= thread.cluster_arrivals > cluster.phase
    try_complete_cluster_barrier(cluster)


@native
def set_max_registers(thread: Thread, site: String, count: Word, is_increase: Word) -> None:
    block, warp = thread.block, thread.warp
    if converge_full_warp(thread, site):
        if select(is_increase, count < warp.registers, count > warp.registers):
            text = "would go from {} registers to {}, which is the wrong way for this instruction"
            fix = "call setmaxregister_increase to get more, and setmaxregister_decrease for fewer."
            fault(thread, site, BarrierError, text, warp.registers, count, fix=fix)
        while (extra := count - warp.registers) > (spare := block.spare_registers):
            suspend(thread, site, Wait.REGISTERS, count, block.address_of("spare_registers"), spare)
        block.spare_registers, warp.registers = block.spare_registers - extra, count
    converge_full_warp(thread, site)
