"""Shifted copies of a weight, for rows that do not start on 16-byte boundaries.

The aligned vectors of such a row meet the weight at another offset in each row. With a copy for
each offset, the weight is loaded in aligned vectors too.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import tile
from cute.kernels.arrays import Result
from cute.kernels.pdl import has_pdl, overlap_launches
from cute.kernels.rows.launching import launcher, spec_of
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array

_SHIFTS = 8
"""The most elements in a vector of floats."""
_LINE_ELEMENTS = 64
"""Each copy starts on a line of L2."""


class ShiftConfig(NamedTuple):
    """A block writes `width` columns of every copy."""

    width: int = 256

    def launch(self, kernel: Any, vector: cute.Tensor, copies: cute.Tensor) -> None:
        grid = cute.ceil_div(copies.shape[-1], self.width)
        kernel(self, vector, copies).launch(grid=grid, block=self.width, use_pdl=has_pdl())


@cute.kernel
def shift_kernel(config: ShiftConfig, vector: cute.Tensor, copies: cute.Tensor) -> None:
    overlap_launches()
    first = cute.arch.block_idx()[0] * config.width
    columns = first + tile.iota(_SHIFTS)[:, None] + tile.iota(config.width)
    tile.store(copies, tile.load(vector[0, None], (columns,)), (0, first))


class ShiftedCopies:
    """Makes a matrix whose row i is `vector` without its first i elements, if that `is_wanted`.

    Otherwise, or if there is no vector, it gives back what it is called with.
    """

    def __init__(self, vector: Array | None, is_wanted: bool) -> None:
        self.described, self._launch = vector, None
        if vector and is_wanted:
            columns = cute.round_up(vector.shape[0], _LINE_ELEMENTS)
            self._result = Result(vector.dtype, (_SHIFTS, columns))
            self.described = self._result.described(vector.device)
            specs = spec_of(vector), spec_of(self.described)
            self._launch = launcher(machine_of(vector.device), shift_kernel, ShiftConfig(), *specs)

    def __call__(self, vector: Any) -> Any:
        if not self._launch:
            return vector
        self._launch(vector, copies := self._result.scratch(vector))
        return copies
