"""Finding the function that a command names, and compiling it."""

from __future__ import annotations

import sys
from importlib import import_module
from inspect import Signature, signature
from operator import attrgetter
from pathlib import Path
from typing import Any

import cute
from cute.compiler.decorators import JitFunction, KernelFunction
from cute.errors import ArgumentError

_FIX = "write module:function or file.py:function."


def _module(place: str) -> Any:
    """A module is looked for in the current folder first, and a file's imports beside it."""
    file = Path(place) if place.endswith(".py") else None
    if file and not file.is_file():
        raise ArgumentError(f"there is no file {place}", fix=_FIX)
    name = file.stem if file else place
    if file and "." in name:
        raise ArgumentError(f"{place} cannot be imported", fix="leave only one dot in its name.")
    sys.path.insert(0, str((file.parent if file else Path()).resolve()))
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        if error.name == "cutlass":
            raise ArgumentError(
                f"{place} imports cutlass, which only `cute run` provides by itself",
                fix="call cute.compat.install() before that import.",
            ) from None
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ArgumentError(f"there is no module {name}", fix=_FIX) from None
    if file and Path(getattr(module, "__file__", None) or "").resolve() != file.resolve():
        raise ArgumentError(f"{place} has the name of another module", fix="rename the file.")
    return module


def _required(declared: Signature) -> str:
    """The names of the parameters that a call must give."""
    return ", ".join(
        name
        for name, each in declared.parameters.items()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )


def _compiled(found: Any, archs: list[str]) -> Any:
    if isinstance(found, KernelFunction):
        raise ArgumentError(
            f"{found.__name__} is a kernel", fix="name the @cute.jit function that launches it."
        )
    if isinstance(found, JitFunction):
        if missing := _required(found.signature):
            raise ArgumentError(
                f"nothing says what to compile {found.__name__} for: ({missing})",
                fix=f"add `compiled = cute.compile({found.__name__}, {missing})` to the module, "
                "with arrays or fake tensors, and name `compiled`; or give these defaults.",
            )
        return [cute.compile[cute.GPUArch(each)](found) for each in archs] or cute.compile(found)
    if archs:
        raise ArgumentError(
            "--arch is for a @cute.jit function; others say what they are compiled for",
            fix="leave it out, and give cute.compile a cute.GPUArch.",
        )
    if not callable(found) or isinstance(found, cute.CompiledFunction):
        return found
    if missing := _required(signature(found)):
        raise ArgumentError(
            f"{getattr(found, '__name__', found)} is not a jit function, and needs ({missing})",
            fix="name a function of no arguments that returns what cute.compile does.",
        )
    return found()


def split(function: str) -> tuple[str, str]:
    """The module or file, and the name in it."""
    place, _, attribute = function.rpartition(":")
    if not (place and attribute) or (place.startswith(".") and not place.endswith(".py")):
        raise ArgumentError(f"{function!r} names no function", fix=_FIX)
    return place, attribute


def find_compiled(function: str, archs: list[str]) -> Any:
    """A compiled function or a list of them, unless the user has named something else."""
    place, attribute = split(function)
    module = _module(place)
    try:
        found = attrgetter(attribute)(module)
    except AttributeError:
        kinds = (JitFunction, cute.CompiledFunction)
        names = [name for name, value in vars(module).items() if isinstance(value, kinds)]
        fix = f"name one that it has, such as {', '.join(names)}." if names else _FIX
        raise ArgumentError(f"{place} has no {attribute}", fix=fix) from None
    return _compiled(found, list(dict.fromkeys(archs)))
