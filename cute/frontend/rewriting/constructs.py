"""What rewritten functions call in place of Python's own control flow."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from types import FunctionType
from typing import Any

from cute.core import numeric
from cute.core.numeric import Boolean, Numeric
from cute.dialects.ir.arithmetic import constant
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.control import truth
from cute.dialects.ir.limits import MAX_STATIC_ITERATIONS, USE_RUN_TIME_LOOP
from cute.errors import RunTimeCheckError, TraceError
from cute.frontend.control.branches import (
    Predicated,
    and_,
    branch,
    choose,
    jump_target,
    not_,
    or_,
)
from cute.frontend.control.carried import Body
from cute.frontend.control.loops import Range, for_loop, while_loop
from cute.frontend.rewriting.builtin_overrides import is_reduction, reduce_items, traced
from cute.frontend.rewriting.comparisons import compare
from cute.frontend.state.merging import UNREAD

__all__ = [
    "UNREAD",
    "and_",
    "branch",
    "choose",
    "compare",
    "for_loop",
    "is_reduction",
    "jump_target",
    "not_",
    "or_",
    "reduce_items",
    "traced",
    "while_loop",
]


def const_expr(value: Any) -> Any:
    """Check that a value is known at compile time.

    A branch on a compile-time value is decided while tracing with or without this.

    Args:
        value: Any value, such as the condition of an ``if``.

    Returns:
        `value`. A constant scalar becomes a Python number.

    Raises:
        TraceError: If it is a run-time scalar.
    """
    if not isinstance(value, Numeric):
        return value
    if isinstance(value.value, Value):
        value.value.needed_at_compile_time()
        raise TraceError(
            f"const_expr was given a run-time {type(value)}",
            fix="drop const_expr, or annotate the argument that it comes from with cute.Constexpr.",
        )
    return value.value


def range_constexpr(*bounds: Any) -> range:
    """A ``range`` that is always unrolled: the body is traced once for each Python int.

    Args:
        *bounds: The stop; or the start, the stop and perhaps the step.

    Returns:
        A Python ``range``.

    Raises:
        TraceError: If a bound is a run-time value, or there are too many iterations to unroll.
    """
    checked = Range(*bounds)
    iterations = range(*map(const_expr, (checked.start, checked.stop, checked.step)))
    if iterations[MAX_STATIC_ITERATIONS:]:
        raise TraceError(
            f"{iterations} has over {MAX_STATIC_ITERATIONS:,} iterations, too many to unroll",
            fix=USE_RUN_TIME_LOOP,
        )
    return iterations


def any_of(*flags: Any) -> Any:
    return reduce(lambda a, b: a | b, flags)


def bind(variable: FunctionType, value: Any) -> Any:
    """``(x := value)``, given ``lambda: x``. Unlike ``:=``, it works from inside a lambda."""
    if variable.__closure__:
        variable.__closure__[0].cell_contents = value
    else:
        variable.__globals__[variable.__code__.co_names[0]] = value
    return value


def reserve(variable: FunctionType) -> None:
    """Let the next loop carry `x` out, given ``lambda: x``, though it may have no value yet."""
    try:
        variable()
    except NameError:
        bind(variable, UNREAD)


def is_sequence(subject: Any, length: int) -> bool:
    """Whether a sequence pattern of `length` items could match."""
    is_text = isinstance(subject, str | bytes | bytearray)
    return isinstance(subject, Sequence) and not is_text and len(subject) == length


def with_(manager: Any, body: Body) -> None:
    if isinstance(manager, Predicated):
        branch(manager.condition, body)
    else:
        with manager:
            body()


def assert_(condition: Any, source: str, explain: Body | None) -> None:
    holds = truth(condition)
    if source == "False" and current().scope.parent:  # It marks a run-time path as unreachable.
        holds = constant(False, Boolean)
    if isinstance(holds, Value):
        text = f"assert {source}" if explain is None else str(explain())
        fix = "change the arguments, or the code, so that the assertion holds."
        numeric.require(Boolean(holds), RunTimeCheckError, "assertion failed: {}", text, fix=fix)
    elif not holds:
        raise AssertionError(*[explain()] if explain else ())
