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
        (rows, strands), factor = self._totals.shape, self._scale.factor
        peak = tile.maximum(self._peak, scores.max(1, keepdims=True) * factor)
        weights, shrink = exp2(scores * factor - peak), exp2(self._peak - peak)
        self._peak = peak
        self._totals = self._totals * shrink + weights.reshape(rows, -1, strands).sum(1)
        # This waits for the last product, whose registers the narrow weights can then take.
        sums = self._sums * shrink
        weights = weights.to(values.dtype)
        self._sums = product(weights, values, sums, is_transposed=self._is_transposed)

    def result(self) -> tuple[Tile, Tile]:
        """With each row's log-sum-exp, in base 2. A row that saw no key gives zeros and -inf."""
        total = self._totals.sum(1, keepdims=True)
        return self._sums * reciprocal(total), self._peak + cute.log2(total, fastmath=True)
