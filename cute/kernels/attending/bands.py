"""Which keys each query sees: those in a band about the diagonal, within the lengths."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cute
from cute import tile
from cute.tile import Tile

MAX_LENGTH = 1 << 29
"""Also the reach of a band with no limit. Sums of three such stay within 32 bits."""
RUN = 8
"""The columns of an MMA's result that a row's threads share out."""


def clamped(x: Any, most: Any) -> Any:
    return cute.Int32(tile.minimum(tile.maximum(x, 0), most))


class Band(NamedTuple):
    """Row i sees the columns from ``i + low`` to ``i + high``, of those that exist."""

    rows: Any
    columns: Any
    low: Any
    high: Any

    def transposed(self) -> Band:
        return Band(self.columns, self.rows, -self.high, -self.low)

    def reach(self, first: Any, count: int) -> tuple[Any, Any]:
        """The first column that any of `count` rows sees, and the end of those that they do."""
        end_row = tile.minimum(first + count, self.rows)
        end = tile.where(first < self.rows, clamped(end_row + self.high, self.columns), 0)
        return clamped(first + self.low, end), end

    @cute.jit
    def masked(self, scores: Tile, first: Any, start: Any) -> Tile:
        """`scores` are from the row `first` and the column `start` on. Most tiles need nothing."""
        m, n = scores.shape
        lowest, highest = first + m - 1 + self.low, first + self.high
        if (start < max(lowest, 0)) | (start + n - 1 > min(highest, self.columns - 1)):
            # Threads differ only within a run, so the runs' places take no registers.
            rows, runs = first + tile.iota(m)[:, None, None], RUN * tile.iota(n // RUN)[:, None]
            low = tile.maximum(rows + self.low, 0) - start - tile.iota(RUN)
            high = tile.minimum(rows + self.high, self.columns - 1) - start - tile.iota(RUN)
            is_seen = ((low <= runs) & (runs <= high)).reshape(m, n)
            scores = tile.where(is_seen, scores, -math.inf)
        return scores

    def existing(self, x: Tile, first: Any) -> Any:
        """`x`, with zeros in the rows that are past the last."""
        return tile.where(tile.iota(x.shape[0])[:, None] < self.rows - first, x, 0.0)


class Visibility(NamedTuple):
    """What a call says about it. With `aligns_ends`, the diagonal ends in the last corner."""

    before: Any
    after: Any
    aligns_ends: Any
    query_lengths: cute.Tensor | None = None
    key_lengths: cute.Tensor | None = None

    def band(self, batch: Any, q: cute.Tensor, k: cute.Tensor) -> Band:
        rows, columns = (
            cute.Int32(x.shape[2]) if lengths is None else clamped(lengths[batch], x.shape[2])
            for x, lengths in ((q, self.query_lengths), (k, self.key_lengths))
        )
        shift = (columns - rows) * self.aligns_ends
        return Band(rows, columns, shift - self.before, shift + self.after)


class Walk(NamedTuple):
    """Steps of `width` columns, back from `end`, so that nothing past it is ever read.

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
