"""The gradients of attention. One kernel owns queries and another keys, so no sum needs atomics.

Both compute the weights again. With P for those, and dP for ``dout @ v.T``, the gradient of the
scores is ``P * (dP - mean)``, where a row's mean is that of dP under P, or ``sum(out * dout)``.

The kernel for queries computes weights as the forward pass did, and divides ``dP - mean`` by their
sum. The kernel for keys needs P itself: ``2 ** (score * factor - logarithm)``, with the query's
log-sum-exp in base 2. If that is large, float32 holds it too coarsely. Such a query's peak is
subtracted from its scores first, and left out of its logarithm. Heads with no such query skip that.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import tile
from cute.kernels.attending.bands import Walk
from cute.kernels.attending.config import Config, grid, place
from cute.kernels.attending.forward import LSE, PEAK, TOTAL, Operands
from cute.kernels.attending.online import Exponent, Scale, exp2, reciprocal
from cute.tile import Tile

COLUMNS = _LOGARITHM, _MEAN, _LARGE_PEAK = range(3)
_LARGE = 1024
"""Below this, rounding a logarithm to float32 changes a weight by less than float16's precision."""
_SCANNED = 1024


class Statistics(NamedTuple):
    """Each query's logarithm, mean and large peak: `table` is (batch, heads, 3, length).

    They are shifted to end on a multiple of `width`, as TMA starts only at aligned elements.
    `has_large_peaks` is (batch, heads).
    """

    table: cute.Tensor
    has_large_peaks: cute.Tensor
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


def _large(peaks: Tile, scale: Scale) -> Any:
    """The peaks that are large, and 0 for the others."""
    return tile.where(abs(peaks) * scale.factor > _LARGE, peaks, 0.0)


@cute.jit
def _flag_large_peaks(
    statistics: Statistics, saved: cute.Tensor, batch: Any, head: Any, scale: Scale
) -> None:
    found = tile.zeros(_SCANNED, cute.Int32)
    for start in range(0, saved.shape[3], _SCANNED):
        peaks = tile.load(saved, (PEAK, batch, head, start), _SCANNED)
        found |= (_large(peaks, scale) != 0).to(cute.Int32)
    tile.store(statistics.has_large_peaks, found.max(), (batch, head))


@cute.kernel
def queries_kernel(
    config: Config,
    given: Operands,
    results: tuple[cute.Tensor, cute.Tensor],
    gradients: tuple[cute.Tensor, cute.Tensor | None],
    statistics: Statistics,
    dq: cute.Tensor,
) -> None:
    (q, k, v, scale, visibility), (m, n, (key_size, value_size), *_) = given, config
    (out, saved), (dout, dlse) = results, gradients
    batch, head, first = own = place(config, q)
    band, source = visibility.band(batch, q, k), head // given.group
    walk = Walk(*band.reach(first, m), n)

    queries = tile.load(q, (*own, 0), (m, key_size))
    upstream = tile.load(dout, (*own, 0), (m, value_size))
    outputs = tile.load(out, (*own, 0), (m, value_size))
    mean = (outputs.to(cute.Float32) * upstream.to(cute.Float32)).sum(1, keepdims=True)
    if dlse is not None:
        mean -= tile.load(dlse, (LSE, *own), m)[:, None]
    peaks, totals = (tile.load(saved, (plane, *own), m)[:, None] for plane in (PEAK, TOTAL))
    large_peaks = _large(peaks, scale)
    logarithms = (peaks - large_peaks) * scale.factor + cute.log2(totals, fastmath=True)
    logarithms, mean = (tile.where(totals == 0, 0.0, x) for x in (logarithms, mean))
    statistics.write(*own, band.rows, logarithms, mean, large_peaks)
    exponent = Exponent.of(peaks, scale)
    inverse = exponent.without_error(reciprocal(totals))
    scaled_mean = mean * inverse

    sums = tile.zeros((m, key_size))
    for step in config.turns(walk.steps):
        at = (batch, source, start := walk.start(step), 0)
        keys = tile.load(k, at, (n, key_size))
        scores = tile.gemm(queries, keys.T)
        changes = tile.gemm(upstream, tile.load(v, at, (n, value_size)).T)
        scores = band.masked(scale.prepared(scores), first, start)
        changes = exponent.weights(scores) * (changes * inverse - scaled_mean)
        sums = tile.gemm(changes.to(keys.dtype), keys, sums)
    sums = sums if visibility.query_lengths is None else band.existing(sums, first)
    tile.store(dq, (sums * scale.value).to(dq.element_type), (*own, 0))
    if first == 0:
        _flag_large_peaks(statistics, saved, batch, head, scale)


@cute.kernel
def keys_kernel(
    config: Config,
    given: Operands,
    dout: cute.Tensor,
    statistics: Statistics,
    dk: cute.Tensor,
    dv: cute.Tensor,
) -> None:
    """Its rows are keys, so that the weights are the left operand of both sums."""
    (q, k, v, scale, visibility), (m, n, (key_size, value_size), *_) = given, config
    batch, source, first = own = place(config, k, last_first=False)
    band = visibility.band(batch, q, k).transposed()
    begin, end = band.reach(first, m)
    walk = Walk(begin, tile.where(begin < end, end + (band.columns - end) % n, end), n)

    keys, values = tile.load(k, (*own, 0), (m, key_size)), tile.load(v, (*own, 0), (m, value_size))
    of_keys, of_values = tile.zeros((m, key_size)), tile.zeros((m, value_size))
    for head in range(source * given.group, (source + 1) * given.group):
        has_large_peaks = statistics.has_large_peaks[batch, head]
        for step in config.turns(walk.steps):
            at = (batch, head, start := walk.start(step), 0)
            queries = tile.load(q, at, (n, key_size))
            upstream = tile.load(dout, at, (n, value_size))
            logarithms, mean = (statistics.read(batch, head, start, x) for x in (_LOGARITHM, _MEAN))
            scores, changes = tile.gemm(keys, queries.T), tile.gemm(values, upstream.T)
            scores = band.masked(scale.prepared(scores), first, start)
            if has_large_peaks:
                scores -= statistics.read(batch, head, start, _LARGE_PEAK)
            weights = exp2(scores * scale.factor - logarithms)
            changes = (weights * (changes - mean)).to(keys.dtype)
            of_values = tile.gemm(weights.to(keys.dtype), upstream, of_values)
            of_keys = tile.gemm(changes, queries, of_keys)
    for target, sums in ((dk, of_keys * scale.value), (dv, of_values)):
        sums = sums if visibility.key_lengths is None else band.existing(sums, first)
        tile.store(target, sums.to(target.element_type), (*own, 0))


def differentiate(
    configs: tuple[Config, Config],
    given: Operands,
    results: tuple[cute.Tensor, cute.Tensor],
    gradients: tuple[cute.Tensor, cute.Tensor | None],
    scratch: tuple[cute.Tensor, cute.Tensor],
    targets: tuple[cute.Tensor, cute.Tensor, cute.Tensor],
) -> None:
    (by_queries, by_keys), (dq, dk, dv) = configs, targets
    statistics = Statistics(*scratch, by_keys.width)
    queries_kernel(by_queries, given, results, gradients, statistics, dq).launch(
        grid=grid(by_queries, given.q), block=by_queries.threads
    )
    keys_kernel(by_keys, given, gradients[0], statistics, dk, dv).launch(
        grid=grid(by_keys, given.k), block=by_keys.threads
    )
