"""Searching for a swizzle or a padding under which no access to a tensor has bank conflicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cute.core.swizzle import Swizzle
from cute.dialects.ir.builder import current
from cute.explain import hardware
from cute.explain.hardware import IDLE
from cute.explain.report import Remedy

_QUICK_TEST, _ROW_LENGTHS = 16, 4


class Pattern(NamedTuple):
    """Requests of one kind, as byte offsets from the start of their allocation."""

    offsets: Any
    width: int
    is_load: bool

    def moved(self, move: Callable[[Any], Any]) -> Pattern:
        return self._replace(offsets=np.where(self.offsets == IDLE, IDLE, move(self.offsets)))

    def conflicts(self) -> Any:
        return np.subtract(
            *hardware.wavefronts(self.offsets, self.width, current().target, is_load=self.is_load)
        )


def _swizzles(unit: int, end: int) -> Iterator[Swizzle]:
    """The swizzles that keep each `unit` bytes contiguous, with the fewest bits first."""
    lowest, top = unit.bit_length() - 1, end.bit_length()
    bank_bits = current().target.shared.row_bytes.bit_length() - 1
    for bits in range(1, bank_bits - lowest + 1):
        for base in range(lowest, bank_bits - bits + 1):
            for shift in range(bits, top - base - bits + 1):
                yield Swizzle(bits, base, shift)


def _paddings(unit: int, worst: list[Pattern]) -> Iterator[tuple[int, int]]:
    """A row's length is likely to be a common distance from one lane to the next."""
    rows = (np.unique(row[row != IDLE]) for each in worst for row in each.offsets)
    gaps, counts = np.unique(np.concatenate([np.diff(row) for row in rows]), return_counts=True)
    common = [int(gap) for gap in gaps[np.argsort(-counts)] if gap > unit and gap % unit == 0]
    row = current().target.shared.row_bytes
    lengths = sorted([each for each in common if each >= row // 2][:_ROW_LENGTHS])
    for every in dict.fromkeys([*lengths, row]):
        for added in range(unit, min(every // 2, row - 1) + 1, unit):
            yield every, added


def _padded(every: int, added: int, offsets: Any) -> Any:
    return offsets + offsets // every * added


def find_remedy(patterns: list[Pattern], item: int) -> Remedy | None:
    """`item` is the bytes of an element. Each access stays as wide as it is."""
    unit = max(current().target.shared.bank_bytes, item, *(each.width for each in patterns))
    worst = [
        each._replace(offsets=each.offsets[np.argsort(-conflicts)[:_QUICK_TEST]])
        for each in patterns
        if (conflicts := each.conflicts()).any()
    ]

    def works(move: Callable[[Any], Any]) -> bool:
        return not any(each.moved(move).conflicts().any() for each in (*worst, *patterns))

    end = max(int(each.offsets.max()) for each in patterns)
    swizzle = next(filter(works, _swizzles(unit, end)), None)
    padding = next((x for x in _paddings(unit, worst) if works(partial(_padded, *x))), None)
    if not (swizzle or padding):
        return None
    scaled = swizzle.rescaled(8 * item, 8) if swizzle else None
    return Remedy(
        (scaled.num_bits, scaled.num_base, scaled.num_shift) if scaled else None,
        padding and (padding[0] // item, padding[1] // item),
    )
