"""The usual choices for a Blackwell GEMM: its MMA, TMA loads, shared layouts and epilogue.

The functions defined here are for tcgen05. Those from `sm120_helpers` are for sm_120a's mma.sync.
"""

from __future__ import annotations

from math import gcd
from typing import Any

from cute.atom import CopyAtom, TiledMma, make_copy_atom, make_tiled_mma
from cute.atom.base import expect
from cute.core import modes, tile_to_shape, tuples
from cute.core.layout import Layout
from cute.core.numeric import DType, Float4E2M1FN, Float32, TFloat32, check_dtype
from cute.core.simplify import coalesce
from cute.core.swizzle import ComposedLayout
from cute.core.tuples import Tree
from cute.errors import ArgumentError, LayoutError
from cute.isa.nvidia.tcgen05 import Tcgen05Mma
from cute.nvgpu import CopyUniversalOp, cpasync, tcgen05, warp
from cute.nvgpu.tcgen05 import CtaGroup, OperandMajorMode, OperandSource, SmemLayoutAtomKind
from cute.utils import hopper_helpers
from cute.utils.hopper_helpers import extents_of, is_by_column, make_smem_layout_epi
from cute.utils.layout_enum import LayoutEnum
from cute.utils.sm120_helpers import (
    get_layoutSFA_TV,
    get_layoutSFB_TV,
    get_permutation_mnk,
    partition_fragment_SFA,
    partition_fragment_SFB,
    sm120_get_smem_store_op,
)

__all__ = [
    "cluster_shape_to_tma_atom_A",
    "cluster_shape_to_tma_atom_B",
    "cluster_shape_to_tma_atom_SFB",
    "compute_epilogue_tile_shape",
    "get_layoutSFA_TV",
    "get_layoutSFB_TV",
    "get_permutation_mnk",
    "get_smem_layout_atom_ab",
    "get_smem_store_op",
    "get_tmem_load_op",
    "make_blockscaled_trivial_tiled_mma",
    "make_smem_layout",
    "make_smem_layout_a",
    "make_smem_layout_b",
    "make_smem_layout_epi",
    "make_trivial_tiled_mma",
    "partition_fragment_SFA",
    "partition_fragment_SFB",
    "sm120_get_smem_store_op",
]

TmaLoadOp = cpasync.CopyBulkTensorTileG2SOp | cpasync.CopyBulkTensorTileG2SMulticastOp
_OPS = {
    "f16": tcgen05.MmaF16BF16Op,
    "tf32": tcgen05.MmaTF32Op,
    "i8": tcgen05.MmaI8Op,
    "f8f6f4": tcgen05.MmaF8F6F4Op,
    "mxf8f6f4": tcgen05.MmaMXF8F6F4Op,
    "mxf4": tcgen05.MmaMXF4Op,
    "mxf4nvf4": tcgen05.MmaMXF4NVF4Op,
}


def _named(op: Any) -> Any:
    """Give an op the class of its kind, by which kernels tell MMAs apart."""
    op.__class__ = _OPS[op.record.kind]
    return op


def make_trivial_tiled_mma(
    a_dtype: DType,
    b_dtype: DType,
    a_leading_mode: OperandMajorMode,
    b_leading_mode: OperandMajorMode,
    acc_dtype: DType,
    cta_group: CtaGroup,
    mma_tiler_mn: Tree,
    a_source: OperandSource = OperandSource.SMEM,
) -> TiledMma:
    """The tcgen05 MMA that covers a tile with one instruction for each 32 bytes of K.

    Args:
        a_dtype: The type of A. `Float32` is multiplied as `TFloat32`.
        b_dtype: The type of B.
        a_leading_mode: The contiguous mode of A.
        b_leading_mode: The contiguous mode of B.
        acc_dtype: The accumulator's type.
        cta_group: Whether one block or a pair computes the tile.
        mma_tiler_mn: The tile's M and N.
        a_source: Where A is.

    Returns:
        A tiled MMA of that one atom.

    Raises:
        ArgumentError: If there is no such instruction.
    """
    check_dtype(a_dtype)
    a, b = (TFloat32 if dtype is Float32 else dtype for dtype in (a_dtype, b_dtype))
    m, n = extents_of(mma_tiler_mn, 2, "`mma_tiler_mn`")
    rest = ((m, n, 256 // max(a.width, 8)), cta_group, a_source, a_leading_mode, b_leading_mode)
    return make_tiled_mma(_named(tcgen05.MmaOp(a, b, acc_dtype, *rest)))


def make_blockscaled_trivial_tiled_mma(
    a_dtype: DType,
    b_dtype: DType,
    a_leading_mode: OperandMajorMode,
    b_leading_mode: OperandMajorMode,
    sf_dtype: DType,
    sf_vec_size: int,
    cta_group: CtaGroup,
    mma_tiler_mn: Tree,
    a_source: OperandSource = OperandSource.SMEM,
) -> TiledMma:
    """Make the block-scaled tcgen05 MMA that covers a tile with one instruction for each step of K.

    It accumulates in `Float32`. Two 4-bit operands are packed; others have a byte per element.

    Args:
        a_dtype: The type of A.
        b_dtype: The type of B.
        a_leading_mode: The contiguous mode of A.
        b_leading_mode: The contiguous mode of B.
        sf_dtype: The type of the scale factors: `Float8E4M3FN` or `Float8E8M0FNU`.
        sf_vec_size: How many elements along K share a scale factor: 16 or 32.
        cta_group: Whether one block or a pair computes the tile.
        mma_tiler_mn: The tile's M and N.
        a_source: Where A is.

    Returns:
        A tiled MMA of that one atom.

    Raises:
        ArgumentError: If there is no such instruction.
    """
    depth = 64 if a_dtype is b_dtype is Float4E2M1FN else 32
    m, n = extents_of(mma_tiler_mn, 2, "`mma_tiler_mn`")
    rest = ((m, n, depth), cta_group, a_source, a_leading_mode, b_leading_mode)
    op = tcgen05.BlockScaledMmaOp(a_dtype, b_dtype, Float32, sf_dtype, sf_vec_size, *rest)
    return make_tiled_mma(_named(op))


def get_smem_layout_atom_ab(
    major_mode: OperandMajorMode, element_type: DType, smem_shape_mn_k: Tree
) -> SmemLayoutAtomKind:
    """The widest swizzle for an operand's tile.

    Args:
        major_mode: Its contiguous mode.
        element_type: Its type in shared memory.
        smem_shape_mn_k: One block's rows, and K.

    Returns:
        What `tcgen05.make_smem_layout_atom` takes.

    Example:
        >>> get_smem_layout_atom_ab(OperandMajorMode.MN, cute.Float16, (96, 64)).name
        'MN_SW64'
    """
    is_k = expect(major_mode, OperandMajorMode, "OperandMajorMode") is OperandMajorMode.K
    order = LayoutEnum.ROW_MAJOR if is_k else LayoutEnum.COL_MAJOR
    extent = extents_of(smem_shape_mn_k, 2, "`smem_shape_mn_k`")[is_k]
    kind = SmemLayoutAtomKind[hopper_helpers.get_smem_layout_atom(order, element_type, extent).name]
    is_wide = kind is SmemLayoutAtomKind.MN_SW128 and element_type.width == 32
    return SmemLayoutAtomKind.MN_SW128_32B if is_wide else kind


def _atom_and_order(major: OperandMajorMode, dtype: DType, tile: Tree) -> tuple[Any, Tree]:
    atom = tcgen05.make_smem_layout_atom(get_smem_layout_atom_ab(major, dtype, tile), dtype)
    return atom, (0, 1, 2) if major is OperandMajorMode.K else (1, 0, 2)


def make_smem_layout(
    leading_mode: OperandMajorMode, smem_tile_shape: Tree, a_dtype: DType, num_stages: int
) -> ComposedLayout:
    """Lay out the stages of an operand as `make_smem_layout_a` does, but as a plain matrix.

    Args:
        leading_mode: The contiguous mode.
        smem_tile_shape: One block's rows, and K.
        a_dtype: The type in shared memory.
        num_stages: How many tiles there is room for.

    Returns:
        A swizzled layout of (rows, K, stage).
    """
    tile = extents_of(smem_tile_shape, 2, "`smem_tile_shape`")
    atom, order = _atom_and_order(leading_mode, a_dtype, tile)
    stages = extents_of((num_stages,), 1, "the number of stages")
    layout: ComposedLayout = coalesce(
        tile_to_shape(atom, (*tile, *stages), order), target_profile=(1, 1, 1)
    )
    return layout


def _operand_layout(
    operand: str, mma: TiledMma, tiler: Tree, dtype: DType, stages: int, is_k_major: bool | None
) -> ComposedLayout:
    record = expect(mma, TiledMma, "cute.make_tiled_mma").type.record
    if not isinstance(record, Tcgen05Mma):
        raise ArgumentError(f"`{record}` is not a tcgen05 MMA", fix="use hopper_helpers for it.")
    is_a, given = operand == "A", list(tuples.modes(tiler))
    given[is_a : is_a + 1] = [1]  # The other operand's extent may be left as None.
    m, n, k = extents_of(tuple(given), 3, "`mma_tiler_mnk`")
    shape = mma.partition_shape_A((m, k)) if is_a else mma.partition_shape_B((n, k))
    if is_k_major is None:
        is_k_major = (record.a_major if is_a else record.b_major) == "K"
    rows = modes.size(shape, (0, 0)) * modes.size(shape, 1)
    major = OperandMajorMode.K if is_k_major else OperandMajorMode.MN
    atom, order = _atom_and_order(major, dtype, (rows, k))
    staged = (*shape, *extents_of((stages,), 1, "the number of stages"))
    layout: ComposedLayout = coalesce(
        tcgen05.tile_to_mma_shape(atom, staged, order), target_profile=((1, 1), 1, 1, 1)
    )
    return layout


def make_smem_layout_a(
    tiled_mma: TiledMma,
    mma_tiler_mnk: Tree,
    a_dtype: DType,
    num_stages: int,
    *,
    is_k_major: bool | None = None,
) -> ComposedLayout:
    """One block's stages of A in shared memory, which TMA writes and tcgen05 reads.

    Args:
        tiled_mma: The MMA.
        mma_tiler_mnk: The tile of one block, or of a pair.
        a_dtype: The type in shared memory. It is a byte for a padded 6- or 4-bit operand.
        num_stages: How many tiles there is room for.
        is_k_major: Which mode is contiguous. By default, the one that the MMA expects.

    Returns:
        A swizzled layout of (one instruction's tile, M, K, stage), for `make_fragment_A`.

    Example:
        >>> op = tcgen05.MmaF16BF16Op(cute.Float16, cute.Float32, (128, 64, 16))
        >>> print(make_smem_layout_a(cute.make_tiled_mma(op), (128, 64, 64), cute.Float16, 3).outer)
        ((128,16),1,4,3):((64,1),0,16,8192)
    """
    return _operand_layout("A", tiled_mma, mma_tiler_mnk, a_dtype, num_stages, is_k_major)


def make_smem_layout_b(
    tiled_mma: TiledMma,
    mma_tiler_mnk: Tree,
    b_dtype: DType,
    num_stages: int,
    *,
    is_k_major: bool | None = None,
) -> ComposedLayout:
    """One block's stages of B in shared memory. Each block of a pair holds half of its rows.

    Args:
        tiled_mma: The MMA.
        mma_tiler_mnk: The tile of one block, or of a pair.
        b_dtype: The type in shared memory. It is a byte for a padded 6- or 4-bit operand.
        num_stages: How many tiles there is room for.
        is_k_major: Which mode is contiguous. By default, the one that the MMA expects.

    Returns:
        A swizzled layout of (one instruction's tile, N, K, stage), for `make_fragment_B`.
    """
    return _operand_layout("B", tiled_mma, mma_tiler_mnk, b_dtype, num_stages, is_k_major)


def _tma_op(cluster: Tree, atom_thr_id: Any, multicasts: Any) -> TmaLoadOp:
    blocks, (m, n, *_) = modes.size(atom_thr_id), tuples.product_each(modes.static(cluster))
    if blocks not in (1, 2) or m % blocks:
        raise LayoutError(
            f"MMAs of {blocks} blocks do not fill the cluster {tuples.pretty_str(cluster)}",
            fix="pass the MMA's `thr_id`, and an even number of blocks along M for a pair.",
        )
    if multicasts(m // blocks, n, blocks):
        return cpasync.CopyBulkTensorTileG2SMulticastOp(CtaGroup(blocks))
    return cpasync.CopyBulkTensorTileG2SOp(CtaGroup(blocks))


def cluster_shape_to_tma_atom_A(cluster_shape_mnk: Tree, atom_thr_id: Layout) -> TmaLoadOp:
    """The TMA op that loads A. It multicasts if the cluster has several blocks along N.

    Args:
        cluster_shape_mnk: The cluster's blocks along M and N.
        atom_thr_id: The `thr_id` of the MMA, which tells one block from a pair.

    Returns:
        An op for `cute.nvgpu.make_tiled_tma_atom_A`.

    Raises:
        LayoutError: If pairs do not fill the cluster.
    """
    return _tma_op(cluster_shape_mnk, atom_thr_id, lambda m, n, blocks: n > 1)


def cluster_shape_to_tma_atom_B(cluster_shape_mnk: Tree, atom_thr_id: Layout) -> TmaLoadOp:
    """The TMA op that loads B. It multicasts if the cluster has several MMAs along M.

    Args:
        cluster_shape_mnk: The cluster's blocks along M and N.
        atom_thr_id: The `thr_id` of the MMA, which tells one block from a pair.

    Returns:
        An op for `cute.nvgpu.make_tiled_tma_atom_B`.

    Raises:
        LayoutError: If pairs do not fill the cluster.
    """
    return _tma_op(cluster_shape_mnk, atom_thr_id, lambda m, n, blocks: m > 1)


def cluster_shape_to_tma_atom_SFB(cluster_shape_mnk: Tree, atom_thr_id: Layout) -> TmaLoadOp:
    """The TMA op that loads B's scale factors, of which both blocks of a pair need all.

    Args:
        cluster_shape_mnk: The cluster's blocks along M and N.
        atom_thr_id: The `thr_id` of the MMA, which tells one block from a pair.

    Returns:
        An op that multicasts if the cluster has several blocks along M.

    Raises:
        LayoutError: If pairs do not fill the cluster.
    """
    return _tma_op(cluster_shape_mnk, atom_thr_id, lambda m, n, blocks: m * blocks > 1)


def _warps(cta_m: int, use_2cta_instrs: bool) -> tuple[int, int]:
    """How the four warps' lanes divide a block's accumulator along M and N."""
    return (2, 2) if use_2cta_instrs and cta_m == 64 else (4, 1)


def compute_epilogue_tile_shape(
    cta_tile_shape: Tree,
    use_2cta_instrs: bool,
    layout_d: LayoutEnum,
    elem_ty_d: DType,
    *,
    layout_c: LayoutEnum | None = None,
    elem_ty_c: DType | None = None,
) -> tuple[Layout, Layout]:
    """The subtile in which the epilogue moves an accumulator to shared memory.

    Args:
        cta_tile_shape: One block's M and N, and perhaps K.
        use_2cta_instrs: Whether the MMA is for a pair.
        layout_d: The order of the result.
        elem_ty_d: Its type.
        layout_c: The order of a matrix that the epilogue also loads, if there is one.
        elem_ty_c: Its type.

    Returns:
        A tiler for M and N, in which each of the four warps has a part of its own lanes.
    """
    check_dtype(elem_ty_d)
    m, n = extents_of(tuples.modes(cta_tile_shape)[:2], 2, "`cta_tile_shape`")
    (warps_m, warps_n), matrices = _warps(m, use_2cta_instrs), [(layout_d, elem_ty_d)]
    if elem_ty_c is not None:
        matrices.append((layout_c or layout_d, elem_ty_c))
    rows, bits = min(m, 32 * warps_m), max(dtype.width for _, dtype in matrices)
    if elem_ty_c is None:
        columns = (8192 if bits == 4 else 4096) // rows
    elif bits == 32:
        columns = 16 if m > 64 and n <= 128 else 32
    else:
        columns = 32 if bits == 16 and n <= 128 else 64
    # TMA's rows are at least 16 bytes, and a swizzle's pattern has eight.
    least = max(8 if is_by_column(order) else 128 // dtype.width for order, dtype in matrices)
    columns = gcd(n, max(columns, least * warps_n))
    columns = columns if columns >= least * warps_n else n
    return Layout(rows), coalesce(Layout((columns // warps_n, warps_n), (1, n // warps_n)))


def get_tmem_load_op(
    cta_tile_shape: Tree,
    layout_d: LayoutEnum,
    elem_ty_d: DType,
    elem_ty_acc: DType,
    epi_tile: Tree,
    use_2cta_instrs: bool,
) -> CopyAtom:
    """The tcgen05.ld that leaves a subtile in the registers from which it is best stored.

    Args:
        cta_tile_shape: One block's M and N, and perhaps K.
        layout_d: The order of the result.
        elem_ty_d: Its type.
        elem_ty_acc: The accumulator's type.
        epi_tile: The subtile, such as `compute_epilogue_tile_shape` gives.
        use_2cta_instrs: Whether the MMA is for a pair.

    Returns:
        An atom for `tcgen05.make_tmem_copy`.

    Raises:
        LayoutError: If a warp's part of the subtile is not 16 or 32 lanes.
    """
    check_dtype(elem_ty_d)
    check_dtype(elem_ty_acc)
    warps = _warps(modes.size(cta_tile_shape, 0), use_2cta_instrs)
    tile, by_column = extents_of(epi_tile, 2, "`epi_tile`"), is_by_column(layout_d)
    lanes, columns = (extent // count for extent, count in zip(tile, warps, strict=True))
    if lanes not in (16, 32):
        raise LayoutError(
            f"the subtile {tile} gives each warp {lanes} lanes", fix="give each 16 or 32."
        )
    bits, packs = elem_ty_d.width, elem_ty_acc.width == 16
    # Each choice is an op, the bits of a lane that one repeat loads, and the most repeats.
    op: Any
    if lanes == 32 and not (by_column and bits == 16):
        op, unit, most = tcgen05.Ld32x32bOp, 32, 128
    elif packs or (bits == 32 and not by_column):
        op, unit, most = tcgen05.Ld16x128bOp, 128, 64
    elif bits <= 8 and not by_column:
        op, unit, most = tcgen05.Ld16x32bx2Op, 64, 128
    else:
        op, unit, most = tcgen05.Ld16x256bOp, 256, 32
    repeat = tcgen05.Repetition(gcd(max(columns * elem_ty_acc.width // unit, 1), most))
    return make_copy_atom(op(repeat, tcgen05.Pack(packs)), elem_ty_acc)


def get_smem_store_op(
    layout_d: LayoutEnum, elem_ty_d: DType, elem_ty_acc: DType, tiled_tmem_load: CopyAtom
) -> CopyAtom:
    """The atom that writes to shared memory what a tcgen05.ld loaded, once it is converted.

    Args:
        layout_d: The order of the result.
        elem_ty_d: Its type.
        elem_ty_acc: The accumulator's type.
        tiled_tmem_load: The load.

    Returns:
        stmatrix where the load's register layout suits it, else ordinary stores. Tile it with
        ``cute.make_tiled_copy_D(atom, tiled_tmem_load)``.
    """
    check_dtype(elem_ty_d)
    check_dtype(elem_ty_acc)
    lanes, bits, repeat, _ = tcgen05.get_tmem_copy_properties(tiled_tmem_load)
    by_column, widths = is_by_column(layout_d), (bits, elem_ty_acc.width, elem_ty_d.width)
    op: Any = CopyUniversalOp()
    if widths in ((256, 32, 16), (128, 16, 16)) or (widths == (128, 32, 32) and not by_column):
        op = warp.StMatrix8x8x16bOp(by_column, min(2 * repeat, 4))
    elif (lanes, *widths) == (16, 256, 32, 8) and by_column:
        op = warp.StMatrix16x8x8bOp(True, min(repeat, 4))
    return make_copy_atom(op, elem_ty_d)
