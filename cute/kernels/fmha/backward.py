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
from cute import tile
from cute.kernels.fmha.config import Config, grid, tile_coordinates
from cute.kernels.fmha.forward import LSE, ROW_MAX, ROW_SUM, Operands
from cute.kernels.fmha.masks import TileRange
from cute.kernels.fmha.online_softmax import Exponent, Scale, exp2, reciprocal
from cute.tile import Tile

COLUMNS = _LSE2, _DELTA, _LARGE_MAX = range(3)
_LARGE = 1024
"""Below this, rounding a log-sum-exp to float32 changes a weight by less than float16's precision.
"""
_SCAN_WIDTH = 1024


class Statistics(NamedTuple):
    """Each query's lse2, delta and large row maximum: `table` is (batch, heads, 3, length).

    They are shifted to end on a multiple of `width`, as TMA starts only at aligned elements.
    `has_large_max` is (batch, heads).
    """

    table: cute.Tensor
    has_large_max: cute.Tensor
    width: int

    def write(self, batch: Any, head: Any, first: Any, length: Any, *columns: Any) -> None:
        shift = -length % self.width
        for which, each in enumerate(columns):
            tile.store(self.table, each.reshape(-1), (batch, head, which, first + shift))
            is_unused = (first == 0) & (tile.iota(self.width) < shift)
            tile.store(self.table, tile.zeros(self.width), (batch, head, which, 0), mask=is_unused)

    def read(self, batch: Any, head: Any, start: Any, column: int) -> Any:
        """`start` is a multiple of `width` before the length."""
        at = (start + self.width - 1) // self.width * self.width
        return tile.load(self.table, (batch, head, column, at), self.width)


def _large(row_maxes: Tile, scale: Scale) -> Any:
    """The row maxima that are large, and 0 for the others."""
    return tile.where(abs(row_maxes) * scale.factor > _LARGE, row_maxes, 0.0)


@cute.jit
def _flag_large_maxes(
    statistics: Statistics, saved: cute.Tensor, batch: Any, head: Any, scale: Scale
) -> None:
    found = tile.zeros(_SCAN_WIDTH, cute.Int32)
    for start in range(0, saved.shape[3], _SCAN_WIDTH):
        row_maxes = tile.load(saved, (ROW_MAX, batch, head, start), _SCAN_WIDTH)
        found |= (_large(row_maxes, scale) != 0).to(cute.Int32)
    tile.store(statistics.has_large_max, found.max(), (batch, head))


@cute.kernel
def queries_kernel(
    config: Config,
    operands: Operands,
    results: tuple[cute.Tensor, cute.Tensor],
    gradients: tuple[cute.Tensor, cute.Tensor | None],
    statistics: Statistics,
    dq: cute.Tensor,
) -> None:
    (q, k, v, scale, masking), (m, n, (key_dim, value_dim), *_) = operands, config
    (out, saved), (dout, dlse) = results, gradients
    batch, head, first = origin = tile_coordinates(config, q)
    band_mask, kv_head = masking.mask_for(batch, q, k), head // operands.group
    tile_range = TileRange(*band_mask.column_range(first, m), n)

    queries = tile.load(q, (*origin, 0), (m, key_dim))
    grad_out = tile.load(dout, (*origin, 0), (m, value_dim))
    outputs = tile.load(out, (*origin, 0), (m, value_dim))
    delta = (outputs.to(cute.Float32) * grad_out.to(cute.Float32)).sum(1, keepdims=True)
    if dlse is not None:
        delta -= tile.load(dlse, (LSE, *origin), m)[:, None]
    row_maxes, row_sums = (
        tile.load(saved, (plane, *origin), m)[:, None] for plane in (ROW_MAX, ROW_SUM)
    )
    large_maxes = _large(row_maxes, scale)
    lse2 = (row_maxes - large_maxes) * scale.factor + cute.log2(row_sums, fastmath=True)
    lse2, delta = (tile.where(row_sums == 0, 0.0, x) for x in (lse2, delta))
    statistics.write(*origin, band_mask.rows, lse2, delta, large_maxes)
    exponent = Exponent.of(row_maxes, scale)
    inverse = exponent.without_error(reciprocal(row_sums))
    scaled_delta = delta * inverse

    acc = tile.zeros((m, key_dim))
    for step in config.pipelined(tile_range.steps):
        at = (batch, kv_head, start := tile_range.start(step), 0)
        keys = tile.load(k, at, (n, key_dim))
        scores = tile.gemm(queries, keys.T)
        dscores = tile.gemm(grad_out, tile.load(v, at, (n, value_dim)).T)
        scores = band_mask.apply(scale.prescale(scores), first, start)
        dscores = exponent.weights(scores) * (dscores * inverse - scaled_delta)
        acc = tile.gemm(dscores.to(keys.dtype), keys, acc)
    acc = acc if masking.query_lengths is None else band_mask.zero_padding_rows(acc, first)
    tile.store(dq, (acc * scale.value).to(dq.element_type), (*origin, 0))
    if first == 0:
        _flag_large_maxes(statistics, saved, batch, head, scale)


@cute.kernel
def keys_kernel(
    config: Config,
    operands: Operands,
    dout: cute.Tensor,
    statistics: Statistics,
    dk: cute.Tensor,
    dv: cute.Tensor,
) -> None:
    """Computes dK and dV. Its rows are keys, so the weights are the left operand of both GEMMs."""
    (q, k, v, scale, masking), (m, n, (key_dim, value_dim), *_) = operands, config
    batch, kv_head, first = origin = tile_coordinates(config, k, last_first=False)
    band_mask = masking.mask_for(batch, q, k).transposed()
    begin, end = band_mask.column_range(first, m)
    tile_range = TileRange(
        begin, tile.where(begin < end, end + (band_mask.columns - end) % n, end), n
    )

    keys, values = (
        tile.load(k, (*origin, 0), (m, key_dim)),
        tile.load(v, (*origin, 0), (m, value_dim)),
    )
    dk_acc, dv_acc = tile.zeros((m, key_dim)), tile.zeros((m, value_dim))
    for head in range(kv_head * operands.group, (kv_head + 1) * operands.group):
        has_large_max = statistics.has_large_max[batch, head]
        for step in config.pipelined(tile_range.steps):
            at = (batch, head, start := tile_range.start(step), 0)
            queries = tile.load(q, at, (n, key_dim))
            grad_out = tile.load(dout, at, (n, value_dim))
            lse2, delta = (statistics.read(batch, head, start, x) for x in (_LSE2, _DELTA))
            scores, dscores = tile.gemm(keys, queries.T), tile.gemm(values, grad_out.T)
            scores = band_mask.apply(scale.prescale(scores), first, start)
            if has_large_max:
                scores -= statistics.read(batch, head, start, _LARGE_MAX)
            weights = exp2(scores * scale.factor - lse2)
            dscores = (weights * (dscores - delta)).to(keys.dtype)
            dv_acc = tile.gemm(weights.to(keys.dtype), grad_out, dv_acc)
            dk_acc = tile.gemm(dscores, queries, dk_acc)
    for target, acc in ((dk, dk_acc * scale.value), (dv, dv_acc)):
        acc = acc if masking.key_lengths is None else band_mask.zero_padding_rows(acc, first)
        tile.store(target, acc.to(target.element_type), (*origin, 0))


def launch_backward(
    configs: tuple[Config, Config],
    operands: Operands,
    results: tuple[cute.Tensor, cute.Tensor],
    gradients: tuple[cute.Tensor, cute.Tensor | None],
    scratch: tuple[cute.Tensor, cute.Tensor],
    targets: tuple[cute.Tensor, cute.Tensor, cute.Tensor],
) -> None:
    (dq_config, dkv_config), (dq, dk, dv) = configs, targets
    statistics = Statistics(*scratch, dkv_config.width)
    queries_kernel(dq_config, operands, results, gradients, statistics, dq).launch(
        grid=grid(dq_config, operands.q), block=dq_config.threads
    )
    keys_kernel(dkv_config, operands, gradients[0], statistics, dk, dv).launch(
        grid=grid(dkv_config, operands.k), block=dkv_config.threads
    )
