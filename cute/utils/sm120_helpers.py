"""The usual choices for a GEMM on sm_120a's mma.sync, which `blackwell_helpers` exports."""

from __future__ import annotations

from dataclasses import replace

from cute.atom import CopyAtom, ThrMma, TiledMma, make_copy_atom
from cute.atom.base import expect
from cute.core.layout import Layout, fragment_layout
from cute.core.numeric import DType, check_dtype
from cute.core.partition import MmaTiling
from cute.core.tensor import Tensor, check_tensor
from cute.core.tuples import Tree
from cute.errors import ArgumentError
from cute.isa.nvidia.mma import NarrowWarpMma
from cute.nvgpu import CopyUniversalOp, warp
from cute.tensor import make_rmem_tensor
from cute.typing import Int
from cute.utils.hopper_helpers import extents_of, is_by_column
from cute.utils.layout_enum import LayoutEnum


def get_permutation_mnk(
    tile_shape_mnk: Tree, sf_vec_size: int, use_mxf8f6f4: bool
) -> tuple[int, Layout, int]:
    """The `permutation_mnk` of a block-scaled mma.sync, under which ldmatrix can load B.

    Args:
        tile_shape_mnk: The block's tile.
        sf_vec_size: The elements under one scale factor. Both sizes have the same permutation.
        use_mxf8f6f4: Whether each element takes a byte, so that the MMA's K is 32.

    Returns:
        What `cute.make_tiled_mma` takes.
    """
    m, n, _ = extents_of(tile_shape_mnk, 3, "`tile_shape_mnk`")
    columns = Layout((8, 2, 2), (1, 16, 8)) if n >= 32 else Layout(n)
    return min(m, 128), columns, 32 if use_mxf8f6f4 else 64


def _scale_tiling(mma: TiledMma) -> MmaTiling:
    """The MMA's tiling, with the layouts of the scale factors in place of those of A and B."""
    record = expect(mma, TiledMma, "cute.make_tiled_mma").type.record
    if not isinstance(record, NarrowWarpMma) or not record.scale:
        raise ArgumentError(
            f"`{record}` keeps no scale factors in registers",
            fix="use an MX op of cute.nvgpu.warp.",
        )
    return replace(mma.tiling, atom_tv=(*record.scale_layouts, record.layouts[2]))


def get_layoutSFA_TV(tiled_mma: TiledMma) -> Layout:
    """The thread-value layout of A's scale factors in registers.

    Args:
        tiled_mma: A block-scaled mma.sync.

    Returns:
        (thread, value) -> the element of A's tile whose scale factor that thread holds.
    """
    return _scale_tiling(tiled_mma).tv("A")


def get_layoutSFB_TV(tiled_mma: TiledMma) -> Layout:
    """The thread-value layout of B's scale factors in registers.

    Args:
        tiled_mma: A block-scaled mma.sync.

    Returns:
        (thread, value) -> the element of B's tile whose scale factor that thread holds.
    """
    return _scale_tiling(tiled_mma).tv("B")


def _scale_fragment(operand: str, scales: Tensor, mma: TiledMma) -> Tensor:
    part = _scale_tiling(mma).partition(operand, check_tensor(scales, "the scales").domain, 0)
    return make_rmem_tensor(fragment_layout(part), scales.element_type)


def partition_fragment_SFA(sfa_tensor: Tensor, thr_mma: ThrMma, tidx: Int | None = None) -> Tensor:
    """Registers for a thread's scale factors of A.

    Args:
        sfa_tensor: One stage of them in shared memory, as (M, K).
        thr_mma: A block-scaled mma.sync.
        tidx: Unused, as every thread's fragment has the same layout.

    Returns:
        A tensor of (values, M, K), with a stride of 0 under each factor.
    """
    return _scale_fragment("A", sfa_tensor, thr_mma)


def partition_fragment_SFB(sfb_tensor: Tensor, thr_mma: ThrMma, tidx: Int | None = None) -> Tensor:
    """Registers for a thread's scale factors of B.

    Args:
        sfb_tensor: One stage of them in shared memory, as (N, K).
        thr_mma: A block-scaled mma.sync.
        tidx: Unused, as every thread's fragment has the same layout.

    Returns:
        A tensor of (values, N, K), with a stride of 0 under each factor.
    """
    return _scale_fragment("B", sfb_tensor, thr_mma)


def sm120_get_smem_store_op(layout_d: LayoutEnum, elem_ty_d: DType, elem_ty_acc: DType) -> CopyAtom:
    """The atom that writes one mma.sync's accumulator to shared memory, once it is converted.

    Args:
        layout_d: The order of the result.
        elem_ty_d: Its type.
        elem_ty_acc: The accumulator's type, which does not change the choice.

    Returns:
        stmatrix of two matrices for a 16-bit type, else ordinary stores.
    """
    check_dtype(elem_ty_d)
    check_dtype(elem_ty_acc)
    stmatrix = warp.StMatrix8x8x16bOp(is_by_column(layout_d), num_matrices=2)
    return make_copy_atom(stmatrix if elem_ty_d.width == 16 else CopyUniversalOp(), elem_ty_d)
