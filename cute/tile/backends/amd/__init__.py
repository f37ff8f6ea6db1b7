"""The tile compiler's back end for AMD GPUs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd, prod

from cute.core.numeric import DType
from cute.core.swizzle import Swizzle
from cute.isa.amd.instructions import MFMA_OPCODES
from cute.isa.amd.mma import Mfma
from cute.isa.mma import MmaRecord
from cute.isa.target import Target
from cute.tile.backend import CopyEngine, Pass
from cute.tile.backends.amd import buffer_loads
from cute.tile.backends.amd.mfma import interleave_mfma, keep_a_in_registers, widen_accumulators
from cute.tile.backends.amd.prefetching import copy_through_registers
from cute.tile.ir.register_layout import Shape
from cute.tile.ir.shared_layout import SharedLayout
from cute.tile.passes.allocate_memory import allocate_memory
from cute.tile.passes.assign_memory import assign_memory
from cute.tile.passes.canonicalize import canonicalize
from cute.tile.passes.infer_layouts import infer_layouts
from cute.tile.passes.insert_barriers import insert_barriers
from cute.tile.passes.insert_conversions import insert_conversions
from cute.tile.passes.pad_extents import pad_extents
from cute.tile.passes.schedule_grid import schedule_grid
from cute.tile.passes.schedule_loops import schedule_loops
from cute.tile.passes.select_copies import select_copies
from cute.tile.passes.select_mma import select_mma

_PASSES = (
    canonicalize,
    widen_accumulators,
    pad_extents,
    select_mma,
    keep_a_in_registers,
    assign_memory,
    interleave_mfma,
    infer_layouts,
    select_copies,
    schedule_loops,
    schedule_grid,
    copy_through_registers,
    insert_conversions,
    allocate_memory,
    insert_barriers,
)
_SIDE = 16
"""Of the MFMAs that are used. Those of 32 x 32 multiply no faster, and divide fewer shapes."""


class Amd:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.rules = buffer_loads.RULES

    def passes(self) -> Sequence[Pass]:
        return _PASSES

    def mma_candidates(self, a: DType, b: DType, c: DType, columns: int) -> Iterator[MmaRecord]:
        """They are transposed, so that results can feed another MMA and be stored as vectors."""
        for each in MFMA_OPCODES.values() if columns % _SIDE == 0 else ():
            if (each.a, each.b, each.c, each.m, each.blocks) == (b, a, c, _SIDE, 1):
                yield Mfma(a, b, c, _SIDE, _SIDE, each.k, transposed=True)

    def scaled_tiling(self, *_: object) -> None:
        return None

    sparse_tiling = scaled_tiling

    def copy_engines(self) -> Sequence[CopyEngine]:
        return [CopyEngine()]

    def shared_layout(self, shape: Shape, item: int, axis: int, unit: int = 0) -> SharedLayout:
        """Panels as wide as the banks, in which eight rows' vectors lie in different banks."""
        if not shape:
            return SharedLayout.row_major(shape, item)
        banks, vector = self._target.shared.row_bytes, self._target.vector_bytes
        row, rows = gcd(shape[axis] * item, unit * item, banks), prod(shape) // shape[axis]
        if row <= vector or rows % (banks // vector):  # Each panel must start the swizzle anew.
            return SharedLayout(shape, item, axis, shape[axis])
        bits, base, top = ((size - 1).bit_length() for size in (row // vector, vector, banks))
        return SharedLayout(shape, item, axis, row // item, Swizzle(bits, base, top - base))

    def can_read_in_place(self, operand: SharedLayout, is_k_major: bool) -> bool:
        """No MFMA takes its operands from shared memory."""
        return False
