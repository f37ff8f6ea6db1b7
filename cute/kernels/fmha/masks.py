"""Causal, sliding-window and padding masks, and the range of tiles that a mask leaves visible."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cute
from cute import tile
from cute.tile import Tile

MAX_LENGTH = 1 << 29
"""Also stands for an unbounded window. A sum of three such values fits in 32 bits."""
MMA_COLUMNS = 8
"""The N of one MMA instruction: the threads of a row divide each group of this many columns."""


def clamped(x: Any, limit: Any) -> Any:
    return cute.Int32(tile.minimum(tile.maximum(x, 0), limit))


class Mask(NamedTuple):
    """Row i sees the columns from ``i + low`` to ``i + high``, of those that exist."""

    rows: Any
    columns: Any
    low: Any
    high: Any

    def transposed(self) -> Mask:
        return Mask(self.columns, self.rows, -self.high, -self.low)

    def column_range(self, first: Any, count: int) -> tuple[Any, Any]:
        """The range of columns that any of the `count` rows from `first` can see."""
        end_row = tile.minimum(first + count, self.rows)
        end = tile.where(first < self.rows, clamped(end_row + self.high, self.columns), 0)
        return clamped(first + self.low, end), end

    @cute.jit
    def apply(self, scores: Tile, first: Any, start: Any) -> Tile:
        """Mask a tile of scores at row `first` and column `start`. Most tiles are fully visible."""
        m, n = scores.shape
        lowest, highest = first + m - 1 + self.low, first + self.high
        if (start < max(lowest, 0)) | (start + n - 1 > min(highest, self.columns - 1)):
            # Threads differ only within a group of columns, so group offsets take no registers.
            rows, groups = (
                first + tile.iota(m)[:, None, None],
                MMA_COLUMNS * tile.iota(n // MMA_COLUMNS)[:, None],
            )
            low = tile.maximum(rows + self.low, 0) - start - tile.iota(MMA_COLUMNS)
            high = tile.minimum(rows + self.high, self.columns - 1) - start - tile.iota(MMA_COLUMNS)
            is_visible = ((low <= groups) & (groups <= high)).reshape(m, n)
            scores = tile.where(is_visible, scores, -math.inf)
        return scores

    def zero_padding_rows(self, x: Tile, first: Any) -> Any:
        """`x`, with zeros in the rows that are past the last."""
        return tile.where(tile.iota(x.shape[0])[:, None] < self.rows - first, x, 0.0)


class MaskOptions(NamedTuple):
    """A call's masking options. With `aligns_ends`, the diagonal is aligned to the bottom right."""

    before: Any
    after: Any
    aligns_ends: Any
    query_lengths: cute.Tensor | None = None
    key_lengths: cute.Tensor | None = None

    def mask_for(self, batch: Any, q: cute.Tensor, k: cute.Tensor) -> Mask:
        rows, columns = (
            cute.Int32(x.shape[2]) if lengths is None else clamped(lengths[batch], x.shape[2])
            for x, lengths in ((q, self.query_lengths), (k, self.key_lengths))
        )
        shift = (columns - rows) * self.aligns_ends
        return Mask(rows, columns, shift - self.before, shift + self.after)


class TileRange(NamedTuple):
    """Tiles of `width` columns, counted back from `end`, so that nothing past it is ever read.

    The last may start before column 0, where a load gives zeros.
    """

    begin: Any
    end: Any
    width: int

    @property
    def steps(self) -> Any:
        return cute.ceil_div(self.end - self.begin, self.width)

    def start(self, step: Any) -> Any:
        return self.end - (step + 1) * self.width
