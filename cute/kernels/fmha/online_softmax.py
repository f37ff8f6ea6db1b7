"""The online softmax, which every attention kernel updates with each tile of scores and values."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

import cute
from cute import tile
from cute.tile import Tile

LOG2_E = math.log2(math.e)
LOWEST = float(np.finfo(np.float32).min)
_EXPONENT_MASK = 0x7F800000
_LIMIT_BITS = (2 * 127 + 27) << 23
"""Less the exponent field of x, these are the bits of ``2**27 / 2**floor(log2(abs(x)))``."""


class Scale(NamedTuple):
    """The softmax scale.

    If it is positive, it is folded into the FMA that computes the exponent.
    """

    value: Any
    is_positive: bool

    def prescale(self, scores: Tile | cute.TensorSSA) -> Any:
        """Apply a scale that is not positive.

        Call this before the scores are masked or compared.
        """
        return scores if self.is_positive else scores * self.value

    @property
    def factor(self) -> Any:
        """The factor that turns prescaled scores into base-2 exponents."""
        return self.value * LOG2_E if self.is_positive else LOG2_E


def exp2(x: Any) -> Any:
    return cute.exp2(x, fastmath=True)


class Exponent(NamedTuple):
    """Computes a row's weights, ``2 ** ((score - row_max) * factor)``, with one FMA for each score.

    `row_max` is the row's greatest score, and `offset` is ``row_max * factor``, rounded. That
    rounding error multiplies all of the row's weights alike, so it cancels, provided that they stay
    within the range of float16. It is at most 8 while the offset is below 2**28.

    For a greater maximum, `factor` is lowered to the power of two that puts the offset between
    2**27 and 2**28, so that the product is exact. Neighbouring float32 scores are then so far apart
    that any but the maximum has a negligible weight with either factor.
    """

    row_max: Any
    factor: Any
    offset: Any

    @classmethod
    def of(cls, row_max: Any, scale: Scale) -> Exponent:
        """`row_max` is a scalar, or a tile with one for each row."""
        limit = _LIMIT_BITS - (row_max.bitcast(cute.Uint32) & _EXPONENT_MASK)
        bits = tile.minimum(cute.Float32(scale.factor).bitcast(cute.Uint32), limit)
        factor = bits.bitcast(cute.Float32)
        return cls(row_max, factor, row_max * factor)

    def exponents(self, scores: Any) -> Any:
        return scores * self.factor - self.offset

    def weights(self, scores: Any) -> Any:
        return exp2(self.exponents(scores))

    def correction(self, old_max: Any) -> Any:
        """The factor that rescales weights that were computed with an earlier maximum."""
        # Rounded as the earlier offset was. A plain product would be fused with the subtraction.
        old_offset = cute.fma(old_max, self.factor, -0.0)
        return exp2(old_offset - self.offset)

    def without_error(self, x: Any) -> Any:
        """`x`, divided by the maximum's weight, which is 1 but for the offset's rounding error."""
        return x * exp2(cute.fma(-self.row_max, self.factor, self.offset))


def reciprocal(row_sum: Any) -> Any:
    """The reciprocal of a sum of weights, or 0 if the row has none."""
    return tile.where(row_sum == 0, 0.0, 1 / row_sum)


def gemm(a: Tile, b: Tile, acc: Tile | None = None, *, is_transposed: bool = False) -> Tile:
    """``a @ b + acc``.

    A wgmma has 64 rows but as few as 8 columns, so transpose for few queries.
    """
    if is_transposed:
        return tile.gemm(b.T, a.T, None if acc is None else acc.T).T
    return tile.gemm(a, b, acc)


class OnlineSoftmax:
    """``softmax(scores) @ values`` for `rows` queries, a tile of keys at a time.

    Each row's weights are kept as `partial_sums` partial sums, by key index modulo that count. If
    it covers the threads that share a row, they communicate only at the end. The maximum stays
    finite while all scores are -inf.
    """

    def __init__(
        self,
        rows: int,
        head_dim: int,
        scale: Scale,
        partial_sums: int,
        *,
        is_transposed: bool = False,
    ) -> None:
        self._scale, self._is_transposed = scale, is_transposed
        self._row_max = tile.full((rows, 1), LOWEST)
        self._row_sums, self._acc = tile.zeros((rows, partial_sums)), tile.zeros((rows, head_dim))

    def exponents(self, scores: Tile) -> tuple[Tile, Tile]:
        """Update the maximum with `scores`, which have been through `Scale.prescale`.

        It returns the weights' exponents, and the factor that rescales the sums so far. Pass both
        to `accumulate` before the next call.
        """
        row_max = tile.maximum(self._row_max, scores.max(1, keepdims=True))
        exponent, old_max, self._row_max = Exponent.of(row_max, self._scale), self._row_max, row_max
        return exponent.exponents(scores), exponent.correction(old_max)

    def accumulate(
        self, exponents: Tile, rescale: Tile, values: Tile, is_kept: Tile | None = None
    ) -> Tile:
        """Add the weighted values, and return the rounded weights.

        A weight that is not `is_kept` counts in its row's sum, but not in the result.
        """
        (rows, partial_sums), weights = self._row_sums.shape, exp2(exponents)
        self._row_sums = self._row_sums * rescale + weights.reshape(rows, -1, partial_sums).sum(1)
        # This waits for the previous GEMM, whose operand registers the 16-bit weights can reuse.
        acc = self._acc * rescale
        weights = weights if is_kept is None else tile.where(is_kept, weights, 0.0)
        weights = weights.to(values.dtype)
        self._acc = gemm(weights, values, acc, is_transposed=self._is_transposed)
        return weights

    def row_sum(self) -> Tile:
        """The sum of each row's weights so far."""
        return self._row_sums.sum(1, keepdims=True)

    def result(self) -> tuple[Tile, Tile, Tile]:
        """The result, each row's greatest score, and its sum of weights relative to that score.

        The last two are kept separate, as a large maximum would absorb the sum in a float32
        log-sum-exp. A row that saw no key gives zeros, `LOWEST` and 0.
        """
        row_sum = self.row_sum()
        exact_sum = Exponent.of(self._row_max, self._scale).without_error(row_sum)
        return self._acc * reciprocal(row_sum), self._row_max, exact_sum


class Merger:
    """Combines results of `OnlineSoftmax` for separate ranges of keys, as in split-KV."""

    def __init__(self, rows: int, head_dim: int, scale: Scale) -> None:
        self._scale, self._row_max = scale, tile.full((rows, 1), LOWEST)
        self._row_sum, self._acc = tile.zeros((rows, 1)), tile.zeros((rows, head_dim))

    def add(self, results: Tile, row_maxes: Tile, row_sums: Tile) -> None:
        """Each has the ranges along a new first axis. A range whose sum is 0 does not count."""
        row_maxes, factor = tile.where(row_sums == 0, LOWEST, row_maxes), self._scale.factor
        row_max = tile.maximum(self._row_max, row_maxes.max(0))
        weights = row_sums * exp2((row_maxes - row_max) * factor)
        rescale = exp2((self._row_max - row_max) * factor)
        self._row_max, self._row_sum = row_max, self._row_sum * rescale + weights.sum(0)
        self._acc = self._acc * rescale + (weights * results.to(cute.Float32)).sum(0)

    def result(self) -> tuple[Tile, Tile, Tile]:
        """As `OnlineSoftmax.result`."""
        return self._acc * reciprocal(self._row_sum), self._row_max, self._row_sum


def with_sink(
    result: Tile, row_max: Tile, row_sum: Tile, sink: Any, scale: Scale
) -> tuple[Tile, Tile, Tile]:
    """`OnlineSoftmax.result` after one more key, whose score is `sink` and whose value is zero."""
    new_max = tile.maximum(row_max, sink)
    of_keys = row_sum * exp2((row_max - new_max) * scale.factor)
    total = of_keys + exp2((sink - new_max) * scale.factor)
    return result * (of_keys * reciprocal(total)), new_max, total
