"""Causal, sliding-window and padding masks, and the range of tiles that a mask leaves visible."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cute
from cute import tile
from cute.kernels.fmha.rows import MAX_LENGTH, AnyRows, GroupedRows, Span
from cute.tile import Tile

MMA_COLUMNS = 8
"""The N of one MMA instruction: the threads of a row divide each group of this many columns."""


def clamped(x: Any, limit: Any, least: Any = 0) -> Any:
    return cute.Int32(tile.minimum(tile.maximum(x, least), limit))


class Mask(NamedTuple):
    """Row i sees the columns from ``i + low`` to ``i + high``, of those in their sequence."""

    rows: Span
    columns: Span
    low: Any
    high: Any

    def transposed(self) -> Mask:
        return Mask(self.columns, self.rows, -self.high, -self.low)

    def column_range(self, rows: AnyRows) -> tuple[Any, Any]:
        """The range of columns that any of `rows` can see."""
        first = tile.maximum(rows.first, self.rows.start)
        end_row, start = tile.minimum(rows.last + 1, self.rows.end), self.columns.start
        end = clamped(end_row + self.high, self.columns.end, start)
        end = tile.where(first < end_row, end, start)
        return clamped(first + self.low, end, start), end

    @cute.jit
    def apply(
        self, scores: Tile, rows: AnyRows, columns: AnyRows, *, masks_rows: bool = False
    ) -> Tile:
        """Mask a tile of scores. Most tiles are fully visible, and few are cut on both sides.

        With `masks_rows`, the rows past the end of their sequence see nothing.
        """
        (m, n), least, greatest = scores.shape, self.columns.start, self.columns.end - 1
        # Threads differ only within a group of columns, so group offsets take no registers.
        if isinstance(columns, GroupedRows):
            groups, within = columns.positions.reshape(-1, MMA_COLUMNS), 0
        else:
            groups = MMA_COLUMNS * tile.iota(n // MMA_COLUMNS)[:, None]
            within = columns.first + tile.iota(MMA_COLUMNS)
        positions = rows.positions[:, None, None]
        is_cut = columns.first < max(rows.last + self.low, least)
        if is_cut | (masks_rows and rows.last >= self.rows.end):
            low = tile.maximum(positions + self.low, least) - within
            low = tile.where(positions < self.rows.end, low, MAX_LENGTH) if masks_rows else low
            scores = tile.where((low <= groups).reshape(m, n), scores, -math.inf)
        if columns.last > min(rows.first + self.high, greatest):
            high = tile.minimum(positions + self.high, greatest) - within
            scores = tile.where((groups <= high).reshape(m, n), scores, -math.inf)
        return scores


class MaskOptions(NamedTuple):
    """A query sees `before` and `after` keys on each side of its own position.

    With `aligns_ends`, the last query's position is the last key.
    """

    before: Any
    after: Any
    aligns_ends: Any

    def mask_for(self, queries: Span, keys: Span) -> Mask:
        shift = (keys.end - queries.end) * self.aligns_ends
        return Mask(queries, keys, shift - self.before, shift + self.after)


class TileRange(NamedTuple):
    """Tiles of `width` columns, counted back from `end`, so that nothing past it is ever read.

    The last may start before column 0, where a load gives zeros.
    """

    begin: Any
    end: Any
    width: int

    @classmethod
    def anchored(cls, begin: Any, end: Any, width: int, anchor: Any) -> TileRange:
        """Tiles that start a multiple of `width` from `anchor`, and so may reach past `end`."""
        return cls(begin, tile.where(begin < end, end + (anchor - end) % width, end), width)

    @property
    def steps(self) -> Any:
        return cute.ceil_div(self.end - self.begin, self.width)

    def start(self, step: Any) -> Any:
        return self.end - (step + 1) * self.width

    def is_partial(self, step: Any) -> Any:
        """Whether an elementwise mask may hide some of this tile."""
        return True

    def part(self, number: Any, steps: Any) -> TileRange:
        """One of the consecutive parts that have `steps` tiles each."""
        length = steps * self.width
        end = tile.maximum(self.end - number * length, self.begin)
        return TileRange(tile.maximum(end - length, self.begin), end, self.width)
