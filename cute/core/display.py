"""The hook by which a notebook shows a layout or an atom as a picture."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from cute.errors import CuteError


class Drawn:
    """What `cute.picture` draws with no further arguments."""

    __slots__ = ()
    _render_svg: ClassVar[Callable[[Drawn], str]]
    """Set by the `cute` package, as pictures are in a higher layer."""

    def _repr_svg_(self) -> str | None:
        try:
            return Drawn._render_svg(self)
        except CuteError:  # Such as for a run-time extent. The notebook then shows the text.
            return None
