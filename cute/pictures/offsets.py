"""Pictures of what a layout or a swizzle gives for each coordinate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cute.core.layout import Layout
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.core.tuples import Tree, flatten_to_tuple, pretty_str
from cute.errors import LayoutError
from cute.isa.nvidia.targets import DEFAULT
from cute.pictures.panel import Cell, Figure, tint

_BANKS = DEFAULT.shared.row_bytes // DEFAULT.shared.bank_bytes
_BANK_BITS = 8 * DEFAULT.shared.bank_bytes
_BANKS_IN_A_VECTOR = 4


def draw_layout(figure: Figure, layout: Layout | ComposedLayout, bits: int | None) -> None:
    """By bank if the elements' width in `bits` is known, or if there is a swizzle."""
    if isinstance(layout, ComposedLayout) and isinstance(layout.inner, Swizzle):
        if layout.element_bits and bits not in (None, layout.element_bits):
            raise LayoutError(
                f"{layout} is for elements of {layout.element_bits} bits, not of {bits}",
                fix="leave the dtype out.",
            )
        bits = bits or layout.element_bits or _likely_bits(figure, layout.inner)
    if bits is None:
        draw_values(figure, layout.shape, layout)
    else:
        _draw_banks(figure, layout, bits)


def draw_swizzle(figure: Figure, swizzle: Swizzle, bits: int | None) -> None:
    """One period, with a cell for each run of elements that the swizzle keeps together."""
    run, across = 1 << swizzle.num_base, 1 << abs(swizzle.num_shift)
    period = Layout((1 << swizzle.num_bits, across), (across * run, run))
    draw_layout(figure, ComposedLayout(swizzle, 0, period), bits)
    figure.panels[0].columns = figure.panels[0].columns._replace(step=run)
    if run > 1:
        figure.note(f"A cell is the first of {run} elements that stay together.")


def draw_values(figure: Figure, shape: Tree, value_at: Callable[[int], Any]) -> None:
    """Offsets or coordinates. Those that are drawn go from blue to red in order."""
    order: dict[str, tuple[int, ...]] = {}

    def cell(index: int) -> Cell:
        value = value_at(index)
        order[pretty_str(value)] = flatten_to_tuple(value)[::-1]
        return Cell(pretty_str(value))

    figure.add(shape, cell)
    colours = {
        text: tint(0.62 * (1 - rank / max(len(order) - 1, 1)))
        for rank, text in enumerate(sorted(order, key=order.__getitem__))
    }
    for panel in figure.panels:
        panel.cells = [[c._replace(colour=colours[c.text]) for c in row] for row in panel.cells]


def _likely_bits(figure: Figure, swizzle: Swizzle) -> int:
    """Most swizzles move pieces of 16 bytes."""
    bits = min(max(128 >> swizzle.num_base, 8), 32)
    figure.note("That width is a guess; a dtype sets it.")
    return bits


def _draw_banks(figure: Figure, layout: Layout | ComposedLayout, bits: int) -> None:
    def cell(index: int) -> Cell:
        if not isinstance(offset := layout(index), int):
            raise LayoutError(f"{layout} gives coordinates, not offsets", fix="give no dtype.")
        bank = offset * bits // _BANK_BITS % _BANKS
        vector, word = divmod(bank, _BANKS_IN_A_VECTOR)
        colour = tint(vector * _BANKS_IN_A_VECTOR / _BANKS, 0.74 + 0.05 * word)
        return Cell(str(offset), f"b{bank}", colour)

    figure.notes.insert(0, f"Offsets of {bits}-bit elements, coloured by bank (b).")
    figure.add(layout.shape, cell)
