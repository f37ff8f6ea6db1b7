"""Setting up the interpreter for a stage of a compile: its stack, and its garbage collector."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_SLOTS = 1 << 15


@contextmanager
def collector_paused() -> Iterator[None]:
    """A compile's many short-lived objects would set off full collections, of 0.1 s with torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def compile_stage(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Run `function` in one chunk of Python's stack, and collect garbage only after it returns.

    CPython keeps frames in chunks of 16 KiB, and unmaps a chunk when its first frame returns. A
    trace is deep, so a busy function may lie on a boundary, and map and unmap a chunk with each of
    its calls. A large frame gets a chunk of twice its size, whose other half holds all its callees.
    """

    @wraps(function)
    def large_frame(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with collector_paused():
            return function(*args, **kwargs)

    large_frame.__code__ = large_frame.__code__.replace(co_stacksize=_SLOTS)  # type: ignore[attr-defined]
    return large_frame
