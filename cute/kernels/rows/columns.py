"""The gradients of a norm's weight and bias, which are sums down the columns.

Each block sums the rows that it takes, and a second launch adds up the partial sums. So the result
is deterministic, as it would not be with atomics.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import cute
from cute import tile
from cute.kernels.pdl import overlap_launches
from cute.kernels.rows.blocks import Chunk, Rows
from cute.kernels.rows.config import ColumnSumConfig
from cute.tile import Tile


class ColumnSums:
    """A block's `count` sums, which end in its matrix of `partials`.

    They are kept in registers, unless the rows are too long for that.
    """

    def __init__(self, rows: Rows, partials: cute.Tensor, count: int) -> None:
        self._rows, self._partials = rows, partials
        self._sums = [tile.zeros(rows.first.shape, rows.dtype) for _ in range(count)]
        if rows.is_looped:
            rows.for_each(lambda chunk: self._store(chunk, self._sums))

    def _at(self, chunk: Chunk, which: int) -> tuple[Any, ...]:
        return cute.arch.block_idx()[0], which, chunk.column

    def _store(self, chunk: Chunk, sums: Sequence[Tile]) -> None:
        for which, each in enumerate(sums):
            tile.store(self._partials, each.sum(0), self._at(chunk, which))

    def add(self, terms: Callable[[Chunk], Sequence[Tile]]) -> None:
        def added(chunk: Chunk, sums: Sequence[Tile]) -> list[Tile]:
            return [total + each for total, each in zip(sums, terms(chunk), strict=False)]

        def add_in_memory(chunk: Chunk) -> None:
            places = [self._at(chunk, which) for which in range(len(self._sums))]
            sums = [tile.load(self._partials, at, chunk.shape[1]) for at in places]
            self._store(chunk, added(chunk, sums))

        if self._rows.is_looped:
            self._rows.for_each(add_in_memory)
        else:
            self._sums = added(self._rows.first, self._sums)

    def finish(self) -> None:
        if not self._rows.is_looped:
            self._store(self._rows.first, self._sums)


@cute.kernel
def add_partials_kernel(
    config: ColumnSumConfig, result: cute.Tensor, partials: cute.Tensor, which: cute.Int32
) -> None:
    overlap_launches()
    column = cute.arch.block_idx()[0] * config.width
    total = tile.zeros(tuple(config), partials.element_type)
    for first in range(0, partials.shape[0], config.rows):
        total += tile.load(partials, (first, which, column), (config.rows, None, config.width))
    tile.store(result, total.sum(0).to(result.element_type), (0, column))
