"""What each function of `tile.pointwise` is on one thread's values."""

from __future__ import annotations

from typing import Any

from cute.core import modes
from cute.core.numeric import (
    BFloat16,
    DType,
    Float,
    Float16,
    Float32,
    Int32,
    Integer,
    Uint16,
    Uint32,
)
from cute.dialects.ir.builder import current
from cute.dialects.ir.vectors import TensorSSA, full, regrouped, where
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


def apply(function: str, result: DType, operands: list[Any]) -> TensorSSA:
    """The first operand is a vector. The others may be scalars."""
    x, (family, _, name) = operands[0], function.rpartition(".")
    made: TensorSSA
    if family:
        made = elementwise(name, family == "fast", *operands)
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
