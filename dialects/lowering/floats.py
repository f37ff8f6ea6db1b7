"""Lowering of 8- and 4-bit floats, and software rounding where the hardware has no instruction."""

from __future__ import annotations

import operator
from typing import Any

from cute.core.numeric import (
    DTYPES,
    DType,
    Float,
    Float8E4M3FN,
    Float8E8M0FNU,
    Float16,
    Float32,
    Float64,
    FnuzFloat,
    Int32,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    select,
)
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.types import VectorType
from cute.dialects.ir.vectors import TensorSSA, elements, from_elements, where
from cute.dialects.lowering.driver import lowers
from cute.isa.target import Feature

_NAN = 0x7F
_DOUBLE_BITS = 53
_CONVERSIONS = {
    **dict.fromkeys(("e4m3", "e5m2"), Feature.FP8),
    **dict.fromkeys(("e4m3fnuz", "e5m2fnuz"), Feature.FNUZ_FP8),
}
"""The feature with which a target converts each type in hardware."""


def to_odd_float32(x: Any) -> Any:
    """Round a 64-bit scalar or `TensorSSA` to `Float32`, using round-to-odd.

    Round-to-odd truncates, and sets the last bit if the result is inexact. Rounding that result to
    a narrower type then avoids double rounding.
    """
    if x.dtype is not Float64:
        size, low = abs(x).to(Uint64), 2 ** (64 - _DOUBLE_BITS) - 1
        fitted = where(
            size < 2**_DOUBLE_BITS, size, (size | (size & low) + low) & (2**64 - 1 - low)
        ).to(Float64)
        x = where(x < 0, -fitted, fitted)
    nearest = x.to(Float32)
    truncated = nearest.bitcast(Uint32) - (abs(nearest.to(Float64)) > abs(x)).to(Uint32)
    return (truncated | (nearest.to(Float64) != x).to(Uint32)).bitcast(Float32)


def odd_sum(a: Any, b: Any) -> Any:
    """Add two `Float64`s with round-to-odd: truncate, and set the last bit if the sum is inexact.

    The result rounds to a narrower type as the exact sum does. Knuth's two-sum gives the error
    term.
    """
    total = a + b
    from_b = total - a
    lost = (a - (total - from_b)) + (b - from_b)
    odd = total.bitcast(Uint64) - ((lost < 0) != (total < 0)).to(Uint64) | 1
    return where(abs(lost) > 0, odd.bitcast(Float64), total)


def canonical_nan(dtype: DType) -> Any:
    """The bits of the GPU's canonical NaN. Except for `Float64`, every bit but the sign is set."""
    return DTYPES[f"u{dtype.width}"](
        0x7FF8 << 48 if dtype.width == 64 else 2 ** (dtype.width - 1) - 1
    )


def extreme(function: str, a: Any, b: Any, *, nan_wins: bool) -> Any:
    """PTX's "min" or "max" of scalars or vectors of one type, in which -0.0 is less than +0.0."""
    if not nan_wins:
        a, b = where(a != a, b, a), where(b != b, a, b)
    nan = canonical_nan(a.dtype)
    precedes = operator.gt if function == "max" else operator.lt
    # These differ only if the operands compare equal, as zeros of opposite signs do.
    first, second = (where(precedes(x, y), x, y).bitcast(nan.dtype) for x, y in ((a, b), (b, a)))
    found = first & second if function == "max" else first | second
    return where((a != a) | (b != b), nan, found).bitcast(a.dtype)


def _unsigned(dtype: DType) -> DType:
    """The type of the bits of `dtype`. Those of a 6-bit float are the low ones of a byte."""
    return DTYPES.get(f"u{dtype.width}", Uint8)


def _encode_scale(x: Any) -> Any:
    """The bits of the least `Float8E8M0FNU` that is no less than the size of a `Float32`."""
    bits = abs(x).bitcast(Uint32)
    exponent = select(bits <= 1 << 22, 0, bits + ((1 << 23) - 1) >> 23)
    return Uint8(select(x != x, 0xFF, select(exponent > 0xFE, 0xFE, exponent)))


def _decode_scale(bits: Any) -> Any:
    bits = bits.to(Uint32)
    return where(bits == 0, 1 << 22, where(bits == 0xFF, 0x7FFFFFFF, bits << 23)).bitcast(Float32)


def encode_float(x: Any, dtype: type[Float]) -> Any:
    """The bits of the finite `dtype` that is nearest to a `Float32`, with ties to even."""
    if dtype is Float8E8M0FNU:
        return _encode_scale(x)
    is_fnuz = issubclass(dtype, FnuzFloat)
    kept, bias = dtype.mantissa_width, 2 ** (dtype.exponent_width - 1) - 1 + is_fnuz
    size, lost = select(abs(x) > dtype.largest, dtype.largest, abs(x)), 23 - kept
    bits = size.bitcast(Int32)
    normal = (bits + (2 ** (lost - 1) - 1) + (bits >> lost & 1) >> lost) - (127 - bias << kept)
    # Adding a number whose ulp is the smallest subnormal makes the hardware adder do the rounding.
    magic = Float32(2.0 ** (24 - bias - kept))
    subnormal = (size + magic).bitcast(Int32) - magic.bitcast(Int32)
    top = 1 << dtype.width - 1
    sign = x.bitcast(Int32) >> 32 - dtype.width & top
    magnitude = select(size < 2.0 ** (1 - bias), subnormal, normal)
    if is_fnuz:
        sign = select(magnitude == 0, 0, sign)
    return _unsigned(dtype)(select(x != x, top if is_fnuz else top - 1, sign | magnitude))


def decode_fnuz(bits: Any, dtype: type[Float]) -> Any:
    """Decode `bits`, an unsigned scalar or `TensorSSA`, from an FNUZ type to `Float32`."""
    bits, kept, bias = bits.to(Uint32), dtype.mantissa_width, 2 ** (dtype.exponent_width - 1)
    magnitude = bits & 0x7F
    normal = ((magnitude << 23 - kept) + (127 - bias << 23)).bitcast(Float32)
    size = where(magnitude >> kept == 0, magnitude.to(Float32) * 2.0 ** (1 - bias - kept), normal)
    signed = (size.bitcast(Uint32) | (bits & 0x80) << 24).bitcast(Float32)
    return where(bits == 0x80, Float32.nan, signed)


def decode_float(bits: Any, dtype: type[Float]) -> Any:
    """Decode `bits`, an unsigned scalar or `TensorSSA`, from `dtype` to `Float16`.

    A `Float8E8M0FNU` becomes a `Float32`.
    """
    if dtype is Float8E8M0FNU:
        return _decode_scale(bits)
    if issubclass(dtype, FnuzFloat):
        return decode_fnuz(bits, dtype).to(Float16)
    bits, top = bits.to(Uint16), 1 << dtype.width - 1
    if dtype.exponent_width == Float16.exponent_width:
        return (bits << 8).bitcast(Float16)
    moved = (bits & top) << 16 - dtype.width | (bits & top - 1) << 10 - dtype.mantissa_width
    scaled = moved.bitcast(Float16) * 2.0 ** (16 - 2 ** (dtype.exponent_width - 1))
    return where(bits & _NAN == _NAN, Float16.nan, scaled) if dtype is Float8E4M3FN else scaled


def _has_instructions(element: str) -> bool:
    feature = _CONVERSIONS.get(element)
    return bool(feature) and current().scope.function.is_kernel and current().target.has(feature)


def _pairs(items: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(items[::2], [*items[1::2], items[-1]], strict=False))


def _each(values: Value) -> list[Value]:
    return elements(values) if values.lanes else [values]


def _like(values: Value, parts: list[Any]) -> Value:
    made = [value_of(part, type(part)) for part in parts]
    return from_elements(made[: values.lanes]) if values.lanes else made[0]


@lowers("cute.encode_float")
def _encode(kind: str, values: Value, element: str) -> Value:
    given = [scalar(each, DTYPES[values.element]) for each in _each(values)]
    floats = [to_odd_float32(x) if isinstance(x, Float64) else x for x in given]
    if not _has_instructions(element):
        return _like(values, [encode_float(x, DTYPES[element]) for x in floats])  # type: ignore[arg-type]
    pack, dtype = "isa.pack_fp8", DTYPES[element]
    if issubclass(dtype, FnuzFloat):  # This instruction does not saturate.
        pack, limit = "isa.pack_fnuz", dtype.largest
        floats = [select(x > limit, limit, select(x < -limit, -limit, x)) for x in floats]
    pairs = (
        current().emit(pack, "i16", low=low.value, high=high.value, element=element)
        for low, high in _pairs(floats)
    )
    return _like(values, [Uint8(scalar(pair, Uint16) >> at) for pair in pairs for at in (0, 8)])


@lowers("cute.decode_float")
def _decode(kind: str, values: Value, element: str) -> Value:
    unsigned = _unsigned(DTYPES[element])
    if not _has_instructions(element):
        bits = (
            scalar(values, unsigned)
            if not values.lanes
            else TensorSSA(values, VectorType(unsigned, values.lanes))
        )
        decoded: Value = decode_float(bits, DTYPES[element]).value  # type: ignore[arg-type]
        return decoded
    if issubclass(DTYPES[element], FnuzFloat):
        words = (Uint32(scalar(each, Uint8)).value for each in _each(values))
        wide = (current().emit("isa.unpack_fnuz", "f32", word=w, element=element) for w in words)
        return _like(values, [Float16(scalar(each, Float32)) for each in wide])
    given = [Uint16(scalar(each, Uint8)) for each in _each(values)]
    pairs = (
        current().emit("isa.unpack_fp8", "i32", pair=(low | high << 8).value, element=element)
        for low, high in _pairs(given)
    )
    halves = [Uint16(scalar(pair, Uint32) >> at) for pair in pairs for at in (0, 16)]
    return _like(values, [half.bitcast(Float16) for half in halves])
