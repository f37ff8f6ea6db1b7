"""Pictures of which thread holds each element of a tile, and as which of its values."""

from __future__ import annotations

from cute.core.layout import Layout
from cute.core.modes import rank, size
from cute.core.tuples import Tree, pretty_str, product
from cute.errors import LayoutError
from cute.pictures.panel import Cell, Figure, tint

MAX_VALUES = 1 << 20
COLOURS = [tint(3 * thread % 8 / 8) for thread in range(8)]


def draw_thread_values(
    figure: Figure, tv: Layout, tile: Tree, caption: str = "", place: tuple[int, int] = (0, 0)
) -> None:
    """`tv` maps (thread, value) to a column-major index into `tile`."""
    first, shared = _owners(tv, tile)
    values = size(tv, 1)

    def cell(index: int) -> Cell:
        if index not in first:
            figure.note("- marks an element that no thread has.")
            return Cell("-")
        thread, value = divmod(first[index], values)
        if more := "+" * (index in shared):
            figure.note("+ marks an element that has later holders too.")
        return Cell(f"T{thread}", f"V{value}{more}", COLOURS[thread % len(COLOURS)])

    figure.note("T is the thread, and V the index among its values.")
    figure.add(tile, cell, caption, place)


def _owners(tv: Layout, tile: Tree) -> tuple[dict[int, int], set[int]]:
    """For each index, the least ``thread * values + value``; and the indices that have several."""
    _check(tv, tile)
    indices = [0]
    for extent, stride in tv[1].leaves() + tv[0].leaves():
        if extent > 1:
            indices = [index + step * stride for step in range(extent) for index in indices]
    first: dict[int, int] = {}
    return first, {
        index for owner, index in enumerate(indices) if first.setdefault(index, owner) != owner
    }


def _check(tv: Layout, tile: Tree) -> None:
    if (
        not isinstance(tv, Layout)
        or rank(tv) != 2
        or any(type(s) is not int for _, s in tv.leaves())
    ):
        raise LayoutError(
            f"{tv} is not a thread-value layout",
            fix="give a plain layout of two modes, threads and values; or leave the tile out.",
        )
    if not 0 < size(tv) <= MAX_VALUES:
        raise LayoutError(
            f"the threads of {tv} hold {size(tv):,} values in all",
            fix=f"draw a layout with 1 to {MAX_VALUES:,}.",
        )
    reaches = [(extent - 1) * stride for extent, stride in tv.leaves()]
    if min(reaches, default=0) < 0 or sum(reaches) >= product(tile):
        outside = min(reaches) if min(reaches, default=0) < 0 else sum(reaches)
        raise LayoutError(
            f"{tv} gives the index {outside}, which is outside the tile {pretty_str(tile)}",
            fix="take the layout and the tile from one call of make_layout_tv.",
        )
