"""A picture as lines of text."""

from __future__ import annotations

from collections.abc import Iterator
from colorsys import rgb_to_hls

from cute.pictures.panel import Figure, Panel

Line = list[tuple[str, str]]
"""Pieces of text, each with the colour behind it or with ""."""

_MORE = "..."
_HUES = ("red", "yellow", "green", "cyan", "blue", "magenta")


def style(colour: str, color_system: str | None) -> str:
    """For rich. With only 16 colours it would round every pale one to white, so keep the hue."""
    if colour and color_system == "standard":
        hue, _, saturation = rgb_to_hls(*(part / 255 for part in bytes.fromhex(colour[1:])))
        colour = f"bright_{_HUES[round(hue * 6) % 6] if saturation else 'white'}"
    return colour and f"#000000 on {colour}"


def lines(figure: Figure, width: int) -> Iterator[Line]:
    yield [(figure.title, "")]
    for panel in figure.panels:
        if panel.caption:
            yield [(panel.caption, "")]
        yield from _table(panel, width)
    for note in figure.notes:
        yield [(note, "")]


def _table(panel: Panel, width: int) -> Iterator[Line]:
    """A table that is too wide continues below, in chunks of a power of two columns."""
    rows, columns = panel.rows.labels, panel.columns.labels
    cells = [cell for row in panel.cells for cell in row]
    text_width = max(len(cell.text) for cell in cells)
    detail_width = max(len(cell.detail) for cell in cells)
    inner = max(text_width + detail_width + bool(detail_width), len(columns[-1]))
    margin = len(rows[-1]) + 1
    fitting = max((width - margin - len(_MORE)) // (inner + 2), 1)
    chunk = len(columns) if fitting >= len(columns) else 1 << fitting.bit_length() - 1
    for start in range(0, len(columns), chunk):
        shown = slice(start, start + chunk)
        more = [(_MORE, "")] if panel.columns.is_cut and shown.stop >= len(columns) else []
        heads = "".join(f" {label:>{inner}} " for label in columns[shown])
        yield [(" " * margin + heads, ""), *more]
        for label, row in zip(rows, panel.cells, strict=True):
            line = [(label.rjust(margin - 1) + " ", "")]
            for text, detail, colour in row[shown]:
                both = f"{text} {detail:<{detail_width}}" if detail_width else text
                line.append((f" {both:>{inner}} ", colour))
            yield line + more
        if panel.rows.is_cut:
            yield [(_MORE, "")]
