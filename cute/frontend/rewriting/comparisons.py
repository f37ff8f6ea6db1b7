"""Comparisons that must accept run-time values: ``in``, ``is``, and those of sequences."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, KeysView, Sequence, ValuesView
from enum import Enum
from functools import partial, reduce
from typing import Any

from cute.core.conventions import NATIVE, current_conventions
from cute.core.layout import Layout
from cute.core.numeric import Boolean, Int64, Integer, Numeric
from cute.core.tensor import Tensor
from cute.dialects.ir.control import truth
from cute.dialects.ir.handles import Pointer
from cute.errors import TraceError
from cute.frontend.control.branches import and_, not_
from cute.frontend.control.carried import Body
from cute.frontend.state.merging import check_distinct
from cute.frontend.state.snapshot import Undefined
from cute.runtime import dlpack

_SEARCHED = (tuple, list, set, frozenset, dict, range, KeysView, ValuesView)


def _varies(x: Any) -> bool:
    if isinstance(x, tuple | list):
        return any(map(_varies, x))
    return isinstance(x, Numeric) and not x.is_constant


def _equal_items(a: Any, b: Any) -> Any:
    if a is b or isinstance(a, Tensor | Pointer):  # A container finds those by their identity.
        return a is b
    return not_(not_(_order(operator.eq, a, b)))


def _any(conditions: Iterable[Any]) -> Any:
    return reduce(operator.or_, conditions, False)


def _are_sequences(test: Callable[[Any, Any], Any], a: Any, b: Any) -> bool:
    """Whether both are tuples, or both lists, that compare as Python's own do."""
    method = f"__{test.__name__}__"
    return any(
        all(getattr(type(side), method) is getattr(kind, method) for side in (a, b))
        for kind in (tuple, list)
    )


def _is_native() -> bool:
    return (current_conventions.get() or NATIVE) is NATIVE


def _check_comparable(a: Any, b: Any) -> None:
    """Python would fall back on identity for these, and call them different."""
    if isinstance(a, Numeric) and _varies(a) and dlpack.is_array(b):
        raise TraceError(
            "a run-time number is compared with a whole array",
            fix="compare it with one element, or use `in`.",
        )
    if not _is_native():
        return
    if isinstance(a, Pointer) and isinstance(b, Pointer | Numeric | int):
        raise TraceError(f"{a} cannot be compared", fix="compare its address, `pointer.toint()`.")
    if all(isinstance(x, Tensor) and isinstance(x.iterator, Pointer) for x in (a, b)):
        raise TraceError(
            "two tensors cannot be compared as a whole",
            fix="compare elements, or `x.load() == y.load()`; or use `is`.",
        )


def _order(test: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if isinstance(a, tuple | list) and _are_sequences(test, a, b) and _varies((a, b)):
        return _order_sequences(test, a, b)
    if test in (operator.eq, operator.ne) and a is not b:
        if isinstance(a, Layout) and isinstance(b, Layout) and _is_native() and a != b:
            # `Layout.__eq__` takes two run-time leaves to be equal only if they are one value.
            sides = (a.shape, a.stride), (b.shape, b.stride)
            return _order_sequences(test, *sides) if _varies(sides) else test(a, b)
        _check_comparable(a, b)
        _check_comparable(b, a)
    return test(a, b)


def _order_sequences(test: Callable[[Any, Any], Any], a: Sequence[Any], b: Sequence[Any]) -> Any:
    """The first items that differ decide, or else the lengths."""
    is_equality = test in (operator.eq, operator.ne)
    if is_equality and len(a) != len(b):
        return test is operator.ne
    tied, result = True, False
    for x, y in zip(a, b, strict=False):
        if (equal := _equal_items(x, y)) is True:
            continue
        verdict = test is operator.ne if is_equality else not_(not_(_order(test, x, y)))
        result, tied = result | tied & not_(equal) & verdict, tied & equal
        if truth(tied) is False:
            break
    return result | tied & test(len(a), len(b))


def _is_in(item: Any, container: Any) -> Any:
    if isinstance(container, range) and isinstance(item, Integer) and container:
        wide = item if item.width == 64 else Int64(item)
        (low, high), step = sorted((container[0], container[-1])), abs(container.step)
        lowest, highest = max(low, wide.limits.low), min(high, wide.limits.high)
        return lowest <= highest and (lowest <= wide) & (wide <= highest) & (
            wide % step == low % step
        )
    if _varies(item) and dlpack.is_array(container):
        container = container.reshape(-1).tolist()
    if isinstance(container, _SEARCHED) and (_varies(item) or _varies(container)):
        return _any(_equal_items(item, each) for each in container)
    return item in container


def _is(a: Any, b: Any) -> Any:
    # A Python bool that a branch or a loop changes has become a Boolean.
    if isinstance(a, Boolean | bool) and isinstance(b, Boolean | bool):
        return a == b
    for side, other in ((a, b), (b, a)):
        if isinstance(side, Undefined):
            side.refuse()
        if isinstance(side, Numeric) and isinstance(other, Enum) and isinstance(other, int | float):
            raise TraceError(
                f"this {type(side)} may stand for {other!r}, but keeps only its number",
                fix="compare them with `==`.",
            )
    check_distinct(a, b)
    return a is b


_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": partial(_order, operator.eq),
    "NotEq": partial(_order, operator.ne),
    "Lt": partial(_order, operator.lt),
    "LtE": partial(_order, operator.le),
    "Gt": partial(_order, operator.gt),
    "GtE": partial(_order, operator.ge),
    "In": _is_in,
    "NotIn": lambda a, b: not_(_is_in(a, b)),
    "Is": _is,
    "IsNot": lambda a, b: not_(_is(a, b)),
}


def compare(left: Any, relation: str, right: Any, *links: tuple[str, Body]) -> Any:
    """One comparison, or a chain such as ``a < b < c`` whose later operands may not be needed."""
    result = _RELATIONS[relation](left, right)
    if not links:
        return result
    (following, operand), *rest = links
    return and_(result, lambda: compare(right, following, operand(), *rest))
