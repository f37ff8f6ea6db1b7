"""`cutlass.utils.mixed_input_helpers`: GEMMs whose narrow A is converted, and perhaps scaled, by
four warps between its TMA load and a tcgen05 MMA.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from math import gcd
from types import SimpleNamespace
from typing import Any

import cute
from cute.compat import epilogues
from cute.compat.calls import jit
from cute.core.layout import Layout, concatenate
from cute.core.numeric import DType, Int32
from cute.core.tensor import Tensor
from cute.isa.nvidia.targets import MAX_CLUSTER_BLOCKS
from cute.isa.nvidia.tma import SHARED_ALIGNMENT
from cute.nvgpu import CopyUniversalOp, cpasync, tcgen05
from cute.nvgpu.tcgen05 import CtaGroup, OperandMajorMode, OperandSource, Repetition
from cute.utils import blackwell_helpers

__all__ = [
    "TransformMode",
    "compute_smem_layout",
    "contiguous_group_search",
    "create_initial_contiguous_group_search_state",
    "cvt_tensor_a",
    "epilog_gmem_copy_and_partition",
    "epilog_smem_copy_and_partition",
    "epilog_tmem_copy_and_partition",
    "get_copy_atom_a_transform",
    "get_divisibility",
    "get_gmem_layout_scale",
    "get_smem_layout_scale",
    "get_tma_atom_kind",
    "get_transform_a_source",
    "is_shuffle_a",
    "is_valid_mma_tiler_and_cluster_shape",
    "is_valid_scale_granularity",
    "is_valid_tensor_alignment",
    "make_contiguous_group_work_tile_info",
    "scale_partition",
    "scale_tma_partition",
    "store_transformed_a",
    "transform_partition",
]

_THREADS, _FIRST_STAGE = 128, (None, None, None, 0)
_SHUFFLE = (0, 2, 1, 3, 4, 6, 5, 7)


class TransformMode(Enum):
    ConvertOnly = auto()
    ConvertScale = auto()


def get_divisibility(contiguous_dim_size: int, upper_bound: int = 128) -> int:
    return gcd(contiguous_dim_size, upper_bound)


def is_shuffle_a(*_: Any) -> bool:
    """No conversion here is faster for an A whose elements the host has reordered."""
    return False


def is_valid_mma_tiler_and_cluster_shape(
    mma_tiler: Any, cluster_shape_mn: Any, use_2cta_instrs: bool
) -> bool:
    blocks, (m, n) = 1 + use_2cta_instrs, cluster_shape_mn
    fits = m % blocks == 0 and 0 < m * n <= MAX_CLUSTER_BLOCKS
    return bool(fits and mma_tiler[0] in (64 * blocks, 128 * blocks))


def is_valid_scale_granularity(
    granularity_m: int, granularity_k: int, a_dtype: DType, k: int, mma_tiler_k: int
) -> bool:
    """An 8-bit A has no scales. A 4-bit one has one for each row and whole number of K tiles."""
    if a_dtype.width == 8:
        return granularity_m == granularity_k == 0
    is_whole = granularity_k > 0 and k % granularity_k == granularity_k % mma_tiler_k == 0
    return granularity_m == 1 and is_whole


def is_valid_tensor_alignment(
    m: int,
    n: int,
    k: int,
    a_dtype: DType,
    b_dtype: DType,
    c_dtype: DType,
    scale_dtype: DType,
    a_major: str,
    b_major: str,
    c_major: str,
    mma_tiler_mnk: Any,
    use_2cta_instrs: bool,
    cluster_shape_mn: Any,
    scale_granularity_m: int,
    scale_granularity_k: int,
) -> bool:
    """Whether TMA can move each matrix, and each block's slice of a tile of scales."""
    extents = {"m": m, "n": n, "k": k}
    matrices = [(a_dtype, a_major), (b_dtype, b_major), (c_dtype, c_major)]
    if any(extents[major] * dtype.width % 128 for dtype, major in matrices):
        return False
    if not scale_granularity_m:
        return True
    tile_m: int = mma_tiler_mnk[0] // (1 + use_2cta_instrs)
    own: int = tile_m // scale_granularity_m // cluster_shape_mn[1]
    bits: int = scale_dtype.width
    return m // scale_granularity_m * bits % 128 == own * bits % (8 * SHARED_ALIGNMENT) == 0


def get_transform_a_source(a_major_mode: OperandMajorMode) -> OperandSource:
    """Where the converted A goes. Tensor memory can hold only a K-major one."""
    return OperandSource.TMEM if a_major_mode is OperandMajorMode.K else OperandSource.SMEM


def get_tma_atom_kind(mcast: bool, use_2cta_instrs: bool, is_b: bool) -> Any:
    """Each block converts its own A, so only B is loaded as a pair."""
    op = cpasync.CopyBulkTensorTileG2SMulticastOp if mcast else cpasync.CopyBulkTensorTileG2SOp
    return op(CtaGroup.TWO if use_2cta_instrs and is_b else CtaGroup.ONE)


def compute_smem_layout(
    tiled_mma: Any, tiler: Any, a_dtype: DType, b_dtype: DType, load_stages: int, mma_stages: int
) -> tuple[Any, Any, Any]:
    """The layouts of A as it is loaded, of A once converted, and of B."""
    return (
        blackwell_helpers.make_smem_layout_a(tiled_mma, tiler, a_dtype, load_stages),
        blackwell_helpers.make_smem_layout_a(tiled_mma, tiler, b_dtype, mma_stages),
        blackwell_helpers.make_smem_layout_b(tiled_mma, tiler, b_dtype, load_stages),
    )


def _scales(rows: Any, depth: Any, granularity_m: int, granularity_k: int, major: Any) -> Layout:
    """(row, k) -> the offset of that element's scale."""
    counts = cute.ceil_div(rows, granularity_m), cute.ceil_div(depth, granularity_k)
    steps = (1, counts[0]) if major is OperandMajorMode.MN else (counts[1], 1)
    shape = (granularity_m, counts[0]), (granularity_k, counts[1])
    return Layout(shape, tuple((0, step) for step in steps))


def get_gmem_layout_scale(
    scale_shape_mkl: Any, granularity_m: int, granularity_k: int, scale_major_mode: Any
) -> Layout:
    m, k, batches = scale_shape_mkl
    one = _scales(m, k, granularity_m, granularity_k, scale_major_mode)
    return concatenate([*one, Layout(batches, cute.size(cute.filter_zeros(one)))])


def get_smem_layout_scale(
    mma_tiler: Any,
    use_2cta_instrs: bool,
    granularity_m: int,
    granularity_k: int,
    scale_major_mode: Any,
    dtype: DType,
    stages: int,
) -> tuple[Any, Any, Any]:
    """The (M, K) under one stage of scales, and their layouts for one stage and for all."""
    m, _, k = mma_tiler
    one = _scales(
        m // (1 + use_2cta_instrs), k, granularity_m, min(granularity_k, k), scale_major_mode
    )
    step = cute.round_up(cute.cosize(one), 8 * SHARED_ALIGNMENT // dtype.width)
    unswizzled, staged = cute.make_swizzle(0, 4, 3), concatenate([*one, Layout(stages, step)])
    single, whole = (cute.make_composed_layout(unswizzled, 0, each) for each in (one, staged))
    return (m, k), single, whole


def scale_tma_partition(
    tCsS: Tensor, tCgS: Tensor, atom: Any, block_in_cluster_coord_vmnk: Any, cta_layout: Layout
) -> tuple[Tensor, Tensor]:
    tiles = (cute.group_modes(each, 0, 3) for each in (tCsS, tCgS))
    return cpasync.tma_partition(atom, block_in_cluster_coord_vmnk[2], cta_layout, *tiles)


def get_copy_atom_a_transform(
    mma_dtype: DType,
    use_2cta_instrs: bool,
    source: OperandSource,
    a_smem_shape: Any,
    a_dtype: DType,
) -> Any:
    if source is OperandSource.SMEM:
        return cute.make_copy_atom(CopyUniversalOp(), mma_dtype)
    has_16_lanes = cute.size(a_smem_shape, mode=[0, 0]) == 64 and not use_2cta_instrs
    op = tcgen05.St16x256bOp(Repetition.x1) if has_16_lanes else tcgen05.St32x32bOp(Repetition.x8)
    return cute.make_copy_atom(op, mma_dtype)


def _partition_input(copy: Any, tensor: Tensor) -> Tensor:
    """Tensor memory holds a pair's 64 rows twice, so two threads then convert each."""
    (rows, depth), *rest = tensor.domain
    if copy.repeats_rows:
        twice = concatenate([concatenate([rows, Layout(2, 0)]), depth])
        tensor = tensor.with_domain(concatenate([twice, *rest]))
    partition: Tensor = copy.partition_S(tensor)
    return partition


def transform_partition(
    source: OperandSource,
    scale_mode: TransformMode,
    copy_atom_a_input: Any,
    copy_atom_a_transform: Any,
    sA_input: Tensor,
    A_transform: Tensor,
    tidx: Any,
) -> tuple[Any, Any, Tensor, Tensor]:
    """The copy that `scale_partition` takes, the store, and a thread's part of A on each side."""
    stage = A_transform[_FIRST_STAGE]
    if source is OperandSource.TMEM:
        store = tcgen05.make_tmem_copy(copy_atom_a_transform, stage)
    else:
        store = cute.make_cotiled_copy(
            copy_atom_a_transform, Layout((_THREADS, 8), (8, 1)), stage.layout
        )
    own: Any = store.get_slice(tidx)
    own.repeats_rows = cute.size(stage, mode=[0]) > cute.size(sA_input, mode=[0])
    return own, store, _partition_input(own, sA_input), own.partition_D(A_transform)


def scale_partition(
    src_copy_a: Any, tCsS: Tensor, tidx: Any, mma_dtype: DType
) -> tuple[Any, Tensor, Tensor, Tensor]:
    """A thread's scales in shared memory, registers for them, and those seen as its part of A."""
    shared = _partition_input(src_copy_a, tCsS)
    stage = shared[None, None, None, None, 0].layout
    registers = cute.make_rmem_tensor(cute.filter_zeros(stage).shape, mma_dtype)
    strides = cute.transform_leaf(lambda old, new: old and new, stage.stride, registers.stride)
    return src_copy_a, shared, registers, Tensor(registers.iterator, Layout(stage.shape, strides))


def cvt_tensor_a(src: Tensor, dtype: DType, shuffle: bool) -> Any:
    values = src.load().to(dtype)
    order = [i - i % 8 + _SHUFFLE[i % 8] for i in range(cute.size(src))]
    return values.gathered(order, values.shape) if shuffle else values


def store_transformed_a(src_a: Tensor, dst_a: Tensor, copy_atom_a: Any) -> None:
    cute.copy(copy_atom_a, src_a, dst_a)


def epilog_tmem_copy_and_partition(
    cta_tile_shape_mnk: Any,
    c_layout: Any,
    c_dtype: DType,
    acc_dtype: DType,
    tidx: Any,
    tAcc: Tensor,
    gC_mnl: Tensor,
    epi_tile: Any,
    use_2cta_instrs: bool,
) -> tuple[Any, Tensor, Tensor]:
    kernel = SimpleNamespace(
        cta_tile_shape_mnk=cta_tile_shape_mnk,
        c_layout=c_layout,
        c_dtype=c_dtype,
        acc_dtype=acc_dtype,
    )
    matrices = _as_matrices(tAcc), _as_matrices(gC_mnl)
    return epilogues.epilogue_tmem_copy_and_partition(
        kernel, tidx, *matrices, epi_tile, use_2cta_instrs
    )


def _as_matrices(partition: Tensor) -> Tensor:
    tiles: Tensor = partition[((None, None), 0, 0, *[None] * (cute.rank(partition) - 3))]
    return tiles


def epilog_smem_copy_and_partition(
    c_layout: Any,
    c_dtype: DType,
    acc_dtype: DType,
    load: Any,
    tTR_rC: Tensor,
    tidx: Any,
    sC: Tensor,
) -> tuple[Any, Tensor, Tensor]:
    kernel = SimpleNamespace(c_layout=c_layout, c_dtype=c_dtype, acc_dtype=acc_dtype)
    return epilogues.epilogue_smem_copy_and_partition(kernel, load, tTR_rC, tidx, sC)


def epilog_gmem_copy_and_partition(
    c_dtype: DType,
    tidx: Any,
    tma_atom_c: Any,
    tiled_copy_t2r: Any,
    gC_mnl_tma: Tensor | None,
    gC_mnl_simt: Tensor | None,
    epi_tile: Any,
    sC: Tensor | None,
) -> tuple[Any, ...]:
    """The TMA store with its two partitions, and a thread's own store with its destination."""
    boxes = places = atom = own = None
    if gC_mnl_tma is not None:
        subtiles = cute.flat_divide(_as_matrices(gC_mnl_tma), epi_tile)
        grouped = (cute.group_modes(each, 0, 2) for each in (sC, subtiles))
        boxes, places = cpasync.tma_partition(tma_atom_c, 0, Layout(1), *grouped)
    if gC_mnl_simt is not None:
        subtiles = cute.flat_divide(_as_matrices(gC_mnl_simt), epi_tile)
        atom = cute.make_copy_atom(CopyUniversalOp(), c_dtype)
        own = tiled_copy_t2r.get_slice(tidx).partition_D(subtiles)
    return tma_atom_c, boxes, places, atom, own


@dataclass
class ContiguousGroupSearchState:
    """A group, counted from 1: its range of tiles, its columns, and where the found tile starts."""

    cur_group_idx: Int32
    first_tile: Int32
    end_tile: Int32
    group_start: Int32
    cur_boundary: Int32
    cur_start: Int32


def create_initial_contiguous_group_search_state() -> ContiguousGroupSearchState:
    return ContiguousGroupSearchState(*[Int32(0)] * 6)


@jit
def contiguous_group_search(
    cluster_tile_shape_mnk: Any,
    group_count: Any,
    linear_idx: Any,
    state: Any,
    cumsum: Any,
    search_mode: Any,
) -> Any:
    """Move on to the group that holds a tile, or past the last group if none does."""
    extent = cluster_tile_shape_mnk[search_mode]
    while linear_idx >= state.end_tile and state.cur_group_idx <= group_count:
        state.cur_group_idx += 1
        if state.cur_group_idx <= group_count:
            state.group_start, state.first_tile = state.cur_boundary, state.end_tile
            state.cur_boundary = Int32(cumsum[state.cur_group_idx])
            state.end_tile += cute.ceil_div(state.cur_boundary - state.group_start, extent)
    state.cur_start = state.group_start + (linear_idx - state.first_tile) * extent
    return state


@dataclass(frozen=True)
class ContiguousGroupWorkTileInfo:
    cta_coord_m: Int32
    coord_n: Int32
    group_idx: Int32
    distance_to_boundary: Int32
    is_valid_tile: Any


def make_contiguous_group_work_tile_info(
    group_count: Any, sTile_info: Tensor
) -> ContiguousGroupWorkTileInfo:
    row, column, group, distance = sTile_info
    return ContiguousGroupWorkTileInfo(row, column, group, distance, group < group_count)
