"""Functions of floats: of a scalar, or of each element of a `TensorSSA`.

With `fastmath`, a kernel uses the GPU's approximate instruction for types of up to 32 bits, which
flushes subnormals to zero. Host code, and functions that have no such instruction, ignore it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, overload

from cute.core.numeric import (
    Float32,
    Integer,
    float_for,
    operate,
    refuse_arithmetic,
)
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.vectors import TensorSSA, TileT, common_shape, common_type, from_scalars, full

__all__ = [
    "absf",
    "acos",
    "asin",
    "atan",
    "atan2",
    "ceil",
    "copysign",
    "cos",
    "erf",
    "exp",
    "exp2",
    "floor",
    "fma",
    "log",
    "log1p",
    "log2",
    "log10",
    "roundeven",
    "rsqrt",
    "sin",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
]


def approximate(function: str, x: Any) -> Any:
    return scalar(
        current().emit("isa.approximate", "f32", x=value_of(x, Float32), function=function), Float32
    )


_OPS = {name: f"arith.{name}" for name in ("maximumf", "maxnumf", "minimumf", "minnumf")}
_OPS["trunc"] = "llvm.intr.trunc"
KEEP_INTEGERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("ceil", "floor", "roundeven", "trunc"), lambda x: x),
    "absf": abs,
    "fma": lambda a, b, c: a * b + c,
    "maxnumf": partial(operate, "max"),
    "minnumf": partial(operate, "min"),
}
"""Functions that keep integer operands as integers, since a float could lose precision."""
_FAST: dict[str, Callable[[Any], Any]] = {
    "exp": lambda x: approximate("ex2", x * math.log2(math.e)),
    "exp2": lambda x: approximate("ex2", x),
    "log": lambda x: approximate("lg2", x) * math.log(2),
    "log2": lambda x: approximate("lg2", x),
    "log10": lambda x: approximate("lg2", x) * math.log10(2),
    **{name: partial(approximate, name) for name in ("sqrt", "rsqrt", "sin", "cos", "tanh")},
}


def _of_scalars(name: str, fastmath: bool, *operands: Any) -> Any:
    dtype = common_type(operands)
    if not dtype.has_arithmetic:
        refuse_arithmetic(dtype)
    if issubclass(dtype, Integer) and name in KEEP_INTEGERS:
        return KEEP_INTEGERS[name](*map(dtype, operands))
    dtype = float_for(dtype)
    wide = dtype if dtype.width == 64 else Float32
    if fastmath and name in _FAST and wide is Float32 and current().scope.function.is_kernel:
        result = _FAST[name](Float32(operands[0]))
    elif name == "atan2" and all(wide(x).is_constant and wide(x).value == 0 for x in operands):
        result = wide(math.atan2(*map(wide, operands)))  # MLIR would fold this to NaN.
    else:
        values = (value_of(x, wide) for x in operands)
        result = scalar(
            current().pure(_OPS.get(name, f"math.{name}"), wide.short_name, *values), wide
        )
    return result.to(dtype)


def elementwise(name: str, fastmath: bool, *operands: Any) -> Any:
    for x in operands:
        if hasattr(x, "apply_function"):  # A tile.
            return x.apply_function(name, fastmath, *operands)
    if not any(isinstance(x, TensorSSA) for x in operands):
        return _of_scalars(name, fastmath, *operands)
    shape, dtype = common_shape(operands), common_type(operands)
    spread = [
        x.broadcast_to(shape).to(dtype) if isinstance(x, TensorSSA) else full(shape, x, dtype)
        for x in operands
    ]
    rows = zip(*(x.scalars() for x in spread), strict=True)
    return from_scalars([_of_scalars(name, fastmath, *row) for row in rows], shape)


_DOCSTRING = """Compute {}.

Args:
    a: A scalar, a `TensorSSA` or a tile.
    fastmath: {}

Returns:
    The result for each element of `a`.
"""
_FASTMATH = {
    True: "In a kernel, use the GPU's approximate instruction for types of up to 32 bits. It "
    "flushes subnormals to zero.",
    False: "Has no effect, as there is no approximate instruction.",
}


class _Function(Protocol):
    @overload
    def __call__(self, a: TileT, fastmath: bool = False) -> TileT: ...
    @overload
    def __call__(self, a: Any, fastmath: bool = False) -> Any: ...


def _function(name: str, meaning: str) -> _Function:
    def function(a: Any, fastmath: bool = False) -> Any:
        return elementwise(name, fastmath, a)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = _DOCSTRING.format(meaning, _FASTMATH[name in _FAST])
    return function


acos = _function("acos", "the angle, in radians, whose cosine is `a`")
asin = _function("asin", "the angle, in radians, whose sine is `a`")
atan = _function("atan", "the angle, in radians, whose tangent is `a`")
ceil = _function("ceil", "the least whole number that is not below `a`")
cos = _function("cos", "the cosine of `a` radians")
erf = _function("erf", "the error function")
exp = _function("exp", "e to the power of `a`")
exp2 = _function("exp2", "2 to the power of `a`")
floor = _function("floor", "the greatest whole number that is not above `a`")
log = _function("log", "the natural logarithm")
log1p = _function("log1p", "``log(1 + a)``, accurate for a small `a`")
log2 = _function("log2", "the logarithm to base 2")
log10 = _function("log10", "the logarithm to base 10")
roundeven = _function("roundeven", "the nearest whole number, with ties going to the even one")
rsqrt = _function("rsqrt", "the reciprocal of the square root")
sin = _function("sin", "the sine of `a` radians")
sqrt = _function("sqrt", "the square root")
tan = _function("tan", "the tangent of `a` radians")
tanh = _function("tanh", "the hyperbolic tangent")
trunc = _function("trunc", "the nearest whole number towards zero")
absf = _function("absf", "the absolute value")


def atan2(a: Any, b: Any, fastmath: bool = False) -> Any:
    """Compute the angle of the point whose y is `a` and whose x is `b`.

    Args:
        a: A scalar, a `TensorSSA` or a tile.
        b: Another, which is broadcast with `a`.
        fastmath: Has no effect, as there is no approximate instruction.

    Returns:
        The angle in radians, for each element.
    """
    return elementwise("atan2", fastmath, a, b)


def copysign(a: Any, b: Any) -> Any:
    """Combine the magnitude of `a` with the sign of `b`.

    Args:
        a: A scalar, a `TensorSSA` or a tile.
        b: Another, which is broadcast with `a`.

    Returns:
        The result for each element.
    """
    return elementwise("copysign", False, a, b)


def fma(a: Any, b: Any, c: Any) -> Any:
    """Compute ``a * b + c``, with no rounding between the two operations.

    Args:
        a: A scalar, a `TensorSSA` or a tile.
        b: Another, which is broadcast with `a`.
        c: Another, which is broadcast with `a`.

    Returns:
        The result for each element. Integers stay integers.
    """
    return elementwise("fma", False, a, b, c)
