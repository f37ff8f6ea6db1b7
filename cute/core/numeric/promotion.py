"""Type promotion: the type of an operation's result."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from cute.core.conventions import NATIVE, current_conventions
from cute.core.numeric.dtypes import (
    Float32,
    Float64,
    Int8,
    Int16,
    Int32,
    Int64,
    Uint64,
    WeakFloat,
)
from cute.core.numeric.operators import BITWISE, COMPARISONS
from cute.core.numeric.scalars import (
    Boolean,
    DType,
    Float,
    Integer,
    Numeric,
    python_number,
)
from cute.errors import ArgumentError, TraceError

_default_float: ContextVar[DType] = ContextVar("default_float", default=Float32)


def default_float() -> DType:
    """The type of a float result that has no typed float operand, as in ``i * 0.1`` or ``1 / n``.

    It is `WeakFloat` in host code and in a kernel with a float64 argument, and else `Float32`.
    """
    return _default_float.get()


@contextmanager
def using_default_float(dtype: DType) -> Iterator[None]:
    token = _default_float.set(dtype)
    try:
        yield
    finally:
        _default_float.reset(token)


def float_for(dtype: DType) -> DType:
    """The type in which a function of floats is computed, for operands of `dtype`."""
    if issubclass(dtype, Integer):
        return Float64 if dtype.width == 64 else default_float()
    return dtype


def adapts_to(source: DType, target: DType) -> bool:
    """Whether a vector or tile of `source` is accepted, with no `.to`, where `target` is needed."""
    return source is target or {source, target} in ({WeakFloat, Float32}, {WeakFloat, Float64})


def without_weak_type(x: Any) -> Any:
    """A scalar, vector or tile for code that needs a fixed width. A `WeakFloat` is a `Float32`."""
    return x.to(Float32) if x.dtype.is_weak else x


def refuse_arithmetic(dtype: DType) -> NoReturn:
    raise TraceError(
        f"{dtype} has no arithmetic",
        fix="convert it with `.to(cute.Float32)`, or multiply it with an MMA atom.",
    )


def default_dtype(number: bool | int | float) -> DType:
    """The type of a Python number that is passed on as it is, such as to an instruction."""
    if isinstance(number, bool | float):
        return Boolean if isinstance(number, bool) else Float32
    for dtype in (Int32, Int64, Uint64):
        if dtype.limits.low <= number <= dtype.limits.high:
            return dtype
    raise ArgumentError(f"{number} does not fit in 64 bits", fix="use a smaller integer.")


def as_numeric(x: object) -> Numeric:
    if isinstance(x, Numeric):
        return x
    if (number := python_number(x)) is None:
        raise ArgumentError(f"expected a number, got {x!r}", fix="pass a Python or cute scalar.")
    return default_dtype(number)(number)


def promote(a: DType, b: DType) -> DType:
    """The type of a result with operands of types `a` and `b`."""
    if a.is_weak or b.is_weak:
        other = b if a.is_weak else a
        is_typed = issubclass(other, Float) and not other.is_weak
        return promote(other, Float32) if is_typed else default_float()
    if a is b:
        return a
    if issubclass(a, Integer) and issubclass(b, Integer):
        both = a.limits.union(b.limits)
        for dtype in (a, b, Int8, Int16, Int32, Int64):
            if both.within(dtype.limits):
                return dtype
        raise TraceError(f"no integer type holds both {a} and {b}", fix="convert one with `.to`.")
    floats = [dtype for dtype in (a, b) if issubclass(dtype, Float)]
    if len(floats) == 2 and a.width == b.width:
        return Float32
    return max(floats, key=lambda dtype: dtype.width)


def _overflows(number: float, dtype: DType) -> bool:
    return math.isfinite(number) and math.isinf(dtype(number).value)


def common_dtype(dtypes: list[DType], numbers: list[Any], *, widen: bool) -> DType:
    """Python numbers take the type of the typed operands; too large a one widens or is refused."""
    dtype = dtypes[0] if dtypes else Boolean
    for other in dtypes:
        dtype = promote(dtype, other)
    for number in numbers:
        if isinstance(number, bool):
            continue
        if issubclass(dtype, Integer) and (isinstance(number, float) or dtype is Boolean):
            dtype = default_float() if isinstance(number, float) else default_dtype(number)
        if not issubclass(dtype, Integer):
            while widen and dtype.has_arithmetic and _overflows(number, dtype):
                dtype = Float32 if dtype.width < 32 else Float64
        elif not dtype.limits.low <= number <= dtype.limits.high:
            if not widen:
                raise TraceError(
                    f"{number} does not fit in {dtype}, the type of the other operand",
                    fix=f"widen that operand with `.to`, or wrap this one: {dtype}({number}).",
                )
            dtype = promote(dtype, default_dtype(number))
    return dtype


def operand_dtype(operator: str, dtypes: list[DType], numbers: list[Any]) -> DType:
    """The type in which `operator` is computed."""
    widen = operator in (*COMPARISONS, "min", "max") or (
        (current_conventions.get() or NATIVE).widens_integers
        and all(issubclass(each, Integer) for each in dtypes)
        and all(isinstance(each, int) for each in numbers)
    )
    dtype = common_dtype(dtypes, numbers, widen=widen)
    if dtype.storage:
        raise TraceError(f"{dtype} does not define `{operator}`", fix="give its class that method.")
    if not dtype.has_arithmetic:
        refuse_arithmetic(dtype)
    if operator in (*BITWISE, "lshift", "rshift", "invert") and issubclass(dtype, Float):
        raise TraceError(f"`{operator}` takes integers, not {dtype}", fix="convert with `.to`.")
    if operator == "truediv" and issubclass(dtype, Integer):
        return float_for(dtype)
    if dtype is Boolean and operator not in (*BITWISE, *COMPARISONS, "invert", "min", "max"):
        return Int32
    return dtype
