"""The inputs that all attention kernels take, and which tile of them each block owns."""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute.kernels.fmha.config import Config
from cute.kernels.fmha.masks import Mask, MaskOptions, TileRange
from cute.kernels.fmha.rows import AnyRows, GroupedRows, Grouping, Rows, Span, check_reach
from cute.kernels.fmha.scheduling import Grid
from cute.kernels.fmha.scoring import Scoring
from cute.kernels.fmha.sequences import Packed, Padded, find_owners


class Operands(NamedTuple):
    """Each array is (batch, heads, length, head_dim).

    Neighbouring heads of `q` share one of `k` and `v`. If `v` is None, the values are the first
    columns of the keys. `queries` and `keys` say where the sequences lie, as in `sequences.py`.

    With `counts_back`, tiles are counted back from a sequence's end, which needs no bound on a
    load. Otherwise they are counted from its start.
    """

    q: cute.Tensor
    k: cute.Tensor
    v: Any
    queries: Any
    keys: Any
    masking: MaskOptions
    scoring: Scoring
    counts_back: bool

    @property
    def group(self) -> Any:
        return self.q.shape[1] // self.k.shape[1]

    def prepare(self, query_rows: int, key_rows: int, dout: cute.Tensor | None = None) -> None:
        """On the host, check the sequences and prepare them for tiles of so many rows."""
        if isinstance(self.queries, Packed):
            sides = (self.queries, self.keys), (self.q.shape[2], self.k.shape[2])
            find_owners(*zip(*sides, (query_rows, key_rows), strict=True))
        if self.keys.has_padding and isinstance(self.keys, Padded) and not self.counts_back:
            check_reach(self.k, self.v)
        if self.queries.has_padding and dout is not None and not self.counts_back:
            check_reach(self.q, dout)

    def _to_iterate(self, sequences: Any, number: Any, x: cute.Tensor) -> Span:
        span: Span = sequences.span(number, x)
        return span._replace(is_bounded=sequences.has_padding and not self.counts_back)

    def mask_of_queries(self, span: Span) -> Mask:
        """The mask of a block that owns queries of the sequence `span`."""
        return self.masking.mask_for(span, self._to_iterate(self.keys, span.number, self.k))

    def mask_of_keys(self, span: Span) -> Mask:
        """The mask of a block that owns keys, which are then its rows."""
        queries = self._to_iterate(self.queries, span.number, self.q)
        return self.masking.mask_for(queries, span).transposed()

    def tile_range(self, mask: Mask, rows: AnyRows, width: int) -> TileRange:
        """The tiles of columns that `rows` can see."""
        if self.counts_back:
            return TileRange(*mask.column_range(rows), width)
        return TileRange.anchored(*mask.column_range(rows), width, mask.columns.start)

    def query_tiles(self, config: Config, splits: Any = 1) -> Tiling:
        """On the host: a block for each tile of queries, and for each of `splits`."""
        return Tiling.of(config, self.queries, self.q, splits, config.grouping)

    def key_tiles(self, config: Config) -> Tiling:
        return Tiling.of(config, self.keys, self.k, 1, None)._replace(last_first=False)


class Tiling(NamedTuple):
    """The tiles of rows of `x`, as a kernel's blocks own them."""

    config: Config
    sequences: Any
    x: cute.Tensor
    grid: Grid
    is_split: bool
    grouping: Grouping | None
    last_first: bool = True

    @classmethod
    def of(
        cls, config: Config, sequences: Any, x: cute.Tensor, splits: Any, grouping: Grouping | None
    ) -> Tiling:
        batch, heads, length = sequences.tiled_shape(x, config.rows)
        if grouping:
            heads, length = heads // grouping.heads, length * grouping.rows
        tiles = cute.ceil_div(length, config.rows)
        grid = Grid.of(splits * batch, heads, tiles, config.multiprocessors)
        return cls(config, sequences, x, grid, not isinstance(splits, int), grouping)

    @property
    def launch_options(self) -> dict[str, Any]:
        return {
            "grid": self.grid.size,
            "block": self.config.threads,
            "persistent": self.config.multiprocessors,
            "min_blocks_per_mp": self.config.resident,
        }

    def own(self) -> tuple[AnyRows, Any]:
        """This block's rows, and the number of its split."""
        size, split = self.config.rows, 0
        batch, head, number = self.grid.own(
            last_first=self.last_first, sorts_tail=self.config.sorts_tail
        )
        if self.is_split:
            split, batch = divmod(batch, self.x.shape[0])
        span, row = self.sequences.locate(self.x, batch, number * size, size)
        if self.grouping:
            return GroupedRows(span, head * self.grouping.heads, row, size, self.grouping), split
        return Rows(span, head, row, size), split
