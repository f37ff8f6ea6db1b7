"""The state that a branch, loop or launch carries: what its body changes, as SSA values."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import SimpleNamespace

from cute.core.conventions import NATIVE, current_conventions
from cute.core.tensor import Tensor
from cute.dialects.ir.builder import (
    Value,
    current,
)
from cute.dialects.ir.types import text_of
from cute.errors import CuteError, TraceError, user_line
from cute.frontend.state import merging
from cute.frontend.state.merging import Fixed, MismatchError, Rebuilder, Rebuilt, Template, capture
from cute.frontend.state.snapshot import ABSENT, Place, Undefined
from cute.frontend.state.tracking import TrackingSnapshot

Body = Callable[[], object]


class ExpressionResult(SimpleNamespace):
    """Holds the `value` of a conditional expression."""


def _may_be_left_undefined(old: Template, new: Fixed) -> bool:
    """Whether an attribute with these values is refused only if it is used afterwards.

    Undecorated code cannot be stopped from asking ``x is None``, so natively both must be tensors.
    """
    if (current_conventions.get() or NATIVE).drops_mismatched_attributes:
        return True
    first = old.sources[0] if isinstance(old, Rebuilt) else getattr(old, "value", None)
    return isinstance(first, Tensor) and isinstance(new.value, Tensor)


_NOTE = (
    "Both sides of a run-time branch are traced, so this was raised whatever the condition. "
    "To fail only when the program runs, use `assert`."
)


class Carried:
    """The places that control flow changes, with a template for each."""

    def __init__(self, bodies: Iterable[object], construct: str) -> None:
        self.snapshot = TrackingSnapshot((("", body) for body in bodies), construct)
        self.construct = construct
        self.templates: dict[Place, Template] = {}
        self.undefined: dict[Place, str] = {}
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
            is_explained = isinstance(error, CuteError) or _NOTE in getattr(error, "__notes__", ())
            if self.construct != "launch" and not is_explained:
                error.add_note(_NOTE)
            raise
        finally:
            for check in current().final_checks:
                check()
            refusal = self.snapshot.undo_uncarried_changes()
            self.snapshot.restore()
            # An exception in flight takes precedence, unless it could lead to another trace.
            if refusal and (changes is not None or self.snapshot.is_irreversible):
                current().escaped = current().escaped or refusal
                raise refusal from None

    def initial(self, place: Place) -> Fixed:
        if place not in self._initial:
            self._initial[place] = capture(self.snapshot.before(place))
        return self._initial[place]

    def complete(self, changes: dict[Place, Fixed], places: Iterable[Place]) -> None:
        """Add the `places` that a body did not assign. It may have changed what they refer to."""
        missing = {place: self.initial(place) for place in places if place not in changes}
        if changes and any(seen.parts for seen in missing.values()):
            self.snapshot.assign({place: now.value for place, now in changes.items()})
            missing = {place: capture(seen.value) for place, seen in missing.items()}
            self.snapshot.restore()
        changes.update(missing)

    def cover(self, place: Place, old: Template, new: Fixed, *, in_loop: bool = False) -> None:
        """Merge `old` and `new` into the template of `place`, or else mark it as undefined."""
        label, is_variable = self.snapshot.label(place), self.snapshot.is_variable(place)
        sides = [side.value for side in (old, new) if isinstance(side, Fixed)]
        try:
            if any(side is ABSENT or isinstance(side, Undefined) for side in sides):
                if self.snapshot.is_item(place):
                    raise MismatchError("there or missing")
                self._mark_undefined(
                    place, f"it is set on only some paths through the {self.construct}"
                )
            else:
                self.templates[place] = merging.merge(old, new, self.snapshot, in_loop=in_loop)
        except MismatchError as mismatch:
            reason = f"after the {self.construct} it could be either {mismatch}"
            is_result = isinstance(self.snapshot.owner(place), ExpressionResult)
            is_attribute = not (is_variable or is_result or self.snapshot.is_item(place))
            if not is_variable and not (is_attribute and _may_be_left_undefined(old, new)):
                subject = "the value of this expression" if is_result else f"`{label}`"
                raise TraceError(
                    f"{subject} cannot be carried: {reason}",
                    fix="keep its type and length the same on every path.",
                ) from None
            self._mark_undefined(place, reason)

    def _mark_undefined(self, place: Place, reason: str) -> None:
        self.templates.pop(place, None)
        self.undefined[place] = f"{reason} at {user_line()}"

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
        undefined = {
            place: self.snapshot.undefined_value(place, why)
            for place, why in self.undefined.items()
        }
        self.snapshot.assign(built | undefined)
        rebuilder.guard_copies()
        reasons = {self.snapshot.label(place): reason for place, reason in self.undefined.items()}
        current().undefined_variables.update(reasons)
