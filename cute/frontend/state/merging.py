"""Merging the values that a place can hold where control flow joins, into one template.

A template is a tree. What is the same on every path is `Fixed`, and stays a Python value; what
differs is `Varying`, and becomes an SSA value; an object with varying parts is `Rebuilt`.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from cute.core import leaves
from cute.core.basis import ScaledBasis
from cute.core.layout import Shaped
from cute.core.numeric import Int64, Integer, Numeric, python_number
from cute.core.swizzle import Static
from cute.dialects.ir import packing
from cute.dialects.ir.builder import Value, current, is_building
from cute.dialects.ir.packing import Handle
from cute.dialects.ir.types import ScalarType, text_of
from cute.errors import TraceError, is_library_module, user_frame, user_line
from cute.frontend.state.mentions import names_in
from cute.frontend.state.snapshot import (
    Globals,
    Mutability,
    Snapshot,
    extra_attributes,
    mutability_of,
    parts_of,
    rebuilt,
)

UNREAD: Any = object()
"""What a place holds on a path that never reads it. It merges with anything."""


@dataclass(eq=False)
class Fixed:
    """A value, with its parts as they were when it was seen."""

    value: Any
    parts: dict[Any, Fixed] | None = None


@dataclass(eq=False)
class Varying:
    kind: Any


@dataclass(eq=False)
class Rebuilt:
    """An object with varying parts. A copy of the first of `sources` replaces all of them."""

    sources: list[Any]
    parts: dict[Any, Template]


Template: TypeAlias = Fixed | Varying | Rebuilt


class MismatchError(Exception):
    """Two values have no common template."""


def capture(value: Any, seen: dict[int, Fixed] | None = None) -> Fixed:
    """Record `value` and its parts, visiting each object once. A cycle is cut off."""
    if mutability_of(value) is Mutability.ATOM:
        return Fixed(value)
    seen = {} if seen is None else seen
    if id(value) not in seen:
        seen[id(value)] = Fixed(value)
        parts = {key: capture(part, seen) for key, part in parts_of(value).items()}
        seen[id(value)] = Fixed(value, parts)
    return seen[id(value)]


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Numeric | Handle):
        if isinstance(a.value, Value) and isinstance(b.value, Value):
            return a.value.identity is b.value.identity and packing.type_of(a) == packing.type_of(b)
        return isinstance(a, Numeric) and _is_same(a.value, b.value)
    if isinstance(a, float):
        return repr(a) == repr(b)
    return isinstance(a, int | str | bytes | range | Static | leaves.SymInt) and a == b


def _kind_of(template: Template) -> Any:
    """The type of a scalar or handle, or the number itself for a Python number."""
    if not isinstance(template, Fixed):
        return template.kind if isinstance(template, Varying) else None
    if isinstance(template.value, Numeric | Handle):
        return packing.type_of(template.value)
    return python_number(template.value)


def _outline(value: Any, parts: dict[Any, Any] | None) -> object:
    path = value.path if isinstance(value, ScaledBasis) else None
    keys = list if isinstance(value, dict) else set  # A dict's order can be seen.
    return None if parts is None else (type(value), keys(parts), path)


def _have_same_extras(a: Any, b: Any) -> bool:
    first, second = extra_attributes(a), extra_attributes(b)
    return first.keys() == second.keys() and all(_is_same(first[n], second[n]) for n in first)


def merge(template: Template, new: Fixed, known: Snapshot, *, in_loop: bool = False) -> Template:
    """The template that covers `template` and `new`: `template` itself if it already does."""
    if isinstance(template, Fixed):
        if _is_same(template.value, new.value):
            return template
        if template.value is UNREAD or new.value is UNREAD:
            return parameterize(new if template.value is UNREAD else template, known)
    elif new.value is UNREAD:
        return template
    kinds = _kind_of(template), _kind_of(new)
    if None not in kinds and (kind := packing.join(*kinds)) is not None:
        if in_loop and isinstance(kind, ScalarType) and issubclass(kind.dtype, Integer):
            # Widen: the range would never converge. The divisor is dropped if it changes twice.
            assert kind.facts is not None
            retried = isinstance(template, Varying) and kind.facts.divisor != kinds[0].facts.divisor
            divisor = 1 if retried else kind.facts.divisor
            mark = kind.python_int and kind.python_int._replace(is_exact=True)
            dtype: Any = Int64 if mark else kind.dtype
            kind = ScalarType(dtype, dtype.limits._replace(divisor=divisor), mark)
        return template if isinstance(template, Varying) and kind == kinds[0] else Varying(kind)
    if isinstance(template, Varying):
        raise MismatchError(f"a run-time {_describe(template.kind)} or {new.value!r:.100}")
    sources = template.sources if isinstance(template, Rebuilt) else [template.value]
    old: dict[Any, Any] = template.parts or {}
    if new.parts is None or _outline(sources[0], template.parts) != _outline(new.value, new.parts):
        raise MismatchError(f"{sources[0]!r:.100} or {new.value!r:.100}")
    if not _have_same_extras(sources[0], new.value):
        shown = (f"{x!r:.100} with {extra_attributes(x)!r:.100}" for x in (sources[0], new.value))
        raise MismatchError(" or ".join(shown))
    parts = {key: merge(part, new.parts[key], known, in_loop=in_loop) for key, part in old.items()}
    is_mutable = mutability_of(new.value) is Mutability.MUTABLE
    if all(parts[key] is old[key] for key in old) and (
        isinstance(template, Rebuilt) or not is_mutable
    ):
        if is_mutable:
            sources.append(new.value)
        return template
    return Rebuilt([*sources, new.value], parts)


def widen_constants(before: dict[Any, Any], after: dict[Any, Template]) -> dict[Any, Template]:
    """Widen the constant items of a sequence to the type of the one that has just started to vary.

    In a delay line, each trace of the loop finds that one more item varies. This finds the rest.
    """
    widened = {**after}
    newest: Any = None
    for key, part in after.items():
        old = before.get(key)
        if isinstance(part, Varying) and not isinstance(old, Varying):
            newest = part.kind
        elif isinstance(part, Rebuilt) and isinstance(part.sources[0], tuple | list | deque):
            inner = widen_constants(getattr(old, "parts", None) or {}, part.parts)
            is_same = all(inner[at] is part.parts[at] for at in inner)
            widened[key] = part if is_same else Rebuilt(part.sources, inner)
    if not isinstance(newest, ScalarType):
        return widened
    dtype: Any = newest.dtype
    is_integer = issubclass(dtype, Integer)
    kind = replace(newest, facts=dtype.limits) if is_integer else newest
    alike = (newest.dtype, int if is_integer else float)
    for key, part in after.items():
        value = part.value if isinstance(part, Fixed) else None
        is_alike = type(value) in alike or (type(value) is int and value == 0)
        if is_alike and packing.join(kind, _kind_of(part)).dtype is kind.dtype:
            widened[key] = Varying(kind)
    return widened


def _describe(kind: Any) -> str:
    return str(kind.dtype) if isinstance(kind, ScalarType) else text_of(kind)


def parameterize(seen: Fixed, known: Snapshot, *, at_launch: bool = False) -> Template:
    """The template in which each run-time value of `seen` varies.

    Objects that `known` reaches have places of their own. A launch passes tensors and layouts
    whole, and ignores values that are left over from an earlier compile.
    """
    value = seen.value
    if isinstance(value, Numeric | Handle) or (at_launch and isinstance(value, Shaped)):
        values = packing.values_in(value)
        passed = values and (not at_launch or all(map(current().is_in_scope, values)))
        if not passed:
            return seen
        kind = packing.type_of(value)
        return Varying(packing.unmarked(kind) if at_launch else kind)
    if seen.parts is None or (mutability_of(value) is Mutability.MUTABLE and known.reaches(value)):
        return seen
    parts = {
        key: parameterize(part, known, at_launch=at_launch) for key, part in seen.parts.items()
    }
    return seen if all(parts[key] is seen.parts[key] for key in parts) else Rebuilt([value], parts)


def kinds_in(templates: Iterable[Template]) -> Iterator[Any]:
    for template in templates:
        if isinstance(template, Varying):
            yield template.kind
        elif isinstance(template, Rebuilt):
            yield from kinds_in(template.parts.values())


def flatten(template: Template, seen: Fixed) -> Iterator[Value]:
    """The SSA values that `seen` gives the varying parts of `template`."""
    if seen.value is UNREAD:
        for kind in kinds_in([template]):
            yield current().value("ub.poison", text_of(kind))
    elif isinstance(template, Varying):
        yield packing.pack(seen.value, template.kind)
    elif isinstance(template, Rebuilt):
        for key, part in template.parts.items():
            yield from flatten(part, (seen.parts or {})[key])


class Rebuilder:
    """Makes Python values from templates and SSA values, and guards the copies that it makes.

    A copy can replace its original, unless something else still refers to the original and one of
    the two is then changed. That raises an error.
    """

    def __init__(self, values: Iterable[Value]) -> None:
        self._values = iter(values)
        self._copies: list[tuple[Any, list[Any]]] = []

    def build(self, template: Template) -> Any:
        if isinstance(template, Fixed):
            return template.value
        if isinstance(template, Varying):
            return packing.unpack(next(self._values), template.kind)
        parts = {key: self.build(part) for key, part in template.parts.items()}
        made = rebuilt(template.sources[0], parts)
        current().copies[id(made)] = (made, template.sources)
        if mutability_of(made) is Mutability.MUTABLE:
            self._copies.append((made, template.sources))
        return made

    def guard_copies(self) -> None:
        """Call this once the built values are in their places."""
        if not self._copies:
            return
        visible = Snapshot(user_variables())
        uses = Counter(each for _, sources in self._copies for each in set(map(id, sources)))
        for made, sources in self._copies:
            shared = [each for each in sources if visible.reaches(each) or uses[id(each)] > 1]
            if shared:
                _forbid_changes([made, *shared])


def check_distinct(a: Any, b: Any) -> None:
    """Refuse ``a is b`` if, through copies, it would be true on some paths."""
    copies = current().copies if is_building() else {}

    def originals(value: Any) -> set[int]:
        found, pending = set(), [value]
        while pending:
            if (key := id(pending.pop())) not in found:
                found.add(key)
                pending += copies[key][1] if key in copies else ()
        return found

    if a is not b and not originals(a).isdisjoint(originals(b)):
        raise TraceError(
            f"whether these are the same {type(a).__name__} is decided at run time",
            fix="keep the condition that chose between them in a variable, and test that.",
        )


def user_variables() -> Iterator[tuple[str, Any]]:
    frame = user_frame(also="cute.kernels.")
    while frame is not None and frame is not current().entry_frame:
        module = frame.f_globals.get("__name__") or ""
        if not is_library_module(module) or module.startswith("cute.kernels."):
            yield from frame.f_locals.items()
            yield "", Globals(frame.f_globals, names_in(frame.f_code))
        frame = frame.f_back


def _forbid_changes(objects: list[Any]) -> None:
    watched, where = [(each, parts_of(each)) for each in objects], user_line()

    def check() -> None:
        for each, before in watched:
            now = parts_of(each)
            if now.keys() != before.keys() or any(now[key] is not before[key] for key in now):
                raise TraceError(
                    f"which {type(each).__name__} a variable refers to is decided at run time "
                    "here, and one of them is changed afterwards",
                    fix="change the object inside each branch, or choose between its values.",
                    where=where,
                )

    current().final_checks.append(check)
