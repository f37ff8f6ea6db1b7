"""Flash attention: a block keeps a tile of queries, and iterates over their visible keys.

With split-KV, several blocks share a tile of queries, and a second kernel merges their results.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import arch, tile
from cute.kernels.fmha.config import Config
from cute.kernels.fmha.masks import MMA_COLUMNS, TileRange
from cute.kernels.fmha.online_softmax import LOG2_E, Merger, OnlineSoftmax, gemm, with_sink
from cute.kernels.fmha.operands import Operands, Tiling
from cute.kernels.fmha.rows import AnyRows, Rows, without_padding
from cute.kernels.fmha.scoring import Pairs
from cute.kernels.pdl import has_pdl, launch_dependents, wait_for_previous_kernel
from cute.tile import Tile

PLANES = LSE, ROW_MAX, ROW_SUM = range(3)
"""The first axis of the softmax's statistics, whose others are (batch, heads, length).

Users get the log-sum-exp. The backward pass reads the other two, as in `OnlineSoftmax.result`.
"""
STATISTICS_COLUMNS = 4
"""A row of a partial result ends with its maximum and its sum, padded to a vector."""
_MERGED_SPLITS, _MERGING_THREADS = 32, 128


class Outputs(NamedTuple):
    out: cute.Tensor
    saved: Any

    def by_planes(self) -> Outputs:
        """For `write`: with an array for each plane, as stores to one array need barriers."""
        if self.saved is None:
            return self
        planes = (self.saved[plane, None, None, None] for plane in PLANES)
        one = cute.make_layout(1)
        views = [cute.make_tensor(x.iterator, cute.prepend(x.layout, one)) for x in planes]
        return self._replace(saved=views)

    def write(self, operands: Operands, rows: AnyRows, *softmax: Tile) -> None:
        """`softmax` is as `OnlineSoftmax.result` gives it."""
        (result, row_max, row_sum), scoring = softmax, operands.scoring
        scale = scoring.softmax_scale
        if scoring.sinks is not None:
            sink = scoring.sink_scores(rows)
            result, row_max, row_sum = with_sink(result, row_max, row_sum, sink, scale)
        for factor in (scoring.value_scale, scoring.dropout and scoring.dropout.factor):
            result = result if factor is None else result * factor
        if operands.queries.has_padding:
            row_sum = without_padding(rows, row_sum)
            # Among packed sequences, only the padding that saw no key is stored.
            result = without_padding(rows, result) if rows.span.limit is None else result
        if self.saved is not None:
            row_max = tile.where(row_sum == 0, 0.0, row_max)
            lse = row_max * (scale.factor * (1 / LOG2_E)) + cute.log(row_sum, fastmath=True)
            for plane, each in ((LSE, lse), (ROW_MAX, row_max), (ROW_SUM, row_sum)):
                rows.store_vector(self.saved[plane], 0, each)
        rows.store(self.out, result)


class Splits(NamedTuple):
    """A tile's keys are cut into at most `most` equal parts, of `least_steps` steps or more.

    `partials` is (splits, batch, heads, queries, padded head_dim + `STATISTICS_COLUMNS`).
    """

    partials: cute.Tensor
    most: Any
    least_steps: Any

    def needed(self, keys: Any, width: int) -> Any:
        """How many splits can have work if no sequence has more than `keys` keys."""
        count = cute.ceil_div(keys, self.least_steps * width)
        return cute.Int32(tile.minimum(tile.maximum(count, 1), self.partials.shape[0]))

    def part(self, whole: TileRange, split: Any) -> TileRange:
        steps = tile.maximum(cute.ceil_div(whole.steps, self.most), self.least_steps)
        return whole.part(split, steps)

    @cute.jit
    def write(self, rows: AnyRows, split: Any, steps: Any, result: Tile, *statistics: Tile) -> None:
        own = self.partials[split, None, None, None, None]
        for column, each in enumerate(statistics, start=result.shape[1]):
            rows.store(own, each, column)
        if steps > 0:
            rows.store(own, result)


@cute.kernel
def forward_kernel(
    tiling: Tiling, operands: Operands, outputs: Outputs | Splits, lists: Any
) -> None:
    (q, k, v, *_), (m, n, (key_dim, value_dim), *_) = operands, (config := tiling.config)
    scoring, is_transposed = operands.scoring, config.is_transposed
    rows, split = tiling.own()
    band_mask, kv_head = operands.mask_of_queries(rows.span), rows.head // operands.group
    if lists is None:
        tile_range = operands.tile_range(band_mask, rows, n)
    else:
        tile_range = lists.tile_range(operands, band_mask, rows, rows.head, n)
    if isinstance(outputs, Splits):
        launch_dependents()
        tile_range = outputs.part(tile_range, split)

    queries = rows.load(q, key_dim)
    half = cute.BFloat16 if queries.dtype.width == 8 else queries.dtype
    partial_sums = config.partial_sums or (MMA_COLUMNS if config.threads <= 2 * m else n)
    softmax = OnlineSoftmax(
        m, value_dim, scoring.softmax_scale, partial_sums, is_transposed=is_transposed
    )

    def columns_of(step: Any) -> Any:
        return operands.keys.columns(band_mask, kv_head, tile_range.start(step), n)

    def multiply(keys: Tile) -> Tile:
        return gemm(queries, keys.to(queries.dtype).T, is_transposed=is_transposed)

    def exponents(products: Tile, columns: Any, step: Any) -> tuple[Tile, Tile]:
        scores = scoring.modified(
            products, Pairs(rows, columns, prefetches=config.has_bias_stages)
        )[0]
        scores = scoring.masked(scores, Pairs(rows, columns), tile_range.is_partial(step))
        return softmax.exponents(band_mask.apply(scores, rows, columns))

    def accumulate(pending: tuple[Tile, Tile], columns: Any, keys: Any = None) -> None:
        values = keys[:, :value_dim] if v is None else columns.load(v, value_dim)
        is_kept = scoring.dropout and scoring.dropout.is_kept(Pairs(rows, columns))
        softmax.accumulate(*pending, values.to(half), is_kept)

    if not config.looks_ahead:
        for step in config.pipelined(tile_range.steps):
            keys = (columns := columns_of(step)).load(k, key_dim)
            accumulate(exponents(multiply(keys), columns, step), columns, keys)
    elif tile_range.steps > 0:
        pending = exponents(multiply(columns_of(0).load(k, key_dim)), columns_of(0), 0)
        for step in config.pipelined(1, tile_range.steps):
            products = multiply(columns_of(step).load(k, key_dim))
            accumulate(pending, columns_of(step - 1))
            pending = exponents(products, columns_of(step), step)
        accumulate(pending, columns_of(tile_range.steps - 1))

    if lists is None:
        end = tile.minimum(tile_range.end, band_mask.columns.end)
        operands.keys.check(band_mask.columns, k, tile_range.begin, end)
    if isinstance(outputs, Splits):
        outputs.write(rows, split, tile_range.steps, *softmax.result())
    else:
        outputs.write(operands, rows, *softmax.result())


@cute.kernel
def merge_kernel(
    value_dim: int, operands: Operands, partials: cute.Tensor, count: Any, outputs: Outputs
) -> None:
    """A block merges the `count` partial results of one query in one head, in a fixed order."""
    query, head, batch = cute.idx2crd(arch.block_idx()[0], operands.q.shape[2::-1])
    merger = Merger(1, value_dim, operands.scoring.softmax_scale)
    wait_for_previous_kernel()
    for first in range(0, count, _MERGED_SPLITS):
        at, end = (first, batch, head, query), (count, None, None, None, None)
        shape = _MERGED_SPLITS, None, None, 1
        row_maxes, row_sums = (
            tile.load(partials, (*at, value_dim + column), (*shape, 1), end=end)
            for column in (0, 1)
        )
        # A split with no keys leaves its result unwritten. With lengths, there may be many.
        mask = row_sums != 0 if operands.keys.has_padding else None
        results = tile.load(partials, (*at, 0), (*shape, value_dim), end=end, mask=mask)
        merger.add(tile.where(row_sums == 0, 0.0, results), row_maxes, row_sums)
    rows = Rows(operands.queries.span(batch, operands.q), head, cute.Int32(query), 1)
    outputs.write(operands, rows, *merger.result())


def launch_forward(
    config: Config, operands: Operands, outputs: Outputs, lists: Any, splits: Splits | None
) -> None:
    """If there are `lists`, they have the tiles of keys to visit."""
    operands.prepare(config.rows, config.width)
    if lists is not None:
        lists.prepare(operands)
    count = splits.needed(operands.keys.capacity(operands.k), config.width) if splits else 1
    tiling, outputs = operands.query_tiles(config, count), outputs.by_planes()
    forward_kernel(tiling, operands, splits or outputs, lists).launch(**tiling.launch_options)
    if splits:
        merge_kernel(config.head_dims[1], operands, splits.partials, count, outputs).launch(
            grid=cute.size(operands.q.shape[:3]), block=_MERGING_THREADS, use_pdl=has_pdl()
        )
