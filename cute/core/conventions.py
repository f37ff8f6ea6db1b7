"""The rules in which traced functions may differ, according to the decorator that marked them.

`cute.jit` and `cute.kernel` use `NATIVE`. The decorators of the `cutlass` alias bring their own.
An undecorated helper follows the function that calls it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Conventions:
    widens_integers: bool = False
    """Whether an `int` that does not fit an integer operand's type widens the operation."""

    drops_mismatched_attributes: bool = False
    """Whether any attribute that paths give different types becomes undefined, as variables do."""

    barriers_span_fields: bool = False
    """Whether a pipeline's barriers may run on from one field of a struct into the next."""

    checks_alignment_for_tma: bool = False
    """Whether TMA takes an address of unknown alignment, which the host function then checks."""

    tma_ignores_broadcasts: bool = False
    """Whether TMA takes any coordinate in a mode of stride 0 for 0, even one past its extent."""

    converts_only_numbers: bool = False
    """Whether an inlined function's scalar annotation lets a pointer through unchanged."""

    classify: Callable[[str, Any], Any] = lambda name, value: None
    """Gives the `Parameter` for a further kind of argument, or None for any other value."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = current_conventions.set(self)
        try:
            yield
        finally:
            current_conventions.reset(token)


NATIVE = Conventions()

current_conventions: ContextVar[Conventions | None] = ContextVar("conventions", default=None)
"""Those of the innermost decorated function that is being traced, or None outside any."""
