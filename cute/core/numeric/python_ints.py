"""Run-time integers that are Python ints in the user's program.

In host code, a loop's index and the Python ints that a loop changes never wrap. Arithmetic on them
is done in 64 bits wherever 32 might not be enough, and raises an error if it overflows those too.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cute.core import facts as analysis
from cute.core.numeric import operations
from cute.core.numeric.dtypes import Float64, Int32, Int64
from cute.core.numeric.operators import COMPARISONS
from cute.core.numeric.promotion import float_for
from cute.core.numeric.scalars import Boolean, Integer, Numeric, python_number
from cute.errors import RunTimeCheckError

_CAN_GROW = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "lshift": "<<"}


class PythonInt(NamedTuple):
    """Marks a scalar as a Python int. A conversion, such as ``Int32(x)``, removes the mark."""

    dtype: type[Integer]
    """Its type in a kernel, and beside a typed integer. The scalar itself may be wider."""
    is_exact: bool = False
    """Whether it comes from a loop. Other marks only keep an exact operand's result exact."""


def mark_of(x: Any) -> PythonInt | None:
    if isinstance(x, Numeric):
        return PythonInt(Int32) if type(x) is Boolean else x.python_int
    if isinstance(number := python_number(x), int):
        for dtype in (Int32, Int64):
            if dtype.limits.low <= number <= dtype.limits.high:
                return PythonInt(dtype)
    return None


def common_mark(*marks: PythonInt | None) -> PythonInt | None:
    """The mark of a result whose operands have `marks`."""
    dtype: type[Integer] = Int32
    is_exact = False
    for mark in marks:
        if mark is None:
            return None
        dtype, is_exact = Int64 if mark.dtype is Int64 else dtype, is_exact or mark.is_exact
    return PythonInt(dtype, is_exact)


def marked(x: Any, mark: PythonInt | None) -> Any:
    """A copy of `x` with `mark`. Anything but an `Int32` or an `Int64` is returned as it is."""
    if type(x) not in (Int32, Int64) or x.python_int == mark:
        return x
    copy = type(x)(x)
    copy.python_int = mark
    return copy


def result_of(x: Any, *operands: Any) -> Any:
    """`x`, marked as a Python int if all of `operands` are."""
    return marked(x, common_mark(*map(mark_of, operands)))


def narrowed(x: Any) -> Any:
    """`x` with no mark, in the type that its mark names, after a check that it fits."""
    if not isinstance(x, Numeric) or (mark := x.python_int) is None:
        return x
    if mark.is_exact and type(x) is not mark.dtype:
        fits = (x >= mark.dtype.limits.low) & (x <= mark.dtype.limits.high)
        message = f"the Python int {{}} is used as an {mark.dtype}, in which it does not fit"
        fix = "convert it with cute.Int64(x); or with cute.Int32(x), to let it wrap."
        operations.require(fits, RunTimeCheckError, message, x, fix=fix)
        return mark.dtype(x)
    return marked(x, None)


def beside_typed(operator: str, operands: Any, dtypes: list[Any]) -> list[Any]:
    """The operands with no marks, given the `dtypes` of those that had none."""
    is_narrow = any(issubclass(dtype, Integer) and dtype.width < 64 for dtype in dtypes)
    if is_narrow and operator not in COMPARISONS and operator != "truediv":
        return [*map(narrowed, operands)]
    return [marked(x, None) for x in operands]


def operate(operator: str, *operands: Any) -> Any:
    """Apply an operator to scalars, of which at least one has a mark."""
    mark = common_mark(*map(mark_of, operands))
    if mark is None:
        typed = [type(x) for x in operands if isinstance(x, Numeric) and not x.python_int]
        return operations.operate_typed(operator, *beside_typed(operator, operands, typed))
    plain = [marked(x, None) for x in operands]
    if operator in COMPARISONS or not mark.is_exact:
        return marked(operations.operate_typed(operator, *plain), mark)
    if operator == "truediv":
        return operations.operate_typed(operator, *map(float_for(mark.dtype), plain))
    result = _exact(operator, *plain)
    fits = mark.dtype is Int32 and operations.facts_of(result).within(Int32.limits)
    return marked(Int32(result) if fits else Int64(result), mark)


def _exact(operator: str, a: Any, b: Any = None) -> Any:
    match operator:
        case "neg":
            return _exact("sub", 0, a)
        case "abs":
            return operations.operate_typed("max", a, _exact("sub", 0, a))
        case "pow":
            if (exponent := operations.check_exponent(getattr(b, "value", b))) < 2:
                return a if exponent else Int32(1)
            root = _exact("pow", a, exponent // 2)
            square = _exact("mul", root, root)
            return _exact("mul", square, a) if exponent % 2 else square
    if b is None:
        return operations.operate_typed(operator, a)
    given = operations.facts_of(a), operations.facts_of(b)
    known = analysis.of_operation(operator, *given) if operator in _CAN_GROW else given[0]
    is_narrow = known and all(each.within(Int32.limits) for each in (*given, known))
    a, b = map(Int32 if is_narrow else Int64, (a, b))
    result = operations.operate_typed(operator, a, b)
    if not (known and known.within(Int64.limits)):
        message = f"the Python int {{}} {_CAN_GROW[operator]} {{}} does not fit in 64 bits"
        fix = "reduce it with `%` or `&` earlier; or convert it with cute.Int64(x), to let it wrap."
        fits = _has_not_wrapped(operator, a, b, result)
        operations.require(fits, RunTimeCheckError, message, a, b, fix=fix)
    return result


def _has_not_wrapped(operator: str, a: Any, b: Any, result: Any) -> Any:
    match operator:
        case "add":
            return (result < a) == (b < 0)
        case "sub":
            return (result > a) == (b < 0)
        case "floordiv":
            return (a != Int64.limits.low) | (b != -1)
        case "lshift":
            return result >> b == a
    # Wrapping changes a product by a multiple of 2^64, far more than the rounding of a double.
    return abs(Float64(a) * Float64(b) - Float64(result)) < 2.0**62
