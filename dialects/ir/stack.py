"""Reserving space on Python's stack for a compile.

CPython keeps frames in chunks of 16 KiB, and unmaps a chunk when its first frame returns. A trace
is deep, so a busy function may lie on a boundary, and map and unmap a chunk with each of its calls.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_SLOTS = 1 << 15


def in_one_chunk(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A large frame gets a chunk of twice its size, whose other half then holds all its callees."""

    @wraps(function)
    def large_frame(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return function(*args, **kwargs)

    large_frame.__code__ = large_frame.__code__.replace(co_stacksize=_SLOTS)  # type: ignore[attr-defined]
    return large_frame
