"""Run-time branches, whose bodies are Python functions of no arguments.

A condition that is known at compile time is simply followed. Otherwise each body is traced into a
block, and whatever it changed becomes a result of the `scf.if`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cute.core.numeric import Boolean
from cute.dialects.ir.builder import (
    Skipped,
    Value,
    count_step,
    current,
    is_building,
    loops_of,
)
from cute.dialects.ir.control import finish, only_if, scratch_blocks, truth
from cute.errors import user_line
from cute.frontend.control.carried import Body, Carried, ExpressionResult
from cute.frontend.state.merging import UNREAD, Fixed
from cute.frontend.state.snapshot import ABSENT, Place, set_parts

JUMPED, RETURNED = "_cute_jumped", "_cute_returned"
"""The variables that are true after a `return`, `break` or `continue`; and after a `return`."""


def branch(condition: Any, then: Body | None, otherwise: Body | None = None) -> None:
    """``if condition: then() else: otherwise()``."""
    holds = truth(condition)
    if not isinstance(holds, Value):
        count_step()
        if chosen := (then if holds else otherwise):
            chosen()
        return
    builder, carried = current(), Carried((then, otherwise), "run-time branch")
    snapshot = carried.snapshot
    with scratch_blocks() as new_block:
        scopes = [
            builder.inner_scope(new_block(), one_lane=holds.lane == "one"),
            builder.inner_scope(new_block()),
        ]
        outcomes = []
        for scope, body in zip(scopes, (then, otherwise), strict=True):
            with builder.entering(scope):
                outcomes.append(carried.run(body) if body else {})
        flags = [_flags_set(carried, outcome) for outcome in outcomes]
        changed = list(outcomes[0] | outcomes[1])
        for outcome in outcomes:
            carried.complete(outcome, changed)
        for place in changed:
            for outcome, set_here in zip(outcomes, flags, strict=True):
                side = outcome[place]
                if JUMPED in set_here and side.value is ABSENT and snapshot.is_variable(place):
                    outcome[place] = Fixed(UNREAD)
                    cell, name = snapshot.owner(place), snapshot.label(place)
                    builder.skipped.append(Skipped(cell, name, RETURNED in set_here, user_line()))
            carried.cover(place, outcomes[0][place], outcomes[1][place])
        inputs = [holds]
        for scope, outcome in zip(scopes, outcomes, strict=True):
            with builder.entering(scope):
                yielded = carried.flatten(outcome)
                builder.operation("scf.yield", (), yielded)
                inputs += yielded
        results = finish("scf.if", carried.types, [holds], (scope.block for scope in scopes))
    for result in results:
        result.loops = loops_of(inputs)
    carried.assign(results)


def _flags_set(carried: Carried, outcome: dict[Place, Fixed]) -> set[str]:
    return {carried.snapshot.label(place) for place, now in outcome.items() if now.value is True}


@contextmanager
def jump_target(*, of_returns: bool) -> Iterator[None]:
    """Where paths that have jumped rejoin, the variables that they skipped become undefined."""
    skipped = current().skipped if is_building() else []
    first = len(skipped)
    yield
    made, skipped[first:] = skipped[first:], []
    for each in made:
        if each.by_return and not of_returns:
            skipped.append(each)
        else:
            set_parts(each.cell, {})
            reason = f"it is set on only some paths through the run-time branch at {each.where}"
            current().undefined_variables[each.name] = reason


def choose(condition: Any, then: Body, otherwise: Body) -> Any:
    """``then() if condition else otherwise()``."""
    if not isinstance(holds := truth(condition), Value):
        count_step()
        return then() if holds else otherwise()
    expression = ExpressionResult(value=None)

    def keeping(body: Body) -> Body:
        return lambda: setattr(expression, "value", body())

    branch(Boolean(holds), keeping(then), keeping(otherwise))
    return expression.value


def not_(operand: Any) -> Any:
    holds = truth(operand)
    return ~Boolean(holds) if isinstance(holds, Value) else not holds


def and_(first: Any, *rest: Body) -> Any:
    """``first and rest[0]() and ...``."""
    if not rest:
        return first
    return choose(first, lambda: and_(rest[0](), *rest[1:]), lambda: first)


def or_(first: Any, *rest: Body) -> Any:
    """``first or rest[0]() or ...``."""
    if not rest:
        return first
    return choose(first, lambda: first, lambda: or_(rest[0](), *rest[1:]))


class Predicated:
    """A context manager whose body runs where a condition holds.

    In a rewritten function its body is a branch like any other, and so can assign to variables.
    """

    def __init__(self, condition: Any) -> None:
        self.condition = condition

    def __enter__(self) -> None:
        self._region = only_if(self.condition)
        self._region.__enter__()

    def __exit__(self, *raised: Any) -> None:
        self._region.__exit__(*raised)
