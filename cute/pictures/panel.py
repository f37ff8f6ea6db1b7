"""What a picture is made of: tables of coloured cells, cut to a size that can be read."""

from __future__ import annotations

from collections.abc import Callable
from colorsys import hls_to_rgb
from dataclasses import dataclass, field
from typing import NamedTuple

from cute.core.tuples import Tree, modes, product

MAX_PANELS = 4
WHITE = "#ffffff"


class Cell(NamedTuple):
    """`detail` is written smaller than `text`."""

    text: str
    detail: str = ""
    colour: str = WHITE


class Axis(NamedTuple):
    """The first `shown` of `extent` rows or columns. Each `block` of them is set off by a line."""

    extent: int
    shown: int
    block: int
    step: int = 1

    @classmethod
    def of(cls, mode: Tree, limit: int) -> Axis:
        extent = product(mode)
        return cls(extent, min(extent, limit), product(modes(mode)[:1]))

    @property
    def is_cut(self) -> bool:
        return self.shown < self.extent

    @property
    def labels(self) -> list[str]:
        return [str(index * self.step) for index in range(self.shown)]


@dataclass
class Panel:
    """One table. `place` is its row and column among the others, if the output can show a grid."""

    caption: str
    rows: Axis
    columns: Axis
    cells: list[list[Cell]]
    place: tuple[int, int] = (0, 0)


@dataclass
class Figure:
    """A whole picture. `notes` say what the cells mean, and what is left out."""

    title: str
    limit: tuple[int, int]
    panels: list[Panel] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def add(
        self,
        shape: Tree,
        cell: Callable[[int], Cell],
        caption: str = "",
        place: tuple[int, int] = (0, 0),
    ) -> None:
        """Draw `cell` of each column-major index of `shape`. Modes after two give more panels."""
        given = modes(shape)
        down, across, *rest = (1,) * (2 - len(given)) + given
        rows, columns = Axis.of(down, self.limit[0]), Axis.of(across, self.limit[1])
        layers = Axis.of(tuple(rest), MAX_PANELS)
        for layer in range(layers.shown):
            start = layer * rows.extent * columns.extent
            cells = [
                [cell(start + row + column * rows.extent) for column in range(columns.shown)]
                for row in range(rows.shown)
            ]
            name = f"{caption} (_,_,{layer})".strip() if rest else caption
            self.panels.append(Panel(name, rows, columns, cells, (place[0] + layer, place[1])))
        axes = {"rows": rows, "columns": columns, "slices": layers}
        if cuts := [f"{a.shown} of {a.extent:,} {name}" for name, a in axes.items() if a.is_cut]:
            self.note(f"{caption or 'This'} is cut to the first {' and '.join(cuts)}.")


def tint(hue: float, lightness: float = 0.82) -> str:
    """A colour that is pale enough for black text. `hue` runs from 0 to 1."""
    red, green, blue = (round(255 * part) for part in hls_to_rgb(hue, lightness, 0.8))
    return f"#{red:02x}{green:02x}{blue:02x}"
