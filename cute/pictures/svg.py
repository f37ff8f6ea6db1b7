"""A picture as SVG. It has no style sheet, which would act on the whole page of a notebook."""

from __future__ import annotations

from itertools import accumulate
from textwrap import wrap
from xml.etree.ElementTree import Element, SubElement, tostring

from cute.pictures.panel import WHITE, Axis, Figure, Panel

_FONT, _SMALL_FONT = 13, 10
_CHARACTER, _LINE, _GAP = 8, 18, 12
"""In pixels: the widest that a monospace character is, a line's height, and the margin."""
_GREY = "#555555"


def _add(parent: Element, tag: str, text: str | None = None, /, **attributes: object) -> Element:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, named)
    element.text = text
    return element


class _Table:
    """A panel's geometry. Its cells start at (`left`, `top`) from its corner."""

    def __init__(self, panel: Panel, cell: tuple[int, int], left: int) -> None:
        self.panel, self.cell, self.left = panel, cell, left
        self.top = _LINE * (1 + bool(panel.caption))
        self.across, self.down = panel.columns.shown * cell[0], panel.rows.shown * cell[1]
        cells_width = self.across + 4 * _CHARACTER * panel.columns.is_cut
        self.width = left + max(cells_width, len(panel.caption) * _CHARACTER)
        self.height = self.top + self.down + _LINE * panel.rows.is_cut

    def draw(self, parent: Element, x: int, y: int) -> None:
        origin = f"translate({x + self.left} {y + self.top})"
        group = _add(parent, "g", transform=origin, text_anchor="middle")
        if self.panel.caption:
            _add(group, "text", self.panel.caption, y=-_LINE - 5, text_anchor="start")
        self._draw_cells(group)
        self._draw_lines(group)
        self._draw_labels(_add(group, "g", fill=_GREY, font_size=_SMALL_FONT))

    def _draw_cells(self, group: Element) -> None:
        width, height = self.cell
        boxes, texts = _add(group, "g", stroke=WHITE), _add(group, "g")
        details = _add(group, "g", font_size=_SMALL_FONT)
        for i, row in enumerate(self.panel.cells):
            for j, (text, detail, colour) in enumerate(row):
                x, y = j * width, i * height
                _add(boxes, "rect", x=x, y=y, width=width, height=height, fill=colour)
                _add(texts, "text", text, x=x + width // 2, y=y + (14 if detail else 19))
                if detail:
                    _add(details, "text", detail, x=x + width // 2, y=y + 25)

    def _draw_lines(self, group: Element) -> None:
        def borders(axis: Axis, pixels: int) -> list[int]:
            return [i * pixels for i in range(0, axis.shown + (not axis.is_cut), axis.block)]

        vertical = [f"M{x} 0v{self.down}" for x in borders(self.panel.columns, self.cell[0])]
        horizontal = [f"M0 {y}h{self.across}" for y in borders(self.panel.rows, self.cell[1])]
        _add(group, "path", d="".join(vertical + horizontal), stroke=_GREY)

    def _draw_labels(self, group: Element) -> None:
        (width, height), rows, columns = self.cell, self.panel.rows, self.panel.columns
        for j, label in enumerate(columns.labels):
            _add(group, "text", label, x=j * width + width // 2, y=-5)
        for i, label in enumerate(rows.labels):
            _add(group, "text", label, x=-5, y=i * height + 18, text_anchor="end")
        marks = _add(group, "g", font_size=_FONT, font_weight="bold")
        if columns.is_cut:
            _add(marks, "text", "...", x=self.across + 2 * _CHARACTER, y=self.down // 2)
        if rows.is_cut:
            _add(marks, "text", "...", x=self.across // 2, y=self.down + _LINE - 5)


def _tables(panels: list[Panel]) -> list[_Table]:
    """All have cells of one size, so that those of an MMA line up."""
    cells = [cell for panel in panels for row in panel.cells for cell in row]
    texts = [text for cell in cells for text in cell[:2]] + panels[0].columns.labels
    cell = max(max(map(len, texts)) * _CHARACTER + 8, 28), 29
    left = max(len(panel.rows.labels[-1]) for panel in panels) * _CHARACTER + 4
    return [_Table(panel, cell, left) for panel in panels]


def _starts(places: list[int], sizes: list[int]) -> tuple[dict[int, int], int]:
    """Where each row or column of tables starts, and where the last ends."""
    largest = dict(sorted(zip(places, sizes, strict=True)))  # The largest of each comes last.
    edges = list(accumulate((size + _GAP for size in largest.values()), initial=0))
    return dict(zip(largest, edges, strict=False)), edges[-1] - _GAP


def document(figure: Figure) -> str:
    tables = _tables(figure.panels)
    xs, across = _starts([t.panel.place[1] for t in tables], [t.width for t in tables])
    ys, down = _starts([t.panel.place[0] for t in tables], [t.height for t in tables])
    columns = max(across // _CHARACTER, 56)
    title = wrap(figure.title, columns)
    notes = [line for note in figure.notes for line in wrap(note, columns)]
    top = _GAP + len(title) * _LINE + 4
    width = max(across, *(len(line) * _CHARACTER for line in title + notes)) + 2 * _GAP
    height = top + down + len(notes) * _LINE + _GAP

    image = _add(
        Element(""),
        "svg",
        xmlns="http://www.w3.org/2000/svg",
        width=width,
        height=height,
        viewBox=f"0 0 {width} {height}",
        font_family="DejaVu Sans Mono,Menlo,Consolas,monospace",
        font_size=_FONT,
    )
    _add(image, "title", figure.title)
    _add(image, "rect", width=width, height=height, fill=WHITE)
    for i, line in enumerate(title):
        _add(image, "text", line, x=_GAP, y=_GAP + _FONT + i * _LINE, font_weight="bold")
    for table in tables:
        row, column = table.panel.place
        table.draw(image, _GAP + xs[column], top + ys[row])
    for i, line in enumerate(notes, 1):
        _add(image, "text", line, x=_GAP, y=top + down + i * _LINE, fill=_GREY)
    return tostring(image, encoding="unicode") + "\n"
