"""Groups of threads that take part in a barrier, and the hardware's named barriers."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

from cute import arch
from cute.atom.base import expect
from cute.core.modes import size
from cute.errors import ArgumentError
from cute.typing import Int


class Agent(Enum):
    """A unit of threads."""

    Thread = "thread"
    Warp = "warp"
    ThreadBlock = "block"
    ThreadBlockCluster = "cluster"


@dataclass(frozen=True)
class CooperativeGroup:
    """The threads or warps on one side of a pipeline.

    Args:
        agent: `Agent.Thread` or `Agent.Warp`.
        size: How many of those there are.
        alignment: Has no effect.
    """

    agent: Agent
    size: Any = 1
    alignment: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.size, float) and self.size.is_integer():  # As from ``threads / 32``.
            object.__setattr__(self, "size", int(self.size))
        if self.agent not in (Agent.Thread, Agent.Warp):
            raise ArgumentError(
                f"a group cannot be counted in units of {self.agent!r}",
                fix="count it with Agent.Thread or Agent.Warp.",
            )


def counts_warps(group: CooperativeGroup) -> bool:
    return expect(group, CooperativeGroup, "CooperativeGroup").agent is Agent.Warp


def threads_in(group: CooperativeGroup) -> Any:
    return group.size * arch.WARP_SIZE if counts_warps(group) else group.size


def agent_sync(group: Agent, is_relaxed: bool = False) -> None:
    """Wait for the other threads of this warp, block or cluster.

    Args:
        group: Which threads to wait for. `Agent.Thread` waits for none.
        is_relaxed: For a cluster, do not make the other threads' writes visible.
    """
    if expect(group, Agent, "Agent") is Agent.Warp:
        arch.sync_warp()
    elif group is Agent.ThreadBlockCluster and _is_cluster(arch.block_in_cluster_dim()):
        arch.cluster_arrive_relaxed() if is_relaxed else arch.cluster_arrive()
        arch.cluster_wait()
    elif group is not Agent.Thread:
        arch.sync_threads()


def arrive(barrier_id: Int, num_threads: Int) -> None:
    """Arrive at a named barrier of `num_threads` threads, without waiting.

    Args:
        barrier_id: The barrier's number, from 0 to 15.
        num_threads: How many threads take part, in whole warps.
    """
    arch.barrier_arrive(barrier_id=barrier_id, number_of_threads=num_threads)


def arrive_and_wait(barrier_id: Int, num_threads: Int) -> None:
    """Arrive at a named barrier of `num_threads` threads, and wait for the others.

    Args:
        barrier_id: The barrier's number, from 0 to 15.
        num_threads: How many threads take part, in whole warps.
    """
    arch.barrier(barrier_id=barrier_id, number_of_threads=num_threads)


def sync(barrier_id: Int = 0) -> None:
    """Wait for the whole block at a named barrier.

    Args:
        barrier_id: The barrier's number, from 0 to 15.
    """
    arch.barrier(barrier_id=barrier_id)


@dataclass(frozen=True)
class NamedBarrier:
    """One of a block's 16 hardware barriers, for whole warps. `sync_threads` uses number 0.

    Args:
        barrier_id: The barrier's number, from 0 to 15.
        num_threads: How many threads take part, in whole warps.
    """

    barrier_id: Any
    num_threads: int

    def arrive(self) -> None:
        """Arrive without waiting."""
        arrive(self.barrier_id, self.num_threads)

    def arrive_and_wait(self) -> None:
        """Arrive, and wait for the other threads. A thread cannot wait without arriving."""
        arrive_and_wait(self.barrier_id, self.num_threads)

    sync = wait = arrive_and_wait


def _is_cluster(shape: Any) -> bool:
    return shape is not None and size(shape) > 1


def pipeline_init_arrive(cluster_shape_mn: Any = None, is_relaxed: bool = False) -> None:
    """Publish the barriers of pipelines made with `defer_sync`. Every thread calls it.

    Args:
        cluster_shape_mn: The shape or layout of the cluster. By default it is one block.
        is_relaxed: For a cluster, order no other memory accesses.
    """
    arch.mbarrier_init_fence()
    if _is_cluster(cluster_shape_mn):
        arch.cluster_arrive_relaxed() if is_relaxed else arch.cluster_arrive()


def pipeline_init_wait(cluster_shape_mn: Any = None) -> None:
    """Wait until the barriers of every block can be used. Every thread calls it.

    Args:
        cluster_shape_mn: The shape or layout of the cluster. By default it is one block.
    """
    arch.cluster_wait() if _is_cluster(cluster_shape_mn) else arch.sync_threads()
