"""`cutlass.cutlass_dsl`: user-defined ops, and extracting the run-time values of an object."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce, wraps
from typing import Any

from cute.compat import patching
from cute.compiler import CompiledFunction as JitCompiledFunction
from cute.compiler import range as range_dynamic
from cute.core.layout import Shaped
from cute.core.numeric import Boolean, Float, Numeric, NumericMeta, operate
from cute.dialects.ir import raw
from cute.dialects.ir.packing import Handle
from cute.errors import ArgumentError
from cute.errors import CuteError as DSLRuntimeError
from cute.frontend.control.branches import not_
from cute.frontend.state.snapshot import Mutability, mutability_of, parts_of, rebuilt
from cute.math import elementwise
from cute.tensor import TensorSSA
from cute.tensor import where as select_

__all__ = [
    "DSLRuntimeError",
    "JitCompiledFunction",
    "NumericMeta",
    "T",
    "all_",
    "and_",
    "any_",
    "dsl_user_op",
    "extract_mlir_values",
    "max",
    "min",
    "new_from_mlir_values",
    "not_",
    "or_",
    "range_dynamic",
    "select_",
]


class _Types:
    """MLIR's builtin types, as in ``T.f32()``."""

    def __getattr__(self, name: str) -> Any:
        return getattr(raw.upstream("extras.types"), name)


T = _Types()


def dsl_user_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let callers give `loc` and `ip` or not, whatever `function` declares."""
    declared = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in declared.values())
    location_args = {
        name: None
        for name in ("loc", "ip")
        if (declared[name].kind is declared[name].KEYWORD_ONLY if name in declared else takes_any)
    }

    @wraps(function)
    def wrapper(*args: Any, loc: Any = None, ip: Any = None, **kwargs: Any) -> Any:
        return patching.call_aliased(function, *args, **kwargs, **location_args)

    return wrapper


def _min_or_max(name: str, items: Sequence[Any]) -> Any:
    def of_two(a: Any, b: Any) -> Any:
        if any(isinstance(x, Float) and not x.is_constant for x in (a, b)):
            return elementwise(f"{name}imumf", False, a, b)  # One instruction; Python's takes two.
        if isinstance(a, Numeric) or isinstance(b, Numeric):
            return operate(name, a, b)
        return b if (b < a if name == "min" else b > a) else a

    return reduce(
        of_two, (_min_or_max(name, x) if isinstance(x, tuple | list) else x for x in items)
    )


def min(*items: Any) -> Any:
    return _min_or_max("min", items)


def max(*items: Any) -> Any:
    return _min_or_max("max", items)


def and_(*operands: Any) -> Any:
    return reduce(lambda a, b: select_(a, b, a), operands)


def or_(*operands: Any) -> Any:
    return reduce(lambda a, b: select_(a, a, b), operands)


def _truths(items: Iterable[Any]) -> Iterable[Any]:
    return map(Boolean, items.scalars() if isinstance(items, TensorSSA) else items)


def all_(iterable: Iterable[Any]) -> Any:
    return reduce(operator.and_, _truths(iterable), Boolean(True))


def any_(iterable: Iterable[Any]) -> Any:
    return reduce(operator.or_, _truths(iterable), Boolean(False))


def _is_one_value(x: Any) -> bool:
    return isinstance(x, Numeric | Handle | Shaped | raw.Raw)


def own_values(x: Any) -> list[Any]:
    """A scalar, pointer, layout or tensor is one value. Python's own numbers are none."""
    if _is_one_value(x):
        return [x]
    parts = {} if mutability_of(x) is Mutability.ATOM else parts_of(x)
    return [value for part in parts.values() for value in extract_mlir_values(part)]


def with_values(x: Any, values: Sequence[Any]) -> Any:
    if len(values) != len(wanted := own_values(x)):
        raise ArgumentError(
            f"{x!r:.100} holds {len(wanted)} values, but was given {len(values)}",
            fix="pass as many as extract_mlir_values gave for it.",
        )
    if _is_one_value(x):
        return type(x)(values[0]) if isinstance(x, Numeric) else values[0]
    remaining = iter(values)
    parts = {
        key: new_from_mlir_values(part, [next(remaining) for _ in extract_mlir_values(part)])
        for key, part in (parts_of(x) if values else {}).items()
    }
    return rebuilt(x, parts) if values else x


def extract_mlir_values(x: Any) -> list[Any]:
    return list(getattr(type(x), "__extract_mlir_values__", own_values)(x))


def new_from_mlir_values(x: Any, values: Sequence[Any]) -> Any:
    return getattr(type(x), "__new_from_mlir_values__", with_values)(x, values)
