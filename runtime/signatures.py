"""Matching a call to parameters, whose compile-time ones may be left out, or else repeated."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from inspect import Signature
from typing import Any, NamedTuple

from cute.errors import ArgumentError


class Mismatch(Exception):
    """An argument is not as it was compiled. `describe` says how.

    A call that succeeds may meet one too, and must not show an array: that waits for its GPU.
    """

    def __init__(self, describe: Callable[[], str], *, fix: str) -> None:
        self.describe, self.fix = describe, fix


class Signatures(NamedTuple):
    """`short` is `full` without the compile-time parameters."""

    function: str
    short: Signature
    full: Signature

    def reads_one_way(self, count: int) -> bool:
        """Whether that many positional arguments can only be those of `short`."""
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
        readings, problems = [], []
        for signature in (self.short, self.full):
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                problems.append(error)
                continue
            checked = {*bound.arguments, *self.short.parameters}
            bound.apply_defaults()
            readings.append({n: value for n, value in bound.arguments.items() if n in checked})
        if not readings:
            raise ArgumentError(
                f"cannot call {self.function}: {problems[0]}",
                fix=f"pass its run-time arguments: ({', '.join(self.short.parameters)}).",
            )
        repeated = readings[-1].keys() - readings[0].keys()
        if repeated and _is_another_call(flat, *readings):
            raise ArgumentError(
                f"this call of {self.function} may repeat `{min(repeated)}`, or may leave it out "
                "and pass a later argument",
                fix="pass that value by keyword.",
            )
        try:
            return flat(readings[0])
        except Mismatch as mismatch:
            raise ArgumentError(mismatch.describe(), fix=mismatch.fix) from None


def _is_another_call(
    flat: Callable[[dict[str, Any]], list[Any]], short: dict[str, Any], full: dict[str, Any]
) -> bool:
    """Whether `full` is accepted, and does not pass just what `short` does."""
    try:
        passed = flat(full)
    except (ArgumentError, Mismatch):
        return False
    with suppress(ArgumentError, Mismatch):
        return any(a is not b for a, b in zip(flat(short), passed, strict=True))
    return True
