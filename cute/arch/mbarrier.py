"""mbarriers: 64-bit barriers in shared memory that count arrivals, and bytes from TMA.

A phase completes when all arrivals and expected bytes have come. Each function acts once for each
thread that calls it, so put those that should act once under `elect_one`.
"""

from __future__ import annotations

from typing import Any

from cute.arch.operands import register
from cute.core.numeric import Boolean
from cute.core.tensor import AddressSpace
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.handles import Pointer
from cute.errors import AlignmentError
from cute.isa.nvidia.targets import MAX_CLUSTER_BLOCKS
from cute.isa.target import Feature
from cute.tensor import check_pointer
from cute.typing import Int

_COUNTS = range(1 << 20)


def barrier_address(pointer: Pointer) -> Value:
    pointer = getattr(pointer, "ptr", pointer)  # Under the alias, a struct's field is its value.
    if check_pointer(pointer, "an mbarrier", AddressSpace.smem).alignment % 8:
        raise AlignmentError(
            f"an mbarrier needs 8-byte alignment, but got {pointer}",
            fix="allocate barriers with allocate_array(cute.Int64, count).",
        )
    return pointer.value


def mbarrier_init(mbar_ptr: Pointer, cnt: Int) -> None:
    """Initialize an mbarrier. One thread calls this.

    Args:
        mbar_ptr: The mbarrier: 8 aligned bytes of shared memory.
        cnt: How many arrivals complete each phase, from 1 to 2^20 - 1.
    """
    count = register(cnt, "the arrival count", _COUNTS[1:])
    current().emit("isa.mbarrier_init", barrier=barrier_address(mbar_ptr), count=count)


def mbarrier_init_fence() -> None:
    """Make this thread's `mbarrier_init` calls visible to the cluster after its next barrier."""
    if current().target.has(Feature.CLUSTERS):
        current().emit("isa.mbarrier_init_fence")


def mbarrier_arrive(mbar_ptr: Pointer, peer_cta_rank_in_cluster: Int | None = None) -> None:
    """Arrive at a barrier of this block, or at the same barrier of another block of the cluster.

    To pass data too, call `fence_acq_rel_cluster` before this, and in that block after its wait.

    Args:
        mbar_ptr: The mbarrier: 8 aligned bytes of shared memory.
        peer_cta_rank_in_cluster: The rank of the block whose barrier is meant. By default, this
            block's.
    """
    if peer_cta_rank_in_cluster is None:
        current().emit("isa.mbarrier_arrive", barrier=barrier_address(mbar_ptr))
    else:
        block = register(peer_cta_rank_in_cluster, "the block's rank", range(MAX_CLUSTER_BLOCKS))
        current().emit("isa.mbarrier_arrive_at", barrier=barrier_address(mbar_ptr), block=block)


def _expect(mbar_ptr: Pointer, count: Any, peer: Any, *, arrive: bool) -> None:
    expected = register(count, "the byte count", _COUNTS)
    operands = {"barrier": barrier_address(mbar_ptr), "bytes": expected, "arrive": arrive}
    if peer is None:
        current().emit("isa.mbarrier_expect", **operands)
    else:
        block = register(peer, "the block's rank", range(MAX_CLUSTER_BLOCKS))
        current().emit("isa.mbarrier_expect_at", block=block, **operands)


def mbarrier_expect_tx(
    mbar_ptr: Pointer, bytes: Int, peer_cta_rank_in_cluster: Int | None = None
) -> None:
    """Make the current phase wait for `bytes` more bytes from TMA, here or in another block.

    Args:
        mbar_ptr: The mbarrier: 8 aligned bytes of shared memory.
        bytes: How many more bytes the phase waits for, below 2^20.
        peer_cta_rank_in_cluster: The rank of the block whose barrier is meant. By default, this
            block's.
    """
    _expect(mbar_ptr, bytes, peer_cta_rank_in_cluster, arrive=False)


def mbarrier_arrive_and_expect_tx(
    mbar_ptr: Pointer, bytes: Int, peer_cta_rank_in_cluster: Int | None = None
) -> None:
    """Make the current phase wait for `bytes` more bytes from TMA, and then arrive.

    Args:
        mbar_ptr: The mbarrier: 8 aligned bytes of shared memory.
        bytes: How many more bytes the phase waits for, below 2^20.
        peer_cta_rank_in_cluster: The rank of the block whose barrier is meant. By default, this
            block's.
    """
    _expect(mbar_ptr, bytes, peer_cta_rank_in_cluster, arrive=True)


def mbarrier_wait(mbar_ptr: Pointer, phase: Int) -> None:
    """Wait until the phase of parity `phase` completes. On a new barrier, parity 1 is complete.

    Args:
        mbar_ptr: The mbarrier: 8 aligned bytes of shared memory.
        phase: The parity of the phase, 0 or 1.
    """
    parity = register(phase, "the phase", range(2))
    current().emit("isa.mbarrier_wait", barrier=barrier_address(mbar_ptr), phase=parity)


def mbarrier_try_wait(mbar_ptr: Pointer, phase: Int) -> Boolean:
    """Test whether a phase has completed. It may wait for a short time.

    Args:
        mbar_ptr: The mbarrier: 8 aligned bytes of shared memory.
        phase: The parity of the phase, 0 or 1.

    Returns:
        True if the phase of that parity has completed.
    """
    parity = register(phase, "the phase", range(2))
    ended = current().emit(
        "isa.mbarrier_test", "i1", barrier=barrier_address(mbar_ptr), phase=parity
    )
    result: Boolean = scalar(ended, Boolean)
    return result


def cp_async_mbarrier_arrive_noinc(mbar_ptr: Pointer) -> None:
    """Arrive asynchronously, when this thread's earlier cp.async copies have completed.

    Args:
        mbar_ptr: The mbarrier: 8 aligned bytes of shared memory.
    """
    current().emit("isa.cp_async_arrive", barrier=barrier_address(mbar_ptr))
