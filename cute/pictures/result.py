"""A finished picture, in each form that it can take."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cute.errors import ArgumentError
from cute.pictures import svg, terminal
from cute.pictures.panel import Figure


class Picture:
    """What `picture` returns. A notebook shows it as an image, and `print` as plain text."""

    def __init__(self, figure: Figure) -> None:
        self._figure = figure

    @property
    def svg(self) -> str:
        """The text of an SVG image."""
        return svg.document(self._figure)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to an SVG file.

        Args:
            path: The file's name, with the suffix ``.svg`` or none.

        Raises:
            ArgumentError: If it has another suffix.
        """
        if Path(path).suffix.lower() not in (".svg", ""):
            raise ArgumentError(f"{path} is not an SVG file", fix="end the file's name in .svg.")
        Path(path).expanduser().write_text(self.svg, encoding="utf-8")

    def show(self) -> None:
        """Print it: in colour on a terminal, and as an image in a notebook."""
        from rich.console import Console

        console = Console()
        if console.is_jupyter:
            sys.modules["IPython.display"].display(self)
        elif console.is_terminal:
            console.print(self, soft_wrap=True)
        else:
            print(self)

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from rich.text import Text

        for line in terminal.lines(self._figure, options.max_width):
            yield Text.assemble(
                *((text, terminal.style(colour, console.color_system)) for text, colour in line)
            )

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        lines = terminal.lines(self._figure, sys.maxsize)
        return "\n".join("".join(text for text, _ in line).rstrip() for line in lines)
