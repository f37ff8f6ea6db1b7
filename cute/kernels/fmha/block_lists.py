"""Skipping masked blocks: small kernels list the blocks that each row of blocks must visit."""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import arch, tile
from cute.kernels.fmha.masks import Mask
from cute.kernels.fmha.operands import Operands
from cute.kernels.fmha.rows import Rows
from cute.kernels.fmha.scoring import Pairs
from cute.kernels.scan import THREADS, compact_mask

_FLAGGING_THREADS, _BLOCKS_IN_A_ROW = 128, 16


class ListedTileRange(NamedTuple):
    """Tiles of `width` columns, in the blocks that one `row` lists. Block 0 starts at `origin`."""

    lists: BlockLists
    row: tuple[Any, ...]
    origin: Any
    width: int

    @property
    def _tiles_in_a_block(self) -> int:
        return self.lists.block[1] // self.width

    @property
    def steps(self) -> Any:
        return self.lists.table[(*self.row, 0)] * self._tiles_in_a_block

    def _block(self, step: Any) -> Any:
        return self.lists.table[(*self.row, 1 + step // self._tiles_in_a_block)]

    def start(self, step: Any) -> Any:
        within = step % self._tiles_in_a_block * self.width
        return self.origin + self._block(step) * self.lists.block[1] + within

    def is_partial(self, step: Any) -> Any:
        flags = self.lists.is_partial
        return flags is not None and flags[(*self.row, self._block(step))]


class BlockLists(NamedTuple):
    """For each row of `is_kept`, `table` has how many blocks are kept, and then their columns.

    All are (batch, heads, rows of blocks, columns), where the batch and the heads may be shared.
    Rows are keys if the lists are `of_keys`. If there is an array `is_partial`, then it and
    `is_kept` are computed from the call's `mask_mod`. Otherwise `is_kept` is the user's.
    """

    is_kept: cute.Tensor
    is_partial: cute.Tensor | None
    table: cute.Tensor
    block: tuple[int, int]
    of_keys: bool

    def _side(self, operands: Operands) -> tuple[Any, cute.Tensor]:
        return (operands.keys, operands.k) if self.of_keys else (operands.queries, operands.q)

    def tile_range(
        self, operands: Operands, mask: Mask, rows: Rows, head: Any, width: int
    ) -> ListedTileRange:
        """`head` is a head of the queries."""
        (batches, heads, *_), size = self.table.shape, self.block[0]
        number = self._side(operands)[0].tiled_row(rows.span, rows.first, size) // size
        row = rows.span.batch % batches, head // (operands.q.shape[1] // heads), number
        return ListedTileRange(self, row, mask.columns.start, width)

    def own_row(self, operands: Operands) -> tuple[tuple[Any, ...], Rows, Mask, Any, Any]:
        """This block's row of the table, its rows and mask, and the blocks that those can see."""
        (m, n), (sequences, x) = self.block, self._side(operands)
        row = cute.idx2crd(arch.block_idx()[0], self.table.shape[:3])
        span, first = sequences.locate(x, row[0], cute.Int32(row[2]) * m, m)
        rows = Rows(span, row[1], first, m)
        mask = operands.mask_of_keys(span) if self.of_keys else operands.mask_of_queries(span)
        begin, end = (each - mask.columns.start for each in mask.column_range(rows))
        return row, rows, mask, begin // n, tile.where(begin < end, cute.ceil_div(end, n), 0)

    def prepare(self, operands: Operands) -> None:
        count = cute.size(self.table.shape[:3])
        if self.is_partial is not None:
            grid = count, _BLOCKS_IN_A_ROW
            flag_kernel(operands, self).launch(grid=grid, block=_FLAGGING_THREADS)
        list_kernel(operands, self).launch(grid=count, block=THREADS)


@cute.kernel
def flag_kernel(operands: Operands, lists: BlockLists) -> None:
    """Evaluate `mask_mod` on each block, to find whether it hides none, some or all of it.

    Padding counts like any position. At worst, that makes a block be visited or masked in vain.
    """
    (row, rows, mask, begin, end), n = lists.own_row(operands), lists.block[1]
    for block in range(begin + arch.block_idx()[1], end, _BLOCKS_IN_A_ROW):
        columns = Rows(mask.columns, rows.head, mask.columns.start + block * n, n)
        pairs = Pairs(columns, rows, is_transposed=True) if lists.of_keys else Pairs(rows, columns)
        is_visible = operands.scoring.is_visible(pairs)
        count = tile.where(is_visible, tile.full(lists.block, 1), 0).sum()
        tile.store(lists.is_kept, count > 0, (*row, block))
        tile.store(lists.is_partial, count < rows.size * n, (*row, block))  # type: ignore[arg-type]


@cute.kernel
def list_kernel(operands: Operands, lists: BlockLists) -> None:
    row, _, _, begin, end = lists.own_row(operands)
    compact_mask(lists.is_kept, row, end, lists.table, begin)
