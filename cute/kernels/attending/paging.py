"""What the kernels of `mla_decode` share: their tiles, the paged cache, and results in pieces."""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import tile
from cute.kernels.attending.bands import clamped
from cute.testing import assert_

PAGE, KEY_SIZE, VALUE_SIZE = 64, 576, 512


class Tiles(NamedTuple):
    """A block takes `heads`, and `width` keys in a step. `merged` pieces are added at a time.

    With `relayed`, the kernel in `relay` runs, in clusters of so many blocks. If the cache
    `is_read_once`, L2 is not to keep it.
    """

    heads: int
    width: int
    threads: int
    is_transposed: bool
    merged: int
    relayed: int
    is_read_once: bool


class Cache(NamedTuple):
    pages: cute.Tensor
    table: cute.Tensor
    lengths: cute.Tensor

    @property
    def longest(self) -> Any:
        return cute.Int32(self.table.shape[1]) * PAGE

    def length(self, request: Any) -> Any:
        return clamped(self.lengths[request], self.longest)

    def window(self, first: Any, length: Any, width: int) -> tuple[Any, Any]:
        """The first row of a tile that ends with a step's keys, and how many those are.

        What precedes the page reads as zeros, so junk past the length is never even loaded.
        """
        count = tile.minimum(length - first, width)
        return first % PAGE + count - width, count

    def check(self, page: Any, count: Any) -> None:
        """Assert that a page from which `count` keys are read exists."""
        exists = (page >= 0) & (page < self.pages.shape[0])
        assert_(
            exists | (count <= 0),
            "within a request's length, `block_table` has a page that is not in `kv_cache`",
        )


class Pieces(NamedTuple):
    """The results for parts of requests, (slots, heads, 512).

    `statistics` is (2, slots, heads): the peaks and totals of `OnlineSoftmax.result`.
    """

    results: cute.Tensor
    statistics: cute.Tensor
