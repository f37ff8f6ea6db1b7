"""Run-time branches and loops, whose bodies are Python functions of no arguments.

A condition that is known at compile time is simply followed. Otherwise each body is traced into a
block, and whatever it changed becomes a result of the `scf` op.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

from cute.core.numeric import Boolean, Numeric
from cute.dialects.ir import merging
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import (
    Scope,
    Skipped,
    Value,
    count_step,
    current,
    is_building,
    loops_of,
)
from cute.dialects.ir.merging import UNREAD, Fixed, MismatchError, Rebuilder, Template, capture
from cute.dialects.ir.state import ABSENT, Lost, Place, set_parts
from cute.dialects.ir.tracking import TrackingSnapshot
from cute.dialects.ir.types import text_of
from cute.errors import TraceError, user_line

Body = Callable[[], object]

JUMPED, RETURNED = "_cute_jumped", "_cute_returned"
"""The variables that are true after a `return`, `break` or `continue`; and after a `return`."""


def truth(condition: Any) -> bool | Value:
    """Python's truth value of `condition`, or the SSA value that holds it."""
    value: bool | Value = (
        Boolean(condition).value if isinstance(condition, Numeric) else bool(condition)
    )
    return value


@contextmanager
def scratch_blocks() -> Iterator[Callable[..., Any]]:
    """Blocks for an op whose results are unknown until its bodies are traced.

    Those that are not moved into the real op by the end of the `with` are erased.
    """
    builder = current()
    holder = builder.operation("scf.execute_region", regions=1)

    def new_block(types: Sequence[str] = ()) -> Any:
        places = [builder.here()] * len(types)
        return holder.regions[0].blocks.append(*map(builder.type, types), arg_locs=places)

    try:
        yield new_block
    finally:
        holder.erase()


def arguments_of(scope: Scope, types: Sequence[str]) -> list[Value]:
    return [
        Value(each, text, scope) for each, text in zip(scope.block.arguments, types, strict=True)
    ]


def finish(
    name: str,
    results: Sequence[str],
    operands: Sequence[Value],
    blocks: Iterable[Any],
    **attributes: Any,
) -> list[Value]:
    """Create an op whose regions are `blocks`."""
    builder, bodies = current(), list(blocks)
    op = builder.operation(name, results, operands, attributes, regions=len(bodies))
    for region, block in zip(op.regions, bodies, strict=True):
        if block is not None:
            block.append_to(region)
    return builder.results_of(op, results)


class _Result(SimpleNamespace):
    """Holds the `value` of a conditional expression."""


class Carried:
    """The places that control flow changes, with a template for each."""

    def __init__(self, bodies: Iterable[object], construct: str) -> None:
        self.snapshot = TrackingSnapshot((("", body) for body in bodies), construct)
        self.construct = construct
        self.templates: dict[Place, Template] = {}
        self.lost: dict[Place, str] = {}
        self._initial: dict[Place, Fixed] = {}

    def run(self, body: Body, starting_from: list[Value] | None = None) -> dict[Place, Fixed]:
        """Call `body`, with values for what is carried, and undo and return what it changed."""
        changes = None
        try:
            if starting_from is not None:
                self.assign(starting_from)
            body()
            for index in self.snapshot.reordered():
                raise TraceError(
                    f"this {self.construct} changes the order of the keys of "
                    f"`{self.snapshot.owners[index][1]}`",
                    fix="assign to the items where they are, without removing or moving them.",
                )
            changes = {place: capture(now) for place, now in self.snapshot.changes().items()}
            return changes
        except Exception as error:
            current().escaped = current().escaped or error
            raise
        finally:
            for check in current().final_checks:
                check()
            refusal = self.snapshot.undo_uncarried_changes()
            self.snapshot.restore()
            # An exception that is under way goes first, unless it could lead to another trace.
            if refusal and (changes is not None or self.snapshot.is_spoiled):
                current().escaped = current().escaped or refusal
                raise refusal from None

    def initial(self, place: Place) -> Fixed:
        if place not in self._initial:
            self._initial[place] = capture(self.snapshot.before(place))
        return self._initial[place]

    def complete(self, changes: dict[Place, Fixed], places: Iterable[Place]) -> None:
        """Add those of `places` that a body left alone. It may have changed what they refer to."""
        missing = {place: self.initial(place) for place in places if place not in changes}
        if changes and any(seen.parts for seen in missing.values()):
            self.snapshot.assign({place: now.value for place, now in changes.items()})
            missing = {place: capture(seen.value) for place, seen in missing.items()}
            self.snapshot.restore()
        changes.update(missing)

    def cover(self, place: Place, old: Template, new: Fixed, *, in_loop: bool = False) -> None:
        """Let the template of `place` cover `old` and `new`, or else give up on the place."""
        label, is_variable = self.snapshot.label(place), self.snapshot.is_variable(place)
        sides = [side.value for side in (old, new) if isinstance(side, Fixed)]
        try:
            if any(side is ABSENT or isinstance(side, Lost) for side in sides):
                if self.snapshot.is_item(place):
                    raise MismatchError("there or missing")
                self._lose(place, f"it is set on only some paths through the {self.construct}")
            else:
                self.templates[place] = merging.merge(old, new, self.snapshot, in_loop=in_loop)
        except MismatchError as mismatch:
            reason = f"after the {self.construct} it could be either {mismatch}"
            if not is_variable:
                is_result = isinstance(self.snapshot.owner(place), _Result)
                subject = "the value of this expression" if is_result else f"`{label}`"
                raise TraceError(
                    f"{subject} cannot be carried: {reason}",
                    fix="keep its type and length the same on every path.",
                ) from None
            self._lose(place, reason)

    def _lose(self, place: Place, reason: str) -> None:
        self.templates.pop(place, None)
        self.lost[place] = f"{reason} at {user_line()}"

    @property
    def types(self) -> list[str]:
        return [text_of(kind) for kind in merging.kinds_in(self.templates.values())]

    def flatten(self, changes: dict[Place, Fixed]) -> list[Value]:
        return [
            value
            for place, template in self.templates.items()
            for value in merging.flatten(template, changes.get(place) or self.initial(place))
        ]

    def assign(self, values: Iterable[Value]) -> None:
        rebuilder = Rebuilder(values)
        built = {place: rebuilder.build(template) for place, template in self.templates.items()}
        lost = {place: self.snapshot.once_lost(place, why) for place, why in self.lost.items()}
        self.snapshot.assign(built | lost)
        rebuilder.guard_copies()
        reasons = {self.snapshot.label(place): reason for place, reason in self.lost.items()}
        current().lost_variables.update(reasons)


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
def landing(*, of_returns: bool) -> Iterator[None]:
    """Where paths that have jumped come back, the variables that they skipped lose their values."""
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
            current().lost_variables[each.name] = reason


def choose(condition: Any, then: Body, otherwise: Body) -> Any:
    """``then() if condition else otherwise()``."""
    if not isinstance(holds := truth(condition), Value):
        count_step()
        return then() if holds else otherwise()
    expression = _Result(value=None)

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


@contextmanager
def only_if(condition: Any) -> Iterator[None]:
    """Run the ops of a `with` body where `condition` holds. Unlike `branch`, it carries nothing."""
    builder, holds = current(), value_of(condition, Boolean)
    with scratch_blocks() as new_block:
        scope = builder.inner_scope(new_block(), one_lane=holds.lane == "one")
        with builder.entering(scope):
            yield
            builder.operation("scf.yield")
        finish("scf.if", (), [holds], [scope.block, None])


def unless(condition: Any) -> AbstractContextManager[None]:
    return only_if(~Boolean(condition))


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
