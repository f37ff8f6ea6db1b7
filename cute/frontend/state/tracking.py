"""The snapshot of a branch, loop or launch, which also detects changes that it cannot carry.

Those are changes to opaque objects, to the class of an object, and to what a `functools.cache`
keeps. Changes that another thread made are left as they are.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from types import ModuleType
from typing import Any

from cute.core.numeric import Numeric
from cute.dialects.ir import packing
from cute.dialects.ir.builder import current
from cute.errors import SourceLine, TraceError, is_library_module, module_of, user_line
from cute.frontend.state import caches, opaque
from cute.frontend.state.opaque import IteratorWatch, MembersWatch, Watch
from cute.frontend.state.snapshot import ABSENT, Place, Snapshot, parts_of
from cute.frontend.state.writers import Code, Evidence, OtherThreads

_FIX = (
    "change it outside the branch or loop, or in a loop over cute.range_constexpr; or keep the "
    "state in a variable, a list or a cute tensor."
)


class TrackingSnapshot(Snapshot):
    """A snapshot around the trace of `construct`, which messages name."""

    def __init__(self, roots: Iterable[tuple[str, Any]], construct: str) -> None:
        is_users = current().is_tracing  # Tile lowering builds loops too.
        self._threads = OtherThreads() if is_users else None
        super().__init__(roots)
        self.construct = construct
        self.is_irreversible = False
        """Whether a trace has changed something that could not be put back."""
        self._contested: list[str] = []
        # A kernel is traced exactly once, as Python would run it.
        self._is_watching = is_users and construct != "launch"
        self._watches = [*self._new_watches()] if self._is_watching else []
        self._classes = [type(owner) for owner, _, _ in self.owners]
        self._cached_keys = [set(caches.entries(function)) for _, function in self.caches]

    def _new_watches(self) -> Iterator[Watch]:
        checks = current().exit_checks
        for label, value, kind in self.opaque:
            if id(value) in checks:
                continue
            watch = kind(label, value)
            if watch.is_large:
                checks[id(value)] = partial(self._check_large, watch, user_line())
            else:
                yield watch
        names = self.names() if self.installed else ()
        for each in self.installed:
            yield MembersWatch(each.__name__, each, names)
            module = each.__name__ if isinstance(each, ModuleType) else ""
            yield from opaque.settings_of(each, names) if module else ()
            for generator in opaque.default_generators(module, names):
                yield opaque.RandomWatch(module, generator)
            if module == "os" and "environ" in names:
                yield opaque.CollectionWatch("os.environ", os.environ)

    @cached_property
    def _code(self) -> Code:
        return Code(self.codes)

    def _mentions(self, label: str) -> bool:
        """Whether the traced code names each step of the path `label`."""
        steps = re.findall(r"\w+", re.sub(r"\[.*?\]", "", label))
        return all(step in self._code.names or step == "self" for step in steps)

    def may_consume_an_iterator(self) -> bool:
        """Whether the code may advance an iterator or a queue, so its trace could not be undone."""
        return any(
            isinstance(watch, IteratorWatch | opaque.CollectionWatch)
            and watch.value is not os.environ
            and self._mentions(watch.label)
            for watch in self._watches
        )

    def _other_threads(self) -> tuple[Snapshot, Code] | None:
        """What the threads that have run since the snapshot can reach, and their code."""
        roots, running = self._threads.activity() if self._threads else ([], [])
        if not roots:
            return None
        reached = Snapshot(roots)
        return reached, Code(reached.codes, running)

    def changes(self) -> dict[Place, Any]:
        """The changes, without another thread's writes, which become part of the snapshot."""
        changed = super().changes()
        others = self._other_threads() if changed else None
        if others is None:
            return changed
        for place, now in [*changed.items()]:
            if packing.values_in(now) or not self._is_shared(place, *others):
                continue
            ours, theirs = (self._evidence(code, place) for code in (self._code, others[1]))
            is_contested = ours == theirs > Evidence.NONE and self._is_watching
            if theirs > ours or is_contested:
                self._contested += [self.label(place)] * is_contested
                parts = self.owners[place.owner][2]
                parts.pop(place.key) if now is ABSENT else parts.update({place.key: now})
                del changed[place]
        return changed

    def _is_shared(self, place: Place, reached: Snapshot, code: Code) -> bool:
        if reached.reaches_place(self.owner(place), place.key):
            return not isinstance(self.owner(place), threading.local)
        # A running frame shows the values of its closure variables, but not their cells.
        name = self.label(place)
        is_free = self.is_variable(place) and any(name in c.co_freevars for c in code.codes)
        return is_free and self._evidence(self._code, place) is Evidence.NONE

    def _evidence(self, code: Code, place: Place) -> Evidence:
        key = self.label(place) if self.is_variable(place) else place.key
        return code.writes(key, is_item=self.is_item(place))

    def _is_other_threads(self, watch: Watch) -> bool:
        others = self._other_threads()
        return others is not None and others[0].reaches(watch.value)

    def undo_uncarried_changes(self) -> TraceError | None:
        """Undo, where possible, what cannot be carried. Return an error if there was any."""
        found = [*self._undo_classes(), *self._undo_watched(), *self._undo_caches()]
        if found:
            return TraceError(
                f"this {self.construct} changes {found[0]}, which exists only at compile time",
                fix=_FIX,
            )
        if self._contested:
            self.is_irreversible = True
            return TraceError(
                f"`{self._contested[0]}` changed while this {self.construct} was traced, and "
                "another thread may have changed it",
                fix="give the traced function an object of its own, or compile it beforehand.",
            )
        return None

    def _undo_classes(self) -> Iterator[str]:
        for (owner, label, _), kind in zip(self.owners, self._classes, strict=True):
            if type(owner) is not kind and self._is_watching:
                object.__setattr__(owner, "__class__", kind)
                yield f"the class of `{label}`"

    def _undo_watched(self) -> Iterator[str]:
        for watch in self._watches:
            if not watch.has_changed():
                continue
            if not self._is_other_threads(watch):
                watch.restore()
            elif not self._mentions(watch.label):
                continue
            self.is_irreversible |= watch.has_changed()
            yield f"the {watch.noun} `{watch.label}`" if watch.label else f"a {watch.noun}"

    def _undo_caches(self) -> Iterator[str]:
        """A cache may fill on any path, provided that nothing can tell whether it has."""
        for (label, function), known in zip(self.caches, self._cached_keys, strict=True):
            added = {k: v for k, v in caches.entries(function).items() if k not in known}
            if not added or not self._is_watching:
                continue
            if self._has_side_effects(function.__wrapped__) or any(
                _was_changed(result, partial(caches.compute_again, function, key))
                for key, result in added.items()
            ):
                self.is_irreversible |= bool(known)
                if not known:
                    function.cache_clear()
                yield f"what the cache of `{label or function.__name__}` keeps"
            else:
                known.update(added)

    def _has_side_effects(self, function: Any) -> bool:
        reached = Snapshot([("", function)])
        code = Code(reached.codes, reached.codes[:1])
        return any(
            reached.reaches_place(self.owner(place), place.key) and self._evidence(code, place)
            for place in self.changes()
        )

    def _check_large(self, watch: Watch, where: SourceLine | None) -> None:
        if watch.has_changed() and self._mentions(watch.label):
            raise TraceError(
                f"this {self.construct} uses the large {watch.noun} `{watch.label}`, which is "
                "changed in it or after it",
                fix=f"fill the {watch.noun} beforehand, or pass it as an argument.",
                where=where,
            )


def _plain_contents(value: Any) -> list[Any]:
    """The numbers, strings and buffers in the mutable objects that `value` holds."""
    reached = Snapshot([("", value)], follows_code=False)
    plain = (int, float, str, bytes, type(None), Numeric)
    contents: list[Any] = [
        [repr(part) if isinstance(part, plain) else None for part in parts_of(owner).values()]
        for owner, _, _ in reached.owners
    ]
    for label, each, kind in reached.opaque:
        if kind in (opaque.ArrayWatch, opaque.BufferWatch, opaque.RandomWatch):
            contents.append(kind(label, each).before)
        elif kind is IteratorWatch:  # Two iterators cannot be compared.
            contents.append(object())
    return contents


def _was_changed(result: Any, compute_again: Any) -> bool:
    """Whether a cached `result` differs from a new one. An immutable one is not computed again."""
    if is_library_module(module_of(type(result))):
        return False
    contents = _plain_contents(result)
    return bool(contents) and contents != _plain_contents(compute_again())
