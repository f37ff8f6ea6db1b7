"""What a block does with its rows: read them, reduce them and write them, a chunk at a time.

A kernel states its steps as functions of a `Chunk`. It is then the same whether the rows fit in
one block's registers, are split over a cluster, or are processed in a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, TypeVar

import cute
from cute import tile
from cute.kernels.arrays import VECTOR_BYTES
from cute.kernels.pdl import overlap_launches
from cute.kernels.rows.config import RowConfig
from cute.tile import Tile

_Result = TypeVar("_Result")
Summary = tuple[Tile, ...]
"""The partial result of a reduction over some columns. Each tile has one column."""


def wide_type(dtype: type[cute.Numeric]) -> type[cute.Numeric]:
    """The type in which floats are computed."""
    return cute.Float64 if dtype is cute.Float64 else cute.Float32


def widened(x: Tile) -> Tile:
    return x.to(wide_type(x.dtype))


def coordinates(number: Any, extents: Sequence[Any]) -> tuple[Any, ...]:
    """Unravel `number`, with the last mode fastest. The first is out of range if `number` is."""
    found: tuple[Any, ...] = ()
    for extent in extents[:0:-1]:
        number, found = number // extent, (number % extent, *found)
    return number, *found


@dataclass(frozen=True)
class Chunk:
    """The `shape` elements from `row` and `column` on. Several modes may number a tensor's rows."""

    row: Any
    column: Any
    shape: tuple[int, int]

    def _at(self, x: cute.Tensor, column: Any) -> tuple[Any, ...]:
        rows, extents = self.row, x.shape[:-1]
        if len(extents) > 1 and self.shape[0] > 1:
            rows += tile.iota(self.shape[0])[:, None]
        return *coordinates(rows, extents), column

    def load(self, x: cute.Tensor, fill: Any = 0) -> Tile:
        loaded: Tile = tile.load(x, self._at(x, self.column), self.shape, fill=fill)
        return loaded

    def store(self, y: cute.Tensor, values: Tile) -> None:
        tile.store(y, values.to(y.element_type), self._at(y, self.column), self.shape)

    def for_columns(self, vector: cute.Tensor) -> Tile:
        """Load this chunk's columns from a tensor with one row, such as a weight."""
        return Chunk(0, self.column, (1, self.shape[1])).load(vector)

    def for_rows(self, x: cute.Tensor, column: Any = 0, fill: Any = 0) -> Tile:
        """One element of each row. `column` may be a tile."""
        return Chunk(self.row, column, (self.shape[0], 1)).load(x, fill)

    @property
    def columns(self) -> Tile:
        numbers: Tile = (self.column + tile.iota(self.shape[1]))[None]
        return numbers

    def is_before(self, end: Any) -> Any:
        """Which of its columns are."""
        unit = gcd(cute.get_divisibility(end), self.shape[1])  # So many share one comparison.
        return tile.iota(self.shape[1]) // unit * unit < end - self.column

    def count_before(self, end: Any) -> Any:
        return tile.minimum(tile.maximum(end - self.column, 0), self.shape[1])


@dataclass(frozen=True)
class Body(Chunk):
    """A chunk of the `length` elements of one row that lie in whole vectors, after its `head`."""

    head: Any
    length: Any

    def _view(self, x: cute.Tensor) -> cute.Tensor:
        start = x[self.row, None].iterator + self.head
        # `align` would go through an integer, for which the compiler adds barriers.
        start = start.cast(replace(start.type, alignment=VECTOR_BYTES))
        return cute.make_tensor(start, cute.make_layout((1, self.length), stride=(0, 1)))

    def load(self, x: cute.Tensor, fill: Any = 0) -> Tile:
        loaded: Tile = tile.load(self._view(x), (0, self.column), self.shape, fill=fill)
        return loaded

    def store(self, y: cute.Tensor, values: Tile) -> None:
        tile.store(self._view(y), values.to(y.element_type), (0, self.column))

    @property
    def columns(self) -> Tile:
        numbers: Tile = self.head + super().columns
        return numbers

    def is_before(self, end: Any) -> Any:
        return super().is_before(self.length)

    def count_before(self, end: Any) -> Any:
        return super().count_before(self.length)

    def for_columns(self, vector: cute.Tensor) -> Tile:
        """Row i of `vector` must lack its first i elements, as `ShiftedCopies` makes it."""
        return Chunk(self.head, self.column, self.shape).load(vector)


@dataclass(frozen=True)
class Edges(Chunk):
    """The elements before and after a `Body`. `column` is a tile, with the length for none."""

    @property
    def columns(self) -> Tile:
        numbers: Tile = self.column
        return numbers

    def is_before(self, end: Any) -> Any:
        return self.column < end

    def count_before(self, end: Any) -> Any:
        return self.is_before(end).to(cute.Int32).sum()


class Rows:
    """This block's rows, of tensors that are as wide as `like`. Floats are summed in `dtype`."""

    def __init__(self, config: RowConfig, like: cute.Tensor) -> None:
        overlap_launches()
        number, rank, _ = cute.arch.block_idx()
        self._config, self._rank = config, rank if config.cluster > 1 else 0
        self.length, self.dtype = like.shape[-1], wide_type(like.element_type)
        self.is_looped = config.is_looped
        self._inverse_length = 1 / self.dtype(self.length)
        self.first = Chunk(cute.Int64(number) * config.rows, self._rank * config.width, config[:2])
        self._edges: list[Chunk] = []
        if config.is_peeled:
            self._peel(like)

    def _peel(self, like: cute.Tensor) -> None:
        item = like.element_type.width // 8
        start, vector = like[self.first.row, None].iterator.toint(), VECTOR_BYTES // item
        head = cute.Int32(-start % VECTOR_BYTES // item)
        body = (self.length - head) // vector * vector
        places = tile.iota(2 * vector)[None]
        columns = tile.where(places < head, places, places + body)
        columns = tile.where(self._rank == 0, tile.minimum(columns, self.length), self.length)
        self._edges = [Edges(self.first.row, columns, columns.shape)]
        self.first = Body(self.first.row, self.first.column, self.first.shape, head, body)

    def at(self, number: Any) -> Rows:
        """The rows that the block with this number would have."""
        moved = copy(self)
        moved.first = replace(self.first, row=cute.Int64(number) * self._config.rows)
        return moved

    def _columns(self) -> Any:
        """Where each of the block's chunks starts."""
        if not self.is_looped:
            return [self.first.column]
        step = self._config.cluster * self._config.width
        return cute.range(self.first.column, self.length, step, unroll=1)

    def _part(self, column: Any) -> Chunk:
        return replace(self.first, column=column)

    def in_bounds(self, chunk: Chunk) -> Any:
        """Which of its columns are inside the rows."""
        return chunk.is_before(self.length)

    def count(self, chunk: Chunk) -> Any:
        """How many of its columns are inside the rows, as a float."""
        return tile.full((chunk.shape[0], 1), self.dtype(chunk.count_before(self.length)))

    def sample(self, x: cute.Tensor, read: Callable[[Chunk], Tile], count: int) -> Tile:
        """The first columns of `x`, in each block of a cluster. `read` is its reader."""
        if self._config.stages > 1 and self._config.cluster == 1:  # They are in shared memory.
            first: Tile = read(self.first)[:, :count]
            return first
        return Chunk(self.first.row, 0, (self._config.rows, count)).load(x)

    def cached(self, step: Callable[[Chunk], _Result]) -> Callable[[Chunk], _Result]:
        """`step`, cached: if the block has only one chunk, it is evaluated once, now."""
        if self.is_looped:
            return step
        results = {type(chunk): step(chunk) for chunk in (*self._edges, self.first)}
        return lambda chunk: results[type(chunk)]

    def staged(self, load: Callable[[Chunk], Tile]) -> Callable[[Chunk], Tile]:
        """Start to copy the block's chunk to shared memory, where it takes no registers."""
        edges, loaded = [load(each) for each in self._edges], load(self.first)
        staged = tile.shared(loaded.shape, loaded.dtype)
        staged.store(loaded)
        return lambda chunk: edges[0] if isinstance(chunk, Edges) else staged.load()

    def reader(self, x: cute.Tensor, fill: Any = 0) -> Callable[[Chunk], Tile]:
        if self._config.is_staged:
            return self.staged(lambda chunk: chunk.load(x, fill))
        return self.cached(lambda chunk: chunk.load(x, fill))

    @cute.jit
    def reduce(
        self,
        summarize: Callable[[Chunk], Summary],
        merge: Callable[..., Summary],
        identity: Sequence[cute.Numeric],
    ) -> Summary:
        """The summary of whole rows, in every block that has a chunk of them.

        `merge` takes summaries side by side, and makes one. `identity` is the summary of no
        columns.
        """
        of_edges = [summarize(each) for each in self._edges]  # The body's loads hide this.
        if self.is_looped:
            summary = tuple(tile.full((self._config.rows, 1), each) for each in identity)
            for column in self._columns():
                summary = merge(*map(_side_by_side, summary, summarize(self._part(column))))
        else:
            summary = summarize(self.first)
        for each in of_edges:
            summary = merge(*map(_side_by_side, summary, each))
        if self._config.cluster > 1:
            summary = merge(*[tile.all_gather(each[:, 0]).T for each in summary])
        return summary

    def sums(self, terms: Callable[[Chunk], Sequence[Tile]]) -> Summary:
        """The row sums of each of the `terms`, which must be 0 past the rows' end."""
        # Only the number and types of these terms are used, so the compiler drops them.
        zeros = [each.dtype(0) for each in terms(self.first)]
        summary: Summary = self.reduce(lambda chunk: _sums(*terms(chunk)), _sums, zeros)
        return summary

    def means(self, terms: Callable[[Chunk], Sequence[Tile]]) -> Summary:
        return tuple(each * self._inverse_length for each in self.sums(terms))

    @cute.jit
    def for_each(self, step: Callable[[Chunk], None]) -> None:
        for column in self._columns():
            step(self._part(column))
        for chunk in self._edges:
            step(chunk)

    def write(self, y: cute.Tensor, compute: Callable[[Chunk], Tile]) -> None:
        self.for_each(lambda chunk: chunk.store(y, compute(chunk)))

    @cute.jit
    def write_per_row(self, y: cute.Tensor, values: Tile) -> None:
        """Store one value for each row."""
        if self._rank == 0:
            Chunk(self.first.row, 0, (self._config.rows, 1)).store(y, values)


def _side_by_side(left: Tile, right: Tile) -> Any:
    return tile.where(tile.iota(2) == 0, left, right)


def _sums(*terms: Tile) -> Summary:
    return tuple(each.sum(1, keepdims=True) for each in terms)
