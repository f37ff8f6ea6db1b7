"""Operations on one thread's numbers that Python has no operator for."""

from __future__ import annotations

from typing import Any

from cute.arch.operands import immediate
from cute.core.numeric import DTYPES, Int32, Integer
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.types import register_text
from cute.dialects.ir.vectors import common_type
from cute.errors import ArgumentError
from cute.math import approximate, elementwise


def fmax(a: Any, b: Any) -> Any:
    """The maximum of two numbers. If one is NaN, the result is the other."""
    return elementwise("maxnumf", False, a, b)


def fmin(a: Any, b: Any) -> Any:
    """The minimum of two numbers. If one is NaN, the result is the other."""
    return elementwise("minnumf", False, a, b)


def rcp_approx(a: Any) -> Any:
    """About ``1 / a``, as a `Float32`, in one instruction."""
    return approximate("rcp", a)


def exp2(a: Any) -> Any:
    """About ``2 ** a``, as a `Float32`, in one instruction."""
    return approximate("ex2", a)


def _integers(*operands: Any) -> list[Any]:
    dtype = common_type(operands)
    if not issubclass(dtype, Integer) or dtype.width < 8:
        raise ArgumentError(f"this takes integers, not {dtype}", fix="convert with `.to`.")
    return [dtype(x) for x in operands]


def _count_bits(name: str, value: Any, **attributes: str) -> Any:
    (x,) = _integers(value)
    return scalar(
        current().pure(name, register_text(x.dtype), value_of(x, x.dtype), **attributes), x.dtype
    )


def popc(value: Any) -> Any:
    """How many bits of an integer are set."""
    return _count_bits("llvm.intr.ctpop", value)


def clz(value: Any) -> Any:
    """The number of leading zero bits of an integer."""
    return _count_bits("llvm.intr.ctlz", value, is_zero_poison="false")


def mul_wide(a: Any, b: Any) -> Any:
    """The full product of two integers of up to 32 bits, in a type twice as wide."""
    a, b = _integers(a, b)
    if a.width > 32:
        raise ArgumentError(f"no type is twice as wide as {a.dtype}", fix="use mul_hi, and `*`.")
    wide = DTYPES[f"{a.short_name[0]}{2 * a.width}"]
    return wide(a) * wide(b)


def mul_hi(a: Any, b: Any) -> Any:
    """The upper half of the full product of two integers."""
    a, b = _integers(a, b)
    builder, types = current(), [register_text(a.dtype)] * 2
    name = f"arith.mul{'s' if a.signed else 'u'}i_extended"
    op = builder.operation(name, types, [value_of(x, a.dtype) for x in (a, b)])
    return scalar(builder.results_of(op, types)[1], a.dtype)


def prmt(src: Any, src_reg_shifted: Any, prmt_indices: Any) -> Any:
    """Select four bytes from two 32-bit integers: bytes 0-3 are the first's, and 4-7 the second's.

    Each nibble of `prmt_indices` is a byte's index. Adding 8 replicates that byte's sign bit.
    """
    low, high, selector = (value_of(x, Int32) for x in (src, src_reg_shifted, prmt_indices))
    made = current().emit("isa.permute_bytes", "i32", low=low, high=high, selector=selector)
    return scalar(made, Int32)


def lop3(a: Any, b: Any, c: Any, lut: int) -> Any:
    """Any bitwise function `f` of three 32-bit integers. `lut` is ``f(0xF0, 0xCC, 0xAA)``."""
    operands = {name: value_of(x, Int32) for name, x in zip("abc", (a, b, c), strict=True)}
    table = immediate(lut, "`lut`", range(256))
    return scalar(current().emit("isa.logic", "i32", table=table, **operands), Int32)
