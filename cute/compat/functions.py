"""`cute.math`'s functions with CuTe DSL's options `approx` and `ftz`, and its `pow`."""

from __future__ import annotations

from collections.abc import Callable
from enum import StrEnum
from functools import wraps
from typing import Any

from cute import math
from cute.core.numeric import BFloat16, Float32, select
from cute.dialects.ir.vectors import TensorSSA, where

_WITH_OPTIONS = (
    *("acos", "asin", "atan", "cos", "erf", "exp", "exp2", "log", "log1p", "log2", "log10"),
    *("rsqrt", "sin", "sqrt", "tan", "tanh"),
)
__all__ = ["RoundingMode", "pow"]
__all__ += _WITH_OPTIONS

_LEAST_NORMAL = 2.0**-126


class RoundingMode(StrEnum):
    NEAREST_EVEN = "rn"
    ZERO = "rz"
    UP = "rp"
    DOWN = "rm"


def flushed(x: Any) -> Any:
    """A subnormal with Float32's exponent becomes a zero of its sign."""
    if (x.dtype if isinstance(x, TensorSSA) else type(x)) not in (Float32, BFloat16):
        return x
    return (where if isinstance(x, TensorSSA) else select)(math.absf(x) < _LEAST_NORMAL, x * 0, x)


def _with_options(plain: Callable[..., Any]) -> Callable[..., Any]:
    def function(a: Any, fastmath: bool = False, approx: bool = False, ftz: bool = False) -> Any:
        if ftz and not (fastmath or approx):
            return flushed(plain(flushed(a)))
        return plain(a, fastmath or approx)

    return wraps(plain, assigned=("__name__", "__qualname__", "__doc__"))(function)


globals().update({name: _with_options(getattr(math, name)) for name in _WITH_OPTIONS})


def pow(a: Any, b: Any, fastmath: bool = False) -> Any:
    return math.elementwise("powf", fastmath, a, b)
