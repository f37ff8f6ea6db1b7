"""The hook by which a notebook shows a layout or an atom as a picture."""

from __future__ import annotations

from cute.errors import CuteError


class Drawn:
    """What `cute.picture` draws with no further arguments."""

    __slots__ = ()

    def _repr_svg_(self) -> str | None:
        from cute.pictures import picture

        try:
            return picture(self).svg
        except CuteError:  # Such as for a run-time extent. The notebook then shows the text.
            return None
