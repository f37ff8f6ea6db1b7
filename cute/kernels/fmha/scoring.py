"""What happens to a tile of scores around the softmax: caps, biases, masks, sinks and dropout."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cute
from cute import tile
from cute.core import leaves
from cute.kernels.fmha import expressions
from cute.kernels.fmha.expressions import Expression, Index
from cute.kernels.fmha.online_softmax import LOG2_E, Scale
from cute.kernels.fmha.rows import AnyRows, Rows
from cute.kernels.fmha.sequences import PagedRows
from cute.tile import Tile

_MIXING_STEPS = ((16, 0x21F0AAAD), (15, 0x735A2D97))
_GOLDEN_RATIO = 0x9E3779B9
_RANDOM_BITS = 24


class Pairs(NamedTuple):
    """The queries and keys of a tile of scores. If it `is_transposed`, its rows are the keys.

    With `prefetches`, a tile of a matrix is loaded through the loop's pipeline.
    """

    queries: AnyRows
    keys: Any
    is_transposed: bool = False
    prefetches: bool = False

    def value_of(self, which: Index) -> Any:
        """A scalar, or a tile that broadcasts to the scores."""
        if which is Index.BATCH:
            return cute.Int32(self.queries.span.number)
        if which is Index.KEY:
            return self.keys.positions.reshape((-1, 1) if self.is_transposed else (1, -1))
        found = self.queries.heads if which is Index.HEAD else self.queries.positions
        if which is Index.QUERY and isinstance(self.keys, PagedRows):
            found += self.keys.span.end - self.queries.span.end
        if not isinstance(found, Tile):
            return cute.Int32(found)
        return found.reshape((1, -1) if self.is_transposed else (-1, 1))

    def load(self, array: cute.Tensor, indices: list[Any]) -> Any:
        """``array[indices]``, with 0 outside it. Each index is an `Index`, a scalar or a tile."""
        at = [self.value_of(x) if isinstance(x, Index) else x for x in indices]
        is_gathered = [isinstance(x, Tile) for x in at]
        if not any(is_gathered):
            return tile.load(array, at, ())
        is_matrix = len(at) > 1 and indices[-2] is Index.QUERY and indices[-1] is Index.KEY
        sides = self.queries, self.keys
        if is_matrix and all(isinstance(x, Rows) for x in sides) and not any(is_gathered[:-2]):
            starts, shape = [_aligned_start(x) for x in sides], [x.size for x in sides]
            found = tile.load(array, (*at[:-2], *starts), shape, prefetch=self.prefetches)
            return found.T if self.is_transposed else found
        at = [x if isinstance(x, Tile) else tile.full((1, 1), x) for x in at]
        return tile.load(array, at, prefetch=False)


def _aligned_start(rows: Any) -> Any:
    """A call that reads a matrix counts tiles from their sequence's start, which is mostly 0."""
    return rows.first // rows.size * rows.size if leaves.same(rows.span.start, 0) else rows.first


def _mixed(x: Any) -> Any:
    """An integer hash, in which each of the high bits depends on all the bits of `x`."""
    for shift, factor in _MIXING_STEPS:
        x = (x ^ (x >> shift)) * cute.Uint32(factor)
    return x


class Dropout(NamedTuple):
    """Whether a weight is kept depends only on the seed and on the weight's four indices.

    Philox gives each head a key. It costs too much for each weight, so those are hashed from it.
    """

    seed: cute.Tensor
    probability: Any

    @property
    def factor(self) -> Any:
        return 1 / (1 - self.probability)

    def is_kept(self, pairs: Pairs) -> Any:
        batch, head, query, key = (pairs.value_of(each) for each in Index)
        counter = (batch.to(cute.Int64) << 32) + head.to(cute.Int64)
        first, second, *_ = tile.philox(self.seed[0], counter)
        row = _mixed(query.to(cute.Uint32) ^ first) + second
        bits = _mixed(row + key.to(cute.Uint32) * cute.Uint32(_GOLDEN_RATIO))
        return bits >= cute.Uint32(self.probability * 2**_RANDOM_BITS) << (32 - _RANDOM_BITS)


class Scoring(NamedTuple):
    """Scores are scaled, capped, given to `score_mod`, biased and masked, in that order.

    The expressions read `arrays`. `value_scale` multiplies the result.
    """

    scale: Scale
    softcap: Any = None
    score_mod: Expression | None = None
    bias: Expression | None = None
    mask_mod: Expression | None = None
    arrays: tuple[cute.Tensor, ...] = ()
    sinks: cute.Tensor | None = None
    dropout: Dropout | None = None
    value_scale: Any = None

    @property
    def _has_expression(self) -> bool:
        return bool(self.score_mod or self.bias)

    @property
    def is_plain(self) -> bool:
        """Whether scores are only scaled."""
        return self.softcap is None and not (self._has_expression or self.mask_mod or self.dropout)

    @property
    def softmax_scale(self) -> Scale:
        """The scale that is left for the softmax to apply to the results of `modified`."""
        if self._has_expression:
            return Scale(1.0, True)
        return self.scale if self.softcap is None else Scale(self.softcap, True)

    def modified(self, products: Tile, pairs: Pairs) -> tuple[Any, Any]:
        """The scores for a tile of Q K^T, and their derivative by the scaled products.

        The derivative is None if it is 1.
        """
        slope = None
        if self.softcap is not None:
            scores = cute.tanh(products * (self.scale.value / self.softcap), fastmath=True)
            slope = 1 - scores * scores
            scores = scores * self.softcap if self._has_expression else scores
        elif self._has_expression:
            scores = products * self.scale.value
        else:
            scores = self.scale.prescale(products)
        if self.score_mod:
            scores, slope = expressions.evaluate(self.score_mod, pairs, self.arrays, scores, slope)
        if self.bias:
            scores = scores + expressions.evaluate(self.bias, pairs, self.arrays)[0]
        return scores, slope

    def is_visible(self, pairs: Pairs) -> Any:
        assert self.mask_mod
        return expressions.as_condition(expressions.evaluate(self.mask_mod, pairs, self.arrays)[0])

    @cute.jit
    def masked(self, scores: Tile, pairs: Pairs, is_partial: Any) -> Tile:
        if self.mask_mod and is_partial:
            scores = tile.where(self.is_visible(pairs), scores, -math.inf)
        return scores

    def sink_scores(self, rows: AnyRows) -> Any:
        """Each row's sink, in the units of the results of `modified`."""
        assert self.sinks is not None
        sinks = Pairs(rows, None).load(self.sinks, [Index.HEAD]).to(cute.Float32)
        return sinks * (LOG2_E / self.softmax_scale.factor)


def through_slope(dscores: Tile, slope: Any) -> Any:
    """The chain rule. Where a score is masked, its derivative may be anything, even NaN."""
    if isinstance(slope, Tile):
        return tile.where(dscores == 0, 0.0, dscores * slope)
    return dscores if slope is None else dscores * slope
