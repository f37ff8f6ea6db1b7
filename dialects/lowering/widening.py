"""Converting words of 4- and 8-bit elements to 16-bit floats, with no conversion instruction.

Writing an integer into the low mantissa bits of a large power of two adds it exactly. So a mask, an
OR and a subtraction convert two elements at a time. A signed integer first has its top bit flipped,
which adds a constant bias. A 4-bit float is shifted into place, and scaled to the wider type's
exponent bias.
"""

from __future__ import annotations

from typing import Any

from cute.core.numeric import (
    DTYPES,
    BFloat16,
    DType,
    Float,
    Float8E8M0FNU,
    Float16,
    Float32,
    Integer,
    Uint8,
    Uint16,
    Uint32,
)
from cute.dialects.ir.arithmetic import apply, scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.types import VectorType
from cute.dialects.ir.vectors import TensorSSA, from_scalars, regrouped
from cute.dialects.lowering.driver import lowers


def _permute(low: Any, high: Any, selector: int) -> Any:
    operands = zip(("low", "high", "selector"), (low, high, selector), strict=True)
    given = {name: value_of(x, Uint32) for name, x in operands}
    return scalar(current().emit("isa.permute_bytes", "i32", **given), Uint32)


def _as_vector(words: list[Any], dtype: DType) -> TensorSSA:
    return regrouped(from_scalars(words, len(words)), dtype)


def _magic_number(dtype: type[Float]) -> int:
    """The bits of the power of two whose ulp is 1."""
    return (1 << dtype.exponent_width - 1) - 1 + dtype.mantissa_width << dtype.mantissa_width


def _masked_and_flipped(word: Any, mask: int, flips: int) -> Any:
    """``word & mask ^ flips`` as one lop3. For two constants, ptxas would emit two instructions."""
    a, b, c = (value_of(x, Uint32) for x in (word, mask, flips))
    return scalar(
        current().emit("isa.logic", "i32", a=a, b=b, c=c, table=0xF0 & 0xCC ^ 0xAA), Uint32
    )


def _nibble_pairs(words: list[Any]) -> list[Any]:
    """Words with one element in the low bits of each half. The higher bits are garbage."""
    return [
        _permute(word, word >> 4, 0x0400 + 0x0101 * byte) for word in words for byte in range(4)
    ]


def _small_floats(data: TensorSSA, target: type[Float]) -> Any:
    """Each byte is converted alone, as it may have been loaded alone: an MMA's operand is."""
    shift = target.mantissa_width - 1
    pairs = [Uint32(byte) * 0x1001 & 0x000F000F for byte in regrouped(data, Uint8).scalars()]
    if target is BFloat16:  # One multiplication makes both shifts, as their bits do not overlap.
        pairs = [x * (1 << shift | 1 << 12) & (7 << shift | 8 << 12) * 0x10001 for x in pairs]
    else:
        pairs = [(x & 0x00070007) << shift | (x & 0x00080008) << 12 for x in pairs]
    return _as_vector(pairs, target) * 2.0 ** (2 ** (target.exponent_width - 1) - 2)


def _powers_of_two(words: list[Any]) -> Any:
    """E8M0 is a bfloat16's exponent, but for its 0, which is subnormal, and its NaN."""
    pairs = [_permute(word, 0, selector) << 7 for word in words for selector in (0x4140, 0x4342)]
    value = apply("max", Uint16, _as_vector(pairs, Uint16).value, 0x40)
    x = TensorSSA(value, VectorType(Uint16, value.lanes)).bitcast(BFloat16)
    return TensorSSA(apply("fma", BFloat16, x.value, 0.0, x.value), x.type)  # inf * 0 is NaN.


def _through_float32(word: Any, bias: int) -> list[Any]:
    """A bfloat16 can hold any byte, but its mantissa is too short for the power-of-two trick."""
    sums = (
        _permute(word, _magic_number(Float32), 0x7650 + byte).bitcast(Float32) for byte in range(4)
    )
    exact = [(each - (2.0**23 + bias)).bitcast(Uint32) for each in sums]
    return [_permute(exact[first], exact[first + 1], 0x7632) for first in (0, 2)]


def _integers(source: type[Integer], words: list[Any], target: type[Float]) -> Any:
    bias, power = -source.limits.low, _magic_number(target) * 0x10001
    if source.width == 4:
        pairs = [
            _masked_and_flipped(x, 0x000F000F, power | bias * 0x10001) for x in _nibble_pairs(words)
        ]
    else:
        words = [word ^ bias * 0x01010101 for word in words]
        if target is BFloat16:
            return _as_vector([x for word in words for x in _through_float32(word, bias)], target)
        pairs = [_permute(word, power, selector) for word in words for selector in (0x5150, 0x5352)]
    return _as_vector(pairs, target) - (2.0**target.mantissa_width + bias)


@lowers("cute.widen")
def _widen(kind: str, values: Value, element: str) -> Value:
    source: Any = DTYPES[element]
    target = BFloat16 if "bf16" in kind else Float16
    data = TensorSSA(values, VectorType(source, values.lanes))
    if source is Float8E8M0FNU:
        wide = _powers_of_two(regrouped(data, Uint32).scalars())
    elif issubclass(source, Float):
        wide = _small_floats(data, target)
    else:
        wide = _integers(source, regrouped(data, Uint32).scalars(), target)
    result: Value = wide.value
    return result
