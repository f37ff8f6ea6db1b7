"""The primitives for barriers, mbarriers, fences and the roles of warps."""

from __future__ import annotations

from typing import Any

from cute import arch
from cute.compat.experimental.arrays import RemotePointer
from cute.compat.experimental.operands import choice, shared_pointer
from cute.compat.nvvm import elect_sync
from cute.core.numeric import Boolean, Int32
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import for_range

__all__ = [
    "bar_warp_sync",
    "barrier_cluster_arrive",
    "barrier_cluster_arrive_relaxed",
    "barrier_cluster_wait",
    "barrier_cta_sync",
    "elect_sync",
    "exit",
    "fence_mbarrier_init",
    "fence_proxy",
    "fence_sync_restrict",
    "mapa",
    "mbarrier_arrive",
    "mbarrier_arrive_expect_tx",
    "mbarrier_init",
    "mbarrier_try_wait_parity",
    "mbarrier_wait_parity",
    "setmaxregister",
]

bar_warp_sync = arch.sync_warp
barrier_cluster_arrive = arch.cluster_arrive
barrier_cluster_arrive_relaxed = arch.cluster_arrive_relaxed
barrier_cluster_wait = arch.cluster_wait
fence_mbarrier_init = arch.mbarrier_init_fence


def barrier_cta_sync(barrier_id: Any = 0, *, thread_count: Any = None) -> None:
    threads = None if thread_count is None else value_of(thread_count, Int32)
    current().emit("isa.barrier_sync", name=value_of(barrier_id, Int32), threads=threads)


def exit() -> None:
    current().emit("isa.exit_thread")


def setmaxregister(count: int, action: Any) -> None:
    getattr(arch, f"setmaxregister_{choice(action, ('increase', 'decrease'), 'action')}")(count)


def fence_proxy(kind: Any, *, space: Any = None) -> None:
    name = choice(kind, ("async", "async_global", "async_shared"), "proxy")
    window = space and choice(space, ("shared_cta", "shared_cluster"), "shared space")
    arch.fence_proxy(name.replace("_", "."), space=window and window.removeprefix("shared_"))


def fence_sync_restrict(order: Any) -> None:
    """A full fence for the cluster, which orders more than its shared memory."""
    choice(order, ("acquire", "release"), "order of this fence")
    arch.fence_acq_rel_cluster()


def mapa(address: Any, rank: Any) -> RemotePointer:
    return RemotePointer(shared_pointer(address), Int32(rank))


def _located(barrier: Any) -> tuple[Any, Any]:
    """An mbarrier's place, and the rank of its block if that is another."""
    if isinstance(barrier, RemotePointer):
        return barrier.local, barrier.rank
    return shared_pointer(barrier), None


def mbarrier_init(barrier: Any, count: Any) -> None:
    arch.mbarrier_init(shared_pointer(barrier), count)


def _is_cluster_wide(scope: Any) -> bool:
    return choice(scope or "cta", ("cta", "cluster"), "scope of an mbarrier") == "cluster"


def mbarrier_arrive(
    barrier: Any, *, count: Any = 1, scope: Any = None, relaxed: bool = False
) -> None:
    """A `scope` wider than the block releases this thread's writes there, unless `relaxed`."""
    if _is_cluster_wide(scope) and not relaxed:
        arch.fence_acq_rel_cluster()
    with for_range(count):
        arch.mbarrier_arrive(*_located(barrier))


def mbarrier_arrive_expect_tx(barrier: Any, tx_count: Any) -> None:
    pointer, rank = _located(barrier)
    arch.mbarrier_arrive_and_expect_tx(pointer, tx_count, rank)


def mbarrier_try_wait_parity(barrier: Any, phase: Any, *, time_limit: Any = None) -> Boolean:
    """`time_limit` is only a hint, and is ignored in favour of the GPU's default."""
    return arch.mbarrier_try_wait(shared_pointer(barrier), phase)


def mbarrier_wait_parity(
    barrier: Any, phase: Any, kind: Any, *, scope: Any = None, order: Any = None
) -> Boolean:
    """A `scope` wider than the block acquires the writes of the cluster, unless it is relaxed."""
    choice(kind, ("try", "test"), "kind of wait")
    acquires = choice(order or "acquire", ("acquire", "relaxed"), "order of a wait") == "acquire"
    has_ended = mbarrier_try_wait_parity(barrier, phase)
    if _is_cluster_wide(scope) and acquires:
        arch.fence_acq_rel_cluster()
    return has_ended
