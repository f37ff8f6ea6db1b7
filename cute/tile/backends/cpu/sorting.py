"""Sorting a contiguous row of integers in place, by a bitonic network over vectors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cute.core.numeric import DType, Int64, select
from cute.dialects.ir.vectors import TensorSSA, where
from cute.tile.backends.cpu.functions import extreme
from cute.tile.backends.cpu.loops import repeat
from cute.tile.backends.cpu.sweeps import read, steps_of, write
from cute.tile.backends.cpu.values import bytes_of

_LANES = 8


def _exchanged(x: TensorSSA, bit: int, flip: int) -> TensorSSA:
    """Order each lane with the one whose number differs by the bits of `flip`."""
    other = x.gathered((lane ^ flip for lane in range(x.shape)), x.shape)
    is_upper = steps_of(x.dtype, x.shape, 1) & bit != 0
    made: TensorSSA = where(is_upper, extreme("max", x, other), extreme("min", x, other))
    return made


def _merged(x: TensorSSA, run: int) -> TensorSSA:
    while run := run // 2:
        x = _exchanged(x, run, run)
    return x


def _sorted(x: TensorSSA) -> TensorSSA:
    for half in (1 << bit for bit in range(x.shape.bit_length() - 1)):
        x = _merged(_exchanged(x, half, 2 * half - 1), half)
    return x


def sort_row(start: Any, dtype: DType, extent: int) -> None:
    """`extent` is a power of two."""
    lanes = min(_LANES, extent)
    vectors, size = extent // lanes, lanes * bytes_of(dtype)

    def change_each(change: Callable[[TensorSSA], TensorSSA]) -> None:
        def one(offset: Any) -> None:
            write(start + offset, change(read(start + offset, dtype, lanes)))

        repeat((0, vectors * size, size), one)

    def step(level: Any, done: Any) -> None:
        """The first step of a level pairs each run with the next one reversed."""
        bit, is_first = Int64(1) << level - done, done == 0

        def turned(x: TensorSSA) -> Any:
            return where(is_first, x.gathered(reversed(range(lanes)), lanes), x)

        def exchange(pair: Any) -> None:
            low = pair + (pair & -bit)
            lower, upper = (
                start + x * size for x in (low, low ^ select(is_first, 2 * bit - 1, bit))
            )
            a, b = read(lower, dtype, lanes), turned(read(upper, dtype, lanes))
            write(lower, extreme("min", a, b))
            write(upper, turned(extreme("max", a, b)))

        repeat((0, vectors // 2, 1), exchange)

    def merge(level: Any) -> None:
        repeat((0, level + 1, 1), lambda done: step(level, done))
        change_each(lambda x: _merged(x, lanes))

    change_each(_sorted)
    repeat((0, vectors.bit_length() - 1, 1), merge)
