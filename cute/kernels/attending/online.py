"""The step that every attention kernel repeats: one more tile of scores, and its values."""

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
    """What multiplies the scores. If it is positive, that can wait for the exponent's own FMA."""

    value: Any
    is_positive: bool

    def prepared(self, scores: Tile) -> Any:
        """Before they are masked or compared."""
        return scores if self.is_positive else scores * self.value

    @property
    def factor(self) -> Any:
        """From prepared scores to powers of two."""
        return self.value * LOG2_E if self.is_positive else LOG2_E


def exp2(x: Any) -> Any:
    return cute.exp2(x, fastmath=True)


class Exponent(NamedTuple):
    """Computes a row's weights, ``2 ** ((score - peak) * factor)``, with one FMA for each score.

    `peak` is the row's greatest score, and `offset` is ``peak * factor``, rounded. That rounding
    error multiplies all of the row's weights alike, so it cancels, provided that they stay within
    the range of float16. It is at most 8 while the offset is below 2**28.

    For a greater peak, `factor` is lowered to the power of two that puts the offset between 2**27
    and 2**28, so that the product is exact. Neighbouring float32 scores are then so far apart that
    any but the peak has a negligible weight with either factor.
    """

    peak: Any
    factor: Any
    offset: Any

    @classmethod
    def of(cls, peak: Any, scale: Scale) -> Exponent:
        """`peak` is a scalar, or a tile with one for each row."""
        limit = _LIMIT_BITS - (peak.bitcast(cute.Uint32) & _EXPONENT_MASK)
        bits = tile.minimum(cute.Float32(scale.factor).bitcast(cute.Uint32), limit)
        factor = bits.bitcast(cute.Float32)
        return cls(peak, factor, peak * factor)

    def weights(self, scores: Any) -> Any:
        return exp2(scores * self.factor - self.offset)

    def correction(self, old_peak: Any) -> Any:
        """What multiplies the weights that were computed with an earlier peak."""
        # Rounded as the earlier offset was. A plain product would be fused with the subtraction.
        old_offset = cute.fma(old_peak, self.factor, -0.0)
        return exp2(old_offset - self.offset)

    def without_error(self, x: Any) -> Any:
        """`x`, divided by the peak's weight, which is 1 but for the offset's rounding error."""
        return x * exp2(cute.fma(-self.peak, self.factor, self.offset))


def reciprocal(total: Any) -> Any:
    """Of a sum of weights; 0 if there were none."""
    return tile.where(total == 0, 0.0, 1 / total)


def product(a: Tile, b: Tile, acc: Tile | None = None, *, is_transposed: bool = False) -> Tile:
    """A wgmma has 64 rows but as few as 8 columns, so few queries go along its columns."""
    if is_transposed:
        return tile.gemm(b.T, a.T, None if acc is None else acc.T).T
    return tile.gemm(a, b, acc)


class OnlineSoftmax:
    """``softmax(scores) @ values`` for `rows` queries, a tile of keys at a time.

    Each row's weights are summed apart in `strands`, by key modulo that. With as many as threads
    share a row, these meet only at the end. The peak stays finite while all scores are -inf.
    """

    def __init__(
        self, rows: int, size: int, scale: Scale, strands: int, *, is_transposed: bool = False
    ) -> None:
        self._scale, self._is_transposed = scale, is_transposed
        self._peak = tile.full((rows, 1), LOWEST)
        self._totals, self._sums = tile.zeros((rows, strands)), tile.zeros((rows, size))

    def add(self, scores: Tile, values: Tile) -> None:
        """`scores` have been prepared by the scale."""
        rows, strands = self._totals.shape
        peak = tile.maximum(self._peak, scores.max(1, keepdims=True))
        exponent = Exponent.of(peak, self._scale)
        weights, shrink = exponent.weights(scores), exponent.correction(self._peak)
        self._peak = peak
        self._totals = self._totals * shrink + weights.reshape(rows, -1, strands).sum(1)
        # This waits for the last product, whose registers the narrow weights can then take.
        sums = self._sums * shrink
        weights = weights.to(values.dtype)
        self._sums = product(weights, values, sums, is_transposed=self._is_transposed)

    def result(self) -> tuple[Tile, Tile, Tile]:
        """The result, each row's greatest score, and its sum of weights relative to that score.

        The last two stay apart, as a large peak would absorb the sum in a float32 log-sum-exp.
        A row that saw no key gives zeros, `LOWEST` and 0.
        """
        total = self._totals.sum(1, keepdims=True)
        exact_total = Exponent.of(self._peak, self._scale).without_error(total)
        return self._sums * reciprocal(total), self._peak, exact_total
