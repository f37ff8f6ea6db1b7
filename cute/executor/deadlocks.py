"""Deadlock reports: which threads wait for what, once no thread can make progress."""

from __future__ import annotations

from cute.core.numeric import Int64
from cute.errors import DeadlockError
from cute.executor.barriers import threads_needed
from cute.executor.language import Word, native, pick
from cute.executor.mbarriers import MBarrier
from cute.executor.reports import array_at, log, log_element, stop
from cute.executor.state import Cluster, Thread, Wait
from cute.executor.warps import first_lanes, has

_MAX_GROUPS = 12


@native
def log_reason(thread: Thread) -> None:
    cluster, reason, subject = thread.cluster, thread.reason, thread.subject
    worker = cluster.worker
    if reason == Wait.WARP:
        log(worker, "for the lanes 0x{:x} of the warp to reach the same instruction", subject)
    elif reason == Wait.BARRIER:
        barrier = thread.block.barriers.at(subject)
        counts = barrier.phase, barrier.arrived, threads_needed(thread.block, barrier)
        log(
            worker,
            "on barrier {} in phase {}, where {} of {} threads have arrived",
            subject,
            *counts,
        )
        if gone := cluster.launch.block_warps - thread.block.live_warps:
            log(worker, "; {} of the block's warps have exited", gone)
    elif reason == Wait.CLUSTER:
        counts = cluster.phase, cluster.arrived, cluster.live
        log(worker, "on the cluster's barrier in phase {}, where {} of {} have arrived", *counts)
    elif reason == Wait.MBARRIER:
        mbarrier = MBarrier(subject)
        log(worker, "on the mbarrier in ")
        log_element(worker, array_at(cluster.launch, mbarrier.offset), mbarrier.offset)
        text = ", for phase {} (parity {}), which lacks {} of {} arrivals"
        log(worker, text, mbarrier.phase, mbarrier.phase % 2, mbarrier.arrivals_due, mbarrier.count)
        if mbarrier.bytes_due > 0:
            log(worker, " and {} bytes", mbarrier.bytes_due)
        if mbarrier.bytes_due < 0:
            log(worker, " and got {} bytes more than it expected", -mbarrier.bytes_due)
    elif reason == Wait.WARPGROUP:
        log(worker, "for warp {} to commit the same wgmmas", subject)
    elif reason == Wait.TENSOR_MEMORY:
        log(worker, "for {} free columns of tensor memory", subject)
    elif reason == Wait.PEER:
        log(worker, "for the other block of its pair to allocate or free tensor memory too")
    elif reason == Wait.REGISTERS:
        log(worker, "for {} registers each, which the other warps do not give up", subject)
    else:
        log(worker, "in a loop that polls, and changes nothing")


@native
def log_group(first: Thread, last: Thread) -> None:
    worker, position = first.cluster.worker, first.block.position
    warps = first.warp.number, last.warp.number
    if warps[0] == warps[1]:
        log(worker, "\nwarp {}", warps[0])
    else:
        log(worker, "\nwarps {} to {}", *warps)
    if first.address == last.address and has(last.warp.launched, 1):
        log(worker, " (thread {})", first.number)
    elif first.lane or last.warp.launched & ~first_lanes(last.lane + 1):
        log(worker, " (threads {} to {})", first.number, last.number)
    log(worker, " of block ({},{},{}): waiting ", position[0], position[1], position[2])
    log_reason(first)
    log(worker, "\nat {}", first.site)


@native
def have_same_wait(a: Thread, b: Thread) -> Word:
    same_place = a.block.address == b.block.address and a.site.address == b.site.address
    return same_place and a.reason == b.reason and a.subject == b.subject


@native
def report_deadlock(cluster: Cluster, polls: Word) -> None:
    """If any thread `polls`, it may be waiting for any other cluster, and those are stuck too."""
    launch, worker = cluster.launch, cluster.worker
    log(worker, "deadlock: no thread can go on")
    actor, groups = Int64(0), 0
    while actor < launch.actors:
        first = cluster.threads.at(actor)
        actor += 1
        if has(first.warp.live, first.lane):
            while actor < launch.actors and have_same_wait(first, cluster.threads.at(actor)):
                actor += 1
            groups += 1
            if groups <= _MAX_GROUPS:
                log_group(first, cluster.threads.at(actor - 1))
    if groups > _MAX_GROUPS:
        log(worker, "\nand {} more groups of threads", groups - _MAX_GROUPS)
    if polls and launch.resident > 1:
        log(
            worker,
            "\nThis is the first of {} blocks that are stuck.",
            launch.resident * launch.cluster_blocks,
        )
    if polls and launch.resident == launch.max_resident and launch.next_cluster < launch.clusters:
        blocks = launch.max_resident * launch.cluster_blocks
        text = "\nOnly {} blocks fit on the {} multiprocessors, so others have not started."
        log(worker, text, blocks, launch.gpu.multiprocessors)
    fix = "check each barrier's count, bytes and phase, and that every thread it counts reaches it."
    unmet = "check that something writes what the loop waits for, and that it gets to run."
    stop(worker, DeadlockError, pick(polls, {1: unmet}, fix))
