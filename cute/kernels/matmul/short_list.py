"""The 16 binaries among which `linear` chooses on Hopper, for 16-bit floats.

Most compute the transpose, so that tokens are wgmma's columns, and take their number at run time.
The tokens are then divided evenly among the tiles, and TMA fills next to no rows with zeros.
"""

from __future__ import annotations

from typing import NamedTuple

ROW_STEP, ROW_COUNTS = 8, 8
"""A binary that takes rows has main loops for that many multiples of the step, up to its M."""
FEW_TOKENS = 2048
"""With more, a last row of tiles that is mostly empty costs little."""


class Entry(NamedTuple):
    """A `Config`, less what follows from the machine. Split-K takes a binary of its own.

    One that `takes_rows` has L2 evict the weight first, so all its rows of tiles must run together.
    """

    tile: tuple[int, int]
    cluster: tuple[int, int] = (1, 1)
    takes_rows: bool = True
    is_split: bool = False


SHORT_LIST = (
    Entry((32, 64)),
    Entry((64, 64)),
    Entry((64, 128)),
    Entry((96, 128)),
    Entry((128, 128)),
    Entry((128, 128), is_split=True),
    Entry((192, 128)),
    Entry((192, 128), is_split=True),
    Entry((256, 128)),
    Entry((128, 192)),
    Entry((192, 192)),
    Entry((128, 64), takes_rows=False),
    Entry((128, 128), takes_rows=False),
    Entry((128, 192), (2, 1), takes_rows=False),
    Entry((128, 256), (2, 1), takes_rows=False),
    Entry((128, 256), (1, 2), takes_rows=False),
)
