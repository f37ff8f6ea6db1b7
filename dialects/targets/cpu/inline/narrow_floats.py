"""`cvt` to and from pairs of E2M1, E2M3, E3M2 and UE8M0."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import BFloat16, Float16, Float32, Uint16, Uint32, select
from cute.dialects.ir.builder import current
from cute.dialects.targets.cpu.inline.instruction import (
    Instruction,
    Type,
    operation,
    packed,
    unsigned,
)
from cute.dialects.targets.cpu.inline.syntax import require
from cute.isa.target import Feature

_FIELDS = {"e2m1x2": (2, 1), "e2m3x2": (2, 3), "e3m2x2": (3, 2)}
"""The bits of the exponent and of the mantissa. None has an infinity or a NaN."""
_SCALES = "ue8m0x2"
_NARROW = (*_FIELDS, _SCALES)
_WIDE = {"f32": Type(Float32), "f16x2": Type(Float16, 2), "bf16x2": Type(BFloat16, 2)}


def is_narrow(inst: Instruction) -> bool:
    return bool(inst.peek(_NARROW))


def _encode(x: Any, exponent_bits: int, mantissa_bits: int) -> Any:
    """Round to nearest even, and saturate. A NaN becomes the largest positive value."""
    bias, width = 2 ** (exponent_bits - 1) - 1, exponent_bits + mantissa_bits
    largest = (2 - 2.0**-mantissa_bits) * 2.0 ** (2**exponent_bits - 1 - bias)
    size = select(abs(x) < largest, abs(x), largest)
    lowest = Uint32(128 - bias)
    exponent = select(size.bitcast(Uint32) >> 23 > lowest, size.bitcast(Uint32) >> 23, lowest)
    per_step = (254 + mantissa_bits - exponent << 23).bitcast(Float32)
    steps = Uint32(operation("math.roundeven", size * per_step))
    sign = select(x != x, 0, x.bitcast(Uint32) >> 31)
    return (exponent - lowest << mantissa_bits) + steps | sign << width


def _decode(bits: Any, exponent_bits: int, mantissa_bits: int) -> Any:
    """Its fields, moved to those of an f16, differ from its value by a power of two."""
    width, bias = exponent_bits + mantissa_bits, 2 ** (exponent_bits - 1) - 1
    moved = (bits >> width & 1) << 15 | (bits & 2**width - 1) << 10 - mantissa_bits
    return Float32(Uint16(moved).bitcast(Float16)) * 2.0 ** (15 - bias)


def _encode_scale(x: Any, rounding: str, *, saturates: bool) -> Any:
    """The sign is ignored. The smallest value, 2^-127, is a subnormal of f32."""
    bits = x.bitcast(Uint32) & 0x7FFFFFFF
    exponent = bits >> 23
    if rounding == "rp":
        exponent = select(bits <= 1 << 22, 0, bits + (1 << 23) - 1 >> 23)
    most = 0xFE if saturates else 0xFF
    return select(x != x, 0xFF, select(exponent > most, most, exponent))


def _decode_scale(bits: Any) -> Any:
    """As the bits of a bf16."""
    return Uint16(select(bits == 0xFF, 0x7FFF, select(bits == 0, 0x40, bits << 7)))


def convert(inst: Instruction) -> None:
    names = inst.peek((*_NARROW, *_WIDE))
    require(len(names) == 2 and sum(name in _WIDE for name in names) == 1)
    narrow, wide = inst.need(_NARROW), _WIDE[inst.need(_WIDE)]
    current().target.check(f"`cvt` of {narrow}", Feature.NARROW_FLOATS)
    step, is_rectified = 4 if narrow == "e2m1x2" else 8, narrow != _SCALES and inst.has("relu")

    def rectified(x: Any) -> Any:
        return select(x <= 0, 0, x) if is_rectified else x

    if names[0] == narrow:
        result, *sources = inst.operands(1 + 2 // wide.lanes)
        values = [Float32(x) for each in reversed(sources) for x in inst.lanes(each, wide)]
        rounding = inst.need(("rz", "rp") if narrow == _SCALES else ("rn",))
        if (saturates := inst.has("satfinite")) and narrow != _SCALES:
            low, high = (_encode(rectified(x), *_FIELDS[narrow]) for x in values)
        else:
            require(narrow == _SCALES)
            low, high = (_encode_scale(x, rounding, saturates=saturates) for x in values)
        inst.write(result, unsigned(2 * step)(low | high << step))
        return
    require(inst.has("rn") and names[0] == ("bf16x2" if narrow == _SCALES else "f16x2"))
    result, source = inst.operands(2)
    pair = Uint32(inst.read(source, unsigned(2 * step)))
    parts = [pair >> at & 2**step - 1 for at in (0, step)]
    if narrow == _SCALES:
        inst.write(result, packed([_decode_scale(bits) for bits in parts]))
    else:
        inst.write(
            result, packed([Float16(rectified(_decode(x, *_FIELDS[narrow]))) for x in parts])
        )
