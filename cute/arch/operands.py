"""Checks on the integer operands of instructions."""

from __future__ import annotations

import operator
from typing import Any

from cute.core.leaves import is_integer
from cute.core.numeric import DType, Int32, Integer
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Value
from cute.errors import ArgumentError


def immediate(x: Any, role: str, allowed: range) -> int:
    """An operand that is part of the instruction, and so is needed at compile time."""
    if not is_integer(x) or operator.index(x) not in allowed:
        multiple = f", a multiple of {allowed.step}" * (allowed.step > 1)
        raise ArgumentError(
            f"{role} cannot be {x!r}",
            fix=f"pass an integer from {allowed[0]} to {allowed[-1]}{multiple}.",
        )
    return operator.index(x)


def register(x: Any, role: str, allowed: range, dtype: DType = Int32) -> Value:
    """An operand that may be a run-time integer. A constant is checked against `allowed`."""
    is_run_time = isinstance(x, Integer) and not x.is_constant
    return value_of(x if is_run_time else immediate(x, role, allowed), dtype)
