"""A decorated function: its rewritten code and what its annotations say."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import update_wrapper
from operator import attrgetter, is_
from types import FunctionType, MethodType
from typing import Any, Self

from cute import typing
from cute.core.conventions import NATIVE
from cute.core.numeric import DTYPES, Numeric, python_number
from cute.core.swizzle import Static
from cute.core.tensor import MemoryIterator
from cute.error_hints import AttributeHints
from cute.errors import ArgumentError
from cute.frontend import pickling
from cute.frontend.annotations import resolved_signature
from cute.frontend.lazy import lazy
from cute.frontend.rewriting.source import Sources, rewritten, sources_of

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(eq=False)
class _Definition:
    """What is derived from a function while it has these `parts`: its code and its defaults."""

    function: FunctionType
    sources: Sources
    parts: tuple[object, ...]

    @lazy
    def traced(self) -> FunctionType:
        return rewritten(self.function, self.sources)

    @lazy
    def signature(self) -> inspect.Signature:
        return resolved_signature(self.function)


class FunctionWrapper(Static, AttributeHints):
    """The base of what this package's decorators return. Like a function, it is its own copy."""

    __wrapped__: Any
    __name__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__name__}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Traceable(FunctionWrapper):
    """The base of what `jit` and `kernel` return. As a class attribute, it binds like a method."""

    __closure__, __code__, __defaults__, __globals__, __kwdefaults__ = (
        property(attrgetter(f"__wrapped__.__{name}__"))
        for name in ("closure", "code", "defaults", "globals", "kwdefaults")
    )
    conventions = NATIVE
    """:meta private:"""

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
        super().__init__(function)
        self._sources = sources_of(function)
        self._definition: _Definition | None = None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced(self, type(self))

    def _current(self) -> _Definition:
        """A function's code and defaults can be replaced, as a notebook's reloader does."""
        function, known = self.__wrapped__, self._definition
        named = function.__kwdefaults__ or {}
        parts = function.__code__, function.__defaults__, *named, *named.values()
        if not known or len(parts) != len(known.parts) or not all(map(is_, parts, known.parts)):
            if known and known.parts[0] is not function.__code__:
                self._sources = sources_of(function)
            known = self._definition = _Definition(function, self._sources, parts)
        return known

    def trace_body(self, bound: inspect.BoundArguments) -> Any:
        """Run the rewritten function, which adds its ops to the current trace.

        :meta private:
        """
        with self.conventions.applied():
            return self._current().traced(*bound.args, **bound.kwargs)

    @property
    def signature(self) -> inspect.Signature:
        """The signature, with each annotation resolved to the class that it names."""
        return self._current().signature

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
                is_kept = isinstance(value, tuple | dict) or (
                    isinstance(value, MemoryIterator) and self.conventions.converts_only_numbers
                )
                bound.arguments[name] = value if is_kept else as_annotated(value, dtype, name)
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
