"""NVIDIA's families of tensor-core instructions: mma.sync and wgmma."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from cute.core.layout import Layout, concatenate, from_leaves
from cute.core.numeric import (
    BFloat16,
    DType,
    Float4E2M1FN,
    Float6E2M3FN,
    Float6E3M2FN,
    Float8E4M3FN,
    Float8E5M2,
    Float16,
    Float32,
    Float64,
    Int8,
    Int32,
    TFloat32,
    Uint8,
)
from cute.core.tensor import AddressSpace
from cute.isa.mma import Completion, MmaRecord
from cute.isa.nvidia.scale_factors import scaled_kind
from cute.isa.nvidia.targets import WARP_SIZE, WARPGROUP_SIZE
from cute.isa.target import Feature

SPARSE_K = 32
_FP8 = (Float8E4M3FN, Float8E5M2)
_ACCUMULATORS: dict[tuple[DType, ...], tuple[DType, ...]] = {
    (Float16,): (Float32, Float16),
    (BFloat16,): (Float32,),
    (TFloat32,): (Float32,),
    (Float64,): (Float64,),
    (Int8, Uint8): (Int32,),
    _FP8: (Float32, Float16),
}
"""For each group of types that A and B may mix, the types that C may have."""


def _check_types(mma: MmaRecord) -> None:
    allowed = [c for group, c in _ACCUMULATORS.items() if mma.a in group and mma.b in group]
    mma.check_supported(
        bool(allowed), "multiply f16, bf16, tf32, f64, int8 or fp8 by the same type."
    )
    mma.check_supported(mma.c in allowed[0], f"accumulate {mma.a} in one of {allowed[0]}.")


def _fragment(rows: int, columns: int, run: int, warps: int = 1) -> tuple[Layout, list[Layout]]:
    """Threads and values of the pattern that tensor cores use for every operand in registers.

    Four lanes hold a row, `run` neighbouring columns each, and a warp holds eight rows. A thread's
    further values lie eight rows down, and then further right.
    """
    threads = [(4, run * rows), (8, 1), (warps, 16)][: 2 + (warps > 1)]
    values = [(run, rows), (rows // warps // 8, 8), (columns // (4 * run), 4 * run * rows)]
    return from_leaves(threads), [Layout(*pair) for pair in values]


def _registers(rows: int, columns: int, run: int, warps: int = 1) -> Layout:
    threads, values = _fragment(rows, columns, run, warps)
    return concatenate([threads, from_leaves([(v.shape, v.stride) for v in values if v.shape > 1])])


def _per_register(dtype: DType) -> int:
    return max(32 // dtype.width, 1)


@dataclass(frozen=True)
class WarpMma(MmaRecord):
    """mma.sync, with all its operands in the registers of a warp."""

    family, threads = "mma", WARP_SIZE

    def __post_init__(self) -> None:
        _check_types(self)
        depths = [256 // self.a.width] + [128 // self.a.width] * (self.a not in _FP8)
        shapes = [(8, 8, 4)] if self.a is Float64 else [(16, 8, k) for k in depths]
        self.check_supported(self.shape in shapes, f"for {self.a}, use a shape in {shapes}.")

    @property
    def needs(self) -> Feature:
        return Feature.FP8 if self.a in _FP8 else Feature.MMA_SYNC

    @cached_property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        run = _per_register(self.a)
        a, b = (_registers(rows, self.k, run) for rows in (self.m, self.n))
        return a, b, _registers(self.m, self.n, 2)


@dataclass(frozen=True)
class NarrowWarpMma(MmaRecord):
    """sm_120's mma.sync of 8-, 6- and 4-bit floats, with or without scale factors.

    With K = 32, each element has a byte of its own, and a 4-bit one is in its bits 2 to 5. With
    K = 64, 4-bit elements are packed. A thread's scale factors are the low bytes of one register.
    """

    family, threads = "narrow_mma", WARP_SIZE
    scale: DType | None = None
    scale_block: int = 0

    def __post_init__(self) -> None:
        types = (*_FP8, Float6E2M3FN, Float6E3M2FN, Float4E2M1FN)
        self.check_supported(self.a in types and self.b in types, f"multiply types in {types}.")
        allowed = (Float32,) if self.scale else (Float32, Float16)
        self.check_supported(self.c in allowed, f"accumulate in one of {allowed}.")
        shape = (16, 8, 64 if self.kind.startswith("mxf4") else 32)
        self.check_supported(self.shape == shape, f"use the shape {shape}.")
        self.check_supported(
            (self.scale_block == 16) == (self.scale is Float8E4M3FN),
            "scale blocks of 16 by Float8E4M3FN.",
        )

    @cached_property
    def kind(self) -> str:
        """PTX's `.kind`."""
        return scaled_kind(self, self.scale, self.scale_block) if self.scale else "f8f6f4"

    @property
    def needs(self) -> Feature:
        return Feature.MMA_SYNC_F8F6F4

    def container(self, operand: str) -> DType:
        dtype = super().container(operand)
        return Int8 if dtype.width < 8 and self.k == 32 else dtype

    @cached_property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        a, b = (_registers(rows, self.k, self.k // 8) for rows in (self.m, self.n))
        return a, b, _registers(self.m, self.n, 2)

    @property
    def scale_layouts(self) -> tuple[Layout, Layout]:
        """(thread, value) -> the element of A, and of B, whose scale factor the thread holds."""
        return (
            Layout(((2, 2, 8), self.k), ((8, 0, 1), self.m)),
            Layout(((4, 8), self.k), ((0, 1), self.n)),
        )


@dataclass(frozen=True)
class WarpgroupMma(MmaRecord):
    """wgmma. B is in shared memory, as is A unless `a_in_registers`. A major is "K" or "MN"."""

    family, threads, is_async, completion = "wgmma", WARPGROUP_SIZE, True, Completion.WAIT_GROUP
    a_in_registers: bool
    a_major: str
    b_major: str

    def __post_init__(self) -> None:
        _check_types(self)
        self.check_supported(self.a is not Float64, "use mma.sync for Float64.")
        depth = 256 // self.a.width * (1 + self.is_sparse)
        step = 16 if self.c is Int32 and self.n > 24 else 8
        self.check_supported(
            (self.m, self.k) == (64, depth) and self.n in range(step, 257, step),
            f"for {self.a}, use the shape (64, N, {depth}) with N a multiple of {step} up to 256.",
        )
        majors = ("K", "MN") if self.a.width == 16 else ("K",)
        self.check_supported(
            self.b_major in majors and self.a_major in (("K",) if self.a_in_registers else majors),
            "only 16-bit operands in shared memory can be MN-major; use OperandMajorMode.K.",
        )

    @property
    def needs(self) -> Feature:
        return Feature.WGMMA

    def space_of(self, operand: str) -> AddressSpace:
        in_shared = operand == "B" or (operand == "A" and not self.a_in_registers)
        return AddressSpace.smem if in_shared else AddressSpace.rmem

    @cached_property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        shapes = (self.m, self.depth_of_a), (self.n, self.k)
        a, b = (Layout((128, shape), (0, (1, shape[0]))) for shape in shapes)
        if self.a_in_registers:
            a = _registers(self.m, self.depth_of_a, _per_register(self.a), warps=4)
        threads, values = _fragment(self.m, self.n, 2, warps=4)
        return a, b, concatenate([threads, concatenate(values)])


def _metadata_layout(mma: MmaRecord) -> Layout:
    """(thread, value) -> column-major index into a sparse MMA's (M, 2) 16-bit words of metadata.

    Two of each four lanes supply them, for rows that are eight apart. The other two hold copies.
    """
    threads = [(2, mma.m), (2, 0), (8, 1), (mma.m // 16, 16)]
    return concatenate([from_leaves(threads), Layout(2, 8)])


@dataclass(frozen=True)
class SparseWarpMma(WarpMma):
    """mma.sp of 16-bit floats."""

    family, is_sparse = "sparse_mma", True

    def __post_init__(self) -> None:
        _check_types(self)
        is_known = (self.a.width, *self.shape) == (16, 16, 8, SPARSE_K)
        self.check_supported(is_known, f"use 16-bit floats, and the shape (16, 8, {SPARSE_K}).")

    @cached_property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        shapes = (self.m, self.depth_of_a), (self.n, self.k), (self.m, self.n)
        a, b, c = (_registers(*shape, 2) for shape in shapes)
        return a, b, c

    @property
    def metadata(self) -> Layout:
        return _metadata_layout(self)


@dataclass(frozen=True)
class SparseWarpgroupMma(WarpgroupMma):
    """wgmma.sp of 16-bit floats."""

    family, is_sparse = "sparse_wgmma", True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_supported(self.a.width == 16, "use 16-bit floats.")

    @property
    def metadata(self) -> Layout:
        return _metadata_layout(self)
