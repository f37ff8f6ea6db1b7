"""Prefix sums and stream compaction, for the small kernels that list the work of larger ones."""

from __future__ import annotations

from typing import Any

import cute
from cute import tile
from cute.tile import Tile

SCAN_WIDTH, THREADS = 128, 256


def exclusive_sum(x: Tile) -> Any:
    """For each element of a vector, the sum of those before it."""
    return tile.cumsum(x) - x


@cute.jit
def compact_mask(
    mask: cute.Tensor, row: tuple[Any, ...], end: Any, table: cute.Tensor, begin: Any = 0
) -> None:
    """Write to a `row` of `table` the count of true from `begin` to `end`, then their indices."""
    count = cute.Int32(0)
    for first in range(begin, end, SCAN_WIDTH):
        columns = first + tile.iota(SCAN_WIDTH)
        is_kept = tile.load(mask, (*row, first), SCAN_WIDTH) & (columns < end)
        indices = 1 + count + exclusive_sum(is_kept.to(cute.Int32))
        tile.store(table, columns, (*row, indices), mask=is_kept)
        count += is_kept.to(cute.Int32).sum()
    tile.store(table, count, (*row, 0))
