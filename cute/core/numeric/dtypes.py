"""The element types of each width."""

from __future__ import annotations

import math
from typing import Any

from cute.core.numeric.scalars import (
    Float,
    Integer,
)


class Int4(Integer):
    """A signed 4-bit integer. In memory two share a byte, the first in its low half."""

    __slots__ = ()
    short_name, width, signed = "i4", 4, True


class Int8(Integer):
    """A signed 8-bit integer."""

    __slots__ = ()
    short_name, width, signed = "i8", 8, True


class Int16(Integer):
    """A signed 16-bit integer."""

    __slots__ = ()
    short_name, width, signed = "i16", 16, True


class Int32(Integer):
    """A signed 32-bit integer."""

    __slots__ = ()
    short_name, width, signed = "i32", 32, True


class Int64(Integer):
    """A signed 64-bit integer."""

    __slots__ = ()
    short_name, width, signed = "i64", 64, True


class Uint4(Integer):
    """An unsigned 4-bit integer, packed as `Int4` is."""

    __slots__ = ()
    short_name, width, signed = "u4", 4, False


class Uint8(Integer):
    """An unsigned 8-bit integer."""

    __slots__ = ()
    short_name, width, signed = "u8", 8, False


class Uint16(Integer):
    """An unsigned 16-bit integer."""

    __slots__ = ()
    short_name, width, signed = "u16", 16, False


class Uint32(Integer):
    """An unsigned 32-bit integer."""

    __slots__ = ()
    short_name, width, signed = "u32", 32, False


class Uint64(Integer):
    """An unsigned 64-bit integer."""

    __slots__ = ()
    short_name, width, signed = "u64", 64, False


class Float16(Float):
    """IEEE half precision."""

    __slots__ = ()
    short_name, width, exponent_width, mantissa_width = "f16", 16, 5, 10


class BFloat16(Float):
    """The upper half of a `Float32`."""

    __slots__ = ()
    short_name, width, exponent_width, mantissa_width = "bf16", 16, 8, 7


class Float32(Float):
    """IEEE single precision."""

    __slots__ = ()
    short_name, width, exponent_width, mantissa_width = "f32", 32, 8, 23


class Float64(Float):
    """IEEE double precision."""

    __slots__ = ()
    short_name, width, exponent_width, mantissa_width = "f64", 64, 11, 52


class WeakFloat(Float64):
    """A Python float at run time: a `Float64` whose width the user has not chosen.

    With a `Float32` or a narrower float it gives a `Float32`. See `promotion.default_float`.
    """

    __slots__ = ()
    is_weak = True


class TFloat32(Float):
    """A `Float32` of which tensor cores read ten bits of mantissa."""

    __slots__ = ()
    short_name, width, exponent_width, mantissa_width = "tf32", 32, 8, 23


class Float8E4M3FN(Float):
    """An 8-bit float for tensor cores. It can be converted, and multiplied by an MMA."""

    __slots__ = ()
    short_name, width, exponent_width, mantissa_width = "e4m3", 8, 4, 3
    has_arithmetic, largest = False, 448.0


class Float8E5M2(Float):
    """An 8-bit float with a wider range. It can be converted, and multiplied by an MMA."""

    __slots__ = ()
    short_name, width, exponent_width, mantissa_width = "e5m2", 8, 5, 2
    has_arithmetic, largest = False, 57344.0


class FnuzFloat(Float):
    """A float that is finite (FN) and has an unsigned zero (UZ).

    The bits of -0.0 are its only NaN, and its exponent's bias is one more than IEEE's.
    """

    __slots__ = ()
    has_arithmetic = False

    @classmethod
    def _represent(cls, number: Any) -> float:
        if math.isnan(number):
            return math.nan
        size = min(abs(float(number)), cls.largest)
        lowest = 2 - (1 << cls.exponent_width - 1)
        exponent = max(math.frexp(size)[1], lowest) - cls.mantissa_width - 1
        rounded = math.ldexp(round(math.ldexp(size, -exponent)), exponent)
        return math.copysign(rounded, number) if rounded else 0.0

    @classmethod
    def _from_bits(cls, bits: int) -> float:
        kept, bias, sign = cls.mantissa_width, 1 << cls.exponent_width - 1, 1 << cls.width - 1
        exponent, fraction = divmod(bits % sign, 1 << kept)
        size = math.ldexp(fraction | bool(exponent) << kept, max(exponent, 1) - bias - kept)
        return size if bits < sign else -size or math.nan

    @property
    def bits(self) -> int:
        """:meta private:"""
        return 1 << self.width - 1 if math.isnan(self.value) else super().bits


class Float8E4M3FNUZ(FnuzFloat):
    """AMD's 8-bit float for MFMA, up to 240. It has no infinity and no negative zero."""

    __slots__ = ()
    short_name, width, exponent_width, mantissa_width = "e4m3fnuz", 8, 4, 3
    largest = 240.0


class Float8E5M2FNUZ(FnuzFloat):
    """AMD's 8-bit float with a wider range, up to 57344. It has no infinity or negative zero."""

    __slots__ = ()
    short_name, width, exponent_width, mantissa_width = "e5m2fnuz", 8, 5, 2
    largest = 57344.0


class _FiniteFloat(Float):
    """A float with no infinity and no NaN."""

    __slots__ = ()
    has_arithmetic = False

    @classmethod
    def _represent(cls, number: Any) -> float:
        return cls.largest if number != number else super()._represent(number)


class Float4E2M1FN(_FiniteFloat):
    """A 4-bit float, packed as `Int4` is. It can only be converted, and NaN becomes 6."""

    __slots__ = ()
    short_name, width, exponent_width, mantissa_width = "e2m1", 4, 2, 1
    largest = 6.0


class Float6E2M3FN(_FiniteFloat):
    """A 6-bit float, up to 7.5. Four share three bytes. NaN converts to 7.5."""

    __slots__ = ()
    short_name, width, exponent_width, mantissa_width = "e2m3", 6, 2, 3
    largest = 7.5


class Float6E3M2FN(_FiniteFloat):
    """A 6-bit float, up to 28. Four share three bytes. NaN converts to 28."""

    __slots__ = ()
    short_name, width, exponent_width, mantissa_width = "e3m2", 6, 3, 2
    largest = 28.0


class Float8E8M0FNU(Float):
    """A power of 2 from 2^-127 to 2^127, or NaN: the scale factor of the MX formats.

    A conversion to it drops the sign, and rounds up, so that no scaled value overflows.
    """

    __slots__ = ()
    short_name, width, exponent_width, mantissa_width = "e8m0", 8, 8, 0
    has_arithmetic, largest = False, 2.0**127

    @classmethod
    def _represent(cls, number: Any) -> float:
        if number != number:
            return math.nan
        fraction, exponent = math.frexp(min(max(abs(float(number)), 1 / cls.largest), cls.largest))
        return math.ldexp(1.0, exponent - (fraction == 0.5))

    @classmethod
    def _from_bits(cls, bits: int) -> float:
        return math.nan if bits == 0xFF else math.ldexp(1.0, bits - 127)

    @property
    def bits(self) -> int:
        """:meta private:"""
        return 0xFF if math.isnan(self.value) else math.frexp(self.value)[1] + 126
