"""Giving opencute's classes CuTe DSL's members, so that native functions do not see them."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any

from cute.compat.arguments import CONVENTIONS
from cute.core.conventions import NATIVE, current_conventions


def _is_native() -> bool:
    return current_conventions.get() is NATIVE


def call_aliased(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` under the alias's conventions."""
    if current_conventions.get() is CONVENTIONS:
        return function(*args, **kwargs)
    with CONVENTIONS.applied():
        return function(*args, **kwargs)


class _Added:
    """A member that is missing while a native function is traced."""

    def __init__(self, name: str, member: Any) -> None:
        self.name, self.member = name, member

    def __get__(self, instance: object, owner: type) -> Any:
        if _is_native():
            message = f"{owner.__name__!r} object has no attribute {self.name!r}"
            raise AttributeError(message, name=self.name, obj=instance)
        bind = getattr(type(self.member), "__get__", None)
        return bind(self.member, instance, owner) if bind else self.member


class _AddedProperty(_Added):
    def __set__(self, instance: object, value: Any) -> None:
        self.member.__set__(instance, value)


def _either(native: Callable[..., Any], aliased: Callable[..., Any]) -> Any:
    """Code outside any trace may be a native program's, so it gets the native member too."""

    @wraps(native, updated=())
    def method(*args: Any, **kwargs: Any) -> Any:
        return (aliased if current_conventions.get() is CONVENTIONS else native)(*args, **kwargs)

    return method


def ignoring_location(function: Callable[..., Any]) -> Any:
    """`function`, ignoring `loc` and `ip`: an op goes where the trace is, with the user's line."""

    @wraps(function, updated=())
    def wrapper(*args: Any, loc: Any = None, ip: Any = None, **kwargs: Any) -> Any:
        # Not through the closure: libraries hash all that a function's closure reaches.
        return wrapper.__wrapped__(*args, **kwargs)

    return wrapper


def _ignoring_location_unless_native(function: Callable[..., Any]) -> Any:
    @wraps(function, updated=())
    def method(*args: Any, **kwargs: Any) -> Any:
        if kwargs and not _is_native():
            kwargs.pop("loc", None)
            kwargs.pop("ip", None)
        return function(*args, **kwargs)

    return method


def extend(kind: type, name: str, member: Any) -> None:
    """Add a member to `kind`. If it has one of that name, only the alias's functions get this."""
    native = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    if isinstance(native, property):
        setattr(kind, name, property(_either(native.__get__, member.__get__)))
    elif isinstance(native, FunctionType):
        setattr(kind, name, _either(native, member))
    elif isinstance(member, property):
        setattr(kind, name, _AddedProperty(name, member))
    else:
        is_method = isinstance(member, FunctionType)
        setattr(kind, name, _Added(name, ignoring_location(member) if is_method else member))


def accept_locations(kind: type, name: str) -> None:
    """Let a method of `kind` take `loc` and `ip`, except in native functions."""
    member = vars(kind)[name]
    if isinstance(member, classmethod | staticmethod):
        setattr(kind, name, type(member)(_ignoring_location_unless_native(member.__func__)))
    elif isinstance(member, FunctionType):
        setattr(kind, name, _ignoring_location_unless_native(member))
