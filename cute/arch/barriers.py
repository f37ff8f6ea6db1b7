"""Barriers of a block or a cluster, fences, and waiting for asynchronous copies."""

from __future__ import annotations

from typing import Any

from cute.arch.operands import immediate, register
from cute.core.leaves import is_integer
from cute.dialects.ir.builder import Value, current
from cute.errors import ArgumentError
from cute.isa.nvidia.targets import NAMED_BARRIERS
from cute.isa.target import Feature
from cute.typing import Int

PENDING_GROUPS = range(64)
_PROXY_SPACES = {
    ("async", None): "",
    ("async.global", None): "global",
    ("async.shared", None): "shared::cta",
    ("async.shared", "cta"): "shared::cta",
    ("async.shared", "cluster"): "shared::cluster",
}


def _name(barrier_id: Any) -> Value:
    return register(barrier_id, "barrier_id", range(NAMED_BARRIERS))


def _threads(count: Any) -> Value:
    warp, most = current().target.warp_size, current().target.max_block_threads
    return register(count, "number_of_threads", range(warp, most + 1, warp))


def barrier(*, barrier_id: Int = 0, number_of_threads: Int | None = None) -> None:
    """Arrive at a named barrier, and wait for the other threads.

    Args:
        barrier_id: The barrier's number, from 0 to 15. `sync_threads` uses 0.
        number_of_threads: How many threads take part, in whole warps. By default, the whole block.
    """
    threads = None if number_of_threads is None else _threads(number_of_threads)
    if threads is not None or not (is_integer(barrier_id) and barrier_id == 0):
        current().target.check("a named barrier", Feature.NAMED_BARRIERS)
    current().emit("isa.barrier_sync", name=_name(barrier_id), threads=threads)


def barrier_arrive(*, barrier_id: Int = 0, number_of_threads: Int) -> None:
    """Arrive at a named barrier without waiting.

    Args:
        barrier_id: The barrier's number, from 0 to 15. `sync_threads` uses 0.
        number_of_threads: How many threads take part, in whole warps, with those that wait.
    """
    current().emit(
        "isa.barrier_arrive", name=_name(barrier_id), threads=_threads(number_of_threads)
    )


def sync_threads() -> None:
    """Wait for all threads of the block. Their earlier writes are visible afterwards."""
    barrier()


def cluster_arrive() -> None:
    """Arrive at the cluster's barrier, and release this thread's writes to it."""
    current().emit("isa.cluster_arrive", relaxed=False)


def cluster_arrive_relaxed() -> None:
    """Arrive at the cluster's barrier, and order no memory accesses."""
    current().emit("isa.cluster_arrive", relaxed=True)


def cluster_wait() -> None:
    """Wait until every thread of the cluster has arrived."""
    current().emit("isa.cluster_wait")


def fence_proxy(kind: str, *, space: str | None = None) -> None:
    """Order this thread's ordinary accesses with those of TMA and wgmma.

    Args:
        kind: "async", "async.global" or "async.shared".
        space: For "async.shared" only: "cta" (the default) or "cluster".
    """
    if (kind, space) not in _PROXY_SPACES:
        raise ArgumentError(
            f"there is no proxy fence {kind!r} with space={space!r}",
            fix='for shared memory, write fence_proxy("async.shared", space="cta").',
        )
    current().emit("isa.async_proxy_fence", space=_PROXY_SPACES[kind, space])


def fence_view_async_shared() -> None:
    """Make this thread's writes to shared memory visible to TMA and wgmma."""
    fence_proxy("async.shared")


def cp_async_commit_group() -> None:
    """Commit this thread's uncommitted cp.async copies as one group."""
    current().emit("isa.cp_async_commit")


def cp_async_wait_group(n: int) -> None:
    """Wait until at most the last `n` groups of this thread's cp.async copies are unfinished.

    Args:
        n: A compile-time count, from 0 to 63. 0 waits for every committed group.
    """
    current().emit("isa.cp_async_wait", pending=immediate(n, "the group count", PENDING_GROUPS))


def cp_async_bulk_commit_group() -> None:
    """Commit this thread's uncommitted TMA stores as one group."""
    current().emit("isa.bulk_commit")


def cp_async_bulk_wait_group(group: int, *, read: bool = False) -> None:
    """Wait until at most the last `group` groups of TMA stores are unfinished.

    Args:
        group: A compile-time count, from 0 to 63. 0 waits for every committed group.
        read: Count a store as finished once it has read its shared memory.
    """
    pending = immediate(group, "the group count", PENDING_GROUPS)
    current().emit("isa.bulk_wait", pending=pending, read=bool(read))


def griddepcontrol_launch_dependents() -> None:
    """Let a following launch with `use_pdl` start, once every block has called this or ended."""
    current().emit("isa.launch_dependents")


def griddepcontrol_wait() -> None:
    """Wait until earlier kernels finish and their writes are visible. Required with `use_pdl`."""
    current().emit("isa.wait_for_prerequisites")
