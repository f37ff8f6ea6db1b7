"""Cluster launch control.

A request cancels the next cluster that has not started. On a GPU one can also fail while clusters
remain, so here a cluster's requests fail after its first few, and other clusters then start.
"""

from __future__ import annotations

from cute.core.numeric import Int64, select
from cute.dialects.targets import native as c
from cute.dialects.targets.cpu.abi import Use, code
from cute.errors import BarrierError
from cute.executor import clocks, races
from cute.executor.async_completion import AsyncOp, start_async_op
from cute.executor.heap import deallocate
from cute.executor.language import (
    Embedded,
    Field,
    Registers,
    String,
    Word,
    Words,
    fetch_and_add,
    native,
    unravel,
)
from cute.executor.reports import fault
from cute.executor.shared_memory import check_aligned, check_inside, check_running
from cute.executor.state import Thread

_RESPONSE_BYTES = 16
_MIN_SUCCESSES, _MORE_SUCCESSES = 2, 3


class Response(AsyncOp):
    """`words` says whether it succeeded, and then the position of the first block, or zeros."""

    offset = Field()
    words = Embedded(Registers, 4)


@native
def complete_response(response: Response) -> None:
    Registers(response.block.shared + response.offset)[0] = response.words.vector(0, 4)
    response.barrier.bytes_due -= _RESPONSE_BYTES
    deallocate(response.thread.cluster, response, Response.size)


@native
def try_cancel(thread: Thread, site: String, target: Word, barrier: Word, to_all: Word) -> None:
    cluster, launch = thread.cluster, thread.cluster.launch
    if thread.block.has_failed_to_cancel and launch.is_checked:
        text = "asks to cancel a cluster after its block has seen such a request fail"
        fault(thread, site, BarrierError, text, fix="stop asking after the first failure.")
    offset = check_inside(thread, site, target, _RESPONSE_BYTES, Use.WRITES)
    check_aligned(thread, site, offset, _RESPONSE_BYTES)
    index, position = launch.clusters, Words(c.stack(3 * Words.size))
    if cluster.cancel_requests < _MIN_SUCCESSES + cluster.index % _MORE_SUCCESSES:
        index = fetch_and_add(launch.address_of("next_cluster"), 1)
    cluster.cancel_requests += 1
    succeeds = Int64(index < launch.clusters)
    unravel(index * succeeds, launch.clusters_along, position)
    first = select(to_all, 0, thread.block.rank)
    for rank in range(first, select(to_all, launch.cluster_blocks, first + 1)):
        block = cluster.blocks.at(rank)
        check_running(thread, site, block)
        response = start_async_op(Response, complete_response, thread, site, block, barrier)
        response.offset, response.words[0] = offset, succeeds
        for axis in (0, 1, 2):
            response.words[1 + axis] = position[axis] * launch.cluster[axis]
        if launch.is_checked:
            response.engine = clocks.load_engine(launch, block, response.barrier.offset)
            response.epoch = clocks.next_epoch(cluster, response.engine)
            use = races.CANCEL_RESPONSE
            now = races.access_by(thread, site, use, response.engine, response.epoch)
            races.check_bytes(now, thread.clock, block, offset, _RESPONSE_BYTES)


@native
def query_cancel(
    thread: Thread, site: String, response: Registers, count: Word, query: Word
) -> Word:
    if query == code("query", "is_canceled") and response[0] == 0:
        thread.block.has_failed_to_cancel = True
    return response[query]
