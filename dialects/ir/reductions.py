"""The ways to combine many numbers into one."""

from __future__ import annotations

from enum import Enum
from typing import Any

from cute.core.numeric import Float, Numeric, as_numeric, operate
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import current
from cute.errors import ArgumentError


class ReductionOp(Enum):
    """How to combine two numbers. `INC` and `DEC`, which wrap around, are for TMA alone."""

    ADD = "add"
    MUL = "mul"
    MAX = "max"
    MIN = "min"
    AND = "and"
    OR = "or"
    XOR = "xor"
    INC = "inc"
    DEC = "dec"


def combine(op: ReductionOp, a: Any, b: Any) -> Any:
    if not isinstance(op, ReductionOp) or op in (ReductionOp.INC, ReductionOp.DEC):
        raise ArgumentError(
            f"cannot reduce by {op!r}", fix="pass one such as cute.ReductionOp.ADD."
        )
    if not isinstance(a, Numeric):
        as_numeric(a)  # It refuses what is not a number.
    result = operate(op.value, a, b)
    if op in (ReductionOp.MAX, ReductionOp.MIN) and isinstance(result, Float):
        x, y = (value_of(each, result.dtype) for each in (a, b))
        return scalar(current().pure(f"arith.{op.value}imumf", x.type, x, y), result.dtype)
    return result


def combine_all(op: ReductionOp, values: list[Any]) -> Any:
    half = len(values) // 2
    if not half:
        return values[0]
    return combine(op, combine_all(op, values[:half]), combine_all(op, values[half:]))
