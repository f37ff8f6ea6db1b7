"""How the elements of a tile are spread over a block's threads and their registers.

A `RegisterLayout` is a thread-value layout with each mode cut into prime digits, so that two which
mean the same are equal, and any can be inverted. Its functions take ints, NumPy arrays and run-time
integers alike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import gcd, prod
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from cute.core.layout import Layout, concatenate, from_leaves

Shape = tuple[int, ...]
Coordinates = list[Any]
CoordinateMap = Callable[[Coordinates], Coordinates]
"""From the coordinates of an element in one tile to its coordinates in another."""


def identity(coordinates: Coordinates) -> Coordinates:
    return coordinates


class Digit(NamedTuple):
    """A digit of a thread's or a value's number. With no axis, its threads hold the same."""

    extent: int
    axis: int | None = None
    stride: int = 0


def primes(number: int) -> Iterator[int]:
    factor = 2
    while number > 1:
        factor = number if factor * factor > number else factor
        while number % factor == 0:
            number //= factor
            yield factor
        factor += 1


def digits(extent: int, axis: int | None = None, stride: int = 0) -> tuple[Digit, ...]:
    factors = list(primes(extent))
    steps = accumulate(factors, mul, initial=stride)
    return tuple(Digit(factor, axis, step) for factor, step in zip(factors, steps, strict=False))


def count(some: Iterable[Digit]) -> int:
    return prod(digit.extent for digit in some)


def weighted(some: Sequence[Digit]) -> Iterator[tuple[int, Digit]]:
    """Each digit with its weight in the number."""
    return zip(accumulate((each.extent for each in some), mul, initial=1), some, strict=False)


def _joined(some: Sequence[Digit], *, reversibly: bool = False) -> list[tuple[int, Digit]]:
    """As `weighted`, with neighbours as one digit where that takes less arithmetic.

    If they are joined `reversibly`, `digits` cuts them into the same primes again.
    """
    found: list[tuple[int, Digit]] = []
    for weight, digit in weighted(some):
        last = found[-1][1] if found else None
        if last and reversibly and max(primes(last.extent)) > digit.extent:
            last = None
        if last and (last.axis, last.stride * last.extent) == (digit.axis, digit.stride):
            found[-1] = found[-1][0], last._replace(extent=last.extent * digit.extent)
        else:
            found.append((weight, digit))
    return found


def _coordinates(some: Sequence[Digit], number: Any, rank: int) -> Coordinates:
    found: Coordinates = [0] * rank
    for weight, (extent, axis, stride) in _joined(some):
        if axis is not None:
            found[axis] = found[axis] + number // weight % extent * stride
    return found


def _number(some: Sequence[Digit], coordinates: Coordinates, like: Any) -> Any:
    return sum(
        (like // weight if axis is None else coordinates[axis] // stride) % extent * weight
        for weight, (extent, axis, stride) in _joined(some)
    )


def _on_axes(pairs: Iterable[tuple[int, int]], shape: Shape) -> tuple[Digit, ...] | None:
    """The digits of the leaves of a layout into column-major indices."""
    ends, found = list(accumulate(shape, mul, initial=1)), list[Digit]()
    for extent, stride in pairs:
        if stride == 0:
            found += digits(extent)
        while stride and extent > 1:
            axis = next((a for a in range(len(shape)) if ends[a] <= stride < ends[a + 1]), None)
            if axis is None or stride % ends[axis] or ends[axis + 1] % stride:
                return None
            if (inside := gcd(extent, ends[axis + 1] // stride)) == 1:
                return None
            found += digits(inside, axis, stride // ends[axis])
            extent, stride = extent // inside, stride * inside
    return tuple(found)


@dataclass(frozen=True)
class RegisterLayout:
    """Digits are listed from the fastest. Along each axis they count every element once."""

    shape: Shape
    threads: tuple[Digit, ...]
    values: tuple[Digit, ...]

    @classmethod
    def of(cls, layout: Layout, shape: Shape) -> RegisterLayout | None:
        """From (thread, value) -> column-major index; None unless that gives each element."""
        threads, values = (_on_axes(mode.leaves(), shape) for mode in layout)
        if threads is None or values is None or any(each.axis is None for each in values):
            return None
        made = cls(shape, threads, values)
        return made if made._is_whole else None

    @classmethod
    def parse(cls, layout: Layout, shape: Shape) -> RegisterLayout:
        """As `of`, for a layout that is known to be valid."""
        found = cls.of(layout, shape)
        assert found, f"{layout} is not a register layout for {shape}"
        return found

    @classmethod
    def blocked(cls, shape: Shape, threads: int, axis: int | None, run: int) -> RegisterLayout:
        """Each thread has up to `run` neighbours along `axis`, and the next thread the next."""
        order = sorted(range(len(shape)), key=lambda each: (each != axis, -each))
        done = [1] * len(shape)

        def take(extent: int, along: int) -> tuple[Digit, ...]:
            done[along] *= extent
            return digits(extent, along, done[along] // extent)

        values: tuple[Digit, ...] = ()
        if order:
            share = 1 << max(prod(shape) // threads, 1).bit_length() - 1
            values = take(gcd(run, share, shape[order[0]]), order[0])
        spread: tuple[Digit, ...] = ()
        for prime in primes(threads):
            free = (each for each in order if shape[each] // done[each] % prime == 0)
            spread += digits(prime) if (along := next(free, None)) is None else take(prime, along)
        for each in order:
            values += take(shape[each] // done[each], each)
        return cls(shape, spread, values)

    @property
    def _is_whole(self) -> bool:
        for axis, extent in enumerate(self.shape):
            own = [each for each in (*self.threads, *self.values) if each.axis == axis]
            own.sort(key=lambda each: each.stride)
            if count(own) != extent or any(weight != d.stride for weight, d in weighted(own)):
                return False
        return True

    def as_layout(self, *, reversibly: bool = False) -> Layout:
        """(thread, value) -> column-major index."""
        units = list(accumulate(self.shape, mul, initial=1))
        modes = (_joined(some, reversibly=reversibly) for some in (self.threads, self.values))
        return concatenate(
            from_leaves([(e, s * units[a or 0]) for _, (e, a, s) in mode] or [(1, 0)])
            for mode in modes
        )

    def __str__(self) -> str:
        return str(self.as_layout(reversibly=True))

    @property
    def is_replicated(self) -> bool:
        """Whether several threads hold the same element."""
        return any(digit.axis is None for digit in self.threads)

    @property
    def size(self) -> int:
        """How many values each thread has."""
        return count(self.values)

    def of_thread(self, thread: Any) -> Coordinates:
        return _coordinates(self.threads, thread, len(self.shape))

    def of_value(self, value: Any) -> Coordinates:
        return _coordinates(self.values, value, len(self.shape))

    def __call__(self, thread: Any, value: Any) -> Coordinates:
        return [a + b for a, b in zip(self.of_thread(thread), self.of_value(value), strict=True)]

    def owner(self, coordinates: Coordinates, near: Any) -> tuple[Any, Any]:
        """The thread and value of an element. Of several threads, the one most like `near`."""
        return _number(self.threads, coordinates, near), _number(self.values, coordinates, 0)

    def is_first(self, thread: Any) -> Any:
        """Whether no lower thread holds the same elements."""
        spare = (thread // w % d.extent for w, d in _joined(self.threads) if d.axis is None)
        return sum(spare) == 0

    def table(self, function: Callable[[Any, Any], Any], threads: int | None = None) -> Any:
        """``function(thread, value)`` for all of both, as an array."""
        rows, columns = np.ogrid[: threads or count(self.threads), : self.size]
        return np.broadcast_to(function(rows, columns), (rows.size, columns.size))

    def changed(self, shape: Shape, change: Callable[[Digit], Digit | None]) -> RegisterLayout:
        """With each digit that has an axis changed. For None, threads share and values go."""
        threads = (d if d.axis is None else change(d) or Digit(d.extent) for d in self.threads)
        return RegisterLayout(shape, tuple(threads), tuple(filter(None, map(change, self.values))))

    def projected(self, shape: Shape) -> RegisterLayout:
        """That of a tile with 1 for some extents, in which each thread has its rows' elements."""
        return self.changed(shape, lambda each: each if shape[each.axis or 0] > 1 else None)

    def transposed(self, order: Sequence[int]) -> RegisterLayout:
        shape = tuple(self.shape[axis] for axis in order)
        return self.changed(shape, lambda each: each._replace(axis=order.index(each.axis)))

    def reshaped(self, shape: Shape) -> RegisterLayout | None:
        """With the last axis fastest, as in NumPy."""
        layout = self.transposed(range(len(self.shape))[::-1]).as_layout()
        found = RegisterLayout.of(layout, shape[::-1])
        return found and found.transposed(range(len(shape))[::-1])

    def cut(self, shape: Shape) -> RegisterLayout | None:
        """That of the first part of `shape`, if every thread has a share of it."""

        def inside(digit: Digit) -> Digit | None:
            return digit if digit.axis is None or digit.stride < shape[digit.axis] else None

        part = self.changed(shape, inside)
        return part if all(map(inside, self.threads)) and part._is_whole else None

    def repeated(self, axis: int, times: int, *, over_threads: bool = False) -> RegisterLayout:
        shape = (*self.shape[:axis], self.shape[axis] * times, *self.shape[axis + 1 :])
        more = digits(times, axis, self.shape[axis])
        if over_threads:
            return RegisterLayout(shape, self.threads + more, self.values)
        return RegisterLayout(shape, self.threads, self.values + more)

    def replicated(self, copies: int) -> RegisterLayout:
        """With `copies` times the threads, which hold nothing new."""
        return RegisterLayout(self.shape, self.threads + digits(copies), self.values)
