"""Tensor memory: allocating it, and ordering the accesses to it. `TmemAllocator` wraps these."""

from __future__ import annotations

from typing import Any

from cute.arch.operands import register
from cute.core.numeric import DType, Int32, require
from cute.core.tensor import AddressSpace
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.handles import Pointer
from cute.errors import ArgumentError
from cute.isa.nvidia.targets import TMEM_ALLOCATION_COLUMNS, TMEM_COLUMNS
from cute.isa.target import TARGETS, Feature, named
from cute.tensor import check_pointer, make_ptr, recast_ptr
from cute.typing import Int


def _check_has_tmem(compute_capability: str) -> None:
    target = TARGETS.get(f"{compute_capability}a") or named(compute_capability)
    target.check("tensor memory", Feature.TCGEN05)


def get_max_tmem_alloc_cols(compute_capability: str = "sm_100") -> int:
    """Return the number of columns of tensor memory that a block has.

    Args:
        compute_capability: The GPU, such as "sm_100". It must have tensor memory.

    Returns:
        512.
    """
    _check_has_tmem(compute_capability)
    return TMEM_COLUMNS


def get_min_tmem_alloc_cols(compute_capability: str = "sm_100") -> int:
    """Return the fewest columns of tensor memory that can be allocated.

    Args:
        compute_capability: The GPU, such as "sm_100". It must have tensor memory.

    Returns:
        32.
    """
    _check_has_tmem(compute_capability)
    return TMEM_ALLOCATION_COLUMNS


def _columns(count: Any) -> Value:
    value = register(
        count, "the number of columns", range(TMEM_ALLOCATION_COLUMNS, TMEM_COLUMNS + 1)
    )
    message = "tensor memory cannot be allocated {} columns at a time"
    require(count & count - 1 == 0, ArgumentError, message, count, fix="use a power of 2.")
    return value


def _word(pointer: Pointer) -> Pointer:
    role = "the place for the address of tensor memory"
    return recast_ptr(check_pointer(pointer, role, AddressSpace.smem), dtype=Int32)


def alloc_tmem(
    num_columns: Int, smem_ptr_to_write_address: Pointer, is_two_cta: bool | None = False
) -> None:
    """Allocate columns of tensor memory, in all lanes. One whole warp calls this, and may wait.

    Args:
        num_columns: A power of 2 from 32 to 512.
        smem_ptr_to_write_address: Four bytes of shared memory, which receive the address.
        is_two_cta: Whether the kernel's MMAs are for a pair. One warp of each block then calls it.

    Raises:
        ArgumentError: If the number of columns is not one of those.
    """
    current().emit(
        "isa.tcgen05_alloc",
        dst=_word(smem_ptr_to_write_address).value,
        columns=_columns(num_columns),
        cta_group=1 + bool(is_two_cta),
    )


def retrieve_tmem_ptr(
    element_type: DType, alignment: int, ptr_to_buffer_holding_addr: Pointer
) -> Pointer:
    """Read the address that `alloc_tmem` wrote. A barrier with its warp must come first.

    Args:
        element_type: The type to point to.
        alignment: The bytes of a lane that the address is a multiple of. It is at least 128.
        ptr_to_buffer_holding_addr: What `alloc_tmem` was given.

    Returns:
        A pointer into tensor memory.
    """
    address = _word(ptr_to_buffer_holding_addr).read()
    return make_ptr(element_type, address, AddressSpace.tmem, assumed_align=alignment)


def relinquish_tmem_alloc_permit(is_two_cta: bool | None = False) -> None:
    """Promise that this block allocates no more, so that others can. One whole warp calls this.

    Args:
        is_two_cta: As for `alloc_tmem`.
    """
    current().emit("isa.tcgen05_relinquish", cta_group=1 + bool(is_two_cta))


def dealloc_tmem(tmem_ptr: Pointer, num_columns: Int, is_two_cta: bool | None = False) -> None:
    """Free what `alloc_tmem` gave. One whole warp must, before the block ends.

    Args:
        tmem_ptr: The start of the allocation.
        num_columns: Its size.
        is_two_cta: As for `alloc_tmem`.
    """
    current().emit(
        "isa.tcgen05_dealloc",
        address=check_pointer(tmem_ptr, "`tmem_ptr`", AddressSpace.tmem).value,
        columns=_columns(num_columns),
        cta_group=1 + bool(is_two_cta),
    )


def fence_view_async_tmem_load() -> None:
    """Wait for this warp's loads from tensor memory, and order them before its next barrier."""
    current().emit("isa.tcgen05_wait", stores=False)
    fence_tmem_before_thread_sync()


def fence_view_async_tmem_store() -> None:
    """Wait for this warp's stores to tensor memory, and order them before its next barrier."""
    current().emit("isa.tcgen05_wait", stores=True)
    fence_tmem_before_thread_sync()


def fence_tmem_before_thread_sync() -> None:
    """Order this thread's earlier tcgen05 instructions before the next barrier or arrival."""
    current().emit("isa.tcgen05_fence", after=False)


def fence_tmem_after_thread_sync() -> None:
    """Order this thread's later tcgen05 instructions after the barrier or wait just before."""
    current().emit("isa.tcgen05_fence", after=True)
