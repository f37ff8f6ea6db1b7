"""Pictures of copies and MMAs."""

from __future__ import annotations

from cute.atom import CopyAtom, MmaAtom, TiledCopy, TiledMma, make_tiled_mma
from cute.core.compose import composition
from cute.core.layout import Layout
from cute.core.modes import cosize, shape
from cute.core.tuples import Tree, modes, pretty_str, product_each
from cute.pictures.owners import draw_owners
from cute.pictures.panel import Sheet

_ROW_BITS = 128


def draw_copy(sheet: Sheet, copy: CopyAtom) -> None:
    tile: Tree
    if isinstance(copy, TiledCopy):
        tile = product_each(modes(shape(copy.tiler_mn)))
        source, destination = copy.layout_src_tv_tiled, copy.layout_dst_tv_tiled
        if any(isinstance(mode, Layout) for mode in modes(copy.tiler_mn)):
            sheet.note(f"Rows and columns count within the tile {pretty_str(copy.tiler_mn)}.")
    else:
        # A lone atom has no tile. Its elements go in rows of 16 bytes, as those of ldmatrix do.
        count = cosize(copy.layout_ref_tv)
        columns = min(count, _ROW_BITS // copy.value_type.memory_bits)
        tile = (-(-count // columns), columns)
        source, destination = (
            _transposed(side, columns, tile[0]) for side in (copy.layout_src_tv, copy.layout_dst_tv)
        )
    if source == destination:
        draw_owners(sheet, source, tile)
    else:
        draw_owners(sheet, source, tile, "Source")
        draw_owners(sheet, destination, tile, "Destination", (0, 1))


def draw_mma(sheet: Sheet, mma: MmaAtom) -> None:
    """B stands above C and A beside it, so that each element of C is in line with its factors."""
    tiling = (mma if isinstance(mma, TiledMma) else make_tiled_mma(mma)).tiling
    m, n, k = map(tiling.tile_size, range(3))
    for operand, axes, tile, place in (
        ("A", "M x K", (m, k), (1, 0)),
        ("B", "K x N", (k, n), (0, 1)),
        ("C", "M x N", (m, n), (1, 1)),
    ):
        if mma.type.record.reads_shared(operand):
            sheet.note(f"No thread holds {operand}: the instruction reads it from shared memory.")
        else:
            tv = _transposed(tiling.tv("B"), n, k) if operand == "B" else tiling.tv(operand)
            draw_owners(sheet, tv, tile, f"{operand} ({axes})", place)


def _transposed(tv: Layout, rows: int, columns: int) -> Layout:
    """`tv`, which indexes a tile of `rows` and `columns`, for the transpose of that tile."""
    turned: Layout = composition(Layout((rows, columns), (columns, 1)), tv)
    return turned
