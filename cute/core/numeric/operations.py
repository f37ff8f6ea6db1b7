"""Operating on scalars: constants are folded here, and the rest is emitted."""

from __future__ import annotations

import math
import operator as python_operators
from typing import Any

from cute.core import facts as analysis
from cute.core.facts import Facts
from cute.core.numeric import python_ints
from cute.core.numeric.dtypes import Float32, Int32, Int64, Uint32, Uint64
from cute.core.numeric.operators import COMPARISONS, RunTime
from cute.core.numeric.promotion import (
    as_numeric,
    common_dtype,
    operand_dtype,
)
from cute.core.numeric.scalars import (
    Boolean,
    DType,
    Float,
    Integer,
    Numeric,
    python_number,
)
from cute.errors import CuteError, TraceError

PLAIN_INTEGERS: dict[type, Facts] = {each: each.limits for each in (Int32, Int64, Uint32, Uint64)}
"""The types of most index arithmetic, which the fast paths take, with their limits."""
_PLAIN = frozenset({*PLAIN_INTEGERS, Float32})
_ON_FLOATS = frozenset({"add", "sub", "mul", "truediv", "min", "max", *COMPARISONS})


def facts_of(x: Any) -> Facts:
    if type(x) is int:
        return Facts.exactly(x)
    value = x.value if type(x) in _PLAIN or isinstance(x, Numeric) else x
    return value.facts if isinstance(value, RunTime) else Facts.exactly(int(value))


def operate(operator: str, *operands: Any) -> Any:
    """Apply an operator to scalars, of which at least one is a `Numeric`."""
    has_boolean = False
    for x in operands:
        if (type(x) in _PLAIN or (type(x) is not int and isinstance(x, Integer))) and x.python_int:
            return python_ints.operate(operator, *operands)
        has_boolean = has_boolean or type(x) is Boolean
    result = operate_typed(operator, *operands)
    if has_boolean and type(result) is Int32:  # As in `count += x > 0`.
        return python_ints.result_of(result, *operands)
    return result


def _without_promotion(operator: str, a: Any, b: Any) -> tuple[Any, list[Any]] | None:
    """The fast path of `_promoted`, for two operands of one type or an integer and an int."""
    first, second = type(a), type(b)
    if first is second is Float32:
        return (first, [a.value, b.value]) if operator in _ON_FLOATS else None
    if operator == "truediv":
        return None
    if first in PLAIN_INTEGERS:
        if second is first:
            return first, [a.value, b.value]
        if second is int and a.limits.low <= b <= a.limits.high:
            return first, [a.value, b]
    elif first is int and second in PLAIN_INTEGERS and b.limits.low <= a <= b.limits.high:
        return second, [a, b.value]
    return None


def _promoted(operator: str, operands: tuple[Any, ...]) -> tuple[Any, list[Any]] | None:
    """The type in which `operator` is computed, and the operands' values in it."""
    if len(operands) == 2 and (found := _without_promotion(operator, *operands)):
        return found
    numbers = [python_number(x) for x in operands if not isinstance(x, Numeric)]
    if None in numbers:
        return None
    dtype = operand_dtype(operator, [type(x) for x in operands if isinstance(x, Numeric)], numbers)
    return dtype, [x.value if type(x) is dtype else dtype(x).value for x in operands]


def operate_typed(operator: str, *operands: Any) -> Any:
    """As `operate`, but ignoring the `PythonInt` marks of the operands."""
    if (promoted := _promoted(operator, operands)) is None:
        return NotImplemented
    dtype, values = promoted
    result = Boolean if operator in COMPARISONS else dtype
    for run_time in values:
        if isinstance(run_time, RunTime):
            break
    else:
        return result(_fold(operator, dtype, *values))
    if dtype is Float32 or not issubclass(dtype, Integer) or len(values) == 1:
        return result(run_time.apply(operator, dtype, *values))
    a, b = facts_of(values[0]), facts_of(values[1])
    if operator in COMPARISONS:
        decided = analysis.of_comparison(operator, a, b)
        return Boolean(run_time.apply(operator, dtype, *values) if decided is None else decided)
    exact = analysis.of_operation(operator, a, b)
    known = (exact or dtype.limits).wrapped(dtype.limits)
    may_divide_by_zero = operator in ("floordiv", "mod") and b.low <= 0 <= b.high
    if known.low == known.high and not may_divide_by_zero:
        return dtype(known.low)
    emitted = run_time.apply(operator, dtype, *values).with_facts(known)
    may_wrap = not exact.within(dtype.limits) if exact else operator in ("lshift", "pow")
    if may_wrap and all(facts.high < dtype.limits.high for facts in (a, b)):
        emitted.needed_at_compile_time()  # Python's own loop index would not wrap.
    return dtype(emitted)


def _fold(operator: str, dtype: DType, *values: Any) -> Any:
    """`operator` on constants, before the result is wrapped or rounded to its type."""
    a, b = values[0], values[-1]
    is_float = issubclass(dtype, Float)
    if operator in ("truediv", "floordiv", "mod") and b == 0:
        if not is_float:
            raise TraceError(f"{a} is divided by zero", fix="guard the division with an `if`.")
        return math.nan if operator == "mod" else a * math.copysign(math.inf, b)
    if operator in ("min", "max"):
        return min(a, b) if operator == "min" else max(a, b)
    if operator in ("lshift", "rshift"):
        values = (a, b if 0 <= b < dtype.width else dtype.width)
    if operator == "invert" and dtype is Boolean:
        return not a
    if operator == "pow":
        return _fold_float_power(a, b) if is_float else pow(a, check_exponent(b), 1 << dtype.width)
    return getattr(python_operators, f"__{operator}__")(*values)


def check_exponent(exponent: object) -> int:
    if not isinstance(exponent, int) or exponent < 0:
        raise TraceError(
            "the exponent of an integer must be a constant that is not negative",
            fix="convert the base to a float, or shift for a power of two.",
        )
    return exponent


def _fold_float_power(base: float, exponent: float) -> float:
    try:
        return math.pow(base, exponent)
    except (OverflowError, ValueError):
        if base < 0 and not exponent.is_integer():
            return math.nan
        return math.copysign(math.inf, base if exponent % 2 == 1 else 1)


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`if_true` if `condition` holds, else `if_false`. Both are scalars, already computed."""
    truth = Boolean(condition).value
    if not isinstance(truth, RunTime):
        return if_true if truth else if_false
    sides = (if_true, if_false)
    numbers = [python_number(as_numeric(x).value) for x in sides if not isinstance(x, Numeric)]
    dtype = common_dtype([type(x) for x in sides if isinstance(x, Numeric)], numbers, widen=True)
    a, b = dtype(if_true).value, dtype(if_false).value
    chosen = truth.apply("select", dtype, truth, a, b)
    if issubclass(dtype, Integer):
        chosen = chosen.with_facts(facts_of(a).union(facts_of(b)))
    return python_ints.result_of(dtype(chosen), *sides)


def require(condition: Any, error: type[CuteError], message: str, *values: Any, fix: str) -> None:
    """Raise `error` unless `condition` holds: now if it is a constant, else when the program runs.

    Each ``{}`` in `message` stands for one of `values`.
    """
    truth = condition.value if isinstance(condition, Numeric) else condition
    if isinstance(truth, RunTime):
        truth.require(error, f"{message}\nFix: {fix}", values)
    elif not truth:
        raise error(message.format(*values), fix=fix)
