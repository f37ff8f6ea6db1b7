"""The usual choices for a Hopper GEMM: its wgmma, its shared-memory layouts and its epilogue."""

from __future__ import annotations

from math import gcd
from typing import Any

from cute.atom import CopyAtom, TiledMma, make_copy_atom, make_tiled_mma
from cute.atom.base import expect
from cute.core import modes, tile_to_shape, tuples
from cute.core.numeric import DType, check_dtype
from cute.core.swizzle import ComposedLayout
from cute.core.tuples import Tree
from cute.errors import ArgumentError, LayoutError
from cute.isa.nvidia.shared_tiles import ROW_BYTES
from cute.nvgpu import CopyUniversalOp, warp, warpgroup
from cute.nvgpu.warpgroup import OperandMajorMode, OperandSource, SmemLayoutAtomKind
from cute.utils.layout_enum import LayoutEnum

__all__ = [
    "compute_tile_shape_or_override",
    "get_smem_layout_atom",
    "get_smem_store_op",
    "make_smem_layout_a",
    "make_smem_layout_b",
    "make_smem_layout_epi",
    "make_trivial_tiled_mma",
    "sm90_get_smem_store_op",
]

_WGMMA_K_BITS = 256
_PATTERN_ROWS = 8


def extents_of(tile: Any, rank: int, role: str) -> tuple[int, ...]:
    """The size of each mode of a shape, or of a tuple of layouts."""
    given = tile if isinstance(tile, tuple | list) else (tile,)
    extents = tuple(modes.size(mode) for mode in given)
    if len(extents) != rank or not all(type(extent) is int and extent > 0 for extent in extents):
        raise ArgumentError(
            f"{role} cannot be {tuples.pretty_str(tile)}",
            fix=f"pass {rank} positive compile-time extents.",
        )
    return extents


def is_by_column(layout: LayoutEnum) -> bool:
    return expect(layout, LayoutEnum, "LayoutEnum.from_tensor") is LayoutEnum.COL_MAJOR


def make_trivial_tiled_mma(
    a_dtype: DType,
    b_dtype: DType,
    a_leading_mode: OperandMajorMode,
    b_leading_mode: OperandMajorMode,
    acc_dtype: DType,
    atom_layout_mnk: Tree,
    tiler_mn: Tree,
    a_source: OperandSource = OperandSource.SMEM,
) -> TiledMma:
    """Make a tiled MMA that runs one wgmma on each warpgroup.

    Args:
        a_dtype: The type of A.
        b_dtype: The type of B.
        a_leading_mode: The contiguous mode of A.
        b_leading_mode: The contiguous mode of B.
        acc_dtype: The accumulator's type.
        atom_layout_mnk: The shape or layout of the warpgroups in M, N and K.
        tiler_mn: The tile of one warpgroup, which is (64, N).
        a_source: Whether A is in shared memory or in registers.

    Returns:
        The tiled MMA, whose K is 32 bytes.

    Raises:
        ArgumentError: If there is no such instruction.
    """
    check_dtype(a_dtype)
    m, n = extents_of(tiler_mn, 2, "`tiler_mn`")
    shape = (m, n, _WGMMA_K_BITS // a_dtype.width)
    op = warpgroup.MmaOp(
        a_dtype, b_dtype, acc_dtype, shape, a_source, a_leading_mode, b_leading_mode
    )
    return make_tiled_mma(op, atom_layout_mnk)


def get_smem_layout_atom(
    layout: LayoutEnum, element_type: DType, major_mode_size: int
) -> SmemLayoutAtomKind:
    """Choose the widest swizzle whose rows divide the contiguous extent of a tile.

    Args:
        layout: Which mode is contiguous.
        element_type: The element type.
        major_mode_size: The extent of that mode, in elements.

    Returns:
        The kind to pass to `warpgroup.make_smem_layout_atom`.

    Raises:
        LayoutError: If the extent is not a multiple of 16 bytes.

    Example:
        >>> get_smem_layout_atom(LayoutEnum.ROW_MAJOR, cute.Float16, 96).name
        'K_SW64'
    """
    check_dtype(element_type)
    (extent,) = extents_of((major_mode_size,), 1, "`major_mode_size`")
    for row_bytes in reversed(ROW_BYTES):
        if extent * element_type.memory_bits % (8 * row_bytes) == 0:
            return SmemLayoutAtomKind(("MN" if is_by_column(layout) else "K", row_bytes))
    raise LayoutError(
        f"{extent} contiguous {element_type} elements are not a multiple of {ROW_BYTES[0]} bytes",
        fix=f"use a multiple of {8 * ROW_BYTES[0] // element_type.memory_bits} elements.",
    )


def make_smem_layout_epi(
    epi_dtype: DType,
    epi_layout: LayoutEnum,
    epi_tile: Tree,
    epi_stage: int,
    smem_trg_shape: Tree = None,
    smem_order: tuple[int, ...] | None = None,
) -> ComposedLayout:
    """Lay out the stages of the epilogue's subtiles of C in shared memory.

    Args:
        epi_dtype: The element type.
        epi_layout: Which mode is contiguous.
        epi_tile: The (M, N) of a subtile.
        epi_stage: How many subtiles there is room for.
        smem_trg_shape: A shape to use in place of (M, N, stage), to add modes.
        smem_order: Ranks the modes of the shape, from the fastest.

    Returns:
        A swizzled layout of (M, N, stage).

    Raises:
        LayoutError: If the contiguous extent is not a multiple of 16 bytes, or the other is not a
            multiple of 8.
    """
    tile, by_column = extents_of(epi_tile, 2, "the tile"), is_by_column(epi_layout)
    stages = extents_of((epi_stage,), 1, "the number of stages")
    along, across = tile if by_column else tile[::-1]
    if across % _PATTERN_ROWS:
        raise LayoutError(
            f"the tile {tile} has {across} contiguous lines, but the pattern has {_PATTERN_ROWS}",
            fix=f"use a multiple of {_PATTERN_ROWS}.",
        )
    kind = get_smem_layout_atom(epi_layout, epi_dtype, along)
    shape = (*tile, *stages) if smem_trg_shape is None else smem_trg_shape
    if smem_order is None:
        smem_order = (*((1, 0) if by_column else (0, 1)), *range(2, modes.rank(shape)))
    atom = warpgroup.make_smem_layout_atom(kind, epi_dtype)
    staged: ComposedLayout = tile_to_shape(atom, shape, order=smem_order)
    return staged


def make_smem_layout_a(
    a_layout: LayoutEnum, mma_tiler_mnk: Tree, a_dtype: DType, num_stages: int
) -> ComposedLayout:
    """Lay out the stages of A in shared memory, which TMA writes and wgmma reads.

    Args:
        a_layout: Which mode of A is contiguous.
        mma_tiler_mnk: The (M, N, K) of a block's tile.
        a_dtype: The type of A.
        num_stages: How many tiles there is room for.

    Returns:
        A swizzled layout of (M, K, stage).

    Example:
        >>> print(make_smem_layout_a(LayoutEnum.ROW_MAJOR, (128, 256, 64), cute.Float16, 4))
        S<3,4,3> o smem_ptr[16b] o 0 o ((8,16),(64,1),(1,4)):((64,512),(1,0),(0,8192))
    """
    m, _, k = extents_of(mma_tiler_mnk, 3, "`mma_tiler_mnk`")
    return make_smem_layout_epi(a_dtype, a_layout, (m, k), num_stages)


def make_smem_layout_b(
    b_layout: LayoutEnum, mma_tiler_mnk: Tree, b_dtype: DType, num_stages: int
) -> ComposedLayout:
    """Lay out the stages of B in shared memory, which TMA writes and wgmma reads.

    Args:
        b_layout: Which mode of B is contiguous.
        mma_tiler_mnk: The (M, N, K) of a block's tile.
        b_dtype: The type of B.
        num_stages: How many tiles there is room for.

    Returns:
        A swizzled layout of (N, K, stage).
    """
    _, n, k = extents_of(mma_tiler_mnk, 3, "`mma_tiler_mnk`")
    return make_smem_layout_epi(b_dtype, b_layout, (n, k), num_stages)


def get_smem_store_op(layout_d: LayoutEnum, elem_ty_d: DType, elem_ty_acc: DType) -> CopyAtom:
    """Choose the atom that writes an accumulator to shared memory, once it is converted.

    Args:
        layout_d: Which mode of the result is contiguous.
        elem_ty_d: The result's type.
        elem_ty_acc: The accumulator's type. It does not change the choice, as every type holds its
            values in the same threads.

    Returns:
        stmatrix for a 16-bit type, else ordinary stores.
    """
    check_dtype(elem_ty_d)
    check_dtype(elem_ty_acc)
    stmatrix = warp.StMatrix8x8x16bOp(is_by_column(layout_d), num_matrices=4)
    return make_copy_atom(stmatrix if elem_ty_d.width == 16 else CopyUniversalOp(), elem_ty_d)


sm90_get_smem_store_op = get_smem_store_op


def compute_tile_shape_or_override(
    tile_shape_mnk: Tree,
    element_type: DType,
    is_cooperative: bool = False,
    epi_tile_override: tuple[int, int] | None = None,
) -> tuple[int, int]:
    """Choose the subtile in which the epilogue stores C.

    Args:
        tile_shape_mnk: The (M, N, K) of a block's tile.
        element_type: The type of C.
        is_cooperative: Whether two warpgroups share the tile's rows.
        epi_tile_override: A subtile to return instead of choosing one.

    Returns:
        The subtile's (M, N).
    """
    check_dtype(element_type)
    m, n, _ = extents_of(tile_shape_mnk, 3, "`tile_shape_mnk`")
    if epi_tile_override is not None:
        return epi_tile_override

    def part(extent: int, most: int) -> int:
        return extent if extent <= most else gcd(extent, most)

    if is_cooperative:
        return part(m, 128), part(n, 32)
    return part(m, 64), part(n, 64 if element_type.width == 8 else 32)
