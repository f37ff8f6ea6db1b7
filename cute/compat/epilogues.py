"""`cutlass.utils.gemm.sm100`: the epilogues that CUTLASS's persistent Blackwell GEMMs share.

Each takes the program's own kernel object, and reads its `cta_tile_shape_mnk`, `c_layout`,
`c_dtype`, `acc_dtype`, `use_2cta_instrs` and the like.
"""

from __future__ import annotations

from typing import Any

import cute
from cute import arch, pipeline
from cute.compat.calls import jit
from cute.core.layout import concatenate
from cute.core.tensor import Tensor
from cute.nvgpu import cpasync, tcgen05
from cute.utils import blackwell_helpers

__all__ = [
    "epilogue",
    "epilogue_smem_copy_and_partition",
    "epilogue_tma_store",
    "epilogue_tmem_copy_and_partition",
    "transform_partitioned_tensor_layout",
]

_SUBTILE = (None, None, None)


def transform_partitioned_tensor_layout(tensor: Tensor) -> Tensor:
    """((rows, columns), M, N, ...) -> ((rows, M), (columns, N), ...)."""
    (rows, columns), along_m, along_n, *rest = tensor.domain
    matrix = concatenate([rows, along_m]), concatenate([columns, along_n])
    return tensor.with_domain(concatenate([*matrix, *rest]))


def _first_subtile(subtiles: Tensor) -> Tensor:
    first: Tensor = subtiles[(None, None, *[0] * (cute.rank(subtiles) - 2))]
    return first


def epilogue_tmem_copy_and_partition(
    gemm_kernel: Any, tidx: Any, tAcc: Tensor, tCgC: Tensor, epi_tile: Any, use_2cta_instrs: bool
) -> tuple[Any, Tensor, Tensor]:
    """The load of a subtile, this thread's partition of the accumulators, and its registers."""
    kernel = gemm_kernel
    types = kernel.c_layout, kernel.c_dtype, kernel.acc_dtype
    atom = blackwell_helpers.get_tmem_load_op(
        kernel.cta_tile_shape_mnk, *types, epi_tile, use_2cta_instrs
    )
    subtiles = cute.flat_divide(tAcc, epi_tile)
    load = tcgen05.make_tmem_copy(atom, _first_subtile(subtiles))
    own = load.get_slice(tidx)
    shape = own.partition_D(_first_subtile(cute.flat_divide(tCgC, epi_tile))).shape
    return load, own.partition_S(subtiles), cute.make_rmem_tensor(shape, kernel.acc_dtype)


def epilogue_smem_copy_and_partition(
    gemm_kernel: Any, tiled_copy_t2r: Any, tTR_rC: Tensor, tidx: Any, sC: Tensor
) -> tuple[Any, Tensor, Tensor]:
    """The store of a subtile to shared memory, and this thread's source and destination."""
    kernel = gemm_kernel
    atom = blackwell_helpers.get_smem_store_op(
        kernel.c_layout, kernel.c_dtype, kernel.acc_dtype, tiled_copy_t2r
    )
    store = cute.make_tiled_copy_D(atom, tiled_copy_t2r)
    return store, store.retile(tTR_rC), store.get_slice(tidx).partition_D(sC)


class _Accumulator:
    """One thread's way through the subtiles of a full stage of accumulators.

    Two stages that `overlap` share the last columns of the first. So those are read first, and the
    stage is released as soon as they have been.
    """

    def __init__(
        self,
        kernel: Any,
        tidx: Any,
        stages: Tensor,
        tCgC: Tensor,
        tile: Any,
        state: Any,
        overlap: bool,
    ) -> None:
        self.results = transform_partitioned_tensor_layout(tCgC)
        self.load, source, self.registers = epilogue_tmem_copy_and_partition(
            kernel,
            tidx,
            transform_partitioned_tensor_layout(stages),
            self.results,
            tile,
            kernel.use_2cta_instrs,
        )
        stage = state.phase if overlap else state.index
        self.source = cute.group_modes(source[(*_SUBTILE, None, None, stage)], 3, 5)
        self.count = cute.size(self.source, mode=[3])
        self.last_shared = kernel.iter_acc_early_release_in_epilogue if overlap else self.count - 1
        self.is_reversed = cute.Int32(stage == 0) if overlap else 0

    def subtile(self, step: int) -> Any:
        return step + self.is_reversed * (self.count - 1 - 2 * step)

    def read(self, step: int, acc_pipeline: Any, state: Any) -> None:
        cute.copy(self.load, self.source[(*_SUBTILE, self.subtile(step))], self.registers)
        if step == self.last_shared:
            arch.fence_view_async_tmem_load()
            arch.sync_warp()
            with arch.elect_one():
                acc_pipeline.consumer_release(state)


@jit
def epilogue_tma_store(
    gemm_kernel: Any,
    epi_tidx: Any,
    warp_idx: Any,
    tma_atom_c: Any,
    tCtAcc_base: Any,
    sC: Any,
    tCgC_base: Any,
    epi_tile: Any,
    num_tiles_executed: Any,
    epilogue_op: Any,
    mma_tile_coord_mnl: Any,
    acc_consumer_state: Any,
    acc_pipeline: Any,
    c_pipeline: Any,
) -> Any:
    """Store one tile through shared memory with TMA. Returns the advanced consumer state."""
    kernel, state = gemm_kernel, acc_consumer_state
    acc = _Accumulator(kernel, epi_tidx, tCtAcc_base, tCgC_base, epi_tile, state, False)
    converted = cute.make_rmem_tensor(acc.registers.shape, kernel.c_dtype)
    store, source, staged = epilogue_smem_copy_and_partition(
        kernel, acc.load, converted, epi_tidx, sC
    )
    subtiles = cute.flat_divide(acc.results, epi_tile)
    boxes, places = cpasync.tma_partition(
        tma_atom_c, 0, cute.make_layout(1), *(cute.group_modes(x, 0, 2) for x in (sC, subtiles))
    )
    places = cute.group_modes(places[(None, None, None, *mma_tile_coord_mnl)], 1, 3)
    warps = kernel.epilogue_warp_id
    barrier = pipeline.NamedBarrier(kernel.epilog_sync_bar_id, arch.WARP_SIZE * len(warps))
    acc_pipeline.consumer_wait(state)
    for step in cute.range_constexpr(acc.count):
        acc.read(step, acc_pipeline, state)
        source.store(epilogue_op(store.retile(acc.registers).load().to(kernel.c_dtype)))
        buffer = (num_tiles_executed * acc.count + step) % kernel.num_c_stage
        cute.copy(store, source, staged[(*_SUBTILE, buffer)])
        arch.fence_view_async_shared()
        barrier.arrive_and_wait()
        if warp_idx == warps[0]:
            cute.copy(tma_atom_c, boxes[None, buffer], places[None, step])
            c_pipeline.producer_commit()
            c_pipeline.producer_acquire()
        barrier.arrive_and_wait()
    state.advance()
    return state


@jit
def epilogue(
    gemm_kernel: Any,
    epi_tidx: Any,
    tCtAcc_base: Any,
    tCgC_base: Any,
    epi_tile: Any,
    epilogue_op: Any,
    mma_tile_coord_mnl: Any,
    acc_consumer_state: Any,
    acc_pipeline: Any,
    tCcC_base: Any = None,
    mC_mnl: Any = None,
    overlapping_accum: Any = False,
) -> Any:
    """Store one tile from registers. With `tCcC_base`, its coordinates, only inside `mC_mnl`."""
    kernel, state = gemm_kernel, acc_consumer_state
    acc = _Accumulator(kernel, epi_tidx, tCtAcc_base, tCgC_base, epi_tile, state, overlapping_accum)

    def own(tiles: Tensor) -> Any:
        partition = acc.load.get_slice(epi_tidx).partition_D(cute.flat_divide(tiles, epi_tile))
        return cute.group_modes(partition[(*_SUBTILE, None, None, *mma_tile_coord_mnl)], 3, 5)

    places, converted = own(acc.results), cute.make_rmem_tensor(acc.registers.shape, kernel.c_dtype)
    acc_pipeline.consumer_wait(state)
    for step in cute.range_constexpr(acc.count):
        acc.read(step, acc_pipeline, state)
        converted.store(epilogue_op(acc.registers.load().to(kernel.c_dtype)))
        subtile = (*_SUBTILE, acc.subtile(step))
        if cute.const_expr(tCcC_base is None):
            cute.autovec_copy(converted, places[subtile])
        else:
            coordinates = own(transform_partitioned_tensor_layout(tCcC_base))[subtile]
            is_inside = cute.make_rmem_tensor(converted.shape, cute.Boolean)
            for i in cute.range_constexpr(cute.size(converted)):
                is_inside[i] = cute.elem_less(coordinates[i], mC_mnl.shape)
            cute.basic_copy_if(is_inside, converted, places[subtile])
    state.advance()
    return state
