"""Register layouts for the ops that work along one axis: scans, ordered reductions and sorts.

A segment is a run of `span` neighbours along the axis that one warp holds.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from cute.dialects.ir.builder import current
from cute.tile.ir.register_layout import (
    Digit,
    RegisterLayout,
    Shape,
    digits,
    primes,
    weighted,
)

_ALWAYS_AFFORDABLE = 4
"""So many totals in each thread cost less than converting the tile."""


class Level(NamedTuple):
    """Neighbouring digits of a position. They count lanes `lane_step` apart or, for 0, values."""

    extent: int
    lane_step: int


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def is_lane_bit(weight: int, digit: Digit) -> bool:
    """Whether a digit of the thread's number tells apart pairs of lanes in one warp."""
    return digit.extent == 2 and not current().target.warp_size % (2 * weight)


def axis_major(shape: Shape, axis: int, threads: int) -> RegisterLayout:
    """The layout that keeps as much of `axis` as it can in one thread, and then in one warp."""
    left, spread = list(shape), [Digit(prime) for prime in primes(threads)]
    others = [each for each in range(len(shape)) if each != axis]
    for at, (prime, _, _) in reversed(list(enumerate(spread))):
        if (other := next((each for each in others if left[each] % prime == 0), None)) is not None:
            left[other] //= prime
            spread[at] = Digit(prime, other, left[other])
    along = []
    for at, digit in enumerate(spread):
        if digit.axis is None and left[axis] % digit.extent == 0:
            left[axis] //= digit.extent
            along.append(at)
    stride = left[axis]
    for at in along:
        spread[at] = Digit(spread[at].extent, axis, stride)
        stride *= spread[at].extent
    values = (digit for each in (axis, *others[::-1]) for digit in digits(left[each], each, 1))
    return RegisterLayout(shape, tuple(spread), tuple(values))


def span_in_warp(layout: RegisterLayout, axis: int) -> int:
    """The length of the longest segments."""
    across = (d for w, d in weighted(layout.threads) if d.axis == axis and not is_lane_bit(w, d))
    return min((digit.stride for digit in across), default=layout.shape[axis])


def levels(layout: RegisterLayout, axis: int) -> list[Level]:
    """How a position in a segment is split over values and lanes, from the fastest."""
    found, span = list[Level](), span_in_warp(layout, axis)
    pairs = [*weighted(layout.threads), *((0, digit) for digit in layout.values)]
    inside = [(step, digit) for step, digit in pairs if digit.axis == axis and digit.stride < span]
    for step, digit in sorted(inside, key=lambda pair: pair[1].stride):
        if found and prod(found[-1]) == step:
            found[-1] = found[-1]._replace(extent=found[-1].extent * digit.extent)
        else:
            found.append(Level(digit.extent, step))
    return found


def of_totals(layout: RegisterLayout, axis: int) -> RegisterLayout:
    """The layout of one element for each segment, held by all the threads that share that."""
    span = span_in_warp(layout, axis)

    def change(digit: Digit) -> Digit | None:
        if digit.axis != axis:
            return digit
        return digit._replace(stride=digit.stride // span) if digit.stride >= span else None

    return layout.changed(with_extent(layout.shape, axis, layout.shape[axis] // span), change)


def segments(layout: RegisterLayout, axis: int) -> Iterator[list[int]]:
    """For each value of `of_totals`, the thread's values in that segment, in order."""
    totals, span = of_totals(layout, axis), span_in_warp(layout, axis)
    found: list[list[tuple[int, int]]] = [[] for _ in range(totals.size)]
    for value in range(layout.size):
        at = layout.of_value(value)
        position, at[axis] = at[axis], at[axis] // span
        found[totals.owner(at, 0)[1]].append((position, value))
    return ([value for _, value in sorted(each)] for each in found)


def within_each_warp(layout: RegisterLayout, axis: int) -> RegisterLayout:
    """`layout`, but with all of `axis` in each warp: over the spare lanes, and then in values."""
    extent, done, threads = layout.shape[axis], 1, []
    for weight, digit in weighted(layout.threads):
        if digit.axis not in (axis, None):
            threads.append(digit)
        elif is_lane_bit(weight, digit) and extent // done % 2 == 0:
            threads.append(Digit(2, axis, done))
            done *= 2
        else:
            threads.append(Digit(digit.extent))
    values = (digit for digit in layout.values if digit.axis != axis)
    return RegisterLayout(layout.shape, (*threads,), (*values, *digits(extent // done, axis, done)))


def for_ordered_combining(layout: RegisterLayout, axis: int) -> RegisterLayout:
    """`layout`, unless its segments are so short that warps would exchange most of the tile."""
    if span_in_warp(layout, axis) < layout.shape[axis]:
        exchanged = within_each_warp(of_totals(layout, axis), axis).size
        if exchanged > max(layout.size // 2, _ALWAYS_AFFORDABLE):
            return axis_major(layout.shape, axis, prod(each.extent for each in layout.threads))
    return layout
