"""The element formats of Blackwell's MMAs, and their scale factors."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from cute.core.numeric import Float16, Float32, Int8, Uint16, Uint32, select
from cute.dialects.ir.vectors import where
from cute.dialects.targets import native as c
from cute.executor.language import Floats, Registers, Word, native, pick

LANES = 8
"""The length of the vectors that the models compute with."""


class Format(IntEnum):
    """The first five are in the order of `CHOICES["a_format"]`."""

    E4M3 = 0
    E5M2 = 1
    E2M3 = 2
    E3M2 = 3
    E2M1 = 4
    F16 = 5
    BF16 = 6
    TF32 = 7
    U8 = 8
    S8 = 9


def _finite(bits: Any, exponent_bits: int, mantissa_bits: int) -> Any:
    """Decode a float in which every exponent is an ordinary one."""
    width, bias = exponent_bits + mantissa_bits, 2 ** (exponent_bits - 1) - 1
    magnitude = bits & 2**width - 1
    normal = ((magnitude << 23 - mantissa_bits) + (127 - bias << 23)).bitcast(Float32)
    subnormal = magnitude.to(Float32) * 2.0 ** (1 - bias - mantissa_bits)
    size = where(magnitude >> mantissa_bits == 0, subnormal, normal)
    return (size.bitcast(Uint32) | (bits >> width & 1) << 31).bitcast(Float32)


def _e4m3(bits: Any) -> Any:
    return where(bits & 0x7F == 0x7F, Float32.nan, _finite(bits, 4, 3))


_DECODERS: dict[Format, Callable[[Any], Any]] = {
    Format.E4M3: _e4m3,
    Format.E5M2: lambda bits: (bits << 8).to(Uint16).bitcast(Float16),
    Format.E2M3: lambda bits: _finite(bits, 2, 3),
    Format.E3M2: lambda bits: _finite(bits, 3, 2),
    Format.E2M1: lambda bits: _finite(bits, 2, 1),
    Format.F16: lambda bits: bits.to(Uint16).bitcast(Float16),
    Format.BF16: lambda bits: (bits << 16).bitcast(Float32),
    Format.TF32: lambda bits: (bits & 0xFFFFE000).bitcast(Float32),
    Format.U8: lambda bits: bits & 0xFF,
    Format.S8: lambda bits: bits.to(Int8),
}
_BITS = {
    Format.E2M3: 6,
    Format.E3M2: 6,
    Format.E2M1: 4,
    Format.F16: 16,
    Format.BF16: 16,
    Format.TF32: 32,
}


def bits_of(format: Any) -> Any:
    return pick(format, _BITS, 8)


def padding_below(format: Any, container_bits: Any) -> Any:
    """An E2M1 that has a byte to itself is in the middle of it. All else is in the lowest bits."""
    return select((format == Format.E2M1) & (container_bits == 8), 2, 0)


def field_at(start: Any, bit: Any) -> Any:
    """The element that begins `bit` bits after `start`, with whatever follows it above it."""
    return c.load(start + (bit >> 3), Uint32) >> Uint32(bit & 7)


@native
def decode_elements(values: Registers, count: Word, format: Word) -> None:
    """Turn the low bits of each word into a `Float32`, in place."""
    for each, decoder in _DECODERS.items():
        if format == each:
            for index in range(0, count, LANES):
                Floats(values)[index] = decoder(values.vector(index, LANES)).to(Float32)


def scale_factor(byte: Any, is_ue8m0: Any) -> Any:
    """The value of a UE8M0 or a UE4M3, whose top bit is padding."""
    bits = Uint32(byte)
    power = select(bits == 0, Uint32(1 << 22), bits << 23).bitcast(Float32)
    return select(is_ue8m0 != 0, select(bits == 0xFF, Float32.nan, power), _e4m3(bits & 0x7F))
