"""Pictures of copies and MMAs."""

from __future__ import annotations

from typing import Any

from cute.atom import CopyAtom, MmaAtom, TiledCopy, TiledMma, make_tiled_mma
from cute.core.compose import composition
from cute.core.layout import Layout
from cute.core.modes import cosize, shape
from cute.core.recast import upcast
from cute.core.tuples import Tree, modes, pretty_str, product_each
from cute.isa.nvidia.mma import NarrowWarpMma
from cute.isa.nvidia.targets import WARP_SIZE
from cute.isa.nvidia.tcgen05 import Tcgen05Mma
from cute.isa.nvidia.tmem import LANE_BITS, SharedToTmem, TmemAccess, TmemCopy, TmemLoad
from cute.pictures.panel import Cell, Figure
from cute.pictures.thread_values import COLOURS, draw_thread_values

_ROW_BITS = 128


def draw_copy(figure: Figure, copy: CopyAtom) -> None:
    tile: Tree
    if isinstance(record := copy.type.record, TmemCopy):
        return _draw_tmem_copy(figure, copy, record)
    if isinstance(copy, TiledCopy):
        tile = product_each(modes(shape(copy.tiler_mn)))
        source, destination = copy.layout_src_tv_tiled, copy.layout_dst_tv_tiled
        if any(isinstance(mode, Layout) for mode in modes(copy.tiler_mn)):
            figure.note(f"Rows and columns count within the tile {pretty_str(copy.tiler_mn)}.")
    else:
        # A lone atom has no tile. Its elements go in rows of 16 bytes, as those of ldmatrix do.
        count = cosize(copy.layout_ref_tv)
        columns = min(count, _ROW_BITS // copy.value_type.memory_bits)
        tile = (-(-count // columns), columns)
        source, destination = (
            _transposed(side, columns, tile[0]) for side in (copy.layout_src_tv, copy.layout_dst_tv)
        )
    if source == destination:
        draw_thread_values(figure, source, tile)
    else:
        draw_thread_values(figure, source, tile, "Source")
        draw_thread_values(figure, destination, tile, "Destination", (0, 1))
    return None


def _draw_tmem_copy(figure: Figure, copy: CopyAtom, record: TmemCopy) -> None:
    """A whole warp names the tile in tensor memory, so only the other side has owners."""
    bits = copy.value_type.width
    if isinstance(record, SharedToTmem):
        (rows, row_bits), offsets = record.tile, upcast(record.offsets, bits)
        figure.note("One thread copies this tile of shared memory. Its first copy is shown.")
        return _draw_places(figure, offsets, (rows, row_bits // bits), bits)
    assert isinstance(record, TmemAccess)
    is_load = isinstance(record, TmemLoad)
    figure.note(
        f"These are the registers that it {'fills from' if is_load else 'stores to'} tensor memory."
    )
    if isinstance(copy, TiledCopy):
        tv = copy.layout_dst_tv_tiled if is_load else copy.layout_src_tv_tiled
        figure.note(f"Rows and columns count within the tile {pretty_str(copy.tiler_mn)}.")
        return draw_thread_values(figure, tv, product_each(modes(shape(copy.tiler_mn))))
    tile = record.lanes, record.lane_bits // bits
    figure.note("Each row is a lane.")
    tv = _transposed(upcast(record.in_registers, bits), *tile[::-1])
    return draw_thread_values(figure, tv, tile)


def _draw_places(
    figure: Figure, offsets: Layout, tile: Tree, bits: int, caption: str = "", place: Any = (0, 0)
) -> None:
    """Label each element of `tile` with the lane and the column of tensor memory that hold it."""

    def cell(index: int) -> Cell:
        lane, within = divmod(int(offsets(index)) * bits, LANE_BITS)
        return Cell(f"L{lane}", f"C{within // 32}", COLOURS[lane // WARP_SIZE])

    figure.note("L is the lane of tensor memory, and C the column. A colour is one warp's lanes.")
    figure.add(tile, cell, caption, place)


def _draw_in_tmem(figure: Figure, record: Tcgen05Mma, operand: str, place: Any) -> None:
    """One block's part of one instruction's operand."""
    tile = record.m // record.cta_group, record.n if operand == "C" else record.k
    held = record.tmem_layout(operand, (tile, 1, 1))[0]
    caption = f"{operand} (M x {'N' if operand == 'C' else 'K'})"
    if record.cta_group == 2:
        figure.note("This is the first block of the pair. The second has the other half of M.")
    _draw_places(
        figure, composition(held, tile), tile, record.container(operand).width, caption, place
    )


def draw_mma(figure: Figure, mma: MmaAtom) -> None:
    """Draw B above C and A beside it, so that each element of C lines up with its inputs."""
    tiling = (mma if isinstance(mma, TiledMma) else make_tiled_mma(mma)).tiling
    m, n, k = map(tiling.tile_size, range(3))
    for operand, axes, tile, place in (
        ("A", "M x K", (m, k), (1, 0)),
        ("B", "K x N", (k, n), (0, 1)),
        ("C", "M x N", (m, n), (1, 1)),
    ):
        if mma.type.record.reads_shared(operand):
            figure.note(f"No thread holds {operand}: the instruction reads it from shared memory.")
        elif isinstance(record := mma.type.record, Tcgen05Mma):
            _draw_in_tmem(figure, record, operand, place)
        else:
            tv = _transposed(tiling.tv("B"), n, k) if operand == "B" else tiling.tv(operand)
            draw_thread_values(figure, tv, tile, f"{operand} ({axes})", place)
    if isinstance(record := mma.type.record, NarrowWarpMma) and record.scale:
        figure.note(
            f"Each {record.scale_block} elements along K share a scale factor. Threads 4i and "
            "4i + 1 give those of rows i and i + 8 of A, and thread 4i those of column i of B."
        )


def _transposed(tv: Layout, rows: int, columns: int) -> Layout:
    """`tv`, which indexes a tile of `rows` and `columns`, for the transpose of that tile."""
    transposed: Layout = composition(Layout((rows, columns), (columns, 1)), tv)
    return transposed
