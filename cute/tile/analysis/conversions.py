"""The cheapest way to convert a tile between register layouts, read off a table of its owners."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cute.core.numeric import Boolean, DType
from cute.core.swizzle import Swizzle
from cute.isa.target import Feature, Target
from cute.tile.analysis import vectorization
from cute.tile.analysis.vectorization import MATRIX_ROW, WORD, Form
from cute.tile.ir.register_layout import CoordinateMap, RegisterLayout, Shape, identity
from cute.tile.ir.shared_layout import SharedLayout

_MOST_CHOICES = 4
"""For one value, among registers or shuffles. Beyond that, shared memory is quicker."""
_SAMPLES = 4


class WarpConversion(NamedTuple):
    """A conversion in which no value leaves its warp.

    For each value of the result, `choices` has the source values that it is in some thread.
    `lanes` is None if it stays in its thread, or else the first value from the same lanes.
    """

    choices: list[list[int]]
    lanes: list[int | None]

    @property
    def is_permutation(self) -> bool:
        """Whether each thread only picks from its own registers, and all do so alike."""
        return set(self.lanes) == {None} and max(map(len, self.choices)) == 1

    def shuffles(self, dtype: DType, source: RegisterLayout) -> int:
        packed = values_per_shuffle(dtype, source.size)
        pairs = zip(self.choices, self.lanes, strict=True)
        words = {(x // packed, lanes) for some, lanes in pairs if lanes is not None for x in some}
        return len(words) * max(dtype.width // 32, 1)


def values_per_shuffle(dtype: DType, size: int) -> int:
    """Values that share a register move together."""
    packed = max(32 // dtype.width, 1) if dtype is not Boolean else 1
    return packed if size % packed == 0 else 1


@lru_cache(maxsize=256)
def within_warps(
    source: RegisterLayout, wanted: RegisterLayout, at: CoordinateMap, warp_size: int
) -> WarpConversion | None:
    """To the view that `at` takes of a tile in `source`. None if that needs shared memory."""
    own, numbers = np.ogrid[: prod(each.extent for each in wanted.threads), : wanted.size]
    owners = source.owner(at(wanted(own, numbers)), own)
    threads, values = (np.broadcast_to(each, (own.size, numbers.size)) for each in owners)
    if (threads == own).all() and (values == values[0]).all():
        return WarpConversion([[each] for each in values[0].tolist()], [None] * wanted.size)
    if (threads // warp_size != own // warp_size).any():
        return None
    choices = [np.unique(column).tolist() for column in values.T]
    first: dict[bytes, int] = {}
    lanes = [
        None if (column == own[:, 0]).all() else first.setdefault(column.tobytes(), value)
        for value, column in enumerate(threads.T)
    ]
    return WarpConversion(choices, lanes) if max(map(len, choices)) <= _MOST_CHOICES else None


def wavefronts(offsets: Any, item: int, target: Target, *, matrices: bool) -> float:
    """About how many passes through the banks one warp's accesses take."""
    form, groups, _ = vectorization.group(offsets, item, target.vector_bytes, matrices=matrices)
    passes, sample, width = 0, groups[:_SAMPLES], target.shared.row_bytes
    for values in sample:
        if form is Form.VECTOR:
            size, starts = max(len(values) * item, target.shared.bank_bytes), offsets[:, values[0]]
        else:
            lanes, halves = vectorization.row_of(form, np.arange(8))
            size, starts = MATRIX_ROW, offsets[lanes, np.array(values)[halves]]
        for phase in starts.reshape(-1, width // size):
            passes += np.bincount(np.unique(phase // size) % (width // size)).max()
    return passes * len(groups) / len(sample)


def scratch_candidates(shape: Shape, item: int, target: Target) -> Iterator[SharedLayout]:
    """The layouts to try for a tile that only threads access, the simplest first."""
    yield SharedLayout.row_major(shape, item)
    top, bank = (prod(shape) * item - 1).bit_length(), target.shared.row_bytes.bit_length() - 1
    for base in (4, 3, 2):
        for axis in (each for each in reversed(range(len(shape))) if shape[each] > 1):
            for shift in range(bank - base, top - base) if 1 << base >= item else ():
                yield SharedLayout(
                    shape, item, axis, shape[axis], Swizzle(bank - base, base, shift)
                )


def scratch_layout(
    item: int, written: RegisterLayout, read: RegisterLayout, at: CoordinateMap, target: Target
) -> SharedLayout:
    """The one with the fewest bank conflicts for writing a tile and reading it another way."""
    sides = (
        (written, identity, vectorization.can_store_matrices(written, target)),
        (read, at, target.has(Feature.LDMATRIX)),
    )
    ideal = sum(-(-layout.size * item // WORD) for layout, _, _ in sides)
    best, least = SharedLayout.row_major(written.shape, item), np.inf
    for shared in scratch_candidates(written.shape, item, target):
        cost = 0.0
        for layout, to, matrices in sides:
            offsets = layout.table(vectorization.offsets_in(shared, layout, to), target.warp_size)
            cost += wavefronts(offsets, item, target, matrices=matrices)
        if cost < least:
            best, least = shared, cost
        if least <= ideal:
            break
    return best
