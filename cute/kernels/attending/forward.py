"""Flash attention: a block keeps a tile of queries, and walks through the keys that they see."""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import tile
from cute.kernels.attending.bands import RUN, Visibility, Walk
from cute.kernels.attending.config import Config, grid, place
from cute.kernels.attending.online import LOG2_E, OnlineSoftmax, Scale

PLANES = LSE, PEAK, TOTAL = range(3)
"""The first axis of the softmax's statistics, whose others are (batch, heads, length).

Users get the log-sum-exp. The backward pass reads the other two, as in `OnlineSoftmax.result`.
"""


class Operands(NamedTuple):
    """Each is (batch, heads, length, size). Neighbouring heads of `q` share one of `k` and `v`."""

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    scale: Scale
    visibility: Visibility

    @property
    def group(self) -> Any:
        return self.q.shape[1] // self.k.shape[1]


@cute.kernel
def forward_kernel(
    config: Config, given: Operands, out: cute.Tensor, saved: cute.Tensor | None, lists: Any
) -> None:
    (q, k, v, scale, visibility), (m, n, (key_size, value_size), *_) = given, config
    batch, head, first = place(config, q)
    band, source = visibility.band(batch, q, k), head // given.group
    walk = Walk(*band.reach(first, m), n) if lists is None else lists.walk(batch, head, first, n)

    queries = tile.load(q, (batch, head, first, 0), (m, key_size))
    softmax = OnlineSoftmax(m, value_size, scale, RUN)
    for step in config.turns(walk.steps):
        at = (batch, source, start := walk.start(step), 0)
        scores = scale.prepared(tile.gemm(queries, tile.load(k, at, (n, key_size)).T))
        softmax.add(band.masked(scores, first, start), tile.load(v, at, (n, value_size)))

    result, peak, total = softmax.result()
    if visibility.query_lengths is not None:
        result, total = band.existing(result, first), band.existing(total, first)
    if saved is not None:
        peak = tile.where(total == 0, 0.0, peak)
        lse = peak * (scale.factor * (1 / LOG2_E)) + cute.log(total, fastmath=True)
        for plane, each in ((LSE, lse), (PEAK, peak), (TOTAL, total)):
            tile.store(saved, each.reshape(m), (plane, batch, head, first))
    tile.store(out, result.to(out.element_type), (batch, head, first, 0))


def attend(
    config: Config,
    given: Operands,
    out: cute.Tensor,
    saved: cute.Tensor | None = None,
    lists: Any = None,
) -> None:
    """`lists` has the blocks of keys to visit, if not all."""
    forward_kernel(config, given, out, saved, lists).launch(
        grid=grid(config, given.q), block=config.threads, persistent=config.multiprocessors
    )
