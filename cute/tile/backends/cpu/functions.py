"""The functions of `tile.pointwise` on a vector. Those that are missing here call the C library.

None depends on the vector's length or on what is computed around it. So a tile that is computed
twice is the same both times.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from cute.core.numeric import DType, Float, Float16, Float32, Float64, Int32, Uint8
from cute.dialects.ir.builder import current
from cute.dialects.ir.types import VectorType
from cute.dialects.ir.vectors import TensorSSA, full, where
from cute.dialects.lowering import floats
from cute.dialects.lowering.driver import RULES
from cute.tile.lowering import pointwise

_LN2, _LN2_HIGH = math.log(2), 0.693359375
"""The second has so few bits that its products with an exponent are exact."""
_MANTISSA_BITS, _BIAS = 23, 127
_ROUNDER = 1.5 * 2**_MANTISSA_BITS
"""Adding this rounds a small number to an integer, which is then in the low bits."""

# Minimax fits of the relative error, from the constant term up.
_EXP = (1, 0.49999994, 0.166665211, 0.041668389, 0.00836873613, 0.00138145604)
_FAST_EXP = (1, 0.499992311, 0.166671157, 0.0418902747, 0.00831250846)
"""(e^r - 1) / r, for r up to half of log 2 in size."""
_ERF_ABOVE = (1.12837915, 0.190407226, 0.0527488272, 0.00376565061, 0.000284883665, 2.05008374e-6)
_ERF_BELOW = (1, 0.502076751, 0.114109429, 0.0149692837, 0.00116254402, 3.80917278e-5)
"""erf(x) / x as a ratio of polynomials in x^2. From `_ERF_END` on, erf rounds to 1."""
_ERF_END, _TANH_END = 3.92, 9.1
_ATANH = (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9)


def _op(name: str, *operands: Any) -> TensorSSA:
    like = next(x for x in operands if isinstance(x, TensorSSA))
    vectors = (x if isinstance(x, TensorSSA) else full(like.shape, x, like.dtype) for x in operands)
    return TensorSSA(current().pure(name, like.value.type, *(x.value for x in vectors)), like.type)


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """In one instruction where the processor has it."""
    return _op("llvm.intr.fmuladd", a, b, c) if issubclass(a.dtype, Float) else a * b + c


def _polynomial(x: Any, terms: Sequence[float]) -> Any:
    return reduce(lambda total, term: multiply_add(x, total, term), terms[::-1])


def _clamped(x: Any, low: float, high: float) -> Any:
    """NaNs pass through."""
    x = where(x > high, high, x)
    return where(x < low, low, x)


def _split(x: Any, log_of_base: float) -> tuple[Any, Any]:
    """n and r with base^x = 2^n e^r. n is in the low bits of an integer."""
    shifted = multiply_add(x, log_of_base / _LN2, _ROUNDER)
    n = shifted - _ROUNDER
    if log_of_base == 1:
        r = multiply_add(n, _LN2_HIGH - _LN2, multiply_add(n, -_LN2_HIGH, x))
    else:
        r = (x - n) * _LN2
    return shifted.bitcast(Int32), r


def _power_of_two(n: Any) -> Any:
    return ((n << _MANTISSA_BITS) + (_BIAS << _MANTISSA_BITS)).bitcast(Float32)


def _exp(log_of_base: float, x: Any) -> Any:
    """It scales in two steps, as 2^n alone may be no normal number."""
    low, high = (each * _LN2 / log_of_base for each in (-150, 129))
    n, r = _split(_clamped(x, low, high), log_of_base)
    n -= Float32(_ROUNDER).bits
    near_one = where(x < low, 0, _polynomial(r, (1, *_EXP)))  # An underflow can be slow.
    return near_one * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


def _fast_exp(log_of_base: float, x: Any) -> Any:
    """At the ends of its range, the power of two is 0 and infinity."""
    low, high = (each * _LN2 / log_of_base for each in (-_BIAS, _BIAS + 1))
    n, r = _split(_clamped(x, low, high), log_of_base)
    return _polynomial(r, (1, *_FAST_EXP)) * _power_of_two(n)


def _log(per_doubling: float, x: Any) -> Any:
    """x is 2^n m with m near 1, and log m is 2 atanh((m - 1) / (m + 1))."""
    is_subnormal, least = x < 2.0 ** (1 - _BIAS), Float32(0.5**0.5).bits
    bits = where(is_subnormal, x * 2.0**_MANTISSA_BITS, x).bitcast(Int32) - least
    n = (bits >> _MANTISSA_BITS) - where(is_subnormal, Int32(_MANTISSA_BITS), 0)
    m = ((bits & (1 << _MANTISSA_BITS) - 1) + least).bitcast(Float32)
    s = (m - 1) / (m + 1)
    rest = s * _polynomial(s * s, [each * per_doubling / _LN2 for each in _ATANH])
    found = multiply_add(n.to(Float32), per_doubling, rest)
    special = where(x == 0, -math.inf, where(x > 0, x, math.nan))
    return where((x > 0) & (x < math.inf), found, special)


def _tanh(x: Any) -> Any:
    n, r = _split(_clamped(abs(x), 0, _TANH_END) * 2, 1)
    scale = _power_of_two(n)
    less_one = multiply_add(r * _polynomial(r, _EXP), scale, scale - 1)
    return _op("math.copysign", less_one / (less_one + 2), x)


def _erf(x: Any) -> Any:
    """The approximation exceeds 1 from just past its range on, so it is clamped."""
    limit = (_ERF_END + 0.5) ** 2
    square = where((square := x * x) < limit, square, limit)
    return _clamped(x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW), -1, 1)


_OF_FLOAT32: dict[str, Callable[[Any], Any]] = {
    "fast.exp": partial(_fast_exp, 1),
    "fast.exp2": partial(_fast_exp, _LN2),
    "exp": partial(_exp, 1),
    "exp2": partial(_exp, _LN2),
    "log": partial(_log, _LN2),
    "log2": partial(_log, 1),
    "log10": partial(_log, math.log10(2)),
    "tanh": _tanh,
    "erf": _erf,
}
_OF_ANY_FLOAT: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda x: 1 / _op("math.sqrt", x),
    "trunc": partial(_op, "llvm.intr.trunc"),
    **{
        name: partial(_op, f"math.{name}")
        for name in ("absf", "ceil", "copysign", "floor", "fma", "roundeven", "sqrt")
    },
}


def _vectorized_function(function: str, dtype: DType) -> Callable[..., Any] | None:
    family, _, name = function.rpartition(".")
    if not family or not issubclass(dtype, Float):
        return None
    own = None if dtype is Float64 else _OF_FLOAT32.get(function) or _OF_FLOAT32.get(name)
    return own or _OF_ANY_FLOAT.get(name)


def is_scalarized(function: str, result: DType) -> bool:
    """Whether its code grows with the length of the vector."""
    is_library = "." in function and not _vectorized_function(function, result)
    is_float_division = function in ("pow", "mod", "floordiv") and issubclass(result, Float)
    is_encoded = not result.has_arithmetic or function.endswith(":e2m1")
    return is_library or is_float_division or is_encoded


def extreme(function: str, a: Any, b: Any) -> Any:
    """As on a GPU, NaNs propagate and -0.0 is less than +0.0."""
    if not issubclass(a.dtype, Float):
        return a._operate(function, a, b)
    return floats.extreme(function, a, b, nan_wins=True)


def convert(x: TensorSSA, target: DType) -> TensorSSA:
    if x.dtype is target:
        return x
    if not x.dtype.has_arithmetic:
        halves: TensorSSA = floats.decode_float(x.bitcast(Uint8), x.dtype)  # type: ignore[arg-type]
        return halves if target is Float16 else convert(halves, target)
    if target.has_arithmetic:
        return x.to(target)
    wide = x if x.dtype is Float64 else x.to(Float32)
    bits = RULES["cute.encode_float"]("", wide.value, target.short_name)
    return TensorSSA(bits, VectorType(target, x.shape))


def apply(function: str, result: DType, operands: list[Any]) -> TensorSSA:
    """The first operand is a vector. The others may be scalars."""
    made: TensorSSA
    if function == "convert":
        made = convert(operands[0], result)
    elif function.startswith("convert:"):
        made = pointwise.convert_pairs(function, result, operands[0], convert)
    elif function in ("max", "min"):
        made = extreme(function, *operands)
    elif vectorized := _vectorized_function(function, result):
        wide = Float64 if result is Float64 else Float32
        made = vectorized(*(each.to(wide) for each in operands)).to(result)
    else:
        made = pointwise.apply(function, result, operands)
    return made
