"""The gradients of attention. One kernel owns queries and another keys, so no sum needs atomics.

Both compute the weights again. With P for those, and dP for ``dout @ v.T``, the gradient of the
scores is ``P * (dP - mean)``, where a row's mean is that of dP under P, or ``sum(out * dout)``.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cute
from cute import tile
from cute.kernels.attending.bands import Walk
from cute.kernels.attending.config import Config, grid, place
from cute.kernels.attending.forward import Operands
from cute.kernels.attending.online import LOG2_E, exp2


class Statistics(NamedTuple):
    """Each query's log-sum-exp in base 2, and its mean: `table` is (batch, heads, 2, length).

    They are shifted to end on a multiple of `width`, as TMA starts only at aligned elements.
    """

    table: cute.Tensor
    width: int

    def write(self, batch: Any, head: Any, first: Any, length: Any, *columns: Any) -> None:
        shift = -length % self.width
        for which, each in enumerate(columns):
            tile.store(self.table, each.reshape(-1), (batch, head, which, first + shift))
            is_unused = (first == 0) & (tile.iota(self.width) < shift)
            tile.store(self.table, tile.zeros(self.width), (batch, head, which, 0), mask=is_unused)

    def read(self, batch: Any, head: Any, start: Any) -> list[Any]:
        """`start` is a multiple of `width` before the length."""
        at = (start + self.width - 1) // self.width * self.width
        return [tile.load(self.table, (batch, head, each, at), self.width) for each in (0, 1)]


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
    (out, lse), (dout, dlse) = results, gradients
    batch, head, first = own = place(config, q)
    band, source = visibility.band(batch, q, k), head // given.group
    walk = Walk(*band.reach(first, m), n)

    queries = tile.load(q, (*own, 0), (m, key_size))
    upstream = tile.load(dout, (*own, 0), (m, value_size))
    outputs = tile.load(out, (*own, 0), (m, value_size))
    mean = (outputs.to(cute.Float32) * upstream.to(cute.Float32)).sum(1, keepdims=True)
    if dlse is not None:
        mean -= tile.load(dlse, own, m)[:, None]
    logarithms = tile.load(lse, own, m)[:, None]
    is_blind = logarithms == -math.inf
    logarithms, mean = (tile.where(is_blind, 0.0, x) for x in (logarithms * LOG2_E, mean))
    statistics.write(*own, band.rows, logarithms, mean)

    sums = tile.zeros((m, key_size))
    for step in config.turns(walk.steps):
        at = (batch, source, start := walk.start(step), 0)
        keys = tile.load(k, at, (n, key_size))
        scores = tile.gemm(queries, keys.T)
        changes = tile.gemm(upstream, tile.load(v, at, (n, value_size)).T)
        scores = band.masked(scale.prepared(scores), first, start)
        weights = exp2(scores * scale.factor - logarithms)
        sums = tile.gemm((weights * (changes - mean)).to(keys.dtype), keys, sums)
    sums = sums if visibility.query_lengths is None else band.existing(sums, first)
    tile.store(dq, (sums * scale.value).to(dq.element_type), (*own, 0))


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
        for step in config.turns(walk.steps):
            at = (batch, head, start := walk.start(step), 0)
            queries = tile.load(q, at, (n, key_size))
            upstream = tile.load(dout, at, (n, value_size))
            logarithms, mean = statistics.read(batch, head, start)
            scores, changes = tile.gemm(keys, queries.T), tile.gemm(values, upstream.T)
            scores = band.masked(scale.prepared(scores), first, start)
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
    table: cute.Tensor,
    targets: tuple[cute.Tensor, cute.Tensor, cute.Tensor],
) -> None:
    (by_queries, by_keys), (dq, dk, dv) = configs, targets
    statistics = Statistics(table, by_keys.width)
    queries_kernel(by_queries, given, results, gradients, statistics, dq).launch(
        grid=grid(by_queries, given.q), block=by_queries.threads
    )
    keys_kernel(by_keys, given, gradients[0], statistics, dk, dv).launch(
        grid=grid(by_keys, given.k), block=by_keys.threads
    )
