"""The blocks of keys that each query selects, and the queries that select each block."""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import arch, tile
from cute.kernels.fmha.masks import Mask
from cute.kernels.fmha.operands import Operands
from cute.kernels.fmha.rows import MAX_LENGTH, AnyRows
from cute.kernels.scan import THREADS, exclusive_sum

_SCAN_WIDTH = 1024


class SelectedRange(NamedTuple):
    """Tiles of `width` keys, in the first `blocks` of one query. It sees keys up to `end`."""

    selections: Selections
    row: tuple[Any, ...]
    blocks: Any
    end: Any
    width: int

    @property
    def steps(self) -> Any:
        return self.blocks * (self.selections.block // self.width)

    def start(self, step: Any) -> Any:
        """An index that selects nothing gives a tile outside the keys."""
        (indices, block), tiles = self.selections, self.selections.block // self.width
        index = indices[(*self.row, step // tiles)]
        start = cute.Int32(index) * block + cute.Int32(step % tiles) * self.width
        is_seen = (index >= 0) & (index < cute.ceil_div(self.end, block)) & (start < self.end)
        return tile.where(is_seen, start, MAX_LENGTH)

    def is_partial(self, step: Any) -> bool:
        return False


class Selections(NamedTuple):
    """`indices` is (batch, key heads, queries, selected blocks), for blocks of `block` keys."""

    indices: cute.Tensor
    block: int

    def prepare(self, operands: Operands) -> None:
        """The indices are the lists."""

    @cute.jit
    def tile_range(
        self, operands: Operands, mask: Mask, rows: AnyRows, head: Any, width: int
    ) -> SelectedRange:
        row, end = (rows.span.batch, head // operands.group, rows.first), mask.column_range(rows)[1]
        count, blocks = cute.Int32(self.indices.shape[3]), cute.ceil_div(end, self.block)
        while count > 0 and not 0 <= self.indices[(*row, count - 1)] < blocks:
            count -= 1
        return SelectedRange(self, row, count, end, width)


class SelectingRange(NamedTuple):
    """One step for each of the queries that `table` lists from `first` to `end`."""

    table: cute.Tensor
    first: Any
    end: Any

    @property
    def steps(self) -> Any:
        return self.end - self.first

    def start(self, step: Any) -> Any:
        return self.table[self.first + step]

    def is_partial(self, step: Any) -> bool:
        return False


class Selectors(NamedTuple):
    """The inverse of `selections`, as compressed sparse rows.

    `queries` is (batch, key heads, queries * selected blocks). `ranges` has where each block's
    queries begin and end in that, and is (batch, key heads, blocks, 2).
    """

    selections: Selections
    queries: cute.Tensor
    ranges: cute.Tensor

    def prepare(self, operands: Operands) -> None:
        invert_kernel(self).launch(grid=cute.size(self.ranges.shape[:3]), block=THREADS)

    def tile_range(
        self, operands: Operands, mask: Mask, rows: AnyRows, head: Any, width: int
    ) -> SelectingRange:
        at, block = (rows.span.batch, rows.head), rows.first // self.selections.block
        first, end = (self.ranges[(*at, block, side)] for side in range(2))
        return SelectingRange(self.queries[(*at, None)], first, end)


@cute.kernel
def invert_kernel(selectors: Selectors) -> None:
    """List one block's queries in ascending order, which fixes the order of its gradient's sum."""
    (indices, _), queries, ranges = selectors
    *at, block = cute.idx2crd(arch.block_idx()[0], ranges.shape[:3])
    total, each = cute.Int32(queries.shape[2]), cute.Int32(indices.shape[3])

    def entries(first: Any) -> tuple[Any, Any]:
        numbers = first + tile.iota(_SCAN_WIDTH)
        own = indices[(*at, None, None)]
        return numbers // each, tile.load(own, (numbers // each, numbers % each), fill=-1)

    earlier = tile.zeros(_SCAN_WIDTH, cute.Int32)
    for first in range(0, total, _SCAN_WIDTH):
        found = entries(first)[1]
        earlier += ((found >= 0) & (found < block)).to(cute.Int32)
    end = earlier.sum()
    tile.store(ranges, end, (*at, block, 0))
    for first in range(0, total, _SCAN_WIDTH):
        query, found = entries(first)
        counts = (found == block).to(cute.Int32)
        tile.store(queries, query, (*at, end + exclusive_sum(counts)), mask=found == block)
        end += counts.sum()
    tile.store(ranges, end, (*at, block, 1))
