"""Cluster launch control: a cluster cancels one that has not started, and does its work."""

from __future__ import annotations

from cute.arch.mbarrier import barrier_address
from cute.core.layout import Layout
from cute.core.numeric import Boolean, Int32, select
from cute.core.tensor import AddressSpace, Tensor
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import current
from cute.dialects.ir.handles import Pointer
from cute.errors import AlignmentError
from cute.tensor import check_pointer, recast_ptr

RESPONSE_BYTES = 16


def _response(pointer: Pointer) -> Pointer:
    if check_pointer(pointer, "a response", AddressSpace.smem).alignment % RESPONSE_BYTES:
        raise AlignmentError(
            f"a response needs {RESPONSE_BYTES}-byte alignment, but got {pointer}",
            fix=f"allocate it with byte_alignment={RESPONSE_BYTES}, or with cute.struct.Align.",
        )
    return recast_ptr(pointer, dtype=Int32)


def issue_clc_query(mbar_ptr: Pointer, clc_response_ptr: Pointer, multicast: bool = True) -> None:
    """Try to cancel a cluster that has not started. One thread calls this, and it does not wait.

    Once a query has failed, the cluster must make no more.

    Args:
        mbar_ptr: The mbarrier that is told of the response's 16 bytes.
        clc_response_ptr: Where the response goes, in shared memory and aligned to 16 bytes.
        multicast: Whether every block of the cluster gets it, at its own barrier.
    """
    current().emit(
        "isa.try_cancel",
        dst=_response(clc_response_ptr).value,
        barrier=barrier_address(mbar_ptr),
        multicast=bool(multicast),
    )


def clc_response(result_addr: Pointer) -> tuple[Int32, Int32, Int32, Boolean]:
    """Read the response to `issue_clc_query`, after waiting on its mbarrier.

    Args:
        result_addr: Where the response is.

    Returns:
        The x, y and z of the cancelled cluster's first block, and whether one was cancelled. If
        none was, the index is zero.
    """
    builder, words = current(), Tensor(_response(result_addr), Layout(4)).load().value
    found = scalar(
        builder.emit("isa.query_cancel", "i1", response=words, query="is_canceled"), Boolean
    )
    x, y, z = (
        Int32(
            select(
                found,
                scalar(builder.emit("isa.query_cancel", "i32", response=words, query=axis), Int32),
                0,
            )
        )
        for axis in "xyz"
    )
    return x, y, z, found
