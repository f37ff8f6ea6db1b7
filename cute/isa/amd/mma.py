"""AMD's family of matrix-core instructions: MFMA."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from cute.core.layout import Layout, concatenate, from_leaves
from cute.core.numeric import Float64
from cute.isa.amd.instructions import MFMA_OPCODES, MfmaOpcode
from cute.isa.amd.targets import WAVE_SIZE
from cute.isa.mma import MmaRecord
from cute.isa.target import Feature


def _layout(threads: list[tuple[int, int]], values: list[tuple[int, int]]) -> Layout:
    kept = [pair for pair in values if pair[0] > 1]
    return concatenate([from_leaves(threads), from_leaves(kept or [(1, 0)])])


@dataclass(frozen=True)
class Mfma(MmaRecord):
    """v_mfma, with all its operands in the registers of a wave.

    A `transposed` one gives the instruction B and A in that order, so that it computes the
    transpose of D. A lane then holds neighbours along N, in the layout that A has along K: a result
    can be the A of the next MMA without leaving its registers.

    With `m_repeats`, `n_repeats` or `k_repeats`, the record is that many instructions, interleaved
    so that a lane's elements of A and B are neighbours along that axis, for wider loads.
    """

    family, threads = "mfma", WAVE_SIZE
    transposed: bool = False
    m_repeats: int = 1
    n_repeats: int = 1
    k_repeats: int = 1

    def __post_init__(self) -> None:
        shapes = [
            tuple(x * r for x, r in zip(each, self.repeats, strict=True)) for each in self._opcodes
        ]
        self.check_supported(
            bool(shapes),
            "multiply f16, bf16, tf32, f32 or FNUZ fp8 into Float32, Int8 into Int32, or f64.",
        )
        self.check_supported(self.shape in shapes, f"for {self.a}, use a shape in {shapes}.")

    @property
    def repeats(self) -> tuple[int, int, int]:
        return self.m_repeats, self.n_repeats, self.k_repeats

    @property
    def _opcodes(self) -> dict[tuple[int, int, int], MfmaOpcode]:
        """The single-block instructions for its types, by shape."""
        types = (self.b, self.a, self.c) if self.transposed else (self.a, self.b, self.c)
        alike = (x for x in MFMA_OPCODES.values() if (x.a, x.b, x.c) == types and x.blocks == 1)
        return {(each.m, each.n, each.k): each for each in alike}

    @cached_property
    def opcode(self) -> MfmaOpcode:
        m, n, k = (x // r for x, r in zip(self.shape, self.repeats, strict=True))
        return self._opcodes[m, n, k]

    @property
    def needs(self) -> Feature:
        return Feature.MFMA

    def _input(self, repeats: int) -> Layout:
        """Lanes go down the rows first. Each group of lanes has its own run along K."""
        side, run = self.opcode.m, self.opcode.inputs_per_lane * self.k_repeats
        rows = side * repeats
        return _layout(
            [(side, repeats), (WAVE_SIZE // side, run * rows)], [(run, rows), (repeats, 1)]
        )

    def _output(self) -> Layout:
        """Lanes go along the columns first. The groups of lanes take four rows each, in turn."""
        side, run = self.opcode.m, 1 if self.c is Float64 else 4
        groups, steps = WAVE_SIZE // side, (self.m_repeats, self.n_repeats * self.m)
        row, column = steps[::-1] if self.transposed else steps
        own = [(run, row), (side // groups // run, groups * run * row)]
        repeats = [(self.m_repeats, 1), (self.n_repeats, self.m)]
        return _layout([(side, column), (groups, run * row)], own + repeats)

    @cached_property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        return self._input(self.m_repeats), self._input(self.n_repeats), self._output()
