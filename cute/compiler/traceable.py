"""A decorated function: its rewritten code and what its annotations say."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from functools import update_wrapper
from types import FunctionType, MethodType, NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from cute import typing
from cute.compiler.lazy import lazy
from cute.core.numeric import DTYPES, Numeric, python_number
from cute.core.swizzle import Static
from cute.errors import ArgumentError
from cute.rewriting.source import rewritten, source_lines
from cute.slips import Advising

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Traceable(Static, Advising):
    """The base of what `jit` and `kernel` return. As a class attribute, it binds like a method."""

    __wrapped__: Any
    __name__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise ArgumentError(
                f"only a function can be traced, not {function!r:.100}",
                fix="put the decorator directly above the `def`, below any other.",
            )
        if function.__code__.co_flags & _SUSPENDS:
            raise ArgumentError(
                f"{function.__name__} is a generator or a coroutine, which cannot be traced",
                fix="drop the decorator: a traced function may iterate over a plain generator.",
            )
        update_wrapper(self, function, updated=())
        self._lines = source_lines(function)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: object) -> Traceable:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @lazy
    def traced(self) -> FunctionType:
        return rewritten(self.__wrapped__, self._lines)

    @lazy
    def signature(self) -> inspect.Signature:
        """The signature, with the annotations that are strings resolved."""
        written = inspect.signature(self.__wrapped__)
        names, given = inspect.unwrap(self.__wrapped__).__globals__, written.parameters.values()
        return written.replace(
            parameters=[p.replace(annotation=resolved(p.annotation, names)) for p in given]
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(
                f"cannot call {self.__name__}: {error}",
                fix=f"pass its arguments: ({', '.join(self.signature.parameters)}).",
            ) from None
        bound.apply_defaults()
        return bound

    def bind_scalars(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        """As `bind`, with each number converted to the scalar type that it is annotated with."""
        bound = self.bind(args, kwargs)
        for name, value in bound.arguments.items():
            dtype = self.signature.parameters[name].annotation
            if isinstance(dtype, type) and dtype in DTYPES.values() and value is not None:
                is_variadic = isinstance(value, tuple | dict)
                bound.arguments[name] = value if is_variadic else as_annotated(value, dtype, name)
        return bound


def as_annotated(value: Any, dtype: type[Numeric], name: str) -> Numeric:
    """`value` as a `dtype`. An argument is never wrapped or truncated to fit."""
    number = python_number(value)
    is_float = isinstance(number, float) or isinstance(value, typing.Float)
    if issubclass(dtype, typing.Integer):
        fits = not is_float and (number is None or dtype.limits.low <= number <= dtype.limits.high)
    else:
        fits = True
    if not fits or (number is None and not isinstance(value, Numeric)):
        raise ArgumentError(
            f"argument `{name}` is annotated {dtype}, but was given {value!r:.100}",
            fix=f"pass a number that a {dtype} can hold, or change the annotation.",
        )
    return dtype(value)


def resolved(annotation: Any, names: dict[str, Any]) -> Any:
    """What is named, be it optional or subscripted."""
    if get_origin(annotation) in (Union, UnionType):
        options = [each for each in get_args(annotation) if each is not NoneType]
        return options[0] if len(options) == 1 else annotation
    if not isinstance(annotation, str):
        return annotation
    required = re.sub(r"^(None *\| *|(\w+\.)?Optional\[)", "", annotation.strip("'\""))
    path = re.split(r"[\[\]| ]", required)[0].split(".")
    found = names.get(path[0])
    for name in path[1:]:
        found = getattr(found, name, None)
    # A name that was imported inside a function is gone by now, but may be one of ours.
    return found or getattr(typing, path[-1], None)
