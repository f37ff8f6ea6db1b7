"""Choosing the description of an operator for each kind of function."""

from __future__ import annotations

from collections.abc import Sequence
from inspect import signature
from typing import Any, TypeAlias

from cute.autotune.decorator import TunedFunction
from cute.compiler.compiled import CompiledFunction
from cute.compiler.decorators import JitFunction
from cute.custom_ops.precompiled import Precompiled
from cute.custom_ops.specializing import Outputs, Specializing
from cute.errors import ArgumentError
from cute.export.loading import LoadedFunction

Function: TypeAlias = JitFunction | TunedFunction | CompiledFunction | LoadedFunction


def wrap(
    function: Function, outputs: Outputs | None, mutates: Sequence[str]
) -> Precompiled | Specializing:
    if isinstance(function, JitFunction | TunedFunction):
        return Specializing(function, outputs or {}, mutates)
    if not isinstance(function, CompiledFunction | LoadedFunction):
        raise ArgumentError(
            f"{function!r:.100} cannot be an operator",
            fix="pass a jit function that launches the kernel, a tuned function, or what "
            "cute.compile or cute.export.load returns.",
        )
    if outputs or mutates:
        raise ArgumentError(
            f"{function.__name__} is compiled, so it already states what it writes",
            fix="leave out `outputs` and `mutates`, and give cute.compile an out_idx.",
        )
    return Precompiled(function)


def check_callback(name: str, function: Any, *arguments: str) -> None:
    """Check a rule now, as the framework calls it only later, far from the user's line."""
    try:
        signature(function).bind(*arguments)
    except TypeError as error:
        raise ArgumentError(
            f"`{name}` cannot be called with {len(arguments)} arguments: {error}",
            fix=f"define it as `{name}({', '.join(arguments)})`.",
        ) from None
    except ValueError:  # A built-in function may have no signature.
        pass
