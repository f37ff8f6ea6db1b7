"""Allocating a block's tensor memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cute import arch
from cute.arch import get_max_tmem_alloc_cols, get_min_tmem_alloc_cols
from cute.core.numeric import DType, Float32, Int32, Int64
from cute.core.tensor import Tensor
from cute.dialects.ir.control import only_if
from cute.dialects.ir.handles import Pointer
from cute.errors import ArgumentError
from cute.nvgpu.tcgen05 import find_tmem_tensor_col_offset
from cute.utils.smem import SmemAllocator

_ALIGNMENT = 16


def get_num_tmem_alloc_cols(
    tmem_tensors: Tensor | Sequence[Tensor], rounding: bool = True, *, arch: str = "sm_100"
) -> int:
    """How many columns of tensor memory some tensors need, side by side.

    Args:
        tmem_tensors: One or more, such as the result of `make_fragment_C`.
        rounding: Whether to round up to a number that can be allocated.
        arch: The GPU.

    Returns:
        The number of columns.

    Raises:
        ArgumentError: If they do not fit.
    """
    tensors = tmem_tensors if isinstance(tmem_tensors, Sequence) else [tmem_tensors]
    count = sum(map(find_tmem_tensor_col_offset, tensors))
    least, most = get_min_tmem_alloc_cols(arch), get_max_tmem_alloc_cols(arch)
    if count > most:
        raise ArgumentError(
            f"the tensors need {count} columns of tensor memory, but there are {most}",
            fix="use a smaller tile, or fewer stages of the accumulator.",
        )
    return max(1 << (count - 1).bit_length(), least) if rounding else count


class TmemAllocator:
    """Has one warp allocate and free tensor memory, and hands its address to the others.

    Every thread makes it. For a pair, a barrier of the cluster must follow before `free`, such as
    `cute.pipeline.pipeline_init_wait`.

    Args:
        alloc_result_dst_smem_ptr: An `Int32` of shared memory for the address. By default it is
            allocated here.
        barrier_for_retrieve: The `NamedBarrier` of all the threads that call `wait_for_alloc`,
            among which is the allocating warp. By default, the whole block.
        allocator_warp_id: The warp that allocates and frees.
        is_two_cta: Whether the kernel's MMAs are for a pair of blocks.
        num_allocated_columns: How many columns `free` frees if `allocate` is not called.
        two_cta_tmem_dealloc_mbar_ptr: For a pair, an mbarrier at which they meet before they free.
            By default it is allocated here.
        arch: The GPU, which must have tensor memory.
    """

    def __init__(
        self,
        alloc_result_dst_smem_ptr: Pointer | None = None,
        barrier_for_retrieve: Any = None,
        allocator_warp_id: int = 0,
        is_two_cta: bool = False,
        num_allocated_columns: int = 0,
        two_cta_tmem_dealloc_mbar_ptr: Pointer | None = None,
        *,
        arch: str = "sm_100",
    ) -> None:
        get_max_tmem_alloc_cols(arch)
        self._address = alloc_result_dst_smem_ptr or SmemAllocator().allocate(Int32)
        self._barrier, self._warp = barrier_for_retrieve, allocator_warp_id
        self._is_pair, self._columns = bool(is_two_cta), num_allocated_columns
        if self._is_pair:
            self._freed = two_cta_tmem_dealloc_mbar_ptr or SmemAllocator().allocate(Int64)
            self._set_up_barrier()

    def _in_allocating_warp(self) -> Any:
        return only_if(arch.make_warp_uniform(arch.warp_idx()) == self._warp)

    def _set_up_barrier(self) -> None:
        with self._in_allocating_warp(), arch.elect_one():
            arch.mbarrier_init(self._freed, arch.WARP_SIZE)
        arch.mbarrier_init_fence()

    def allocate(self, num_columns: int) -> None:
        """Allocate tensor memory. Only the allocating warp acts.

        Args:
            num_columns: A power of 2, from 32 to 512.
        """
        self._columns = num_columns
        with self._in_allocating_warp():
            arch.alloc_tmem(num_columns, self._address, self._is_pair)

    def wait_for_alloc(self) -> None:
        """Wait at the barrier, after which the address can be read."""
        arch.fence_tmem_before_thread_sync()
        arch.sync_threads() if self._barrier is None else self._barrier.arrive_and_wait()
        arch.fence_tmem_after_thread_sync()

    def retrieve_ptr(self, dtype: DType = Float32) -> Pointer:
        """Read the address of the allocation, after `wait_for_alloc`.

        Args:
            dtype: The type to point to.

        Returns:
            A pointer into tensor memory.
        """
        return arch.retrieve_tmem_ptr(dtype, _ALIGNMENT, self._address)

    def relinquish_alloc_permit(self) -> None:
        """Promise that the block allocates no more, so that another block can."""
        with self._in_allocating_warp():
            arch.relinquish_tmem_alloc_permit(self._is_pair)

    def free(self, tmem_ptr: Pointer, num_columns: int = 0) -> None:
        """Free the allocation. A barrier must first show that no thread of the block still uses it.

        Args:
            tmem_ptr: What `retrieve_ptr` gave.
            num_columns: Its size. By default, what `allocate` was given.
        """
        with self._in_allocating_warp():
            if self._is_pair:
                arch.mbarrier_arrive(self._freed, arch.block_idx_in_cluster() ^ 1)
                arch.mbarrier_wait(self._freed, 0)
            arch.fence_tmem_after_thread_sync()
            arch.dealloc_tmem(tmem_ptr, num_columns or self._columns, self._is_pair)
