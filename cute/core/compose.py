"""Exact composition of layouts.

An index into a flat layout is a number in a mixed radix, with one digit for each mode, and the
layout is linear in those digits. So ``outer(a + b) == outer(a) + outer(b)`` if adding `a` and `b`
carries in no digit. Composition splits each mode of the inner layout into runs that do not carry,
and then checks that the runs cannot carry when they are added together.
"""

from __future__ import annotations

from typing import Any

from cute.core import leaves, tuples
from cute.core.basis import ScaledBasis, basis_get, basis_value
from cute.core.layout import (
    Layout,
    Shaped,
    concatenate,
    domain_of,
    from_leaves,
    memoized,
    unchecked_layout,
)
from cute.core.leaves import Leaf, same
from cute.core.numeric import require
from cute.core.simplify import by_mode, merged
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.core.tuples import Tree
from cute.errors import LayoutError

_FIX = "choose extents and strides that divide the extents of the first layout, or divide by mode."


class _Digits:
    """The outer layout as digits. `reach` is the largest value the inner modes so far give each."""

    def __init__(self, outer: Layout, inner: Layout) -> None:
        self.outer, self.inner = outer, inner
        pairs = outer.leaves() or [(1, 0)]
        extent, stride = pairs[-1]
        # The last mode runs on past its extent, so it counts even if that extent is 1.
        unbounded = (2 if type(extent) is int and extent < 2 else extent, stride)
        *self.bounded, (_, self.last_stride) = merged([*pairs[:-1], unbounded], run_time=True)
        if any(same(radix, 0) for radix, _ in self.bounded):
            self.bounded, self.last_stride = [], 0
        self.reach: list[Leaf] = [0] * len(self.bounded)
        self.signs: set[int] = set()
        self.leaves_first_digit = False

    def require(self, condition: Any) -> None:
        if condition is not True:
            message = "no layout is the composition of {} with {}"
            known = isinstance(condition, bool)
            details = self._first_values() if known else ""
            shown = (self.outer, self.inner)
            require(condition, LayoutError, message + details, *shown, fix=_FIX)

    def _first_values(self) -> str:
        count = tuples.product(self.inner.shape)
        parts = (self.outer.shape, self.outer.stride, self.inner.shape, self.inner.stride)
        if any(type(leaf) is not int for leaf in tuples.flatten_to_tuple(parts)):
            return ""
        values = [self.outer(self.inner(index)) for index in range(min(count, 12))]
        return f"\nIts values would be {', '.join(map(str, values))}{', ...' * (count > 12)}."

    def follow(self, extent: Leaf, stride: Leaf) -> Layout:
        """The composition with the single mode ``extent:stride``."""
        if same(stride, 0):
            return unchecked_layout(extent, 0)
        if not self.bounded:
            return unchecked_layout(extent, leaves.mul(stride, self.last_stride))
        if type(extent) is int and extent < 2:
            return unchecked_layout(extent, 0)
        sign = -1 if type(stride) is int and stride < 0 else 1
        self.signs.add(sign)
        stride = leaves.mul(stride, sign)
        static = all(type(leaf) is int for leaf in (stride, *(r for r, _ in self.bounded)))
        runs = self._static_runs(extent, stride) if static else None
        runs = runs or self._dividing_runs(extent, stride)
        return from_leaves([(count, leaves.mul(step, sign)) for count, step in runs])

    def _static_runs(self, extent: Leaf, stride: int) -> list[tuple[Leaf, Leaf]] | None:
        """Runs for any stride. None if its value mixes bases, which no one stride can."""
        runs: list[tuple[Leaf, Leaf]] = []
        radices = [radix for radix, _ in self.bounded]
        strides = [*(step for _, step in self.bounded), self.last_stride]
        full_reach = [0] * len(radices)
        while not same(extent, 1):
            if any(reach >= radix for reach, radix in zip(full_reach, radices, strict=True)):
                # A run-time extent never becomes a known 1, and the digits may repeat for ever.
                # To need a further run it must fill those so far, and they would carry.
                return [*runs, (extent, 0)]
            digits = tuples.split_index(stride, [*radices, 1])
            terms = [leaves.mul(d, step) for d, step in zip(digits, strides, strict=True) if d]
            if len(terms) > 1 and any(isinstance(term, ScaledBasis) for term in terms):
                return None
            capacity = [-(-radix // d) for radix, d in zip(radices, digits, strict=False) if d]
            if not capacity:
                count, extent = extent, 1
            else:
                stride *= min(capacity)
                for position, digit in enumerate(digits[:-1]):
                    full_reach[position] += (min(capacity) - 1) * digit
                count, extent = self._take(extent, min(capacity))
            for position, digit in enumerate(digits[:-1]):
                self._extend_reach(position, count, digit)
            self.leaves_first_digit |= any(digits[1:])
            runs.append((count, tuples.total(terms)))
        return runs

    def _dividing_runs(self, extent: Leaf, stride: Leaf) -> list[tuple[Leaf, Leaf]]:
        """Runs for run-time extents: the stride and each radix must divide, one way or other."""
        runs: list[tuple[Leaf, Leaf]] = []
        self.require(stride >= 0)
        stride = leaves.natural(stride)
        self.leaves_first_digit = True
        for position, (radix, step) in enumerate(self.bounded):
            if type(extent) is type(stride) is int and not leaves.divisor(radix) % (
                extent * stride
            ):
                self._extend_reach(position, extent, stride)
                return [*runs, (extent, leaves.mul(stride, step))]
            radix, unit = leaves.at_least_one(radix), leaves.at_least_one(stride)
            count, extent = self._take(extent, leaves.ceil_div(radix, unit))
            divides = (leaves.mod(radix, unit) == 0) | (leaves.mod(stride, radix) == 0)
            self.require((extent <= 1) | divides)
            self._extend_reach(position, count, stride)
            if not same(count, 1):
                runs.append((count, leaves.mul(stride, step)))
            if same(extent, 1):
                return runs
            stride = leaves.ceil_div(stride, radix)
        return [*runs, (extent, leaves.mul(stride, self.last_stride))]

    def _take(self, extent: Leaf, capacity: Leaf) -> tuple[Leaf, Leaf]:
        """Split `extent` into a run of at most `capacity` and the number of such runs."""
        if type(capacity) is int and leaves.divisor(extent) % capacity == 0:
            return capacity, leaves.floordiv(extent, capacity)
        count = leaves.at_least_one(leaves.minimum(extent, capacity))
        self.require(leaves.mod(extent, count) == 0)
        return count, leaves.floordiv(extent, count)

    def _extend_reach(self, position: int, count: Leaf, digit: Leaf) -> None:
        distance = leaves.mul(leaves.add(count, -1), digit)
        self.reach[position] = leaves.add(self.reach[position], distance)

    def check_no_carries(self) -> None:
        for reach, (radix, _) in zip(self.reach, self.bounded, strict=True):
            if not same(reach, 0):
                self.require((reach < radix) | (radix == 0))
        # Steps forwards and backwards borrow from each other, unless all are in the first digit.
        self.require(len(self.signs) < 2 or not self.leaves_first_digit)


@memoized
def _compose(outer: Layout, inner: Layout) -> Layout:
    targets: dict[tuple[int, ...], _Digits] = {}

    def follow(shape: Tree, stride: Tree) -> Layout:
        if isinstance(shape, tuple):
            return concatenate(map(follow, shape, stride))
        path = stride.path if isinstance(stride, ScaledBasis) else ()
        if path not in targets:
            targets[path] = _Digits(basis_get(stride, outer), inner)
        return targets[path].follow(shape, basis_value(stride))

    result = follow(inner.shape, inner.stride)
    if not any(same(extent, 0) for extent in tuples.flatten_to_tuple(inner.shape)):
        for digits in targets.values():
            digits.check_no_carries()
    return result


def as_tile(tiler: Any) -> Layout:
    """One entry of a tiler as a layout: an integer `n` stands for ``n:1``."""
    if isinstance(tiler, Layout):
        return tiler
    if not leaves.is_integer(tiler):
        raise LayoutError(
            f"a tiler holds layouts, integers and None, not the {type(tiler).__name__} {tiler}",
            fix="pass a shape such as (128, 64), a plain layout, or a tuple of layouts.",
        )
    return Layout(tiler, 1)


def _compose_with_tiler(outer: Layout, tiler: Any) -> Layout:
    if tiler is None:
        return outer
    if isinstance(tiler, tuple | list):
        return concatenate(by_mode(_compose_with_tiler, outer, tuple(tiler))[: len(tiler)])
    return _compose(outer, as_tile(tiler))


def composition(lhs: Shaped | Swizzle, rhs: Any) -> Any:
    """Compose two layouts: apply `rhs`, and then `lhs`.

    Law: ``composition(a, b)(i) == a(b(i))`` for ``i < size(b)``, where the last mode of `a` runs on
    past its extent.

    Args:
        lhs: A layout, a tensor or a swizzle.
        rhs: A layout, an integer `n` for ``n:1``, or a swizzle. A tuple of layouts and integers
            composes mode by mode, and None in it leaves a mode unchanged.

    Returns:
        A layout with the modes of `rhs`, or a tensor if `lhs` is one. With a swizzle, it is a
        `ComposedLayout`.

    Raises:
        LayoutError: If the result cannot keep the modes of `rhs`. If run-time extents decide that,
            the program checks it when it runs.

    Example:
        >>> print(composition(Layout((6, 2), (8, 2)), Layout((4, 3), (3, 1))))
        ((2,2),3):((24,2),8)
    """
    if isinstance(rhs, Swizzle):
        rhs = ComposedLayout(rhs, 0, tuples.product(domain_of(lhs).shape))
    if isinstance(lhs, Swizzle) or isinstance(rhs, ComposedLayout):
        return ComposedLayout(lhs, 0, rhs)
    domain = _compose_with_tiler(domain_of(lhs), rhs)
    return lhs.with_domain(domain)
