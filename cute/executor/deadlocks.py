"""Saying who waits for what, once nothing can happen any more."""

from __future__ import annotations

from cute.core.numeric import Int64
from cute.errors import DeadlockError
from cute.executor.barriers import threads_needed
from cute.executor.language import Word, native, pick
from cute.executor.mbarriers import MBarrier
from cute.executor.reports import array_at, say, say_element, stop
from cute.executor.state import Cluster, Thread, Wait
from cute.executor.warps import has
from cute.isa.nvidia.targets import CPU_MULTIPROCESSORS

_MOST_GROUPS = 12


@native
def say_reason(thread: Thread) -> None:
    cluster, reason, subject = thread.cluster, thread.reason, thread.subject
    worker = cluster.worker
    if reason == Wait.WARP:
        say(worker, "for the lanes 0x{:x} of the warp to reach the same instruction", subject)
    elif reason == Wait.BARRIER:
        barrier = thread.block.barriers.at(subject)
        counts = barrier.phase, barrier.arrived, threads_needed(thread.block, barrier)
        say(
            worker,
            "on barrier {} in phase {}, where {} of {} threads have arrived",
            subject,
            *counts,
        )
        if gone := cluster.launch.block_warps - thread.block.live_warps:
            say(worker, "; {} of the block's warps have exited", gone)
    elif reason == Wait.CLUSTER:
        counts = cluster.phase, cluster.arrived, cluster.live
        say(worker, "on the cluster's barrier in phase {}, where {} of {} have arrived", *counts)
    elif reason == Wait.MBARRIER:
        mbarrier = MBarrier(subject)
        say(worker, "on the mbarrier in ")
        say_element(worker, array_at(cluster.launch, mbarrier.offset), mbarrier.offset)
        text = ", for phase {} (parity {}), which lacks {} of {} arrivals"
        say(worker, text, mbarrier.phase, mbarrier.phase % 2, mbarrier.arrivals_due, mbarrier.count)
        if mbarrier.bytes_due > 0:
            say(worker, " and {} bytes", mbarrier.bytes_due)
        if mbarrier.bytes_due < 0:
            say(worker, " and got {} bytes more than it expected", -mbarrier.bytes_due)
    elif reason == Wait.WARPGROUP:
        say(worker, "for warp {} to commit the same wgmmas", subject)
    elif reason == Wait.REGISTERS:
        say(worker, "for {} registers each, which the other warps do not give up", subject)
    else:
        say(worker, "in a loop that polls, and changes nothing")


@native
def say_group(first: Thread, last: Thread) -> None:
    worker, position = first.cluster.worker, first.block.position
    warps = first.warp.number, last.warp.number
    if warps[0] == warps[1]:
        say(worker, "\nwarp {}", warps[0])
    else:
        say(worker, "\nwarps {} to {}", *warps)
    if first.address == last.address and has(last.warp.launched, 1):
        say(worker, " (thread {})", first.number)
    elif first.lane or has(last.warp.launched, last.lane + 1):
        say(worker, " (threads {} to {})", first.number, last.number)
    say(worker, " of block ({},{},{}): waiting ", position[0], position[1], position[2])
    say_reason(first)
    say(worker, "\nat {}", first.site)


@native
def wait_alike(a: Thread, b: Thread) -> Word:
    same_place = a.block.address == b.block.address and a.site.address == b.site.address
    return same_place and a.reason == b.reason and a.subject == b.subject


@native
def report_deadlock(cluster: Cluster, polls: Word) -> None:
    """If any thread `polls`, it may be waiting for any other cluster, and those are stuck too."""
    launch, worker = cluster.launch, cluster.worker
    say(worker, "deadlock: no thread can go on")
    actor, groups = Int64(0), 0
    while actor < launch.actors:
        first = cluster.threads.at(actor)
        actor += 1
        if has(first.warp.live, first.lane):
            while actor < launch.actors and wait_alike(first, cluster.threads.at(actor)):
                actor += 1
            groups += 1
            if groups <= _MOST_GROUPS:
                say_group(first, cluster.threads.at(actor - 1))
    if groups > _MOST_GROUPS:
        say(worker, "\nand {} more groups of threads", groups - _MOST_GROUPS)
    if polls and launch.resident > 1:
        say(
            worker,
            "\nThis is the first of {} blocks that are stuck.",
            launch.resident * launch.cluster_blocks,
        )
    if polls and launch.resident == launch.most_resident and launch.next_cluster < launch.clusters:
        blocks = launch.most_resident * launch.cluster_blocks
        text = "\nOnly {} blocks fit on the {} multiprocessors, so others have not started."
        say(worker, text, blocks, CPU_MULTIPROCESSORS)
    fix = "check each barrier's count, bytes and phase, and that every thread it counts reaches it."
    unmet = "check that something writes what the loop waits for, and that it gets to run."
    stop(worker, DeadlockError, pick(polls, {1: unmet}, fix))
