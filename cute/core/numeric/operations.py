"""Operating on scalars: constants are folded here, and the rest is emitted."""

from __future__ import annotations

import math
import operator as python_operators
from typing import Any

from cute.core import facts as analysis
from cute.core.facts import Facts
from cute.core.numeric import python_ints
from cute.core.numeric.dtypes import Float32, Int32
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


def facts_of(x: Any) -> Facts:
    value = x.value if isinstance(x, Numeric) else x
    return value.facts if isinstance(value, RunTime) else Facts.exactly(int(value))


def operate(operator: str, *operands: Any) -> Any:
    """Apply an operator to scalars, of which at least one is a `Numeric`."""
    for x in operands:
        if isinstance(x, Integer) and x.python_int:
            return python_ints.operate(operator, *operands)
    result = operate_typed(operator, *operands)
    if type(result) is Int32 and Boolean in map(type, operands):  # As in `count += x > 0`.
        return python_ints.result_of(result, *operands)
    return result


def operate_typed(operator: str, *operands: Any) -> Any:
    """As `operate`, but ignoring the `PythonInt` marks of the operands."""
    first, last = operands[0], operands[-1]
    # Fast path: most of a kernel's arithmetic is on Float32 and needs no type promotion.
    is_plain = type(first) is type(last) is Float32 and operator in ("add", "sub", "mul")
    if is_plain and isinstance(first.value, RunTime):
        return Float32(first.value.apply(operator, Float32, first.value, last.value))
    numbers = [python_number(x) for x in operands if not isinstance(x, Numeric)]
    if None in numbers:
        return NotImplemented
    dtype = operand_dtype(operator, [type(x) for x in operands if isinstance(x, Numeric)], numbers)
    values = [x.value if type(x) is dtype else dtype(x).value for x in operands]
    result = Boolean if operator in COMPARISONS else dtype
    run_time = next((value for value in values if isinstance(value, RunTime)), None)
    if run_time is None:
        return result(_fold(operator, dtype, *values))
    if not issubclass(dtype, Integer) or len(values) == 1:
        return result(run_time.apply(operator, dtype, *values))
    a, b = map(facts_of, values)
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
