"""How the kernels that reduce nothing divide an array among blocks."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import cute
from cute import tile
from cute.kernels.arrays import HALF_TYPES
from cute.kernels.pdl import has_pdl, overlap_launches
from cute.kernels.rows.blocks import Chunk, coordinates
from cute.kernels.rows.launching import ArraySpec, spec_of
from cute.runtime.dlpack import Array

FLOATS = (*HALF_TYPES, cute.Float32)
INDICES = (cute.Int64, cute.Int32)
_ELEMENTS, _THREADS, _MIN_WIDTH, _MAX_WIDTH = 4096, 256, 32, 1024
_MAX_ROWS = 2**31 - _ELEMENTS


class Tiling(NamedTuple):
    """A block takes `rows` by `width` elements of the kernel's first array.

    A kernel starts with `chunk` or `head_coordinates`, which wait for the previous kernel.
    """

    rows: int
    width: int

    @classmethod
    def of(cls, columns: int) -> Tiling:
        width = min(max(1 << (columns - 1).bit_length(), _MIN_WIDTH), _MAX_WIDTH)
        return cls(_ELEMENTS // width, width)

    def launch(self, kernel: Any, x: cute.Tensor, *others: Any) -> None:
        down = cute.ceil_div(cute.size(x.shape[:-1]), self.rows)
        grid = down * cute.ceil_div(x.shape[-1], self.width)
        kernel(self, x, *others).launch(grid=grid, block=_THREADS, use_pdl=has_pdl())

    def chunk(self, x: cute.Tensor) -> Chunk:
        """The running block's part of `x`."""
        overlap_launches()
        down, across = divmod(cute.arch.block_idx()[0], cute.ceil_div(x.shape[-1], self.width))
        return Chunk(cute.Int64(down) * self.rows, across * self.width, (self.rows, self.width))

    def head_coordinates(self, x: cute.Tensor) -> tuple[Any, ...]:
        """For an `x` of `heads_spec`: a column of the block's coordinates in each leading axis."""
        overlap_launches()
        rows = cute.arch.block_idx()[0] * self.rows + tile.iota(self.rows)[:, None]
        return coordinates(rows, x.shape[1:-1])


def heads_spec(array: Array) -> ArraySpec | None:
    """The kernel sees every axis of the array, after one more of extent 1."""
    return spec_of(array, kept=len(array.shape))


def heads_tiling(name: str, array: Array) -> Tiling:
    """A tiling in which each block has whole rows."""
    if array.shape[-1] > _MAX_WIDTH or prod(array.shape[:-1]) > _MAX_ROWS:
        raise cute.ArgumentError(
            f"`{name}` has the shape {array.shape}",
            fix=f"pass at most {_MAX_ROWS:,} heads in all, of at most {_MAX_WIDTH} elements.",
        )
    return Tiling.of(array.shape[-1])
