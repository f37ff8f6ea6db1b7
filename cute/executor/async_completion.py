"""Completion of asynchronous operations that signal an mbarrier.

One completes when its cluster would otherwise stall.
"""

from __future__ import annotations

from typing import TypeVar

from cute.errors import RaceError
from cute.executor import clocks
from cute.executor.heap import enqueue
from cute.executor.language import Field, String, Word, module, native
from cute.executor.mbarriers import MBarrier, try_complete_phase, use_mbarrier
from cute.executor.reports import fault
from cute.executor.state import Block, Cluster, Pending, Thread

_AsyncOp = TypeVar("_AsyncOp", bound="AsyncOp")


class AsyncOp(Pending):
    """`complete` is the function that makes the operation take effect, and frees it.

    Threads that then observe the end of the barrier's phase are ordered after `engine` at `epoch`.
    """

    complete = Field()
    block = Field(Block)
    barrier = Field(MBarrier)
    engine = Field()
    epoch = Field()


def start_async_op(
    kind: type[_AsyncOp],
    complete: native,
    thread: Thread,
    site: String,
    block: Block,
    barrier: Word,
) -> _AsyncOp:
    made = enqueue(kind, thread.cluster.async_ops, thread, site)
    made.complete, made.block, made.barrier = (
        complete,
        block,
        use_mbarrier(thread, site, block, barrier),
    )
    return made


@native
def complete_one(cluster: Cluster, only_if_awaited: Word) -> Word:
    """Complete the oldest operation, or the oldest that a thread waits for.

    Returns whether there was one.
    """
    before, op = Pending(), AsyncOp(cluster.async_ops.first)
    while op.exists and only_if_awaited and not op.barrier.is_awaited:
        before, op = Pending(op), AsyncOp(op.next)
    if op.exists:
        complete_op(cluster, before, op)
    return op.exists


@native
def complete_op(cluster: Cluster, before: Pending, op: AsyncOp) -> None:
    """`before` precedes it in the cluster's queue, unless it is the first."""
    queue = cluster.async_ops
    if before.exists:
        before.next = op.next
    else:
        queue.first = op.next
    if not op.next.exists:
        queue.last = before
    barrier = op.barrier
    if cluster.launch.clock_length:
        arrivals = clocks.arrivals_of(cluster, barrier.sync)
        arrivals[op.engine] = max(arrivals[op.engine], op.epoch)
    module.get().call_at(op.complete, op.address)
    try_complete_phase(cluster, barrier)


@native
def check_all_completed(cluster: Cluster, block: Block) -> None:
    op = AsyncOp(cluster.async_ops.first)
    while op.exists:
        if op.block.address == block.address:
            text = "starts a load that is still running when its block exits"
            fix = "wait on its mbarrier, and make that expect all the bytes."
            fault(op.thread, op.site, RaceError, text, fix=fix)
        op = AsyncOp(op.next)
