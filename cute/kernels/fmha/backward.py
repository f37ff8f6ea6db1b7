"""The backward pass.

By default one kernel computes dQ and another dK and dV, so no sum needs atomics. That takes seven
GEMMs for each pair of tiles. If the order of a sum may vary, the dK/dV kernel also computes its
part of dQ, and adds that atomically, which takes five.

The kernels recompute the attention weights P. With dP = ``dout @ v.T``, the gradient of the scores
is ``P * (dP - delta)``, where a row's delta is ``sum(out * dout)``.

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
from cute.kernels.fmha.config import DQ_REGISTERS, Config
from cute.kernels.fmha.forward import LSE, ROW_MAX, ROW_SUM, Outputs
from cute.kernels.fmha.masks import TileRange
from cute.kernels.fmha.online_softmax import Exponent, Scale, exp2, reciprocal
from cute.kernels.fmha.operands import Operands, Tiling
from cute.kernels.fmha.rows import (
    AnyRows,
    GroupedRows,
    Rows,
    Span,
    check_reach,
    is_padding,
    without_padding,
)
from cute.kernels.fmha.scoring import Pairs, through_slope
from cute.tile import Tile

COLUMNS = _LSE2, _DELTA, _LARGE_MAX = range(3)
_DQ_COLUMNS = 64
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
    starts only at aligned elements. `has_large_max` is (sequences, heads). If dQ is summed
    atomically, `dq_sums` is (batch, heads, length, padded head_dim), and is shifted alike.
    """

    table: cute.Tensor
    has_large_max: cute.Tensor
    dq_sums: Any
    width: int

    def in_table(self, operands: Operands, span: Span) -> Span:
        shift = -(span.end if operands.counts_back else span.start) % self.width
        offset = operands.queries.tiled_row(span, shift, self.width)
        return span._replace(offset=offset, limit=None if span.limit is None else offset + span.end)

    def write(self, operands: Operands, rows: AnyRows, *columns: Any) -> None:
        """A sequence's first block also clears the part of a tile that lies outside it."""
        span = self.in_table(operands, rows.span)
        # A listed block may have tiles past the end. A packed sequence has the next one's there.
        count = self.width * (2 if span.limit is None else 1)
        end, places = span.offset + span.end, tile.iota(count)
        if operands.counts_back:
            first, is_unused = 0, places < span.offset
        else:
            first = (cute.ceil_div(end, self.width) - 1) * self.width
            is_unused = (first + places >= end) & (span.start < span.end)
        for which, each in enumerate(columns):
            rows._replace(span=span._replace(limit=end)).store_vector(self.table, which, each)
            if isinstance(rows, Rows):
                at, mask = (which, span.batch, rows.head, first), is_unused & (rows.first == 0)
                tile.store(self.table, tile.zeros(count), at, mask=mask)

    def read(self, operands: Operands, queries: AnyRows, column: int) -> Any:
        span = self.in_table(operands, queries.span)
        if isinstance(queries, GroupedRows):
            return queries._replace(span=span).load_vector(self.table, column)
        return tile.load(self.table, (column, *self.place_of(operands, queries)), self.width)

    def place_of(self, operands: Operands, queries: Rows) -> tuple[Any, Any, Any]:
        """The batch, head and row at which a tile of `width` queries starts."""
        row = self.in_table(operands, queries.span).offset + queries.first
        return queries.span.batch, queries.head, row // self.width * self.width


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


@cute.jit
def _write_statistics(
    operands: Operands,
    rows: AnyRows,
    outputs: Outputs,
    upstream: Outputs,
    grad_out: Tile,
    statistics: Statistics,
    dsinks: cute.Tensor | None,
) -> tuple[Tile, Tile, Tile]:
    """It also returns each row's maximum, sum and delta."""
    (out, saved), dlse, scale = outputs, upstream.saved, operands.scoring.softmax_scale
    products = rows.load(out, grad_out.shape[1]).to(cute.Float32) * grad_out.to(cute.Float32)
    delta = products.sum(1, keepdims=True)
    if dlse is not None:
        delta -= rows.load_vector(dlse, LSE)[:, None]
    row_maxes, row_sums = (rows.load_vector(saved, x)[:, None] for x in (ROW_MAX, ROW_SUM))
    large_maxes = _large(row_maxes, scale)
    lse2 = (row_maxes - large_maxes) * scale.factor + cute.log2(row_sums, fastmath=True)
    lse2, delta = (tile.where(row_sums == 0, 0.0, x) for x in (lse2, delta))
    statistics.write(operands, rows, lse2, delta, large_maxes)
    if dsinks is not None:
        weight = exp2((operands.scoring.sink_scores(rows) - large_maxes) * scale.factor - lse2)
        rows.store_vector(dsinks, 0, tile.where(row_sums == 0, 0.0, -weight * delta))
    return row_maxes, row_sums, delta


@cute.kernel
def statistics_kernel(
    tiling: Tiling,
    operands: Operands,
    outputs: Outputs,
    upstream: Outputs,
    statistics: Statistics,
    gradients: Gradients,
) -> None:
    """If dQ is summed atomically, this runs first, and clears the sums."""
    (m, _, (key_dim, value_dim), *_), (rows, _) = tiling.config, tiling.own()
    grad_out = rows.load(upstream.out, value_dim)
    _write_statistics(operands, rows, outputs, upstream, grad_out, statistics, gradients.sinks)
    shifted = rows._replace(span=statistics.in_table(operands, rows.span))
    shifted.store(statistics.dq_sums, tile.zeros((m, key_dim)))
    if rows.first == 0:
        _flag_large_maxes(statistics, outputs.saved, rows, operands.scoring.softmax_scale)


@cute.kernel
def rounding_kernel(
    tiling: Tiling, operands: Operands, statistics: Statistics, dq: cute.Tensor
) -> None:
    """If dQ is summed atomically, this runs last."""
    rows, _ = tiling.own()
    shifted = rows._replace(span=statistics.in_table(operands, rows.span))
    sums = shifted.load(statistics.dq_sums, tiling.config.head_dims[0])
    sums = without_padding(rows, sums) if operands.queries.has_padding else sums
    rows.store(dq, sums * operands.scoring.scale.value)


@cute.kernel
def queries_kernel(
    tiling: Tiling,
    operands: Operands,
    outputs: Outputs,
    upstream: Outputs,
    statistics: Statistics,
    gradients: Gradients,
    lists: Any,
) -> None:
    """Computes dQ, and the statistics for the dK/dV kernel."""
    (q, k, v, *_), (m, n, (key_dim, value_dim), *_) = operands, (config := tiling.config)
    scoring, (rows, _) = operands.scoring, tiling.own()
    scale, dropout = scoring.softmax_scale, scoring.dropout
    band_mask, kv_head = operands.mask_of_queries(rows.span), rows.head // operands.group
    if lists is None:
        tile_range = operands.tile_range(band_mask, rows, n)
    else:
        tile_range = lists.tile_range(operands, band_mask, rows, rows.head, n)

    def without_junk(x: Tile) -> Any:
        return without_padding(rows, x) if operands.queries.has_padding else x

    queries, grad_out = rows.load(q, key_dim), rows.load(upstream.out, value_dim)
    row_maxes, row_sums, delta = _write_statistics(
        operands, rows, outputs, upstream, grad_out, statistics, gradients.sinks
    )
    exponent = Exponent.of(row_maxes, scale)
    inverse = exponent.without_error(reciprocal(row_sums))
    scaled_delta = delta * inverse

    queries = tile.in_registers(queries) if config.holds_queries else queries
    acc = tile.zeros((m, key_dim))
    for step in config.pipelined(tile_range.steps):
        columns = Rows(band_mask.columns, kv_head, tile_range.start(step), n)
        pairs, keys = Pairs(rows, columns), columns.load(k, key_dim)
        scores, values = tile.gemm(queries, keys.T), columns.load(v, value_dim)
        scores, slope = scoring.modified(scores, pairs)
        scores = scoring.masked(scores, pairs, tile_range.is_partial(step))
        is_late = isinstance(slope, Tile)  # It takes the registers of dP.
        dscores: Any = None if is_late else tile.gemm(grad_out, values.T)
        weights = exponent.weights(band_mask.apply(scores, rows, columns))
        if gradients.bias is None:
            weights, slope = through_slope(weights, slope), None
        dscores = tile.gemm(grad_out, values.T) if is_late else dscores
        if dropout:
            dscores = tile.where(dropout.is_kept(pairs), dscores * dropout.factor, 0.0)
        dscores = weights * (dscores * inverse - scaled_delta)
        if gradients.bias is not None:
            rows.store(gradients.bias, without_junk(dscores), columns.first)
        acc = tile.gemm(through_slope(dscores, slope).to(keys.dtype), keys, acc)
    rows.store(gradients.q, without_junk(acc) * scoring.scale.value)
    if not config.grouping and rows.first == 0:
        _flag_large_maxes(statistics, outputs.saved, rows, scale)


def _dropped(x: Tile, factors: Tile | None) -> Any:
    return x if factors is None else x * factors


def _add_to_dq(dscores: Tile, keys: Tile, sums: Any, at: tuple[Any, ...]) -> None:
    """This needs every warpgroup's part of dS. In a role of its own, it makes none wait."""
    with tile.role("dq", registers=DQ_REGISTERS, stages=2):
        for first in range(0, keys.shape[1], _DQ_COLUMNS):
            part = tile.gemm(dscores.T, keys[:, first : first + _DQ_COLUMNS])
            tile.atomic_add(sums, part, (*at, first))


@cute.kernel
def keys_kernel(
    tiling: Tiling,
    operands: Operands,
    dout: cute.Tensor,
    statistics: Statistics,
    gradients: Gradients,
    lists: Any,
) -> None:
    """Computes dK and dV. Its rows are keys, so the weights are the left operand of both GEMMs."""
    (q, k, v, *_), (m, n, (key_dim, value_dim), *_) = operands, (config := tiling.config)
    scoring, grouping = operands.scoring, config.grouping
    scale, dropout = scoring.softmax_scale, scoring.dropout
    (rows, _), adds_dq = tiling.own(), config.adds_dq
    band_mask, first_head = operands.mask_of_keys(rows.span), rows.head * operands.group
    span = band_mask.columns
    anchor = span.end if operands.counts_back else span.start
    band = TileRange.anchored(*band_mask.column_range(rows), n, anchor)

    # Keys past the end affect only their own rows of dK and dV, but all of dQ.
    own = rows._replace(span=rows.span._replace(is_bounded=adds_dq and operands.keys.has_padding))
    keys, values = own.load(k, key_dim), own.load(v, value_dim)
    dk_acc, dv_acc = tile.zeros((m, key_dim)), tile.zeros((m, value_dim))
    for member in range(0, operands.group, n if grouping else 1):
        head = first_head + member
        has_large_max = bool(grouping) or statistics.has_large_max[span.number, head]
        tile_range = band if lists is None else lists.tile_range(operands, band_mask, rows, head, n)
        for step in config.pipelined(tile_range.steps):
            start = tile_range.start(step)
            columns: Any
            if grouping:
                columns = GroupedRows(span, first_head, start * grouping.rows + member, n, grouping)
            else:
                columns = Rows(span, head, start, n)
            pairs = Pairs(columns, rows, is_transposed=True)
            queries, grad_out = columns.load(q, key_dim), columns.load(dout, value_dim)
            lse2, delta = (statistics.read(operands, columns, x) for x in (_LSE2, _DELTA))
            scores, slope = scoring.modified(tile.gemm(keys, queries.T), pairs)
            scores = scoring.masked(scores, pairs, tile_range.is_partial(step))
            # dP starts after the weights if something else needs its registers until then.
            is_late = config.rounds_weights or config.overlap or isinstance(slope, Tile)
            dscores: Any = None if is_late else tile.gemm(values, grad_out.T)
            scores = band_mask.apply(scores, rows, columns, masks_rows=adds_dq)
            if has_large_max:
                scores -= statistics.read(operands, columns, _LARGE_MAX)
            weights, factors = exp2(scores * scale.factor - lse2), None
            if dropout:
                factors = tile.where(dropout.is_kept(pairs), dropout.factor, 0.0)
            weights = weights.to(keys.dtype) if config.rounds_weights else weights
            kept, weights = _dropped(weights, factors).to(keys.dtype), through_slope(weights, slope)
            dscores = tile.gemm(values, grad_out.T) if is_late else dscores
            if config.starts_dv_early:
                dv_acc = tile.gemm(kept, grad_out, dv_acc)
            dscores = (weights * (_dropped(dscores, factors) - delta)).to(keys.dtype)
            if not config.starts_dv_early:
                dv_acc = tile.gemm(kept, grad_out, dv_acc)
            if adds_dq:
                _add_to_dq(
                    dscores, keys, statistics.dq_sums, statistics.place_of(operands, columns)
                )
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
    scratch: tuple[cute.Tensor, cute.Tensor, cute.Tensor | None],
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
    by_queries, by_keys = operands.query_tiles(dq_config), operands.key_tiles(dkv_config)
    given = by_queries, operands, outputs, upstream, statistics, gradients
    adds_dq = statistics.dq_sums is not None
    if adds_dq and operands.keys.has_padding:
        check_reach(operands.k, operands.v)
    first = statistics_kernel(*given) if adds_dq else queries_kernel(*given, lists[0])
    first.launch(**by_queries.launch_options)
    keys_kernel(by_keys, operands, upstream.out, statistics, gradients, lists[1]).launch(
        **by_keys.launch_options
    )
    if adds_dq:
        rounding_kernel(by_queries, operands, statistics, gradients.q).launch(
            **by_queries.launch_options
        )
