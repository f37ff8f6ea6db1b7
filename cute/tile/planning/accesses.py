"""Grouping a thread's values into instructions, from the table of every thread's addresses."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from cute.isa.nvidia.shared_tiles import UNIT
from cute.isa.nvidia.targets import BANK_BYTES, BANK_ROW_BYTES, SECTOR_BYTES, WARP_SIZE
from cute.tile.distribution import Distribution, Mapping, same_place
from cute.tile.planning.arrangement import Arrangement

_SAMPLES = 4


class Form(Enum):
    VECTOR = "each thread moves neighbouring elements"
    MATRIX = "ldmatrix or stmatrix"
    TRANSPOSED = "ldmatrix or stmatrix, with .trans"


class Accesses(NamedTuple):
    """Each group lists the values of one vector, or of one word of a matrix instruction.

    Values that are the same element in every thread are listed once: `twins` gives that one.
    """

    form: Form
    groups: list[list[int]]
    twins: list[int]


def _twins(offsets: Any) -> list[int]:
    first: dict[bytes, int] = {}
    return [first.setdefault(column.tobytes(), at) for at, column in enumerate(offsets.T)]


def _runs(offsets: Any, values: list[int], item: int, length: int) -> list[list[int]] | None:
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
    """Whether axis 1 walks along aligned rows of 16 bytes."""
    steps = np.arange(offsets.shape[1])[None, :, None] * step
    return bool((offsets == offsets[:, :1] + steps).all() and not (offsets[:, 0] % UNIT).any())


def group(offsets: Any, item: int, *, widest: int = UNIT, matrices: bool = False) -> Accesses:
    """The fewest instructions for `offsets[thread, value]`, which are in bytes."""
    twins = _twins(offsets)
    values = sorted(set(twins))
    lengths = (length for length in (16, 8, 4, 2, 1) if length == 1 or length * item <= widest)
    vectors = next(filter(None, (_runs(offsets, values, item, length) for length in lengths)))
    if matrices and item <= BANK_BYTES and len(vectors[0]) * item < UNIT:
        words = _runs(offsets, values, item, BANK_BYTES // item)
        if words and _are_rows(
            offsets[:, [w[0] for w in words]].reshape(-1, 4, len(words)), BANK_BYTES
        ):
            return Accesses(Form.MATRIX, words, twins)
        by_column = offsets[:, values].reshape(-1, 8, 4 * len(values))
        if item == 2 and len(values) % 2 == 0 and _are_rows(by_column, item):
            pairs = [values[at : at + 2] for at in range(0, len(values), 2)]
            return Accesses(Form.TRANSPOSED, pairs, twins)
    return Accesses(Form.VECTOR, vectors, twins)


def row_of(form: Form, lane: Any) -> tuple[Any, Any]:
    """The lane, and the half of its word, that starts the row whose address `lane` gives."""
    return (lane % 8 * 4, 0) if form is Form.MATRIX else (lane % 8 // 2, lane % 2)


def wavefronts(offsets: Any, item: int, *, matrices: bool) -> float:
    """About how many passes through the banks one warp's accesses take."""
    form, groups, _ = group(offsets, item, matrices=matrices)
    passes, sample = 0, groups[:_SAMPLES]
    for values in sample:
        if form is Form.VECTOR:
            size, starts = max(len(values) * item, BANK_BYTES), offsets[:, values[0]]
        else:
            lanes, halves = row_of(form, np.arange(8))
            size, starts = UNIT, offsets[lanes, np.array(values)[halves]]
        for phase in starts.reshape(-1, BANK_ROW_BYTES // size):
            passes += np.bincount(np.unique(phase // size) % (BANK_ROW_BYTES // size)).max()
    return passes * len(groups) / len(sample)


def offsets_in(arrangement: Arrangement, held: Distribution, at: Mapping) -> Callable[..., Any]:
    return lambda thread, value: arrangement(at(held(thread, value)))


def best_arrangement(
    item: int, written: Distribution, read: Distribution, at: Mapping, *, stmatrix: bool
) -> Arrangement:
    """The one with the fewest bank conflicts for writing a tile and reading it another way."""
    sides = ((written, same_place, stmatrix), (read, at, True))
    ideal = sum(-(-held.size * item // BANK_BYTES) for held, _, _ in sides)
    best, least = Arrangement.plain(written.shape, item), np.inf
    for each in Arrangement.candidates(written.shape, item):
        cost = sum(
            wavefronts(held.table(offsets_in(each, held, to), WARP_SIZE), item, matrices=matrices)
            for held, to, matrices in sides
        )
        if cost < least:
            best, least = each, cost
        if least <= ideal:
            break
    return best


def along(
    held: Distribution, axis: int, item: int, widest: int, threads: int | None = None
) -> tuple[Any, Accesses]:
    """The offsets and vectors of a tile whose rows along `axis` are far apart."""
    rows = Arrangement(
        tuple(e * BANK_ROW_BYTES if a == axis else e for a, e in enumerate(held.shape)),
        item,
        axis,
        held.shape[axis] * BANK_ROW_BYTES,
    )
    offsets = held.table(offsets_in(rows, held, same_place), threads)
    return offsets, group(offsets, item, widest=widest)


def coalesces(held: Distribution, axis: int, item: int, widest: int) -> bool:
    """Whether a warp's access uses half or more of the sectors that it touches, or all it can."""
    offsets, (_, groups, _) = along(held, axis, item, widest, WARP_SIZE)
    touched = offsets[:, groups[0]]
    whole = min(SECTOR_BYTES, held.shape[axis] * item)
    return bool(
        2 * np.unique(touched).size * item >= np.unique(touched // SECTOR_BYTES).size * whole
    )
