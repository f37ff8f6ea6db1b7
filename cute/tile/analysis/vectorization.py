"""Grouping a thread's values into instructions, from the table of every thread's addresses."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from cute.isa.target import Feature, Target
from cute.tile.ir.register_layout import CoordinateMap, RegisterLayout, identity, weighted
from cute.tile.ir.shared_layout import SharedLayout

WORD, MATRIX_ROW = 4, 16
"""The bytes of a register, and of one row of the 8 x 8 matrices that ldmatrix moves."""
_FAR = 128
"""Rows that are this many times their length apart share no vector and no sector."""


class Form(Enum):
    VECTOR = "each thread moves contiguous elements"
    MATRIX = "ldmatrix or stmatrix"
    TRANSPOSED = "ldmatrix or stmatrix, with .trans"


class Accesses(NamedTuple):
    """Each group lists the values of one vector, or of one word of a matrix instruction.

    Values that are the same element in every thread are listed once: `originals` gives that one.
    """

    form: Form
    groups: list[list[int]]
    originals: list[int]


def _originals(offsets: Any) -> list[int]:
    first: dict[bytes, int] = {}
    return [first.setdefault(column.tobytes(), at) for at, column in enumerate(offsets.T)]


def _vectors(offsets: Any, values: list[int], item: int, length: int) -> list[list[int]] | None:
    if length == 1:
        return [[value] for value in values]
    at = {int(offsets[0, value]): value for value in values}
    starts = [start for start in at if start % (length * item) == 0]
    groups = [[at.get(start + index * item, -1) for index in range(length)] for start in starts]
    if len(groups) * length != len(values) or min(map(min, groups)) < 0:
        return None
    found = offsets[:, groups]
    is_whole = (found == found[:, :, :1] + np.arange(length) * item).all()
    return groups if is_whole and not (found[:, :, 0] % (length * item)).any() else None


def _are_rows(offsets: Any, step: int) -> bool:
    """Whether axis 1 walks along the aligned rows of matrices."""
    steps = np.arange(offsets.shape[1])[None, :, None] * step
    is_contiguous = (offsets == offsets[:, :1] + steps).all()
    return bool(is_contiguous and not (offsets[:, 0] % MATRIX_ROW).any())


def group(offsets: Any, item: int, widest: int, *, matrices: bool = False) -> Accesses:
    """The fewest instructions of up to `widest` bytes for the byte `offsets[thread, value]`."""
    originals = _originals(offsets)
    values = sorted(set(originals))
    lengths = (length for length in (16, 8, 4, 2, 1) if length == 1 or length * item <= widest)
    vectors = next(filter(None, (_vectors(offsets, values, item, length) for length in lengths)))
    if matrices and item <= WORD and len(vectors[0]) * item < widest:
        words = _vectors(offsets, values, item, WORD // item)
        if words and _are_rows(offsets[:, [w[0] for w in words]].reshape(-1, 4, len(words)), WORD):
            return Accesses(Form.MATRIX, words, originals)
        by_column = offsets[:, values].reshape(-1, 8, 4 * len(values))
        if item == 2 and len(values) % 2 == 0 and _are_rows(by_column, item):
            pairs = [values[at : at + 2] for at in range(0, len(values), 2)]
            return Accesses(Form.TRANSPOSED, pairs, originals)
    return Accesses(Form.VECTOR, vectors, originals)


def row_of(form: Form, lane: Any) -> tuple[Any, Any]:
    """The lane, and the half of its word, that starts the row whose address `lane` gives."""
    return (lane % 8 * 4, 0) if form is Form.MATRIX else (lane % 8 // 2, lane % 2)


def can_store_matrices(layout: RegisterLayout, target: Target) -> bool:
    """Every lane must take part in an stmatrix."""
    lanes = (digit for weight, digit in weighted(layout.threads) if weight % target.warp_size)
    return target.has(Feature.STMATRIX) and all(digit.axis is not None for digit in lanes)


def offsets_in(
    shared: SharedLayout, layout: RegisterLayout, at: CoordinateMap
) -> Callable[..., Any]:
    """From a thread and a value to a byte offset."""
    return lambda thread, value: shared(at(layout(thread, value)))


def along(
    layout: RegisterLayout, axis: int, item: int, widest: int, threads: int | None = None
) -> tuple[Any, Accesses]:
    """The offsets and vectors of a tile whose rows along `axis` are far apart."""
    shape = tuple(e * _FAR if a == axis else e for a, e in enumerate(layout.shape))
    rows = SharedLayout(shape, item, axis, shape[axis])
    offsets = layout.table(offsets_in(rows, layout, identity), threads)
    return offsets, group(offsets, item, widest)


def coalesces(layout: RegisterLayout, axis: int, item: int, widest: int, target: Target) -> bool:
    """Whether a warp's access uses half or more of the sectors that it touches, or all it can."""
    offsets, (_, groups, _) = along(layout, axis, item, widest, target.warp_size)
    touched, sector = offsets[:, groups[0]], target.sector_bytes
    whole = min(sector, layout.shape[axis] * item)
    return bool(2 * np.unique(touched).size * item >= np.unique(touched // sector).size * whole)
