"""CuTe DSL's further forms of arithmetic, in terms of `cute.arch` and `cute.math`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from cute import arch, math
from cute.compat.functions import RoundingMode, flushed
from cute.compat.unsupported import UnsupportedError
from cute.compat.vectors import as_tensor
from cute.core.numeric import Float32, Int8, Int32, select
from cute.dialects.ir.builder import current, is_building
from cute.dialects.ir.types import VectorType, text_of
from cute.dialects.ir.vectors import TensorSSA, from_scalars
from cute.isa.target import Feature

__all__ = [
    "abs",
    "add_packed_f32x2",
    "calc_packed_f32x2_op",
    "exp_packed_f32x2",
    "fma_packed_f32x2",
    "fmax",
    "fmin",
    "mul_packed_f32x2",
    "rcp",
    "sext_unpacked_i4_i8_intrinsic",
    "sub_packed_f32x2",
    "warp_redux_sync",
]


def _with_modifiers(plain: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def min_or_max(a: Any, b: Any, *, abs: bool = False, nan: bool = False) -> Any:
        """`abs` is PTX's ``.xorsign.abs``. With `nan`, a NaN wins."""
        if not (abs or nan):
            return plain(a, b)
        a, b = Float32(a), Float32(b)
        result = plain(math.absf(a), math.absf(b)) if abs else plain(a, b)
        if abs:
            result = math.copysign(result, (a.bitcast(Int32) ^ b.bitcast(Int32)).bitcast(Float32))
        return select((a != a) | (b != b), Float32(float("nan")), result) if nan else result

    return min_or_max


fmax, fmin = _with_modifiers(arch.fmax), _with_modifiers(arch.fmin)
abs = math.absf


def rcp(a: Any, fastmath: bool = False, *, approx: bool = False, ftz: bool = False) -> Any:
    if fastmath or (approx and ftz):
        return arch.rcp_approx(a)
    return flushed(1 / flushed(a)) if ftz else 1 / a


def _in_one_instruction(name: str, pairs: Any, rounding: str, ftz: bool) -> tuple[Any, Any]:
    a, b, c, *_ = (*(from_scalars([*map(Float32, pair)], 2).value for pair in pairs), None)
    kind, how = VectorType(Float32, 2), {"arithmetic": name, "rounding": rounding, "ftz": ftz}
    made = current().emit("isa.packed_f32", text_of(kind), a=a, b=b, c=c, **how)
    low, high = TensorSSA(made, kind).scalars()
    return low, high


def _by_pairs(function: Callable[..., Any], name: str = "") -> Callable[..., tuple[Any, Any]]:
    """Before Blackwell, and for a function with no `name` in PTX, each half is computed alone."""

    def packed(*pairs: tuple[Any, Any], rnd: Any = None, ftz: Any = None) -> tuple[Any, Any]:
        if (
            name
            and is_building()
            and current().scope.function.is_kernel
            and current().target.has(Feature.PACKED_F32)
        ):
            return _in_one_instruction(name, pairs, RoundingMode(rnd or "rn").value, bool(ftz))
        if ftz or rnd not in (None, "rn"):
            raise UnsupportedError.of(f"packed arithmetic with rnd={rnd!r} and ftz={ftz}")
        low, high = (function(*map(Float32, halves)) for halves in zip(*pairs, strict=True))
        return low, high

    return packed


add_packed_f32x2, sub_packed_f32x2 = _by_pairs(operator.add, "add"), _by_pairs(operator.sub, "sub")
mul_packed_f32x2, fma_packed_f32x2 = _by_pairs(operator.mul, "mul"), _by_pairs(math.fma, "fma")
exp_packed_f32x2 = _by_pairs(lambda a: math.exp(a, fastmath=True))


def calc_packed_f32x2_op(
    src_a: Any, src_b: Any, src_c: Any, calc_func: Callable[..., Any], **rounding: Any
) -> Any:
    """`calc_func` is one of the functions above, which `nvvm` has too."""
    return calc_func(*(pair for pair in (src_a, src_b, src_c) if pair is not None), **rounding)


def _ordered(x: Any) -> Any:
    """Float32's bits as an `Int32` of the same order. The mapping is its own inverse."""
    return x ^ (x >> 31 & 0x7FFFFFFF)


def warp_redux_sync(
    value: Any, kind: str, mask_and_clamp: Any = -1, *, abs: bool = False, nan: bool = False
) -> Any:
    """Also "fmax" and "fmin", which reduce the integers that have the same order."""
    if kind not in ("fmax", "fmin"):
        return arch.warp_redux_sync(value, kind, mask_and_clamp)
    x = math.absf(Float32(value)) if abs else Float32(value)
    # A NaN becomes the integer that always wins, or always loses. Both are the bits of a NaN.
    limit = Int32.limits.high if nan == (kind == "fmax") else Int32.limits.low
    key = Int32(select(x != x, limit, _ordered(x.bitcast(Int32))))
    return _ordered(arch.warp_redux_sync(key, kind[1:], mask_and_clamp)).bitcast(Float32)


def sext_unpacked_i4_i8_intrinsic(src_vec: Any, length: int) -> Any:
    """Sign-extend the 4-bit integers that ldmatrix has left in the low halves of bytes."""
    return (as_tensor(src_vec, Int8) << 4 >> 4).to(Int8)
