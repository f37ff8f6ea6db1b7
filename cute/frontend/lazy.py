"""Attributes that are computed on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from cute.tracebacks import entry_point

_T = TypeVar("_T")


class lazy(Generic[_T]):
    """`functools.cached_property` without its lock, which in Python 3.11 is one for all objects:
    it would serialise compiles, and hang a child that was forked during one."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self.compute, self.__doc__ = entry_point(compute), compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: _T = vars(instance).setdefault(self.compute.__name__, self.compute(instance))
        return value
