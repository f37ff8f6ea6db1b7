"""Blackwell's tcgen05.mma: its records, instruction descriptors and layouts in tensor memory."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from cute.core import tuples
from cute.core.layout import Layout
from cute.core.numeric import (
    BFloat16,
    DType,
    Float4E2M1FN,
    Float6E2M3FN,
    Float6E3M2FN,
    Float8E4M3FN,
    Float8E5M2,
    Float8E8M0FNU,
    Float16,
    Float32,
    Int8,
    Int32,
    TFloat32,
    Uint8,
)
from cute.core.tensor import AddressSpace
from cute.core.tuples import Tree
from cute.isa.mma import Completion, MmaRecord
from cute.isa.nvidia import tmem
from cute.isa.nvidia.scale_factors import scaled_kind
from cute.isa.nvidia.targets import TMEM_LANES
from cute.isa.target import Feature

_NARROW: dict[DType, int] = {
    Float8E4M3FN: 0,
    Float8E5M2: 1,
    Float6E2M3FN: 3,
    Float6E3M2FN: 4,
    Float4E2M1FN: 5,
}
FORMATS: dict[str, dict[DType, int]] = {
    "f16": {Float16: 0, BFloat16: 1},
    "tf32": {TFloat32: 2},
    "i8": {Uint8: 0, Int8: 1},
    "f8f6f4": _NARROW,
    "mxf8f6f4": _NARROW,
    "mxf4": {Float4E2M1FN: 1},
    "mxf4nvf4": {Float4E2M1FN: 1},
}
"""For each kind of MMA, the types of A and B, and their codes in the instruction descriptor."""
_ACCUMULATOR_FORMATS = {Float16: 0, Float32: 1, Int32: 2}
NEGATE_A, NEGATE_B = 1 << 13, 1 << 14
SCALE_A_SHIFT, SCALE_B_SHIFT = 29, 4
"""Where the instruction descriptor says which byte of a column holds the first scale factor."""


def instruction_descriptor(
    kind: str,
    types: tuple[DType, DType, DType],
    shape_mn: tuple[int, int],
    majors: tuple[str, str] = ("K", "K"),
    *,
    scale: DType | None = None,
    saturate: bool = False,
) -> int:
    """The 32-bit descriptor of a dense MMA with the `types` of A, B and C. Nothing is checked."""
    (a, b, c), (m, n) = types, shape_mn
    bits = FORMATS[kind][a] << 7 | FORMATS[kind][b] << 10 | n >> 3 << 17 | m >> 4 << 24
    bits |= (majors[0] == "MN") << 15 | (majors[1] == "MN") << 16
    if scale is None:
        return bits | saturate << 3 | _ACCUMULATOR_FORMATS[c] << 4
    return bits | (scale is Float8E8M0FNU) << 23


@dataclass(frozen=True)
class Tcgen05Mma(MmaRecord):
    """tcgen05.mma, for one block or a pair. C is in tensor memory, and B in shared memory.

    A "thread" of its layouts is one block of the `cta_group`. With a `scale` type, each
    `scale_block` elements along K share a scale factor, which is in tensor memory.
    """

    family, is_async, completion, is_elected = "tcgen05", True, Completion.MBARRIER, True
    cta_group: int = 1
    a_in_tmem: bool = False
    a_major: str = "K"
    b_major: str = "K"
    scale: DType | None = None
    scale_block: int = 0

    def __post_init__(self) -> None:
        self.check_supported(self.cta_group in (1, 2), "use one block or a pair.")
        self._check_types()
        self._check_shape()
        for dtype, major in ((self.a, self.a_major), (self.b, self.b_major)):
            self.check_supported(
                major == "K" or (major == "MN" and not self.kind.startswith("mxf4")),
                f"packed {dtype} must be K-major.",
            )
        self.check_supported(
            self.a_major == "K" or not self.a_in_tmem, "an A in tensor memory must be K-major."
        )

    def _check_types(self) -> None:
        formats = FORMATS[self.kind]
        self.check_supported(
            self.a in formats and self.b in formats and (self.kind != "f16" or self.a is self.b),
            "multiply f16, bf16 or tf32 by the same type, 8-bit integers by each other, or floats "
            "of 8 bits or fewer by each other. Only the last can have scale factors.",
        )
        has_halves = self.kind == "f8f6f4" or self.a is Float16
        allowed = (Int32,) if self.kind == "i8" else (Float32, Float16)[: 1 + has_halves]
        self.check_supported(self.c in allowed, f"accumulate in one of {allowed}.")

    def _check_shape(self) -> None:
        group = self.cta_group
        rows = (128, 128 * group) if self.scale else (64 * group, 128 * group)
        depth = 256 // self.container("A").width
        is_coarse = self.kind == "i8" and (group == 2 or self.n > 32)
        transposes_bytes = self.b_major == "MN" and self.b.width <= 8
        step = 8 * group * (2 if is_coarse or transposes_bytes else 1)
        self.check_supported(
            self.m in rows and self.k == depth and self.n in range(step, 257, step),
            f"use an M in {sorted({*rows})}, an N that is a multiple of {step} up to 256, "
            f"and K = {depth}.",
        )

    @cached_property
    def kind(self) -> str:
        """PTX's `.kind`."""
        if self.scale:
            return scaled_kind(self, self.scale, self.scale_block)
        return next((kind for kind, types in FORMATS.items() if self.a in types), "f16")

    @property
    def threads(self) -> int:  # type: ignore[override]
        return self.cta_group

    @property
    def needs(self) -> Feature:
        return Feature.TCGEN05_INT8 if self.kind == "i8" else Feature.TCGEN05

    @property
    def descriptor(self) -> int:
        """The instruction descriptor, with no negation and scale factors from a column's byte 0."""
        types, majors = (self.a, self.b, self.c), (self.a_major, self.b_major)
        return instruction_descriptor(self.kind, types, (self.m, self.n), majors, scale=self.scale)

    def space_of(self, operand: str) -> AddressSpace:
        in_shared = operand == "B" or (operand == "A" and not self.a_in_tmem)
        return AddressSpace.smem if in_shared else AddressSpace.tmem

    def container(self, operand: str) -> DType:
        dtype = super().container(operand)
        return Uint8 if dtype.width < 8 and not self.kind.startswith("mxf4") else dtype

    @cached_property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        def halves(rows: int, columns: int) -> Layout:
            own = rows // self.cta_group
            return Layout((self.cta_group, (own, columns)), (own % rows, (1, rows)))

        return halves(self.m, self.k), halves(self.n, self.k), halves(self.m, self.n)

    def tmem_layout(self, operand: str, partition_shape: Tree) -> Layout:
        """One block's C, or its A, in tensor memory. The shape is ((rows, columns), tiles, ...).

        An accumulator takes a whole column for each value, and A is packed.
        """
        rows, columns = self.m // self.cta_group, self.n if operand == "C" else self.k
        lanes, spacing = TMEM_LANES, 1
        if rows == lanes or (operand == "A" and self.cta_group == 2):  # Such an A is held twice.
            atom = Layout((lanes, columns), (1, lanes))
        elif self.cta_group == 2:
            atom = Layout((rows, (columns // 2, 2)), (1, (lanes, rows)))
        else:
            # Half of each warp's lanes. The next tile takes the others, unless A is there too:
            # it must have the same lanes as C.
            atom, spacing = Layout(((16, 4), columns), ((1, 32), lanes)), 1 + self.a_in_tmem
        dtype = self.container(operand)
        step = 32 // dtype.width if operand == "C" else 1
        return tmem.tiled(atom, tuples.modes(partition_shape)[1:], dtype, step, spacing)
