"""Running sums and lists, for the small kernels that list the work of larger ones."""

from __future__ import annotations

from typing import Any

import cute
from cute import tile
from cute.tile import Tile

CHUNK, THREADS = 128, 256


def sums_before(x: Tile) -> Any:
    """For each element of a vector, the sum of those before it."""
    places = tile.iota(x.shape[0])
    return tile.where(places < places[:, None], x, 0).sum(1)


@cute.jit
def list_kept(mask: cute.Tensor, row: tuple[Any, ...], end: Any, table: cute.Tensor) -> None:
    """A `row` of `table` gets how many of the mask's first `end` are true, and then which."""
    count = cute.Int32(0)
    for first in range(0, end, CHUNK):
        columns = first + tile.iota(CHUNK)
        is_kept = tile.load(mask, (*row, first), CHUNK) & (columns < end)
        places = 1 + count + sums_before(is_kept.to(cute.Int32))
        tile.store(table, columns, (*row, places), mask=is_kept)
        count += is_kept.to(cute.Int32).sum()
    tile.store(table, count, (*row, 0))
