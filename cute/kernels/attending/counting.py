"""Running sums, for the small kernels that list the work of larger ones."""

from __future__ import annotations

from typing import Any

from cute import tile
from cute.tile import Tile

CHUNK, THREADS = 128, 256


def sums_before(x: Tile) -> Any:
    """For each element of a vector, the sum of those before it."""
    places = tile.iota(x.shape[0])
    return tile.where(places < places[:, None], x, 0).sum(1)
