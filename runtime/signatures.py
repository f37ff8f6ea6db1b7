"""Binds a call's arguments, where the compile-time ones may be omitted or passed again."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from inspect import Signature
from typing import Any, NamedTuple

from cute.errors import ArgumentError


class Mismatch(Exception):
    """An argument is not as it was compiled. `describe` says how.

    The message is built lazily: a successful call may raise and catch this too, and printing an
    array synchronizes with its GPU.
    """

    def __init__(self, describe: Callable[[], str], *, fix: str) -> None:
        self.describe, self.fix = describe, fix


class Signatures(NamedTuple):
    """`short` is `full` without the compile-time parameters."""

    function: str
    short: Signature
    full: Signature

    def is_unambiguous(self, count: int) -> bool:
        """Whether `count` positional arguments can only bind to the parameters of `short`."""
        try:
            bound = self.full.bind(*range(count))
        except TypeError:
            return True
        return bound.arguments.keys() <= self.short.parameters.keys()

    def flatten(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        flat: Callable[[dict[str, Any]], list[Any]],
    ) -> list[Any]:
        """`flat` turns arguments by name into native ones, or raises a `Mismatch`."""
        bindings, problems = [], []
        for signature in (self.short, self.full):
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                problems.append(error)
                continue
            checked = {*bound.arguments, *self.short.parameters}
            bound.apply_defaults()
            bindings.append({n: value for n, value in bound.arguments.items() if n in checked})
        if not bindings:
            raise ArgumentError(
                f"cannot call {self.function}: {problems[0]}",
                fix=f"pass its run-time arguments: ({', '.join(self.short.parameters)}).",
            )
        repeated = bindings[-1].keys() - bindings[0].keys()
        if repeated and _is_ambiguous(flat, *bindings):
            raise ArgumentError(
                f"this call of {self.function} may repeat `{min(repeated)}`, or may leave it out "
                "and pass a later argument",
                fix="pass that value by keyword.",
            )
        try:
            return flat(bindings[0])
        except Mismatch as mismatch:
            raise ArgumentError(mismatch.describe(), fix=mismatch.fix) from None


def _is_ambiguous(
    flat: Callable[[dict[str, Any]], list[Any]], short: dict[str, Any], full: dict[str, Any]
) -> bool:
    """Whether the `full` binding is valid too, and passes different arguments than `short` does."""
    try:
        passed = flat(full)
    except (ArgumentError, Mismatch):
        return False
    with suppress(ArgumentError, Mismatch):
        return any(a is not b for a, b in zip(flat(short), passed, strict=True))
    return True
