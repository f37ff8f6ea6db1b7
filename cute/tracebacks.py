"""How an exception leaves this package: as a `CuteError` if we raised it, and without our frames.

With ``CUTE_TRACEBACK=full`` in the environment, every frame stays.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import wraps
from types import TracebackType
from typing import ParamSpec, TypeVar

from cute import error_hints
from cute.errors import (
    BODY_PREFIX,
    CuteError,
    SourceLine,
    TraceError,
    is_library_module,
    last_trace_error,
    user_line,
)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_PASSED_THROUGH = (CuteError, ImportError, MemoryError, OSError, Warning)
_HELPER_PACKAGES = sys.stdlib_module_names | {"mlir", "numpy"}


def _entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _module_of(entry: TracebackType) -> str:
    names = entry.tb_frame.f_globals
    # TVM-FFI makes up a frame, with this one global, for each native function.
    return names.get("__name__") or ("tvm_ffi" if "_getframe" in names else "")


def _relevant_entries(error: BaseException) -> list[TracebackType]:
    """The traceback's entries, without helpers that act for their caller, such as our `min`."""
    return [
        entry
        for entry in _entries(error)
        if _module_of(entry).partition(".")[0] not in _HELPER_PACKAGES
        and not _module_of(entry).startswith("cute.frontend.rewriting.")
    ]


def last_user_line(error: BaseException) -> SourceLine | None:
    entry = _last_user_entry(error)
    return entry and SourceLine.at(entry.tb_frame.f_code, entry.tb_lasti)


def _last_user_entry(error: BaseException) -> TracebackType | None:
    entries = reversed(_relevant_entries(error))
    return next((each for each in entries if not is_library_module(_module_of(each))), None)


def _keeps_all_frames() -> bool:
    return os.environ.get("CUTE_TRACEBACK") == "full"


def hide_our_frames(error: BaseException) -> None:
    """Follow this with a bare ``raise``, which adds no frame."""
    chain: list[BaseException] = []
    link: BaseException | None = None if _keeps_all_frames() else error
    while link is not None and all(link is not each for each in chain):
        chain.append(link)
        link = link.__cause__ or link.__context__
    for each in chain:
        shown, is_block = None, False
        for entry in reversed(_entries(each)):
            if not is_library_module(_module_of(entry)):
                if not is_block:  # Show a block in place of its enclosing function.
                    shown = TracebackType(shown, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
                name = entry.tb_frame.f_code.co_qualname.rpartition(".")[2]
                is_block = name.startswith(BODY_PREFIX)
        each.__traceback__ = shown


def hide_outer_frames(error: BaseException) -> None:
    """For a caller of an entry point: drop our frames that were added after it hid its own."""
    while (entry := error.__traceback__) and is_library_module(_module_of(entry)):
        if _keeps_all_frames():
            return
        error.__traceback__ = entry.tb_next


def _explained(
    error: Exception, entered: Callable[..., object], kind: type[CuteError]
) -> CuteError | None:
    """What to raise for an exception of Python's own, if a mistake in using this package did it."""
    refusal = last_trace_error.get()
    last_trace_error.set(None)
    if isinstance(error, _PASSED_THROUGH):
        return None
    where = last_user_line(error) or user_line()
    if isinstance(error, RecursionError):
        problem = "calls, blocks or containers are nested too deeply for Python's stack"
        fix = "end a recursion on a compile-time condition, or write it as a loop."
        return kind(problem, fix=fix, where=where)
    is_raised_by_us = is_library_module(_module_of(_relevant_entries(error)[-1]))
    if isinstance(error, AttributeError) and not is_raised_by_us:
        return error_hints.of_attribute(error, where)
    if isinstance(error, TypeError):
        frame = entry.tb_frame if (entry := _last_user_entry(error)) else None
        if hint := error_hints.of_call(error, entered, frame, where):
            return hint
    if not is_raised_by_us:
        return error_hints.of_caught_trace_error(error, refusal, where)
    fix = "compare the arguments on this line with the documentation."
    return kind(f"{type(error).__name__}: {error!s:.500}", fix=fix, where=where)


def entry_point(
    function: Callable[_Arguments, _Result], kind: type[CuteError] = TraceError
) -> Callable[_Arguments, _Result]:
    """Mark a function that users call. `kind` is raised for a mistake that no check explains."""

    @wraps(function)
    def entered(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if (explained := _explained(error, function, kind)) is None:
                    raise
                cause = error if _keeps_all_frames() else None
                raise explained.with_traceback(error.__traceback__) from cause
        except Exception as error:
            hide_our_frames(error)
            raise

    return entered
