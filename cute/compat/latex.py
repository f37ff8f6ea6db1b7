"""`cutlass.utils.print_latex`: a layout's picture as a TikZ document."""

from __future__ import annotations

from typing import Any

from cute.pictures import Picture, picture
from cute.pictures.drawing import MAX_LIMIT
from cute.pictures.panel import Panel

__all__ = ["print_latex", "print_latex_tv"]

_ESCAPES = str.maketrans({each: f"\\{each}" for each in "#$%&_{}"})


def _nodes(panel: Panel) -> list[str]:
    nodes = [rf"\node at (-1,{at}) {{{text}}};" for at, text in enumerate(panel.columns.labels)]
    nodes += [rf"\node at ({at},-1) {{{text}}};" for at, text in enumerate(panel.rows.labels)]
    for row, cells in enumerate(panel.cells):
        for column, cell in enumerate(cells):
            red, green, blue = bytes.fromhex(cell.colour[1:])
            fill = f"{{rgb,255:red,{red};green,{green};blue,{blue}}}"
            text = r"\\".join(x.translate(_ESCAPES) for x in (cell.text, cell.detail) if x)
            nodes.append(rf"\node[draw,fill={fill}] at ({row},{column}) {{{text}}};")
    return nodes


def _print(drawn: Picture) -> None:
    figure = drawn._figure
    lines = [f"% {each}" for each in (figure.title, *figure.notes)]
    lines += [r"\documentclass[tikz]{standalone}", r"\begin{document}"]
    for panel in figure.panels:
        style = "every node/.style={minimum size=1cm,align=center}"
        lines.append(rf"\begin{{tikzpicture}}[x={{(0cm,-1cm)}},y={{(1cm,0cm)}},{style}]")
        lines += [*_nodes(panel), r"\end{tikzpicture}"]
    print(*lines, r"\end{document}", sep="\n")


def print_latex(x: Any) -> None:
    _print(picture(x, limit=(MAX_LIMIT, MAX_LIMIT)))


def print_latex_tv(layout_tv: Any, tile_mn: Any) -> None:
    _print(picture(layout_tv, tile=tile_mn, limit=(MAX_LIMIT, MAX_LIMIT)))
