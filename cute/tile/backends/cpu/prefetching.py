"""Software prefetching, which overlaps memory latency with computation.

The next tile of a load or store is predicted with a constant stride from the last two. A wrong
prediction costs only time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cute.core.numeric import DType, Int64, select
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import only_if
from cute.dialects.targets import native as c
from cute.tile.backends.cpu.values import Array, bytes_of
from cute.tile.ir.register_layout import Coordinates, Shape

LINE_BYTES = 64
_INTO_L1 = {"rw": "0 : i32", "hint": "3 : i32", "cache": "1 : i32"}

Fetcher = Callable[[Iterable[Coordinates], int], None]
"""What a sweep calls with the starts of the vectors that it reads, and their length."""


def prefetch(address: Any, size: int) -> None:
    """Unaligned bytes lie in two cache lines, but the first came with the bytes before them."""
    for offset in range(min(size, LINE_BYTES) - 1, size, LINE_BYTES):
        pointer = c.as_pointer(address + offset)
        current().operation("llvm.intr.prefetch", (), [pointer], _INTO_L1)


def in_rows(items: Sequence[Any], axis: int) -> tuple[Any, ...]:
    """`items` with the one for `axis` last, so that a tile and its transpose look the same."""
    return *items[:axis], *items[axis + 1 :], items[axis]


@dataclass(frozen=True, eq=False)
class Prefetcher:
    """`shape` is given `in_rows`. `words` hold the last start, the next, and strides."""

    dtype: DType
    shape: Shape
    words: Any

    def record(self, part: Array, axis: int, is_wanted: Any) -> None:
        """Record this tile and predict the next. Unless that `is_wanted`, the prediction is 0."""
        start, last = part.start, c.load(self.words, Int64)
        guess = select(is_wanted, 2 * start - last, 0)
        for at, word in enumerate([start, guess, *in_rows(part.strides, axis)[:-1]]):
            c.store(self.words + 8 * at, Int64(word))

    def fetcher(self, axis: int) -> Fetcher:
        item = bytes_of(self.dtype)
        start, *steps = (c.load(self.words + 8 + 8 * at, Int64) for at in range(len(self.shape)))
        guess = Array(self.dtype, start, (*steps, item))

        def fetch(starts: Iterable[Coordinates], lanes: int) -> None:
            with only_if(start != 0):
                for at in starts:
                    prefetch(guess(in_rows(at, axis)), lanes * item)

        return fetch
