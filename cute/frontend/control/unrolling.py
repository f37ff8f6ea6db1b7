"""A `for` loop that Python runs at compile time, though it may be left at run time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from cute.dialects.ir.builder import count_step, current
from cute.dialects.ir.control import truth
from cute.dialects.ir.limits import MAX_UNROLLED_ITERATIONS
from cute.errors import TraceError
from cute.frontend.control.branches import branch
from cute.frontend.control.carried import Body
from cute.frontend.state.merging import user_variables
from cute.frontend.state.snapshot import ABSENT
from cute.frontend.state.tracking import TrackingSnapshot

_PLAIN: tuple[Iterable[Any], ...] = ((), [], range(0), "", {}, {}.items(), {}.values())
_PURE_ITERATORS = tuple(type(iter(each)) for each in _PLAIN)
"""The iterators that have no side effects."""


def unroll(
    items: Iterable[Any], body: Callable[[Any], object], stop: Body | None, private: Sequence[str]
) -> None:
    """Trace `body` for each item, under the condition that `stop` is false."""
    if stop is None:
        for item in items:
            count_step()
            body(item)
        return
    iterator, undecided = iter(items), 0
    is_pure = iterator is not items and type(iterator) in _PURE_ITERATORS
    item = next(iterator, ABSENT)
    while item is not ABSENT:
        branch(stop(), None, partial(body, item))
        if (stopped := truth(stop())) is True:
            break
        if (undecided := undecided + (stopped is not False)) > MAX_UNROLLED_ITERATIONS:
            raise TraceError(
                f"this loop is unrolled, and goes on for over {MAX_UNROLLED_ITERATIONS} iterations "
                "after a run-time `break` or `return`",
                fix="loop over a range, or with `while`; both are run-time loops.",
            )
        is_safe = stopped is False or is_pure
        item = next(iterator, ABSENT) if is_safe else _next_without_effects(iterator, private)


def _next_without_effects(iterator: Iterator[Any], private: Sequence[str]) -> Any:
    """The next item. Some paths never ask for it, so producing it must have no visible effect."""
    visible = [(name, each) for name, each in user_variables() if name not in private]
    snapshot = TrackingSnapshot(visible, "loop")
    operations = current().scope.block.operations
    emitted = len(operations)
    item = next(iterator, ABSENT)
    added = (operations[index] for index in range(emitted, len(operations)))
    has_effects = any(not len(op.results) and op.name != "cute.require" for op in added)
    if has_effects or snapshot.changes() or snapshot.undo_uncarried_changes():
        raise TraceError(
            "after a run-time `break` or `return`, this loop still takes the remaining items at "
            "compile time, and the rest of the program could tell",
            fix="loop over a list or a range, or over an iterator that nothing else uses.",
        )
    return item
