"""Adding a fix to Python's own errors about this package's names and calls.

They are recognised after they are raised, so tracing pays nothing for this.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from inspect import Signature, getattr_static, signature, unwrap
from types import FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from cute.errors import ArgumentError, CuteError, SourceLine, TraceError

_SEARCHED = ("arch", "kernels", "tile", "runtime", "utils", "pipeline", "nvgpu", "testing")
_MAX_LISTED = 12
_FORMAT = re.compile(r"([BT]?Float|U?[Ii]nt)\d+(E\d+M\d+\w*)?")
_FORMAT_PARTS = re.compile(r"\d+|[bt]f(?=\d|loat)|u(?=\d|int)|fnuz")
"""What tells number formats apart in a name, such as `cvt_f32_bf16` or `MmaF8Op`."""
_HINTS = {
    tuple: "index it or unpack it, as in `x, y, z = cute.arch.thread_idx()`.",
    FunctionType: "call it, and use what it returns.",
}
"""Hints for Python's classes. This package's classes have a `_hint` attribute."""

_FROM_TRITON = {
    "arange": "cute.tile.iota",
    "associative_scan": "cute.tile.scan",
    "cdiv": "cute.ceil_div",
    "dot": "cute.tile.gemm",
    "num_programs": "cute.arch.grid_dim",
    "program_id": "cute.arch.block_idx",
    "static_range": "cute.range_constexpr",
}

_MISUSE = re.compile(
    r"(unsupported|bad) operand type|'.+' not supported between|can't multiply sequence"
    r"|'\w+' object (is not|does not|cannot)|(object|argument) of type|type \w+ doesn't define"
    r"|cannot unpack non-iterable|\w+ indices must be|must be real number|(int|float)\(\) argument"
    r"|Value after \*"
)
"""The starts of Python's messages for an operation that a class does not support."""
_MISUSE_FIX = (
    "check what each value on this line is: arithmetic takes numbers, and only tensors, vectors, "
    "tiles and tuples have elements."
)


class CallError(ArgumentError, TypeError):
    """Also the `TypeError` that Python raises for such a call."""


class NoAttributeError(ArgumentError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` and `getattr` work."""

    _find_fix: Callable[[], str] | None = None

    @property
    def fix(self) -> str | None:
        """Computed lazily: the search imports the compiler, and `hasattr` never needs it."""
        return self._find_fix() if self._find_fix else self._fix

    @fix.setter
    def fix(self, text: str | None) -> None:
        self._fix = text

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, vars(self) | {"_fix": self.fix, "_find_fix": None}


class AttributeHints:
    """Adds a hint to an `AttributeError`, for objects that are used outside any entry point."""

    __slots__ = ()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise no_attribute(self, name)


def _folded(name: str) -> str:
    return name.replace("_", "").lower()


def _alike(name: str, among: Iterable[str]) -> list[str]:
    return [each for each in among if _folded(each) == _folded(name)]


def _public(name: str, packages: Iterable[str] = _SEARCHED) -> Iterator[tuple[str, Any]]:
    """The path and value of each public object named `name`, ignoring case and underscores."""
    for path in ("cute", *(f"cute.{each}" for each in packages)):
        with suppress(ImportError, CuteError):  # MLIR may be missing.
            module = import_module(path)
            for each in _alike(name, module.__all__):
                yield f"{path}.{each}", getattr(module, each)


def _guess(names: Iterable[str]) -> str:
    listed = " or ".join(f"`{each}`" for each in names)
    return listed and f"did you mean {listed}?"


def _misspellings(name: str, among: list[str]) -> list[str]:
    """The similar names, but none for another number format: that would change the results."""
    from difflib import get_close_matches

    if _FORMAT.fullmatch(name):
        return []
    parts = _FORMAT_PARTS.findall(name.lower())
    alike = [each for each in among if not parts or _FORMAT_PARTS.findall(each.lower()) == parts]
    return get_close_matches(name, alike, 2, 0.8)


def _attribute_fix(owner: Any, name: str) -> str:
    own = [each for each in dir(owner) if not each.startswith("_") and each != name]
    if isinstance(owner, ModuleType):
        own, named = vars(owner).get("__all__", own), [path for path, _ in _public(name)]
        named = [_FROM_TRITON[name]] if name in _FROM_TRITON else named
        classes = (x for each in own if isinstance(x := vars(owner).get(each), type))
        named = named or [f"{x.__name__}.{name}" for x in classes if hasattr(x, name)][:2]
    else:
        functions = (path for path, each in _public(name, ()) if isinstance(each, FunctionType))
        named = _alike(name, own) or [f"{path}(...)" for path in functions]
    guess = _guess(named or _misspellings(name, own))
    hint = getattr(type(owner), "_hint", None) or _HINTS.get(type(owner))
    if guess or hint:
        return f"{guess} Otherwise, {hint}" if guess and hint else guess or str(hint)
    if 0 < len(own) <= _MAX_LISTED:
        return f"use one of {', '.join(own)}."
    if _FORMAT.fullmatch(name):
        return "opencute does not have this number format. The reference lists those that it has."
    return "opencute does not have this name. The reference lists those that it has."


def no_attribute(owner: Any, name: str, where: SourceLine | None = None) -> NoAttributeError:
    is_named = isinstance(owner, ModuleType | type | FunctionType)
    label = owner.__name__ if is_named else f"this {type(owner).__name__}"
    error = NoAttributeError(f"{label} has no attribute `{name}`", where=where)
    error._find_fix = lambda: _attribute_fix(owner, name)
    return error


def _is_ours(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_is_ours, value))
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(home).partition(".")[0] == "cute"


def of_attribute(error: AttributeError, where: SourceLine | None) -> NoAttributeError | None:
    return (
        no_attribute(error.obj, error.name, where) if error.name and _is_ours(error.obj) else None
    )


def _follow(start: Any, path: Iterable[str]) -> Any:
    """Look up a dotted path without running properties, which might emit an op."""
    for name in path:
        look_up: Any = getattr if isinstance(start, ModuleType) else getattr_static
        start = look_up(start, name, None)
    return getattr(start, "__func__", start)


def _callee(frame: FrameType, where: SourceLine) -> Any:
    """What the call at `where` calls, if it is written as a dotted name."""
    text, carets = where.quote() or ("", "")
    first, *path = re.split(r"[^\w.]", text[carets.count(" ") :])[0].split(".")
    return _follow(frame.f_locals.get(first, frame.f_globals.get(first)), path)


def _bad_call(error: TypeError, suspects: list[Any], where: SourceLine | None) -> CallError | None:
    called, _, complaint = str(error).partition("() ")
    if "." in called:  # The receiver may have no name, as with `launch`.
        homes = map(sys.modules.get, ("cute", "cute.tile"))
        suspects = [*suspects, *(_follow(home, called.split(".")) for home in homes)]
    for suspect in suspects:
        function = _follow(suspect, ["__init__"]) if isinstance(suspect, type) else suspect
        is_ours = isinstance(function, FunctionType) and _is_ours(function)
        if not is_ours or function.__qualname__ != called:
            continue
        name = called.removesuffix(".__init__").rpartition(".")[2]
        parameters = [
            each.replace(annotation=each.empty, default=each.empty)
            for each in signature(function).parameters.values()
            if each.name not in ("self", "cls")
        ]
        fix = f"pass its arguments: {Signature(parameters)}." if parameters else "pass it nothing."
        if name == "launch" and "num_warps" in complaint:
            fix = "pass the number of threads, as in `block=32 * num_warps`."
        namesakes = () if "." in called else _public(name)
        others = (path for path, each in namesakes if unwrap(each) is not unwrap(function))
        if guess := _guess(others):
            fix += f" Or {guess}"
        return CallError(f"`{name}` {complaint}", fix=fix, where=where)
    return None


def _with_public_names(error: TypeError) -> str:
    """The error's text. A run-time Python float has a private class, which is a `Float64`."""
    return str(error).replace("WeakFloat", "Float64")


def _misuse(error: TypeError, where: SourceLine | None) -> CallError | None:
    """A hint for an unsupported operation on one of our classes, which the message names."""
    text = _with_public_names(error)
    names = re.findall(r"\b[A-Z]\w+", text) if _MISUSE.match(text) else ()
    found = (each for name in names for path, each in _public(name, ["tile"]) if name in path)
    is_ours = any(isinstance(each, type) for each in found)
    return CallError(text, fix=_MISUSE_FIX, where=where) if is_ours else None


def of_call(
    error: TypeError, entered: Callable[..., Any], frame: FrameType | None, where: SourceLine | None
) -> CallError | None:
    """A hint for a bad call: the user's in `frame`, or that of the entry point `entered`."""
    callee = _callee(frame, where) if frame and where else None
    operand = re.match(r"operand '(\w+)' does not support ufuncs", _with_public_names(error))
    if operand and any(_public(operand[1], ["tile"])):
        guess = _guess(path for path, _ in _public(getattr(callee, "__name__", ""), ()))
        return CallError(
            f"NumPy computes at compile time, so it cannot take this {operand[1]}",
            fix=guess or "use Python's operators, `min`, `max` and `abs`, or cute.math.",
            where=where,
        )
    return _bad_call(error, [entered, callee], where) or _misuse(error, where)


def of_caught_trace_error(
    error: Exception,
    refusal: tuple[str, str | None, SourceLine | None] | None,
    where: SourceLine | None,
) -> TraceError | None:
    """Restore a `TraceError` that a library replaced with its own, as in ``np_array[i]``."""
    if refusal is None or where is None or refusal[2] != where:
        return None
    message, fix, _ = refusal
    if isinstance(error, IndexError):
        fix = (
            "pass the array as an argument of the @cute.jit function, where it becomes a tensor; "
            "or index it with a compile-time value."
        )
    return TraceError(f"{message}\n{type(error).__name__}: {error!s:.200}", fix=fix, where=where)
