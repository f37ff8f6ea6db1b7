"""Pictures of copies and MMAs."""

from __future__ import annotations

from cute.atom import CopyAtom, MmaAtom, TiledCopy, TiledMma, make_tiled_mma
from cute.core.compose import composition
from cute.core.layout import Layout
from cute.core.modes import cosize, shape
from cute.core.tuples import Tree, modes, pretty_str, product_each
from cute.pictures.panel import Figure
from cute.pictures.thread_values import draw_thread_values

_ROW_BITS = 128


def draw_copy(figure: Figure, copy: CopyAtom) -> None:
    tile: Tree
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
        else:
            tv = _transposed(tiling.tv("B"), n, k) if operand == "B" else tiling.tv(operand)
            draw_thread_values(figure, tv, tile, f"{operand} ({axes})", place)


def _transposed(tv: Layout, rows: int, columns: int) -> Layout:
    """`tv`, which indexes a tile of `rows` and `columns`, for the transpose of that tile."""
    transposed: Layout = composition(Layout((rows, columns), (columns, 1)), tv)
    return transposed
