"""Pickling decorated functions. As for Python's own, a pickle holds only where to import one."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from importlib import import_module
from itertools import islice
from traceback import walk_stack
from typing import Any

from cute.errors import ArgumentError


class PicklingError(ArgumentError, pickle.PicklingError):
    """Also the error that `pickle` raises for a function that it cannot import."""


def _imported(module: str, name: str, depth: int) -> Any:
    """What has that qualified name, without its outer `depth` decorators."""
    found: Any = import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    for _ in range(depth):
        found = found.__wrapped__
    return found


def _is_pickled_by_value() -> bool:
    """cloudpickle and dill can pickle a local function. No argument says who is pickling."""
    frames = islice(walk_stack(sys._getframe()), 5)
    modules = (frame.f_globals.get("__name__") or "" for frame, _ in frames)
    return any("cloudpickle" in each or each.partition(".")[0] == "dill" for each in modules)


def reduced(
    function: Any, decorate: Callable[..., Any], *options: Any
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The result of `__reduce__`, for what ``decorate(function.__wrapped__, *options)`` made."""
    module, name = function.__module__, function.__qualname__
    by_value, again = _is_pickled_by_value(), (decorate, (function.__wrapped__, *options))
    if by_value and module == "__main__":
        return again
    try:
        found, depth = _imported(module, name, 0), 0
    except (AttributeError, ImportError, ValueError):
        found = None
    while found is not None:
        if found is function:
            return _imported, (module, name, depth)
        if found is function.__wrapped__ and depth == 0:  # As after ``g = cute.jit(f)``.
            return again
        found, depth = getattr(found, "__wrapped__", None), depth + 1
    if by_value:
        return again
    raise PicklingError(
        f"{function.__name__} cannot be pickled, as it cannot be imported as {module}.{name}",
        fix="define it with `def` at the top level of a module, or in a class there.",
    )
