"""The inputs that all attention kernels take, and which tile of them each block owns."""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute.kernels.fmha.config import Config, grid, tile_coordinates
from cute.kernels.fmha.masks import Mask, MaskOptions, TileRange
from cute.kernels.fmha.rows import AnyRows, GroupedRows, Rows, Span, check_reach
from cute.kernels.fmha.scoring import Scoring
from cute.kernels.fmha.sequences import Padded


class Operands(NamedTuple):
    """Each array is (batch, heads, length, head_dim).

    Neighbouring heads of `q` share one of `k` and `v`. If `v` is None, the values are the first
    columns of the keys. `queries` and `keys` say where the sequences lie, as in `sequences.py`.

    With `counts_back`, tiles are counted back from a sequence's end, which needs no bound on a
    load. Otherwise they are counted from its start.
    """

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor | None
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
        self.queries.prepare(self.q, query_rows)
        self.keys.prepare(self.k, key_rows)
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
        return Tiling(config, self.queries, self.q, splits, config.grouping)

    def key_tiles(self, config: Config) -> Tiling:
        return Tiling(config, self.keys, self.k, last_first=False)


class _Extents(NamedTuple):
    shape: tuple[Any, ...]


class Tiling(NamedTuple):
    """A block for each tile of rows of `x`, and for each of `splits`."""

    config: Config
    sequences: Any
    x: cute.Tensor
    splits: Any = 1
    grouping: Any = None
    last_first: bool = True

    @property
    def _extents(self) -> Any:
        batch, heads, length = self.sequences.tiled_shape(self.x, self.config.rows)
        if self.grouping:
            heads, length = heads // self.grouping.heads, length * self.grouping.rows
        return _Extents((self.splits * batch, heads, length, 1))

    @property
    def launch_options(self) -> dict[str, Any]:
        config = self.config
        return {
            "grid": grid(config, self._extents),
            "block": config.threads,
            "persistent": config.multiprocessors,
            "min_blocks_per_mp": config.resident,
        }

    def own(self) -> tuple[AnyRows, Any]:
        """This block's rows, and the number of its split."""
        size, split = self.config.rows, 0
        batch, head, row = tile_coordinates(self.config, self._extents, last_first=self.last_first)
        if not isinstance(self.splits, int):
            split, batch = divmod(batch, self.x.shape[0])
        span, row = self.sequences.locate(self.x, batch, row, size)
        if self.grouping:
            return GroupedRows(span, head * self.grouping.heads, row, size, self.grouping), split
        return Rows(span, head, row, size), split
