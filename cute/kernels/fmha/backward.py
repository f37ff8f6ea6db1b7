"""The backward pass. One kernel computes dQ and another dK and dV, so no sum needs atomics.

Both recompute the attention weights P. With dP = ``dout @ v.T``, the gradient of the scores is ``P
* (dP - delta)``, where a row's delta is ``sum(out * dout)``.

The dQ kernel computes unnormalized weights as the forward pass did, and divides ``dP - delta`` by
their sum. The dK/dV kernel needs P itself: ``2 ** (score * factor - lse2)``, with the query's
log-sum-exp in base 2. If that is large, float32 holds it too coarsely. For such a query, the row
maximum is subtracted from the scores first, and left out of lse2. Heads with no such query skip
that.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import arch, tile
from cute.kernels.fmha.config import Config
from cute.kernels.fmha.forward import LSE, ROW_MAX, ROW_SUM, Outputs
from cute.kernels.fmha.masks import TileRange
from cute.kernels.fmha.online_softmax import Exponent, Scale, exp2, reciprocal
from cute.kernels.fmha.operands import Operands
from cute.kernels.fmha.rows import AnyRows, GroupedRows, Rows, Span, is_padding, without_padding
from cute.kernels.fmha.scoring import Pairs, through_slope
from cute.tile import Tile

COLUMNS = _LSE2, _DELTA, _LARGE_MAX = range(3)
_LARGE = 1024
"""Below this, rounding a log-sum-exp to float32 changes a weight by less than float16's precision.
"""
_SCAN_WIDTH, _CLEARED, _CLEARING_THREADS = 1024, 4096, 256


class Gradients(NamedTuple):
    """The gradients of the inputs.

    `bias` has an element for each score, and `sinks` is (1, batch, heads, length). The caller sums
    them over the axes along which those were broadcast.
    """

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    bias: cute.Tensor | None = None
    sinks: cute.Tensor | None = None


class Statistics(NamedTuple):
    """Each query's lse2, delta and large row maximum: `table` is (3, batch, heads, length).

    A sequence is shifted so that its tiles of `width` queries start on multiples of that, as TMA
    starts only at aligned elements. `has_large_max` is (sequences, heads).
    """

    table: cute.Tensor
    has_large_max: cute.Tensor
    width: int

    def _in_table(self, operands: Operands, span: Span) -> Span:
        shift = -(span.end if operands.counts_back else span.start) % self.width
        offset = operands.queries.tiled_row(span, shift, self.width)
        return span._replace(offset=offset, limit=None if span.limit is None else offset + span.end)

    def write(self, operands: Operands, rows: AnyRows, *columns: Any) -> None:
        span = self._in_table(operands, rows.span)
        for which, each in enumerate(columns):
            rows._replace(span=span).store_vector(self.table, which, each)
            if operands.counts_back:
                is_unused = (rows.first == 0) & (tile.iota(self.width) < span.offset)
                at = which, span.batch, rows.head, 0
                tile.store(self.table, tile.zeros(self.width), at, mask=is_unused)

    def read(self, operands: Operands, queries: AnyRows, column: int) -> Any:
        span = self._in_table(operands, queries.span)
        if isinstance(queries, GroupedRows):
            return queries._replace(span=span).load_vector(self.table, column)
        at = (span.offset + queries.first) // self.width * self.width
        found = tile.load(self.table, (column, span.batch, queries.head, at), self.width)
        return found if operands.counts_back else tile.where(is_padding(queries), 0.0, found)


def _large(row_maxes: Tile, scale: Scale) -> Any:
    """The row maxima that are large, and 0 for the others."""
    return tile.where(abs(row_maxes) * scale.factor > _LARGE, row_maxes, 0.0)


@cute.jit
def _flag_large_maxes(statistics: Statistics, saved: cute.Tensor, rows: Rows, scale: Scale) -> None:
    found = tile.zeros(_SCAN_WIDTH, cute.Int32)
    for start in range(0, rows.span.end, _SCAN_WIDTH):
        part = rows._replace(first=start, size=_SCAN_WIDTH)
        is_large = _large(part.load_vector(saved, ROW_MAX), scale) != 0
        found |= (is_large & ~is_padding(part)).to(cute.Int32)
    tile.store(statistics.has_large_max, found.max(), (rows.span.number, rows.head))


@cute.kernel
def queries_kernel(
    config: Config,
    operands: Operands,
    outputs: Outputs,
    upstream: Outputs,
    statistics: Statistics,
    gradients: Gradients,
    lists: Any,
) -> None:
    (q, k, v, *_), (m, n, (key_dim, value_dim), *_) = operands, config
    (out, saved), (dout, dlse), scoring = outputs, upstream, operands.scoring
    scale, dropout = scoring.softmax_scale, scoring.dropout
    rows, _ = operands.query_tiles(config).own()
    band_mask, kv_head = operands.mask_of_queries(rows.span), rows.head // operands.group
    if lists is None:
        tile_range = operands.tile_range(band_mask, rows, n)
    else:
        tile_range = lists.tile_range(operands, band_mask, rows, rows.head, n)

    def without_junk(x: Tile) -> Any:
        return without_padding(rows, x) if operands.queries.has_padding else x

    queries, grad_out = rows.load(q, key_dim), rows.load(dout, value_dim)
    products = rows.load(out, value_dim).to(cute.Float32) * grad_out.to(cute.Float32)
    delta = products.sum(1, keepdims=True)
    if dlse is not None:
        delta -= rows.load_vector(dlse, LSE)[:, None]
    row_maxes, row_sums = (rows.load_vector(saved, x)[:, None] for x in (ROW_MAX, ROW_SUM))
    large_maxes = _large(row_maxes, scale)
    lse2 = (row_maxes - large_maxes) * scale.factor + cute.log2(row_sums, fastmath=True)
    lse2, delta = (tile.where(row_sums == 0, 0.0, x) for x in (lse2, delta))
    statistics.write(operands, rows, lse2, delta, large_maxes)
    if gradients.sinks is not None:
        weight = exp2((scoring.sink_scores(rows) - large_maxes) * scale.factor - lse2)
        rows.store_vector(gradients.sinks, 0, tile.where(row_sums == 0, 0.0, -weight * delta))
    exponent = Exponent.of(row_maxes, scale)
    inverse = exponent.without_error(reciprocal(row_sums))
    scaled_delta = delta * inverse

    acc = tile.zeros((m, key_dim))
    for step in config.pipelined(tile_range.steps):
        columns = Rows(band_mask.columns, kv_head, tile_range.start(step), n)
        pairs, keys = Pairs(rows, columns), columns.load(k, key_dim)
        scores = tile.gemm(queries, keys.T)
        dscores = tile.gemm(grad_out, columns.load(v, value_dim).T)
        scores, slope = scoring.modified(scores, pairs)
        scores = scoring.masked(scores, pairs, tile_range.is_partial(step))
        scores = band_mask.apply(scores, rows, columns)
        if dropout:
            dscores = tile.where(dropout.is_kept(pairs), dscores * dropout.factor, 0.0)
        dscores = exponent.weights(scores) * (dscores * inverse - scaled_delta)
        if gradients.bias is not None:
            rows.store(gradients.bias, without_junk(dscores), columns.first)
        acc = tile.gemm(through_slope(dscores, slope).to(keys.dtype), keys, acc)
    rows.store(gradients.q, without_junk(acc) * scoring.scale.value)
    if not config.grouping and rows.first == 0:
        _flag_large_maxes(statistics, saved, rows, scale)


@cute.kernel
def keys_kernel(
    config: Config,
    operands: Operands,
    dout: cute.Tensor,
    statistics: Statistics,
    gradients: Gradients,
    lists: Any,
) -> None:
    """Computes dK and dV. Its rows are keys, so the weights are the left operand of both GEMMs."""
    (q, k, v, *_), (m, n, (key_dim, value_dim), *_) = operands, config
    scoring, grouping = operands.scoring, config.grouping
    scale, dropout = scoring.softmax_scale, scoring.dropout
    rows, _ = operands.key_tiles(config).own()
    band_mask, first_head = operands.mask_of_keys(rows.span), rows.head * operands.group
    span = band_mask.columns
    anchor = span.end if operands.counts_back else span.start
    band = TileRange.anchored(*band_mask.column_range(rows), n, anchor)

    keys, values = rows.load(k, key_dim), rows.load(v, value_dim)
    dk_acc, dv_acc = tile.zeros((m, key_dim)), tile.zeros((m, value_dim))
    for member in range(0, operands.group, n if grouping else 1):
        head = first_head + member
        has_large_max = bool(grouping) or statistics.has_large_max[span.number, head]
        tile_range = band if lists is None else lists.tile_range(operands, band_mask, rows, head, n)
        for step in config.pipelined(tile_range.steps):
            start = tile_range.start(step)
            if grouping:
                columns = GroupedRows(span, first_head, start * grouping.rows + member, n, grouping)
            else:
                columns = Rows(span, head, start, n)
            pairs = Pairs(columns, rows, is_transposed=True)
            queries, grad_out = columns.load(q, key_dim), columns.load(dout, value_dim)
            lse2, delta = (statistics.read(operands, columns, x) for x in (_LSE2, _DELTA))
            scores, dscores = tile.gemm(keys, queries.T), tile.gemm(values, grad_out.T)
            scores, slope = scoring.modified(scores, pairs)
            scores = scoring.masked(scores, pairs, tile_range.is_partial(step))
            scores = band_mask.apply(scores, rows, columns)
            if has_large_max:
                scores -= statistics.read(operands, columns, _LARGE_MAX)
            kept = weights = exp2(scores * scale.factor - lse2)
            if dropout:
                factors = tile.where(dropout.is_kept(pairs), dropout.factor, 0.0)
                kept, dscores = weights * factors, dscores * factors
            dscores = through_slope(weights * (dscores - delta), slope).to(keys.dtype)
            dv_acc = tile.gemm(kept.to(keys.dtype), grad_out, dv_acc)
            dk_acc = tile.gemm(dscores, queries, dk_acc)
    for target, acc in ((gradients.k, dk_acc * scoring.scale.value), (gradients.v, dv_acc)):
        rows.store(target, without_padding(rows, acc) if operands.keys.has_padding else acc)


@cute.kernel
def clear_kernel(x: cute.Tensor) -> None:
    first = cute.Int64(arch.block_idx()[0]) * _CLEARED
    tile.store(x, tile.zeros(_CLEARED, x.element_type), first)


def launch_backward(
    configs: tuple[Config, Config],
    operands: Operands,
    outputs: Outputs,
    upstream: Outputs,
    scratch: tuple[cute.Tensor, cute.Tensor],
    gradients: Gradients,
    lists: tuple[Any, Any],
) -> None:
    """`upstream` has the gradients of `outputs`. `configs` and `lists` have one for each kernel."""
    dq_config, dkv_config = configs
    statistics = Statistics(*scratch, dkv_config.width)
    operands.prepare(dq_config.rows, dkv_config.rows, upstream.out)
    for each in filter(None, lists):
        each.prepare(operands)
    if gradients.bias is not None:  # The tiles that are masked are never visited.
        count = cute.size(gradients.bias)
        flat = cute.make_tensor(gradients.bias.iterator, cute.make_layout(count))
        clear_kernel(flat).launch(grid=cute.ceil_div(count, _CLEARED), block=_CLEARING_THREADS)
    queries_kernel(dq_config, operands, outputs, upstream, statistics, gradients, lists[0]).launch(
        **operands.query_tiles(dq_config).launch_options
    )
    keys_kernel(dkv_config, operands, upstream.out, statistics, gradients, lists[1]).launch(
        **operands.key_tiles(dkv_config).launch_options
    )
