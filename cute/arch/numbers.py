"""Operations on one thread's numbers that Python has no operator for."""

from __future__ import annotations

from typing import Any

from cute.arch.operands import immediate
from cute.core.numeric import DTYPES, Float32, Int32, Integer, Scalar
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.types import register_text
from cute.dialects.ir.vectors import common_type
from cute.errors import ArgumentError
from cute.math import approximate, elementwise
from cute.typing import Int


def fmax(a: Any, b: Any) -> Any:
    """Compute the maximum of two numbers, ignoring a NaN.

    Args:
        a: A scalar, a `TensorSSA` or a tile.
        b: Another, which is broadcast with `a`.

    Returns:
        The greater. If one is NaN, the other.
    """
    return elementwise("maxnumf", False, a, b)


def fmin(a: Any, b: Any) -> Any:
    """Compute the minimum of two numbers, ignoring a NaN.

    Args:
        a: A scalar, a `TensorSSA` or a tile.
        b: Another, which is broadcast with `a`.

    Returns:
        The lesser. If one is NaN, the other.
    """
    return elementwise("minnumf", False, a, b)


def rcp_approx(a: Scalar) -> Float32:
    """Approximate ``1 / a`` in one instruction.

    Args:
        a: A scalar.

    Returns:
        A `Float32`.
    """
    return approximate("rcp", a)


def exp2(a: Scalar) -> Float32:
    """Approximate ``2 ** a`` in one instruction.

    Args:
        a: A scalar.

    Returns:
        A `Float32`.
    """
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


def popc(value: Int) -> Integer:
    """Count the bits of an integer that are set.

    Args:
        value: An integer of at least 8 bits.

    Returns:
        The count, in the type of `value`.
    """
    return _count_bits("llvm.intr.ctpop", value)


def clz(value: Int) -> Integer:
    """Count the leading zero bits of an integer.

    Args:
        value: An integer of at least 8 bits.

    Returns:
        The count, in the type of `value`. For 0 it is the type's width.
    """
    return _count_bits("llvm.intr.ctlz", value, is_zero_poison="false")


def mul_wide(a: Any, b: Any) -> Integer:
    """Multiply two integers without overflow.

    Args:
        a: An integer of up to 32 bits.
        b: Another.

    Returns:
        The full product, in a type twice as wide as their common type.
    """
    a, b = _integers(a, b)
    if a.width > 32:
        raise ArgumentError(f"no type is twice as wide as {a.dtype}", fix="use mul_hi, and `*`.")
    wide: Any = DTYPES[f"{a.short_name[0]}{2 * a.width}"]
    return wide(a) * wide(b)


def mul_hi(a: Any, b: Any) -> Integer:
    """Compute the upper half of the full product of two integers.

    Args:
        a: An integer.
        b: Another.

    Returns:
        The upper bits, in their common type.
    """
    a, b = _integers(a, b)
    builder, types = current(), [register_text(a.dtype)] * 2
    name = f"arith.mul{'s' if a.signed else 'u'}i_extended"
    op = builder.operation(name, types, [value_of(x, a.dtype) for x in (a, b)])
    return scalar(builder.results_of(op, types)[1], a.dtype)


def prmt(src: Int, src_reg_shifted: Int, prmt_indices: Int) -> Int32:
    """Select four of the eight bytes of two 32-bit integers.

    Args:
        src: Bytes 0 to 3.
        src_reg_shifted: Bytes 4 to 7.
        prmt_indices: A byte's index in each of the four low nibbles. Adding 8 to an index
            replicates that byte's sign bit.

    Returns:
        The selected bytes, as an `Int32`.
    """
    low, high, selector = (value_of(x, Int32) for x in (src, src_reg_shifted, prmt_indices))
    made = current().emit("isa.permute_bytes", "i32", low=low, high=high, selector=selector)
    return scalar(made, Int32)


def lop3(a: Int, b: Int, c: Int, lut: int) -> Int32:
    """Compute any bitwise function `f` of three 32-bit integers, in one instruction.

    Args:
        a: The first operand.
        b: The second.
        c: The third.
        lut: The truth table ``f(0xF0, 0xCC, 0xAA)``, a compile-time integer from 0 to 255.

    Returns:
        ``f(a, b, c)``, as an `Int32`.
    """
    operands = {name: value_of(x, Int32) for name, x in zip("abc", (a, b, c), strict=True)}
    table = immediate(lut, "`lut`", range(256))
    return scalar(current().emit("isa.logic", "i32", table=table, **operands), Int32)
