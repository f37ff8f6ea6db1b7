"""How a batch's sequences lie in an array: padded to one length, packed end to end, or in pages.

Queries and keys each have one of these. A block owns one tile of rows of one side, and iterates
over tiles of the other.
"""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple

import cute
from cute import arch, tile
from cute.kernels.fmha.masks import Mask, clamped
from cute.kernels.fmha.rows import Rows, Span
from cute.testing import assert_

_THREADS = 128


class Padded(NamedTuple):
    """Each sequence has its own index of the batch. `name` is "query" or "key", for errors."""

    name: str
    starts: cute.Tensor | None = None
    lengths: cute.Tensor | None = None

    @property
    def is_gathered(self) -> bool:
        return False

    @property
    def has_padding(self) -> bool:
        return self.starts is not None or self.lengths is not None

    @property
    def may_count_back(self) -> bool:
        """Whether a tile may reach before a sequence's start, because it reads zeros there."""
        return self.starts is None

    def capacity(self, x: cute.Tensor) -> Any:
        """The greatest length that a sequence can have."""
        return x.shape[2]

    def span(self, number: Any, x: cute.Tensor) -> Span:
        start, end = 0, cute.Int32(x.shape[2])
        if self.starts is not None:
            start = self._checked("starts", self.starts[number], end)
        if self.lengths is not None:
            end = start + self._checked("lengths", self.lengths[number], end - start)
        return Span(number, number, 0, start, end)

    def _checked(self, array: str, value: Any, limit: Any) -> Any:
        assert_(
            (value >= 0) & (value <= limit),
            f"a number in `{self.name}_{array}` is negative, or puts a sequence past its array",
        )
        return clamped(value, limit)

    def tiled_shape(self, x: cute.Tensor, size: int) -> tuple[Any, Any, Any]:
        """The batch, heads and length that the grid covers with tiles of `size` rows."""
        return x.shape[0], x.shape[1], x.shape[2]

    def locate(self, x: cute.Tensor, batch: Any, row: Any, size: int) -> tuple[Span, Any]:
        """The sequence and the position that a batch and a row of `tiled_shape` stand for."""
        return self.span(batch, x), row

    def tiled_row(self, span: Span, position: Any, size: int) -> Any:
        """The inverse of `locate`."""
        return position

    def columns(self, mask: Mask, head: Any, first: Any, size: int) -> Rows:
        return Rows(mask.columns, head, first, size)

    def check(self, span: Span, x: cute.Tensor, begin: Any, end: Any) -> None:
        """Assert that the positions from `begin` to `end` were there to be read."""


class Packed(NamedTuple):
    """Sequence s has the rows from ``offsets[s]`` to ``offsets[s + 1]``, in a batch of one.

    The host knows no length, so the grid is an upper bound: sequence s gets the tiles from
    ``offsets[s] // size + s`` on, which are enough for it. `owners` has each tile's sequence. Rows
    past the last offset form one more sequence, which is all padding.
    """

    name: str
    offsets: cute.Tensor
    owners: cute.Tensor | None = None

    @property
    def is_gathered(self) -> bool:
        return False

    @property
    def has_padding(self) -> bool:
        return True

    @property
    def may_count_back(self) -> bool:
        return False

    def span(self, number: Any, x: cute.Tensor) -> Span:
        count, total = self.offsets.shape[0] - 1, cute.Int32(x.shape[2])
        offset = clamped(self.offsets[number], total)
        end = clamped(self.offsets[tile.minimum(number + 1, count)] - offset, total - offset)
        return Span(
            number, 0, offset, 0, end, limit=tile.where(number < count, offset + end, total)
        )

    def tiled_shape(self, x: cute.Tensor, size: int) -> tuple[Any, Any, Any]:
        return 1, x.shape[1], (x.shape[2] // size + self.offsets.shape[0]) * size

    def locate(self, x: cute.Tensor, batch: Any, row: Any, size: int) -> tuple[Span, Any]:
        assert self.owners is not None
        span = self.span(self.owners[row // size], x)
        return span, row - self.tiled_row(span, 0, size)

    def tiled_row(self, span: Span, position: Any, size: int) -> Any:
        return (span.offset // size + span.number) * size + position

    def columns(self, mask: Mask, head: Any, first: Any, size: int) -> Rows:
        return Rows(mask.columns, head, first, size)

    def check(self, span: Span, x: cute.Tensor, begin: Any, end: Any) -> None:
        """`find_owners` has checked the offsets."""


def find_owners(*sides: tuple[Packed, Any, int]) -> None:
    """On the host. Each side has its number of tokens, and the rows of its tiles."""
    arrays = (x for side, *_ in sides for x in (side.offsets, side.owners) if x is not None)
    count = reduce(tile.maximum, (x.shape[0] for x in arrays))
    owners_kernel(sides).launch(grid=(cute.ceil_div(count, _THREADS), len(sides)), block=_THREADS)


@cute.kernel
def owners_kernel(sides: tuple[tuple[Packed, Any, int], ...]) -> None:
    for number in cute.range_constexpr(len(sides)):
        if arch.block_idx()[1] == number:
            _search(*sides[number])


@cute.jit
def _search(sequences: Packed, total: Any, size: cute.Constexpr[int]) -> None:
    """Check the offsets, and find each tile's sequence by binary search."""
    (name, offsets, owners), count = sequences, cute.Int32(sequences.offsets.shape[0])
    index = arch.block_idx()[0] * _THREADS + tile.iota(_THREADS)
    own, before = (tile.load(offsets, index - back) for back in (0, 1))
    is_valid = (before <= own) & (own <= total) & ((index > 0) | (own == 0))
    assert_(
        (is_valid | (index >= count)).to(cute.Int32).min() == 1,
        f"`{name}` must start at 0, never decrease, and end within the tokens of its array",
    )
    if owners is not None:
        found, step = tile.zeros(_THREADS, cute.Int32), count
        while step > 1:
            step = (step + 1) // 2
            later = found + step
            first_tile = tile.load(offsets, later) // size + later
            found = tile.where((later < count) & (first_tile <= index), later, found)
        tile.store(owners, found, arch.block_idx()[0] * _THREADS)


class PagedRows(NamedTuple):
    """As `Rows`, in a cache of (pages, heads, page size, head_dim). `size` divides `first`.

    The pages before `window_start` may have been given to another request.
    """

    span: Span
    head: Any
    first: Any
    size: int
    pages: Paged
    window_start: Any

    @property
    def last(self) -> Any:
        return self.first + (self.size - 1)

    @property
    def positions(self) -> Any:
        return self.first + tile.iota(self.size)

    def load(self, x: cute.Tensor, columns: int) -> Any:
        span, table, page_size = self.span, self.pages.table, self.pages.page_size
        if not self.pages.is_gathered:
            index = self.first // page_size
            page = span._replace(batch=table[span.number, index], offset=-index * page_size)
            rows = Rows(page, self.head, self.first, self.size)
            return rows.load(x, columns)
        positions = self.positions[:, None]
        pages = tile.load(table[span.number, None], positions // page_size)
        at = pages, tile.full((1, 1), self.head), positions % page_size, 0
        is_own = (positions >= self.window_start) & (positions < span.end)
        return tile.load(x, at, (self.size, columns), mask=is_own)


class Paged(NamedTuple):
    """Sequence s has ``lengths[s]`` keys, in the pages ``table[s]``.

    Unless pages hold whole tiles, which TMA can load, each row `is_gathered`. With
    `allows_negative`, a negative length counts as 0. `name` is the cache's, for errors.
    """

    name: str
    table: cute.Tensor
    lengths: cute.Tensor
    page_size: int
    is_gathered: bool
    allows_negative: bool = False

    @property
    def has_padding(self) -> bool:
        return True

    @property
    def may_count_back(self) -> bool:
        return False

    def capacity(self, x: cute.Tensor) -> Any:
        return cute.Int32(self.table.shape[1]) * self.page_size

    def span(self, number: Any, x: cute.Tensor) -> Span:
        length, capacity = self.lengths[number], self.capacity(x)
        assert_(
            length <= capacity,
            "a length in `seq_lens` is more than its row of `block_table` can hold",
        )
        assert_(self.allows_negative or length >= 0, "a length in `seq_lens` is negative")
        return Span(number, number, 0, 0, clamped(length, capacity))

    def columns(self, mask: Mask, head: Any, first: Any, size: int) -> PagedRows:
        return PagedRows(mask.columns, head, first, size, self, mask.rows.start + mask.low)

    @cute.jit
    def check(self, span: Span, x: cute.Tensor, begin: Any, end: Any) -> None:
        """A load from a page that is not there stays within the cache, so this can follow it."""
        stop = tile.where(begin < end, cute.ceil_div(end, self.page_size), 0)
        for first in range(begin // self.page_size, stop, _THREADS):
            pages = tile.load(self.table, (span.number, first), _THREADS)
            is_bad = ((pages < 0) | (pages >= x.shape[0])) & (tile.iota(_THREADS) < stop - first)
            assert_(
                is_bad.to(cute.Int32).max() == 0,
                f"within a request's length, `block_table` has a page that is not in `{self.name}`",
            )
