"""Where each element of a tile is in shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

from cute.core.layout import Layout
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.core.tuples import round_up
from cute.tile.ir.register_layout import Coordinates, Shape

_PLAIN_ALIGNMENT, _BULK_ALIGNMENT, _MOST_ALIGNMENT = 16, 128, 1024


@dataclass(frozen=True)
class SharedLayout:
    """Panels, one after another, that each hold `panel` elements along `axis` of every row.

    `item` is the bytes of an element. `swizzle` acts on byte offsets.
    """

    shape: Shape
    item: int
    axis: int
    panel: int
    swizzle: Swizzle | None = None

    @classmethod
    def row_major(cls, shape: Shape, item: int) -> SharedLayout:
        return cls(shape, item, len(shape) - 1, shape[-1] if shape else 1)

    @property
    def rows(self) -> int:
        return prod(self.shape) // self.shape[self.axis]

    @property
    def row_bytes(self) -> int:
        return self.panel * self.item

    @property
    def alignment(self) -> int:
        """What a swizzle needs, as it acts on whole addresses, and what a bulk copy needs.

        A bulk copy may fill a swizzled buffer, or a vector whose bytes are a multiple of 128.
        """
        if self.swizzle:
            return min(max(self.swizzle.period, _BULK_ALIGNMENT), _MOST_ALIGNMENT)
        is_bulk_vector = len(self.shape) == 1 and self.row_bytes % _BULK_ALIGNMENT == 0
        return _BULK_ALIGNMENT if is_bulk_vector else _PLAIN_ALIGNMENT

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
        """The byte offset of an element."""
        offset = self.unswizzled(at)
        return self.swizzle(offset) if self.swizzle and self.swizzle.num_bits else offset

    def as_layout(self) -> Layout | ComposedLayout:
        """From coordinates to offsets in elements."""

        def step(axis: int, by: int) -> int:
            at = [by * (each == axis) for each in range(len(self.shape))]
            return int(self.unswizzled(at) // self.item)

        modes = [
            ((self.panel, extent // self.panel), (1, step(axis, self.panel)))
            if axis == self.axis and self.panel < extent
            else (extent, step(axis, 1))
            for axis, extent in enumerate(self.shape)
        ]
        layout = Layout(*zip(*modes or [(1, 0)], strict=True))
        if self.swizzle and self.swizzle.num_bits:
            return ComposedLayout(self.swizzle.rescaled(8 * self.item, 8), 0, layout)
        return layout
