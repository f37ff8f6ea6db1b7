"""A GEMM for sm_80 and later, for operands with any strides and alignment.

All threads load tiles of A and B into a multistage pipeline with cp.async, two stages ahead of the
one that they multiply with ldmatrix and mma.sync. What lies past an edge is loaded as zeros.

Names say where a tensor is (m: whole matrix, g: global tile, s: shared, r: registers, c:
coordinates), and a prefix such as `tC` says that it is one thread's partition.
"""

from __future__ import annotations

from math import gcd
from typing import Any

import cute
from cute import arch, utils
from cute.isa.nvidia.targets import WARP_SIZE
from cute.kernels.gemm_operands import as_mk_nk_mn, order_of, staged_layout
from cute.nvgpu import CopyUniversalOp, cpasync, warp

TILE_M, TILE_N, TILE_K = 128, 128, 64
STAGES = 3
WARPS = (2, 4, 1)
THREADS = cute.size(WARPS) * WARP_SIZE
BLOCKS_PER_MULTIPROCESSOR = 2
SWIZZLE_SIZE = 8
MAX_VECTOR = 8
"""The most elements that one access moves."""


def vector_width(matrix: cute.Tensor, mode: int) -> int:
    """How many elements along `mode` are aligned together, and all inside or all outside."""
    if not cute.is_major(mode, matrix.stride):
        return 1
    aligned = matrix.iterator.alignment * 8 // matrix.element_type.width
    return gcd(
        MAX_VECTOR,
        aligned,
        *map(cute.get_divisibility, (matrix.shape[mode], matrix.stride[1 - mode])),
    )


def predicate(copy: cute.ThrCopy, tile: tuple[int, int], remaining: tuple[Any, Any]) -> cute.Tensor:
    """For each of a thread's accesses to a tile, whether it is within the first `remaining`
    elements.
    """
    tXcX = copy.partition_S(cute.make_identity_tensor(tile))[(0, None), None, None]
    flags = cute.make_rmem_tensor(tXcX.shape, cute.Boolean)
    for access in range(cute.size(flags)):
        flags[access] = cute.elem_less(tXcX[access], remaining)
    return flags


class Operand:
    """One thread's part in moving A or B: from global to shared memory, and on to registers."""

    def __init__(self, matrix: cute.Tensor, rows: int, thread: Any) -> None:
        self.matrix, self.tile = matrix, (rows, TILE_K)
        dtype, by_column = matrix.element_type, order_of(matrix) is utils.LayoutEnum.COL_MAJOR
        self.shared = utils.SmemAllocator().allocate_tensor(
            dtype, staged_layout(matrix, self.tile, STAGES)
        )
        self.ldmatrix = cute.make_copy_atom(
            warp.LdMatrix8x8x16bOp(by_column, num_matrices=4), dtype
        )

        width = vector_width(matrix, 0 if by_column else 1)
        # cp.async moves four bytes or more; single elements go through registers.
        self.is_async = width > 1
        cache = (
            cpasync.LoadCacheMode.GLOBAL if width == MAX_VECTOR else cpasync.LoadCacheMode.ALWAYS
        )
        op = cpasync.CopyG2SOp(cache) if self.is_async else CopyUniversalOp()
        atom = cute.make_copy_atom(op, dtype, num_bits_per_copy=width * dtype.width)
        along = (rows if by_column else TILE_K) // width
        if by_column:
            threads, values = cute.make_layout((along, THREADS // along)), (width, 1)
        else:
            threads, values = (
                cute.make_layout((THREADS // along, along), stride=(along, 1)),
                (1, width),
            )
        self.copy = cute.make_tiled_copy_tv(atom, threads, cute.make_layout(values)).get_slice(
            thread
        )

    def load(self, row: Any, k: Any, stage: Any) -> None:
        """Start to load the tile (`row`, `k`) into `stage`."""
        tXgX = self.copy.partition_S(cute.local_tile(self.matrix, self.tile, (row, k)))
        tXsX = self.copy.partition_D(self.shared[None, None, stage])
        pred = predicate(self.copy, self.tile, remaining_at(self.matrix, self.tile, (row, k)))
        if self.is_async:
            cute.copy(self.copy, tXgX, tXsX, pred=pred)
        else:
            tXrX = cute.make_fragment_like(tXsX)
            tXrX.fill(0)
            cute.copy(self.copy, tXgX, tXrX, pred=pred)
            cute.autovec_copy(tXrX, tXsX)


def remaining_at(
    matrix: cute.Tensor, tile: tuple[int, int], at: tuple[Any, Any]
) -> tuple[Any, Any]:
    """The rows and columns of `matrix` that remain from the start of a tile."""
    return matrix.shape[0] - at[0] * tile[0], matrix.shape[1] - at[1] * tile[1]


@cute.jit
def ampere_gemm(
    a: cute.Tensor, b: cute.Tensor, c: cute.Tensor, multiprocessors: cute.Int32
) -> None:
    """``c = a @ b``, for 16-bit matrices."""
    mA, mB, mC = as_mk_nk_mn(a, b, c)
    op = warp.MmaF16BF16Op(a.element_type, cute.Float32, (16, 8, 16))
    # Two atoms deep in N, so that one ldmatrix fills a thread's fragment of B.
    mma = cute.make_tiled_mma(op, WARPS, permutation_mnk=(16 * WARPS[0], 16 * WARPS[1], 16))
    tiles = (*cute.ceil_div(mC.shape, (TILE_M, TILE_N)), 1)
    schedule = utils.PersistentTileSchedulerParams(tiles, (1, 1, 1), SWIZZLE_SIZE)
    blocks = multiprocessors * BLOCKS_PER_MULTIPROCESSOR
    ampere_gemm_kernel(mA, mB, mC, mma, schedule).launch(
        grid=utils.StaticPersistentTileScheduler.get_grid_shape(schedule, blocks), block=THREADS
    )


@cute.kernel
def ampere_gemm_kernel(
    mA: cute.Tensor, mB: cute.Tensor, mC: cute.Tensor, mma: cute.TiledMma, schedule: Any
) -> None:
    thread = arch.thread_idx()[0]
    a, b = Operand(mA, TILE_M, thread), Operand(mB, TILE_N, thread)
    k_tiles = cute.ceil_div(mA.shape[1], TILE_K)
    scheduler = utils.StaticPersistentTileScheduler.create(
        schedule, arch.block_idx(), arch.grid_dim()
    )
    while (work := scheduler.get_current_work()).is_valid_tile:
        tile_m, tile_n, _ = work.tile_idx
        accumulator = mma.make_fragment_C(mma.partition_shape_C((TILE_M, TILE_N)))
        accumulator.fill(0)
        # Iteration k loads tile k + STAGES - 1 and multiplies tile k, so the first ones only load.
        for k in cute.range(1 - STAGES, k_tiles, unroll=1):
            arch.cp_async_wait_group(STAGES - 2)
            arch.sync_threads()  # Tile k is in, and every thread is done with tile k - 1.
            if (ahead := k + STAGES - 1) < k_tiles:
                a.load(tile_m, ahead, ahead % STAGES)
                b.load(tile_n, ahead, ahead % STAGES)
            arch.cp_async_commit_group()
            if k >= 0:
                multiply(mma, accumulator, a, b, k % STAGES, thread)
        store(mma, accumulator, mC, (tile_m, tile_n), thread)
        scheduler.advance_to_next_work()


def multiply(
    mma: cute.TiledMma, accumulator: cute.Tensor, a: Operand, b: Operand, stage: Any, thread: Any
) -> None:
    """Add the MMAs of one stage to `accumulator`."""
    thr_mma, sA, sB = (
        mma.get_slice(thread),
        a.shared[None, None, stage],
        b.shared[None, None, stage],
    )
    tCrA, tCrB = (
        mma.make_fragment_A(thr_mma.partition_A(sA)),
        mma.make_fragment_B(thr_mma.partition_B(sB)),
    )
    copies = (cute.make_tiled_copy_A(a.ldmatrix, mma), cute.make_tiled_copy_B(b.ldmatrix, mma))
    for copy, shared, fragment in zip(copies, (sA, sB), (tCrA, tCrB), strict=True):
        cute.copy(copy, copy.get_slice(thread).partition_S(shared), copy.retile(fragment))
    cute.gemm(mma, accumulator, tCrA, tCrB, accumulator)


def store(
    mma: cute.TiledMma, accumulator: cute.Tensor, mC: cute.Tensor, at: tuple[Any, Any], thread: Any
) -> None:
    """Write each thread's values straight to memory, in pairs where they are aligned."""
    dtype, tile = mC.element_type, (TILE_M, TILE_N)
    bits = min(vector_width(mC, 1), 2) * dtype.width
    atom = cute.make_copy_atom(CopyUniversalOp(), dtype, num_bits_per_copy=bits)
    copy = cute.make_tiled_copy_C(atom, mma).get_slice(thread)
    tCrC = cute.make_fragment_like(accumulator, dtype)
    tCrC.store(accumulator.load().to(dtype))
    tCgC = copy.partition_D(cute.local_tile(mC, tile, at))
    cute.copy(copy, copy.retile(tCrC), tCgC, pred=predicate(copy, tile, remaining_at(mC, tile, at)))
