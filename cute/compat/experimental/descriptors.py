"""The primitives' builders of tcgen05's descriptors and tensor-memory addresses."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from cute.compat.experimental.arrays import TmemPointer
from cute.compat.experimental.operands import shared_pointer
from cute.core.numeric import DType, Float16, Int32, Int64
from cute.errors import ArgumentError
from cute.isa.nvidia.targets import WARP_SIZE

__all__ = [
    "Tcgen05InstrDesc",
    "Tcgen05MxInstrDesc",
    "Tcgen05MxOmmaInstrDesc",
    "Tcgen05SmemDesc",
    "Tcgen05SmemSwizzle",
    "TmemAddr",
    "make_tmem_ptr",
    "make_tmem_ptr_from_warp_row_col",
]

_NARROW = {"e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}
_OPERANDS = {"f16": 0, "bf16": 1, "tf32": 2, "f32": 2, "u8": 0, "i8": 1, **_NARROW}
_ACCUMULATORS = {"f16": 0, "f32": 1, "i32": 2}


class Tcgen05SmemSwizzle(IntEnum):
    NONE = 0
    SWIZZLE_128B_ATOM_32B = 1
    SWIZZLE_128B = 2
    SWIZZLE_64B = 4
    SWIZZLE_32B = 6


@dataclass(frozen=True)
class Tcgen05SmemDesc:
    """A matrix descriptor. Adding 1 moves its start by 16 bytes."""

    bits: Any

    @classmethod
    def build(
        cls,
        start_address: Any,
        leading_byte_offset: Any = 0,
        stride_byte_offset: Any = 0,
        *,
        base_offset: Any = 0,
        layout: int = Tcgen05SmemSwizzle.NONE,
    ) -> Tcgen05SmemDesc:
        places = shared_pointer(start_address).toint(), leading_byte_offset, stride_byte_offset
        start, leading, stride = ((Int64(each) & 0x3FFFF) >> 4 for each in places)
        fixed = Int64(1) << 46 | Int64(base_offset) << 49 | Int64(int(layout)) << 61
        return cls(start | leading << 16 | stride << 32 | fixed)

    def __add__(self, units: Any) -> Tcgen05SmemDesc:
        return Tcgen05SmemDesc(self.bits + Int64(units))

    def advance_start_address(self, byte_offset: Any) -> Tcgen05SmemDesc:
        return self.__add__(byte_offset >> 4)


def _code(dtype: DType, codes: dict[str, int]) -> int:
    if dtype.short_name not in codes:
        raise ArgumentError(
            f"this instruction descriptor has no code for {dtype}", fix=f"use one of {[*codes]}."
        )
    return codes[dtype.short_name]


def _common_fields(m: int, n: int, a: int, b: int, a_major: int, b_major: int) -> int:
    if m not in (32, 64, 128, 256) or n not in range(8, 257, 8):
        raise ArgumentError(
            f"no tcgen05 MMA has M = {m} and N = {n}",
            fix="use an M of 32, 64, 128 or 256, and a multiple of 8 up to 256 for N.",
        )
    return a << 7 | b << 10 | a_major << 15 | b_major << 16 | n >> 3 << 17 | m >> 4 << 24


@dataclass(frozen=True)
class Tcgen05InstrDesc:
    """The instruction descriptor of the kinds f16, tf32, f8f6f4 and i8. A major of 1 is MN."""

    bits: Any

    @classmethod
    def build(
        cls,
        *,
        c_dtype: DType,
        n_dim: int,
        m_dim: int,
        a_dtype: DType = Float16,
        b_dtype: DType = Float16,
        a_major: int = 0,
        b_major: int = 0,
    ) -> Tcgen05InstrDesc:
        a, b = (_code(each, _OPERANDS) for each in (a_dtype, b_dtype))
        fields = _common_fields(m_dim, n_dim, a, b, a_major, b_major)
        return cls(Int32(fields | _code(c_dtype, _ACCUMULATORS) << 4))


@dataclass(frozen=True)
class Tcgen05MxInstrDesc:
    """That of the kind mxf8f6f4. A `scale_format` of 1 is UE8M0, and 0 is UE4M3."""

    bits: Any
    _codes = _NARROW

    @classmethod
    def build(
        cls,
        *,
        a_dtype: DType,
        b_dtype: DType,
        scale_format: int,
        n_dim: int,
        m_dim: int,
        a_major: int = 0,
        b_major: int = 0,
    ) -> Tcgen05MxInstrDesc:
        a, b = (_code(each, cls._codes) for each in (a_dtype, b_dtype))
        return cls(Int32(_common_fields(m_dim, n_dim, a, b, a_major, b_major) | scale_format << 23))

    def set_sf_ids(self, a_sf_id: Any, b_sf_id: Any) -> Tcgen05MxInstrDesc:
        """The descriptor that starts at these bytes of each word of scale factors."""
        others = self.bits & ~(3 << 29 | 3 << 4)
        return type(self)(others | Int32(a_sf_id) << 29 | Int32(b_sf_id) << 4)


class Tcgen05MxOmmaInstrDesc(Tcgen05MxInstrDesc):
    """That of the kinds mxf4 and mxf4nvf4."""

    _codes = {"e2m1": 1}  # noqa: RUF012


@dataclass(frozen=True)
class TmemAddr:
    """An address in tensor memory, as its row (lane) and column."""

    bits: Any

    @classmethod
    def from_row_col(cls, row_id: Any, col_id: Any) -> TmemAddr:
        return cls(Int32(row_id) << 16 | Int32(col_id))

    @property
    def row_id(self) -> Any:
        return self.bits >> 16

    @property
    def col_id(self) -> Any:
        return self.bits & 0xFFFF

    def as_ptr(self, dtype: DType) -> TmemPointer:
        return make_tmem_ptr(self.bits, dtype)


def make_tmem_ptr(address: Any, dtype: DType) -> TmemPointer:
    return TmemPointer(Int32(address), dtype)


def make_tmem_ptr_from_warp_row_col(base: Any, warp: Any, col: Any, dtype: DType) -> TmemPointer:
    """The pointer to the column `col` of the lanes that `warp` can access."""
    return TmemAddr.from_row_col(TmemAddr(base).row_id + warp % 4 * WARP_SIZE, col).as_ptr(dtype)
