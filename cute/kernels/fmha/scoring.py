"""What happens to a tile of scores around the softmax: caps, biases, masks, sinks and dropout."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeGuard

import cute
from cute import tile
from cute.core import leaves
from cute.kernels.fmha import expressions
from cute.kernels.fmha.expressions import Expression, Index
from cute.kernels.fmha.masks import MMA_COLUMNS
from cute.kernels.fmha.online_softmax import LOG2_E, Scale
from cute.kernels.fmha.rows import MAX_LENGTH, AnyRows, Rows
from cute.kernels.fmha.sequences import PagedRows
from cute.tile import Tile

_MIXING_STEPS = ((16, 0x21F0AAAD), (15, 0x735A2D97))
_GOLDEN_RATIO = 0x9E3779B9
_RANDOM_BITS = 24
_MMA_ROWS = 16


class Pairs(NamedTuple):
    """The queries and keys of a tile of scores. If it `is_transposed`, its rows are the keys.

    With `prefetches`, a tile of a matrix is loaded through the loop's pipeline. With
    `splits_positions`, arithmetic on positions takes fewer registers. But they are then too long to
    be rematerialized, so a gather would have to move its indices between threads.
    """

    queries: AnyRows
    keys: Any
    is_transposed: bool = False
    prefetches: bool = False
    splits_positions: bool = False

    def value_of(self, which: Index) -> Any:
        """A scalar, or a tile that broadcasts to the scores."""
        if which is Index.BATCH:
            return cute.Int32(self.queries.span.number)
        if which is Index.KEY:
            found = self.keys.positions if self.is_transposed else self._of_columns(self.keys)
            return found.reshape((-1, 1) if self.is_transposed else (1, -1))
        if which is Index.HEAD:
            found = self.queries.heads
        else:
            found = self._of_columns(self.queries) if self.is_transposed else self.queries.positions
        if which is Index.QUERY and isinstance(self.keys, PagedRows):
            found += self.keys.span.end - self.queries.span.end
        if not isinstance(found, Tile):
            return cute.Int32(found)
        return found.reshape((1, -1) if self.is_transposed else (-1, 1))

    def _can_split(self, rows: Any, multiple: int) -> TypeGuard[Rows]:
        return self.splits_positions and isinstance(rows, Rows) and rows.size % multiple == 0

    def _of_columns(self, columns: Any) -> Any:
        if not self._can_split(columns, MMA_COLUMNS):
            return columns.positions
        bases, constants = _in_parts(columns, columns.size)
        return _opaque(bases) + constants

    def difference(self, a: Index, b: Index) -> Any:
        """``a - b``, which are a query's and a key's index in either order.

        In this form the compilers see that half of a thread's distances repeat the others.
        """
        rows, columns = (self.keys, self.queries) if self.is_transposed else self[:2]
        if not (self._can_split(rows, _MMA_ROWS) and self._can_split(columns, MMA_COLUMNS)):
            return self.value_of(a) - self.value_of(b)
        of_rows = (x.reshape(-1, 1) for x in _in_parts(rows, _MMA_ROWS))
        of_columns = (x.reshape(1, -1) for x in _in_parts(columns, columns.size))
        sides = (
            (of_columns, of_rows)
            if (a is Index.QUERY) == self.is_transposed
            else (of_rows, of_columns)
        )
        bases, constants = (x - y for x, y in zip(*sides, strict=True))
        return _opaque(bases) + constants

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


def _opaque(x: Tile) -> Any:
    """The same positions or distances, but LLVM cannot take them apart.

    It would move a part of each score's index out of the loop, where that takes a register.
    """
    return tile.minimum(x, 2 * MAX_LENGTH)


def _in_parts(rows: Rows, period: int) -> tuple[Any, Any]:
    """Two tiles that add up to the positions. The second has the multiples of 8 below `period`.

    In an MMA's layout those are constants, and only the first differs among threads.
    """
    shape = rows.size // period, period // MMA_COLUMNS, MMA_COLUMNS
    bases = rows.first + period * tile.iota(shape[0])[:, None, None] + tile.iota(MMA_COLUMNS)
    constants = MMA_COLUMNS * tile.iota(shape[1])[:, None]
    return bases.broadcast_to(shape), constants.broadcast_to(shape)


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
    def has_gather(self) -> bool:
        return any(expressions.has_gather(x) for x in (self.score_mod, self.mask_mod) if x)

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


def through_slope(x: Tile, slope: Any) -> Any:
    """The chain rule, for `x` that is 0 where a score is masked. The slope may be NaN there."""
    if isinstance(slope, Tile):
        return tile.where(x == 0, 0.0, x.to(cute.Float32) * slope)
    return x if slope is None else x.to(cute.Float32) * slope
