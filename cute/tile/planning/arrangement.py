"""Where each element of a tile is in shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

from cute.core.swizzle import Swizzle
from cute.core.tuples import round_up
from cute.isa.nvidia.shared_tiles import ROW_BYTES, UNIT, swizzle_for
from cute.isa.nvidia.targets import BANK_ROW_BYTES
from cute.tile.distribution import Coordinates, Shape

PATTERN_ROWS = 8


@dataclass(frozen=True)
class Arrangement:
    """Panels, one after another, that each hold `panel` elements along `axis` of every row.

    `item` is the bytes of an element. `swizzle` acts on byte offsets.
    """

    shape: Shape
    item: int
    axis: int
    panel: int
    swizzle: Swizzle | None = None

    @classmethod
    def plain(cls, shape: Shape, item: int) -> Arrangement:
        return cls(shape, item, len(shape) - 1, shape[-1] if shape else 1)

    @classmethod
    def for_hardware(cls, shape: Shape, item: int, axis: int, unit: int = 0) -> Arrangement:
        """That of TMA and wgmma with the widest panels that divide `unit`, if the shape has one."""
        if not shape:
            return cls.plain(shape, item)
        row = gcd(shape[axis] * item, unit * item, ROW_BYTES[-1])
        if row < UNIT or prod(shape) // shape[axis] % PATTERN_ROWS:
            return cls(shape, item, axis, shape[axis])
        return cls(shape, item, axis, row // item, swizzle_for(row))

    @classmethod
    def candidates(cls, shape: Shape, item: int) -> Iterator[Arrangement]:
        """Those to try for a tile that only threads access, the simplest first."""
        yield cls.plain(shape, item)
        top, bank = (prod(shape) * item - 1).bit_length(), BANK_ROW_BYTES.bit_length() - 1
        for base in (4, 3, 2):
            for axis in (each for each in reversed(range(len(shape))) if shape[each] > 1):
                for shift in range(bank - base, top - base) if 1 << base >= item else ():
                    yield cls(shape, item, axis, shape[axis], Swizzle(bank - base, base, shift))

    @property
    def rows(self) -> int:
        return prod(self.shape) // self.shape[self.axis]

    @property
    def row_bytes(self) -> int:
        return self.panel * self.item

    @property
    def alignment(self) -> int:
        """At least that of a hardware swizzle's pattern, which acts on whole addresses."""
        return min(max(self.swizzle.period, BANK_ROW_BYTES), 1024) if self.swizzle else UNIT

    @property
    def bytes(self) -> int:
        size: int = round_up(prod(self.shape) * self.item, self.alignment)
        return size

    def unswizzled(self, at: Coordinates) -> Any:
        if not self.shape:
            return 0
        row, along = 0, at[self.axis]
        for axis, (x, extent) in enumerate(zip(at, self.shape, strict=True)):
            row = row if axis == self.axis else row * extent + x
        if self.panel < self.shape[self.axis]:
            row, along = row + along // self.panel * self.rows, along % self.panel
        return (row * self.panel + along) * self.item

    def __call__(self, at: Coordinates) -> Any:
        offset = self.unswizzled(at)
        return self.swizzle(offset) if self.swizzle and self.swizzle.num_bits else offset
