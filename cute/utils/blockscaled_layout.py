"""The layouts of a block-scaled GEMM's scale factors, in global, shared and tensor memory.

Each takes the coordinate of an element of A or B, and gives the place of that element's factor. So
`sf_vec_size` neighbours along K have the same offset.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cute.arch.operands import immediate
from cute.atom import TiledMma
from cute.atom.base import expect
from cute.core import modes
from cute.core.layout import Layout, as_layout, concatenate
from cute.core.tuples import Tree
from cute.errors import ArgumentError, LayoutError
from cute.isa.nvidia import scale_factors
from cute.nvgpu.tcgen05 import OperandMajorMode
from cute.utils.hopper_helpers import extents_of

__all__ = [
    "BlockScaledBasicChunk",
    "make_smem_layout_sfa",
    "make_smem_layout_sfb",
    "make_tmem_layout_sfa",
    "make_tmem_layout_sfb",
    "sm120_make_smem_layout_sfa",
    "sm120_make_smem_layout_sfb",
    "tile_atom_to_shape_SF",
]


def _block(sf_vec_size: int) -> int:
    if immediate(sf_vec_size, "sf_vec_size", range(1 << 16)) not in (16, 32):
        raise ArgumentError(f"no MMA scales blocks of {sf_vec_size}", fix="use 16 or 32.")
    return int(sf_vec_size)


@dataclass(frozen=True)
class BlockScaledBasicChunk:
    """The 512 bytes that hold four scale factors for each of 128 rows.

    Args:
        sf_vec_size: How many elements along K share a scale factor: 16 or 32.
        major_mode: Whether the blocks run along the second mode (`K`) or the first (`MN`).
    """

    sf_vec_size: int
    major_mode: OperandMajorMode = OperandMajorMode.K

    @property
    def layout(self) -> Layout:
        """(row, k) -> byte. If it is MN-major, the blocks run along the first mode."""
        rows, depth = scale_factors.chunk(_block(self.sf_vec_size))
        return concatenate(
            [rows, depth] if self.major_mode is OperandMajorMode.K else [depth, rows]
        )


def tile_atom_to_shape_SF(Shape: Tree, sf_vec_size: int) -> Layout:
    """The layout of an operand's scale factors in global memory.

    Args:
        Shape: The operand's (M or N, K), and any batch modes.
        sf_vec_size: How many elements along K share a factor.

    Returns:
        Chunks of 128 rows by four factors, one after another along K. Rows and K are rounded up to
        whole chunks, so allocate `cute.cosize` of it.

    Example:
        >>> print(tile_atom_to_shape_SF((256, 256), 32))
        (((32,4),2),((32,4),2)):(((16,4),1024),((0,1),512))
    """
    if modes.rank(Shape) < 2:
        raise LayoutError(f"{Shape} is not an operand's shape", fix="pass (M or N, K, batch).")
    return scale_factors.global_layout(Shape, _block(sf_vec_size))


def _tile(operand: str, mma: TiledMma, tiler: Tree, sf_vec_size: int) -> tuple[int, int, int, int]:
    """One block's rows of factors, the tile's K, one instruction's K, and the block size."""
    record: Any = expect(mma, TiledMma, "cute.make_tiled_mma").type.record
    m, n, k = extents_of(tiler, 3, "the tile")
    rows = m // getattr(record, "cta_group", 1) if operand == "A" else n
    return rows, k, record.k, _block(sf_vec_size)


def _staged(stage: Layout, num_stages: int) -> Layout:
    (stages,) = extents_of((num_stages,), 1, "the number of stages")
    return concatenate([*stage, Layout(stages, modes.cosize(stage))])


def make_smem_layout_sfa(
    tiled_mma: TiledMma, mma_tiler_mnk: Tree, sf_vec_size: int, num_stages: int
) -> Layout:
    """One block's stages of A's scale factors in shared memory, for tcgen05.

    Args:
        tiled_mma: A block-scaled MMA.
        mma_tiler_mnk: The tile of one block, or of a pair.
        sf_vec_size: How many elements along K share a factor.
        num_stages: How many tiles there is room for.

    Returns:
        A layout of (one instruction's tile, 1, K, stage). Its rows are rounded up to 128.

    Raises:
        LayoutError: If the tile's K does not have a multiple of four factors.
    """
    tile = _tile("A", tiled_mma, mma_tiler_mnk, sf_vec_size)
    return _staged(scale_factors.shared_layout(*tile), num_stages)


def make_smem_layout_sfb(
    tiled_mma: TiledMma, mma_tiler_mnk: Tree, sf_vec_size: int, num_stages: int
) -> Layout:
    """One block's stages of B's scale factors in shared memory, for tcgen05.

    Each block of a pair holds all the factors of B.

    Args:
        tiled_mma: A block-scaled MMA.
        mma_tiler_mnk: The tile of one block, or of a pair.
        sf_vec_size: How many elements along K share a scale factor: 16 or 32.
        num_stages: How many tiles there is room for.

    Returns:
        A layout like that of `make_smem_layout_sfa`.
    """
    tile = _tile("B", tiled_mma, mma_tiler_mnk, sf_vec_size)
    return _staged(scale_factors.shared_layout(*tile), num_stages)


def _in_tmem(operand: str, mma: TiledMma, tiler: Tree, block: int, shared: Layout) -> Layout:
    shape = scale_factors.shared_layout(*_tile(operand, mma, tiler, block)).shape
    if modes.size(as_layout(shared)) != modes.size(shape):
        raise LayoutError(
            f"{shared} is not one stage of the scale factors of {operand}",
            fix=f"slice a stage out of make_smem_layout_sf{operand.lower()}.",
        )
    is_split = operand == "B" and mma.shape_mnk[0] == 64 * modes.size(mma.thr_id)
    return scale_factors.tmem_layout(shape, split_rows=is_split)


def make_tmem_layout_sfa(
    tiled_mma: TiledMma, mma_tiler_mnk: Tree, sf_vec_size: int, smem_layout: Layout
) -> Layout:
    """Where a tcgen05 MMA reads one stage of A's scale factors in tensor memory.

    Args:
        tiled_mma: A block-scaled MMA.
        mma_tiler_mnk: The tile of one block, or of a pair.
        sf_vec_size: How many elements along K share a factor.
        smem_layout: One stage of `make_smem_layout_sfa`.

    Returns:
        A layout of (one instruction's tile, 1, K), in which each warp's lanes hold every factor.
    """
    return _in_tmem("A", tiled_mma, mma_tiler_mnk, sf_vec_size, smem_layout)


def make_tmem_layout_sfb(
    tiled_mma: TiledMma, mma_tiler_mnk: Tree, sf_vec_size: int, smem_layout: Layout
) -> Layout:
    """Where a tcgen05 MMA reads one stage of B's scale factors in tensor memory.

    Args:
        tiled_mma: A block-scaled MMA.
        mma_tiler_mnk: The tile of one block, or of a pair.
        sf_vec_size: How many elements along K share a scale factor: 16 or 32.
        smem_layout: One stage of `make_smem_layout_sfb`.

    Returns:
        A layout like that of `make_tmem_layout_sfa`.
    """
    return _in_tmem("B", tiled_mma, mma_tiler_mnk, sf_vec_size, smem_layout)


def _as_matrix(tile: tuple[int, int, int, int], num_stages: int) -> Layout:
    rows, within, mmas = scale_factors.shared_modes(*tile)
    return _staged(concatenate([rows, concatenate([within, *mmas])]), num_stages)


def sm120_make_smem_layout_sfa(
    tiled_mma: TiledMma, tile_shape_mnk: Tree, sf_vec_size: int, num_stages: int
) -> Layout:
    """The stages of A's scale factors in shared memory, for mma.sync.

    Args:
        tiled_mma: A block-scaled MMA.
        tile_shape_mnk: The block's tile.
        sf_vec_size: How many elements along K share a scale factor: 16 or 32.
        num_stages: How many tiles there is room for.

    Returns:
        The memory of `make_smem_layout_sfa`, seen as (M, K, stage).
    """
    return _as_matrix(_tile("A", tiled_mma, tile_shape_mnk, sf_vec_size), num_stages)


def sm120_make_smem_layout_sfb(
    tiled_mma: TiledMma, tile_shape_mnk: Tree, sf_vec_size: int, num_stages: int
) -> Layout:
    """The stages of B's scale factors in shared memory, for mma.sync.

    Args:
        tiled_mma: A block-scaled MMA.
        tile_shape_mnk: The block's tile.
        sf_vec_size: How many elements along K share a scale factor: 16 or 32.
        num_stages: How many tiles there is room for.

    Returns:
        The memory of `make_smem_layout_sfb`, seen as (N, K, stage).
    """
    return _as_matrix(_tile("B", tiled_mma, tile_shape_mnk, sf_vec_size), num_stages)
