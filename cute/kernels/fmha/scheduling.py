"""Which tile of rows each block takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import arch, tile

_TAIL_BLOCKS = 384
"""Two or three waves."""


class Grid(NamedTuple):
    """A block for each of `tiles` tiles in each of `heads` heads. Make it in host code.

    With `resident` blocks the launch is persistent.
    """

    size: Any
    tiles: cute.FastDivmodDivisor
    heads: cute.FastDivmodDivisor
    resident: int

    @classmethod
    def of(cls, batch: Any, heads: Any, tiles: Any, resident: int) -> Grid:
        by_tiles, by_heads = (cute.FastDivmodDivisor(tile.maximum(x, 1)) for x in (tiles, heads))
        return cls(cute.Int64(batch) * heads * tiles, by_tiles, by_heads, resident)

    def own(self, *, last_first: bool = True, sorts_tail: bool = False) -> tuple[Any, Any, Any]:
        """This block's batch, head and tile.

        A head's tiles are neighbours, and so share L2. Those with the most causal work start first.
        With `sorts_tail`, the last few heads take turns, so that no long tile starts near the end.
        """
        number, last = arch.block_idx()[0], self.tiles.divisor - 1
        head, rank = divmod(_paired(number, self.resident) if self.resident else number, self.tiles)
        if self.resident:  # Alternate between the two ends.
            rank = tile.where(rank % 2 == 0, rank // 2, last - rank // 2)
        elif sorts_tail:
            head, rank = self._sorted_tail(number, head, rank)
        return *divmod(head, self.heads), last - rank if last_first else rank

    def _sorted_tail(self, number: Any, head: Any, rank: Any) -> tuple[Any, Any]:
        heads, tiles = arch.grid_dim()[0] // self.tiles, self.tiles.divisor
        count = tile.minimum((_TAIL_BLOCKS + tiles - 1) // self.tiles, heads)
        first = heads - count
        if_last = divmod(cute.Uint32(number - first * tiles), cute.Uint32(count))
        own_rank, member = map(cute.Int32, if_last)
        is_last = head >= first
        return tile.where(is_last, first + member, head), tile.where(is_last, own_rank, rank)


def _paired(number: Any, resident: int) -> Any:
    """Renumber tiles so that a persistent block gets tile 2 i and then tile 2 i + 1.

    That balances causal work. A block takes every `resident`-th number, and the last wave may have
    too few for all the blocks to take two.
    """
    first = number // (2 * resident) * (2 * resident)
    at, count = number - first, tile.minimum(arch.grid_dim()[0] - first, 2 * resident)
    evens, odds = (count + 1) // 2, count // 2
    odd = at - evens + tile.maximum(count - resident, 0)
    odd = tile.where(odd < odds, odd, odd - odds)
    return first + tile.where(at < evens, 2 * at, 2 * odd + 1)
