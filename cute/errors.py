"""The errors that a user can cause. Each names the user's line, the values at fault and a fix."""

from __future__ import annotations

import os
import re
import sys
import time
from contextvars import ContextVar
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

__all__ = [
    "AlignmentError",
    "ArchitectureError",
    "ArgumentError",
    "BarrierError",
    "CuteError",
    "DeadlockError",
    "DriverError",
    "LaunchError",
    "LayoutError",
    "MemoryAccessError",
    "RaceError",
    "RunTimeCheckError",
    "ToolchainError",
    "TraceError",
]

_LIBRARY_PACKAGES = frozenset(
    {"cute", "cutlass", "contextlib", "dataclasses", "functools", "tvm_ffi", "runpy"}
)
_DISPATCHERS = ("jax._src.", "torch._", "torch.autograd", "torch.library", "torch.utils._")

BODY_PREFIX = "_cute_body"
"""The prefix of the inner functions that rewriting makes from a user's blocks."""


class Identity:
    """A key that compares by identity. It keeps its object alive, so no other can pass for it."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


@lru_cache(maxsize=256)
def _positions(code: Identity) -> list[tuple[int | None, ...]]:
    """Cached by identity: hashing a code object, or finding one position, takes linear time."""
    return list(code.value.co_positions())


IMPORTED_AT = time.time()
"""This is the first module of the package to load."""


def lines_of(file: str, module_globals: dict[str, Any] | None = None) -> list[str]:
    """The lines of a file, a zipped module or a notebook's cell; none if it is unreadable."""
    import linecache
    from importlib.util import decode_source

    try:
        return linecache.getlines(file, module_globals)
    except Exception:  # zipimport decodes as UTF-8, whatever encoding the file declares.
        try:
            text = decode_source((module_globals or {})["__loader__"].get_data(file))
        except Exception:
            return []
    lines = [f"{line}\n" for line in text.split("\n")]
    linecache.cache[file] = (len(text), None, lines, file)
    return lines


class SourceLine(NamedTuple):
    """A place in the user's program. Columns count UTF-8 bytes from 0, as Python's do."""

    file: str
    line: int
    column: int = 0
    end_column: int | None = None

    @classmethod
    def at(cls, code: CodeType, instruction: int) -> SourceLine:
        line, end_line, column, end = _positions(Identity(code))[instruction // 2]
        one_line = end if end_line == line else None
        return cls(code.co_filename, line or code.co_firstlineno, column or 0, one_line)

    def quote(self) -> list[str]:
        """The line's text with carets under the expression; nothing if the source is gone."""
        lines = lines_of(self.file)[self.line - 1 : self.line]
        if not (text := "".join(lines).rstrip().encode(errors="replace")):
            return []
        before = text[: self.column].decode(errors="replace").lstrip()
        marked = text[self.column : self.end_column].decode(errors="replace").strip()
        return [text.decode().strip(), " " * len(before) + "^" * len(marked)]

    def as_text(self) -> str:
        """As native code writes it in a message, on a line that starts with "at "."""
        return f"{self.file}:{self.line}:{self.column}-{self.end_column or 0}"

    @classmethod
    def named_by(cls, text: str) -> SourceLine | None:
        if not (found := re.fullmatch(r"at (.+):(\d+):(\d+)-(\d+)", text)):
            return None
        return cls(found[1], int(found[2]), int(found[3]), int(found[4]) or None)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def module_of(kind: type) -> str:
    """The name of a class's module. Cython's metaclass, for one, gives something else there."""
    return name if isinstance(name := kind.__module__, str) else ""


@lru_cache(maxsize=1024)
def is_library_module(name: str) -> bool:
    package, part, *_ = (*name.split("."), "")
    if package == "cute" and part:  # Under the alias, a program may have a folder of that name.
        here = os.path.join(os.path.dirname(__file__), part)
        return os.path.exists(here) or os.path.exists(f"{here}.py")
    return package in _LIBRARY_PACKAGES or name.startswith("torch._dynamo.")


def user_frame(also: str | None = None) -> FrameType | None:
    """The innermost frame that is outside this package, or inside the subpackage `also`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        # The methods that `dataclass` writes have their class's module, but no source.
        if _is_users(module, also) and not frame.f_code.co_qualname.startswith("__create_fn__"):
            break
        frame = frame.f_back
    return frame


@lru_cache(maxsize=1024)
def _is_users(module: str, also: str | None) -> bool:
    is_passed_over = is_library_module(module) or module.startswith(_DISPATCHERS)
    return not is_passed_over or bool(also and module.startswith(also))


def user_line() -> SourceLine | None:
    frame = user_frame()
    return SourceLine.at(frame.f_code, frame.f_lasti) if frame else None


class CuteError(Exception):
    """The base of every error that a user can cause.

    `message` says what is wrong, `fix` what to do about it, and `where` is the user's line.
    An error from a kernel lists all the `lines` that it names, of which `where` is the first.
    """

    def __init__(
        self, message: str, *, fix: str | None = None, where: SourceLine | None = None
    ) -> None:
        super().__init__(message)
        if fix is None and "\nFix: " in message:  # Native code can only pass one string.
            message, _, fix = message.rpartition("\nFix: ")
        self.lines = list(filter(None, map(SourceLine.named_by, message.splitlines()[1:])))
        self.message, self.fix = message, fix
        self.where = where or (self.lines[0] if self.lines else user_line())

    def __str__(self) -> str:
        headline, *details = self.message.splitlines() or [""]
        lines = [f"{self.where}: {headline}" if self.where else headline]
        if self.where and not self.lines:
            lines += [f"    {line}" for line in self.where.quote()]
        for detail in details:
            if place := SourceLine.named_by(detail):
                lines += [f"    at {place}", *(f"      {line}" for line in place.quote())]
            else:
                lines.append(f"  {detail}")
        if self.fix:
            lines.append(f"  Fix: {self.fix}")
        return "\n".join(lines)


class LayoutError(CuteError):
    """Shapes, strides or coordinates do not fit together, or an operation has no exact result."""


class AlignmentError(CuteError):
    """An instruction needs addresses that are more aligned than they are known to be."""


class ArgumentError(CuteError):
    """An argument has the wrong type, shape, strides, alignment or device."""


class TraceError(CuteError):
    """Python code cannot be turned into a GPU program that means the same."""

    def __init__(
        self, message: str, *, fix: str | None = None, where: SourceLine | None = None
    ) -> None:
        super().__init__(message, fix=fix, where=where)
        last_trace_error.set((self.message, self.fix, self.where))


last_trace_error: ContextVar[tuple[str, str | None, SourceLine | None] | None] = ContextVar(
    "last_trace_error", default=None
)
"""The latest `TraceError`'s details. NumPy and PyTorch catch it and raise their own error."""


class ArchitectureError(CuteError):
    """The target GPU lacks an instruction or has too little of a resource."""


class LaunchError(CuteError):
    """A kernel cannot be launched as asked."""


class RunTimeCheckError(CuteError):
    """A condition on run-time values, such as an `assert`, was false when the program ran."""


class MemoryAccessError(CuteError):
    """A kernel on the CPU made an out-of-bounds or misaligned access, or read unset memory."""


class RaceError(CuteError):
    """A kernel on the CPU lacks a barrier, a wait or a fence between two accesses."""


class BarrierError(CuteError):
    """A kernel on the CPU misused a barrier, or an instruction that threads execute together."""


class DeadlockError(CuteError):
    """Threads of a kernel on the CPU wait for something that cannot happen."""


class DriverError(CuteError):
    """The CUDA driver is missing, or it refused a request."""


class ToolchainError(CuteError):
    """MLIR or ptxas is missing, or it rejected a program."""
