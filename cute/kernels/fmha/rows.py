"""Which queries or keys a tile holds, and how it is loaded and stored.

Every array is seen as (batch, heads, length, head_dim). The kernels are written against the
attributes and methods that `Rows` and `GroupedRows` share.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import arch, tile
from cute.core import leaves
from cute.core.numeric import require
from cute.isa.target import Feature
from cute.kernels.arrays import VECTOR_BYTES
from cute.tile import Tile

MAX_LENGTH = 1 << 29
"""Also stands for an unbounded window. A sum of three such values fits in 32 bits."""
MAX_BOUNDED_BYTES = VECTOR_BYTES << 31
"""The most memory that an array may span if loads from it are bounded."""


class Span(NamedTuple):
    """Where the sequence `number` lies: its position i is the row ``offset + i`` of `batch`.

    The positions from `start` to `end` are its own, and the others are padding. If it
    `is_bounded`, loads give zeros past `end`. Stores stop at the row `limit`, if there is one.
    """

    number: Any
    batch: Any
    offset: Any
    start: Any
    end: Any
    is_bounded: bool = False
    limit: Any = None


def _heads_in_one_mode(x: cute.Tensor, batch: Any, head: Any) -> tuple[cute.Tensor, Any]:
    """A view of `x` with three modes, and a head's coordinate in the first.

    TMA keeps a bound only on a tensor of three modes. The first steps by 16 bytes, so that it
    reaches every head whatever the strides are.
    """
    if leaves.same(x.shape[0], 1):
        return x[0, None, None, None], head
    unit = 8 * VECTOR_BYTES // x.element_type.width

    def number(batch: Any, head: Any) -> Any:
        return (cute.Int64(batch) * x.stride[0] + cute.Int64(head) * x.stride[1]) // unit

    count = tile.where(cute.size(x) == 0, 0, number(x.shape[0] - 1, x.shape[1] - 1) + 1)
    layout = cute.make_layout((cute.Int32(count), *x.shape[2:]), stride=(unit, *x.stride[2:]))
    return cute.make_tensor(x.iterator, layout), cute.Int32(number(batch, head))


def check_reach(*arrays: cute.Tensor | None) -> None:
    """On the host, refuse an array whose heads `_heads_in_one_mode` could not number."""
    for x in (each for each in arrays if each is not None):
        reach = sum((cute.Int64(x.shape[at]) - 1) * x.stride[at] for at in range(2))
        require(
            reach * (x.element_type.width // 8) < MAX_BOUNDED_BYTES,
            cute.ArgumentError,
            "an array with padding spans more than 32 GiB",
            fix="pass the batch in parts.",
        )


class Rows(NamedTuple):
    """`size` consecutive positions of one head, from `first` on."""

    span: Span
    head: Any
    first: Any
    size: int

    @property
    def last(self) -> Any:
        return self.first + (self.size - 1)

    @property
    def heads(self) -> Any:
        return self.head

    @property
    def positions(self) -> Any:
        return self.first + tile.iota(self.size)

    @property
    def _at(self) -> tuple[Any, Any, Any]:
        return self.span.batch, self.head, self.span.offset + self.first

    def load(self, x: cute.Tensor, columns: int) -> Any:
        *at, row = self._at
        end = None
        if self.span.is_bounded:
            if arch.target().has(Feature.TMA):
                x, *at = _heads_in_one_mode(x, *at)
            end = (*[None] * len(at), self.span.offset + self.span.end, None)
        return tile.load(x, (*at, row, 0), (self.size, columns), end=end)

    def store(self, x: cute.Tensor, value: Tile, column: Any = 0) -> None:
        at, end = [*self._at], None
        if self.span.limit is not None:
            x, at, end = x[at[0], None, None, None], at[1:], (None, self.span.limit, None)
        tile.store(x, value.to(x.element_type), (*at, column), end=end)

    def load_vector(self, x: cute.Tensor, plane: int) -> Any:
        """One number for each row, from an array of (planes, batch, heads, length)."""
        return tile.load(x, (plane, *self._at), self.size)

    def store_vector(self, x: cute.Tensor, plane: int, value: Tile) -> None:
        end = None if self.span.limit is None else (None, None, None, self.span.limit)
        tile.store(x, value.reshape(self.size), (plane, *self._at), end=end)


class Grouping(NamedTuple):
    """Each query has `rows` neighbouring rows, of which the first are the `heads` of its group."""

    heads: int
    rows: int


class GroupedRows(NamedTuple):
    """`size` rows from `row` on, of the query heads that share a key head.

    `head` is the first of those. A row that stands for no head has a position outside any array.
    """

    span: Span
    head: Any
    row: Any
    size: int
    grouping: Grouping

    @property
    def first(self) -> Any:
        return self.row // self.grouping.rows

    @property
    def last(self) -> Any:
        return (self.row + (self.size - 1)) // self.grouping.rows

    @property
    def _members(self) -> Any:
        return (self.row + tile.iota(self.size)) % self.grouping.rows

    @property
    def heads(self) -> Any:
        return self.head + self._members

    @property
    def positions(self) -> Any:
        heads, rows = self.grouping
        found = (self.row + tile.iota(self.size)) // rows
        return found if heads == rows else tile.where(self._members < heads, found, MAX_LENGTH)

    @property
    def _is_one_query(self) -> bool:
        """Whether the rows are always neighbouring heads of one query, which TMA can load."""
        return self.grouping.heads == self.grouping.rows and self.grouping.rows % self.size == 0

    def _region(self, column: Any, columns: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        batch, offset = self.span.batch, self.span.offset
        if self._is_one_query:
            head = self.head + self.row % self.grouping.rows
            return (batch, head, offset + self.first, column), (self.size, None, columns)
        at = batch, self.heads[:, None], offset + self.positions[:, None], column
        return at, (self.size, columns)

    def load(self, x: cute.Tensor, columns: int) -> Any:
        return tile.load(x, *self._region(0, columns))

    def store(self, x: cute.Tensor, value: Tile, column: Any = 0) -> None:
        tile.store(x, value.to(x.element_type), *self._region(column, value.shape[1]))

    def _elements(self, plane: int) -> tuple[Any, ...]:
        return plane, self.span.batch, self.heads, self.span.offset + self.positions

    def load_vector(self, x: cute.Tensor, plane: int) -> Any:
        return tile.load(x, self._elements(plane))

    def store_vector(self, x: cute.Tensor, plane: int, value: Tile) -> None:
        tile.store(x, value.reshape(self.size), self._elements(plane))


AnyRows = Rows | GroupedRows


def is_padding(rows: AnyRows) -> Any:
    """For each row, whether it is outside its sequence."""
    return (rows.positions < rows.span.start) | (rows.positions >= rows.span.end)


def without_padding(rows: AnyRows, x: Tile) -> Any:
    """The matrix `x`, with zeros in the rows that are outside their sequence."""
    return tile.where(is_padding(rows)[:, None], 0.0, x)
