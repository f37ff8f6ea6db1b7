"""What the kernels of `mla_decode` share: tile sizes, the paged cache, and partial results."""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import tile
from cute.kernels.fmha.masks import clamped
from cute.testing import assert_

PAGE, KEY_DIM, VALUE_DIM = 64, 576, 512


class TileConfig(NamedTuple):
    """A block takes `heads` heads, and `width` keys in each iteration.

    The merge kernel combines `merge_width` partial results at a time. If `cluster_blocks` is not 0,
    the kernel for many heads runs, in clusters of that many blocks. If the cache `is_read_once`,
    it is loaded with the evict-first policy.
    """

    heads: int
    width: int
    threads: int
    is_transposed: bool
    merge_width: int
    cluster_blocks: int
    is_read_once: bool


class PagedCache(NamedTuple):
    pages: cute.Tensor
    table: cute.Tensor
    lengths: cute.Tensor

    @property
    def longest(self) -> Any:
        return cute.Int32(self.table.shape[1]) * PAGE

    def length(self, request: Any) -> Any:
        return clamped(self.lengths[request], self.longest)

    def window(self, first: Any, length: Any, width: int) -> tuple[Any, Any]:
        """The first row of the tile that ends at an iteration's last key, and how many keys it has.

        Rows before the page's start read as zeros, so data past the length is never loaded.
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


class Partials(NamedTuple):
    """The partial results of split-KV, (slots, heads, 512).

    `statistics` is (2, slots, heads): the row maxima and sums of `OnlineSoftmax.result`.
    """

    results: cute.Tensor
    statistics: cute.Tensor
