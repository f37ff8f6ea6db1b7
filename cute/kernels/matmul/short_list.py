"""The 16 binaries among which `linear` chooses on Hopper, for 16-bit floats.

They are the set that loses least, by the cost model, against a free choice for the layers of
language models of 1 to 70 billion parameters, at 16 to 8,192 tokens.
"""

from __future__ import annotations

from typing import NamedTuple


class Entry(NamedTuple):
    """A `Config`, less what follows from the machine. Split-K takes a binary of its own.

    One that `streams` has L2 evict the weight first, so it is only for a single row of clusters.
    """

    tile: tuple[int, int]
    cluster: tuple[int, int] = (1, 1)
    is_transposed: bool = False
    streams: bool = False
    is_split: bool = False


SHORT_LIST = (
    Entry((64, 32), streams=True),
    Entry((64, 32), streams=True, is_split=True),
    Entry((64, 64), streams=True),
    Entry((128, 64), streams=True, is_split=True),
    Entry((128, 64), (2, 1), streams=True, is_split=True),
    Entry((80, 128), (2, 1), is_transposed=True, streams=True, is_split=True),
    Entry((64, 64)),
    Entry((128, 64)),
    Entry((128, 96)),
    Entry((128, 128)),
    Entry((128, 144)),
    Entry((128, 192)),
    Entry((128, 192), is_split=True),
    Entry((128, 256), (2, 1)),
    Entry((160, 128), (1, 2), is_transposed=True),
    Entry((224, 128), (1, 2), is_transposed=True),
)
