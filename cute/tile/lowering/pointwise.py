"""What each function of `tile.pointwise` is on one thread's values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cute.core import modes
from cute.core.numeric import (
    DTYPES,
    BFloat16,
    DType,
    Float,
    Float16,
    Float32,
    Int4,
    Int8,
    Int32,
    Integer,
    Uint8,
    Uint16,
    Uint32,
    operate,
    select,
)
from cute.dialects.ir.builder import current
from cute.dialects.ir.reductions import ReductionOp, combine
from cute.dialects.ir.vectors import TensorSSA, full, regrouped, where
from cute.dialects.lowering.floats import decode_float
from cute.math import elementwise
from cute.tile.lowering.helpers import assembled, hidden_zero, picker, vector

_LONGEST_CONVERTED, _CHUNK = 128, 16


def is_in_pairs(x: TensorSSA) -> bool:
    return x.dtype in (Float16, BFloat16) and modes.size(x) % 2 == 0


def hidden_copy(x: TensorSSA) -> TensorSSA:
    """The same values, which the compilers take for others, so that they reuse nothing of `x`."""
    return regrouped(regrouped(x, Int32) ^ hidden_zero(), x.dtype)


def in_a_register(operand: Any) -> Any:
    """``x & a | b`` is one instruction, which holds one constant. If ptxas knows the other too, it
    sets a register to that again for most of the uses."""
    is_constant = isinstance(operand, Integer) and operand.is_constant and operand.width > 1
    return operand ^ operand.dtype(hidden_zero()) if is_constant else operand


def _widened(x: TensorSSA) -> TensorSSA:
    """One instruction for each bfloat16. Left to themselves, odd ones take two."""
    words = regrouped(x, Int32).scalars()
    halves = (half for word in words for half in (word << 16, word & -(1 << 16)))
    return vector((each.bitcast(Float32).value for each in halves), Float32)


def _converted(x: TensorSSA, dtype: DType) -> TensorSSA:
    """LLVM takes a longer vector apart, and then ptxas serialises the wgmmas that made it."""
    if (size := modes.size(x)) <= _LONGEST_CONVERTED:
        return x.to(dtype)
    pick, places = picker(x), list(range(size))
    runs = (places[at : at + _CHUNK] for at in places[::_CHUNK])
    return assembled(((run, pick(run).to(dtype)) for run in runs), places)


def convert_pairs(
    function: str, result: DType, x: TensorSSA, convert: Callable[[TensorSSA, DType], TensorSSA]
) -> TensorSSA:
    """Apply "convert:source:target" to words that each hold two elements, of 4 bits on one side."""
    source, target = (DTYPES[name] for name in function.split(":")[1:])
    is_on_gpu = current().scope.function.is_kernel
    if source.width > 4:
        values = regrouped(x, source)
    elif is_on_gpu and issubclass(target, Float) and modes.size(x) % 4 == 0:
        values = regrouped(x, source).to(BFloat16 if target is BFloat16 else Float16)
    else:
        wide = x.to(Uint16)
        values = regrouped((wide | wide << 4) & 0x0F0F, Uint8)
        if issubclass(source, Float):
            values = decode_float(values, source)
        elif source is Int4:
            values = values.bitcast(Int8) << 4 >> 4
    return regrouped(convert(values, target), result)


def apply(function: str, result: DType, operands: list[Any]) -> TensorSSA:
    """The first operand is a vector. The others may be scalars."""
    x, (family, _, name) = operands[0], function.rpartition(".")
    made: TensorSSA
    if family:
        made = elementwise(name, family == "fast", *operands)
    elif name.startswith("convert:"):
        made = convert_pairs(name, result, x, _converted)
    elif name == "select":
        made = where(*operands)
    elif name == "convert" and (x.dtype, result) == (BFloat16, Float32) and is_in_pairs(x):
        made = _widened(x)
    elif name in ("convert", "bitcast"):
        made = _converted(x, result) if name == "convert" else x.bitcast(result)
    elif name in ("max", "min") and issubclass(result, Float):
        y = (
            operands[1]
            if isinstance(operands[1], TensorSSA)
            else full(x.shape, operands[1], result)
        )
        made = TensorSSA(
            current().pure(f"arith.{name}imumf", x.value.type, x.value, y.value), x.type
        )
    else:
        made = x._operate(name, *operands)
    return made


def shifted_pairs(x: TensorSSA, counts: Any) -> TensorSSA:
    """``x >> counts`` for `Uint16`, whose neighbours have one count. A GPU shifts only words."""
    words = regrouped(x, Uint32)
    if isinstance(counts, TensorSSA):
        counts = counts.gathered(list(range(0, x.shape, 2)), words.shape)
    counts = counts.to(Uint32)
    kept = (full(words.shape, 0xFFFF, Uint32) >> counts) * 0x10001
    return regrouped(words >> counts & kept, Uint16)


def atomically_combined(function: str, old: Any, x: Any, expected: Any) -> Any:
    """The bits that an atomic with the scalar `x` leaves in an element that has the bits `old`."""
    bits = type(old)
    if function == "cas":
        return select(old == expected.bitcast(bits), x.bitcast(bits), old)
    if function == "exch":
        return x.bitcast(bits)
    if function in ("max", "min"):
        return combine(ReductionOp(function), old.bitcast(x.dtype), x).bitcast(bits)
    return operate(function, old.bitcast(x.dtype), x).bitcast(bits)
