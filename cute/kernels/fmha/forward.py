"""Flash attention: a block keeps a tile of queries, and iterates over their visible keys."""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import tile
from cute.kernels.fmha.config import Config, grid, tile_coordinates
from cute.kernels.fmha.masks import MMA_COLUMNS, MaskOptions, TileRange
from cute.kernels.fmha.online_softmax import LOG2_E, OnlineSoftmax, Scale

PLANES = LSE, ROW_MAX, ROW_SUM = range(3)
"""The first axis of the softmax's statistics, whose others are (batch, heads, length).

Users get the log-sum-exp. The backward pass reads the other two, as in `OnlineSoftmax.result`.
"""


class Operands(NamedTuple):
    """Each is (batch, heads, length, head_dim).

    Neighbouring heads of `q` share one of `k` and `v`.
    """

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    scale: Scale
    masking: MaskOptions

    @property
    def group(self) -> Any:
        return self.q.shape[1] // self.k.shape[1]


@cute.kernel
def forward_kernel(
    config: Config, operands: Operands, out: cute.Tensor, saved: cute.Tensor | None, lists: Any
) -> None:
    (q, k, v, scale, masking), (m, n, (key_dim, value_dim), *_) = operands, config
    batch, head, first = tile_coordinates(config, q)
    band_mask, kv_head = masking.mask_for(batch, q, k), head // operands.group
    tile_range = (
        TileRange(*band_mask.column_range(first, m), n)
        if lists is None
        else lists.tile_range(batch, head, first, n)
    )

    queries = tile.load(q, (batch, head, first, 0), (m, key_dim))
    softmax = OnlineSoftmax(m, value_dim, scale, MMA_COLUMNS)
    for step in config.pipelined(tile_range.steps):
        at = (batch, kv_head, start := tile_range.start(step), 0)
        scores = scale.prescale(tile.gemm(queries, tile.load(k, at, (n, key_dim)).T))
        softmax.add(band_mask.apply(scores, first, start), tile.load(v, at, (n, value_dim)))

    result, row_max, row_sum = softmax.result()
    if masking.query_lengths is not None:
        result, row_sum = (
            band_mask.zero_padding_rows(result, first),
            band_mask.zero_padding_rows(row_sum, first),
        )
    if saved is not None:
        row_max = tile.where(row_sum == 0, 0.0, row_max)
        lse = row_max * (scale.factor * (1 / LOG2_E)) + cute.log(row_sum, fastmath=True)
        for plane, each in ((LSE, lse), (ROW_MAX, row_max), (ROW_SUM, row_sum)):
            tile.store(saved, each.reshape(m), (plane, batch, head, first))
    tile.store(out, result.to(out.element_type), (batch, head, first, 0))


def launch_forward(
    config: Config,
    operands: Operands,
    out: cute.Tensor,
    saved: cute.Tensor | None = None,
    lists: Any = None,
) -> None:
    """For block-sparse attention, `lists` has the blocks of keys to visit."""
    forward_kernel(config, operands, out, saved, lists).launch(
        grid=grid(config, operands.q), block=config.threads, persistent=config.multiprocessors
    )
