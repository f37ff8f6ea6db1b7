"""The 16 binaries among which `linear` chooses on Hopper, for 16-bit floats.

They were picked from 26 that were timed on an H200, for the layers of a language model of 8
billion parameters at up to 1,024 tokens. The smallest are kept for smaller layers.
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
    Entry((32, 64), is_transposed=True, streams=True),
    Entry((32, 64), is_transposed=True, streams=True, is_split=True),
    Entry((64, 64), streams=True),
    Entry((80, 128), (2, 1), is_transposed=True, streams=True, is_split=True),
    Entry((64, 64)),
    Entry((128, 64)),
    Entry((128, 96)),
    Entry((128, 128)),
    Entry((128, 144)),
    Entry((128, 192)),
    Entry((128, 192), is_split=True),
    Entry((128, 256), (2, 1)),
    Entry((128, 256), (1, 2)),
    Entry((160, 128), (1, 2), is_transposed=True),
    Entry((192, 128), (1, 2), is_transposed=True),
    Entry((224, 128), (1, 2), is_transposed=True),
)
