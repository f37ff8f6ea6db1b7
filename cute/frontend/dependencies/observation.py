"""Deciding whether later calls can reuse a trace, and caching the traces that they can.

A trace is reusable if it left Python's state unchanged, and all that it read can be guarded.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Generic, TypeVar

from cute.frontend.dependencies import contents
from cute.frontend.dependencies.fingerprint import Fingerprint, is_equivalent
from cute.frontend.dependencies.guards import Guards
from cute.frontend.dependencies.monitor import Monitor
from cute.frontend.dependencies.name_uses import uses_in_all
from cute.runtime import dlpack

_T = TypeVar("_T")
_MAX_VARIANTS = 8
"""How many traces are kept for one fingerprint. They differ in a setting, or an array's values."""


class Observation:
    """What tracing did with Python's state.

    Attributes:
        state: The fingerprint, which is taken again after the trace.
        guards: What the trace read that the fingerprint does not hold.
        has_changed: Whether the trace left some state different.
        consumes: Whether it advanced an iterator or a random generator.
        is_volatile: Whether it read something that cannot be checked.
    """

    def __init__(self, take_fingerprint: Callable[[], Fingerprint]) -> None:
        self._take_fingerprint, self.state = take_fingerprint, take_fingerprint()
        self.guards = Guards()
        self.has_changed = self.consumes = self.is_volatile = False

    @property
    def is_reusable(self) -> bool:
        return not (self.has_changed or self.consumes or self.is_volatile)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        before, monitor = self.state, Monitor()
        copies = {}
        for value in before.opaque:
            with suppress(contents.UnreadableError):
                if not contents.is_consumed_by_use(value):
                    copies[id(value)] = (read := contents.reader_of(value)), read()
        if "decimal" in before.packages:  # Its arithmetic reads the context without any call.
            monitor.guard_setting(sys.modules["decimal"].getcontext)
        for function in before.wrapped_c_functions:  # A profile function misses these calls.
            monitor.note_c_function(function, has_arguments=True)
        with monitor.active() if before.opaque or before.packages else nullcontext():
            yield
        self.guards, self.state = monitor.guards, self._take_fingerprint()
        self.consumes, self.is_volatile = monitor.consumes, monitor.is_volatile
        if before.opaque:
            self._guard_opaque_objects(before, monitor, copies)
        is_same = is_equivalent(before.key, self.state.key) and self.guards.is_unchanged()
        self.has_changed = not is_same

    def _guard_opaque_objects(
        self, before: Fingerprint, monitor: Monitor, copies: dict[int, Any]
    ) -> None:
        """An object counts as used if code that ran loads a name by which it is reached."""
        uses = uses_in_all(monitor.program, monitor.installed)
        for value in before.opaque:
            own, of_containers = before.names_of(value)
            is_read = uses.is_reflective or bool(
                own & (uses.read | uses.indexed) or of_containers & uses.read
            )
            if not is_read and not (own | of_containers) & uses.loaded:
                continue
            if dlpack.is_array(value):
                self._guard_array_attributes(value, uses.loaded)
                # A string key may be the name of a field.
                is_read |= bool(getattr(getattr(value, "dtype", None), "names", None))
            if not is_read and dlpack.is_array(value):
                read = partial(contents.array_metadata, value)
                self.guards.add_equal(read, read())
            elif contents.is_consumed_by_use(value):
                self.consumes |= is_read
            elif id(value) in copies:
                self.guards.add_equal(*copies[id(value)])
            else:
                self.is_volatile = True

    def _guard_array_attributes(self, array: Any, loaded: set[str]) -> None:
        """A program may read a tensor's gradient, or attributes that it has given the tensor."""
        own = getattr(array, "__dict__", None)
        if own is None:
            return
        if not loaded.isdisjoint(("getattr", "hasattr")):
            self.guards.add_equal(own.__len__, len(own))
        if names := sorted(loaded & {*own, "grad", "_version"}):
            read = partial(contents.array_attributes, array, names)
            try:
                self.guards.add_equal(read, read())
            except (contents.UnreadableError, RuntimeError):  # An inference tensor has no version.
                self.is_volatile = True


class TraceCache(Generic[_T]):
    """The results of reusable traces, by fingerprint. The oldest are evicted first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, list[tuple[Guards, _T]]] = {}

    def find(self, state: Fingerprint) -> _T | None:
        """The cached result for this state, if any. Its guards are added to `state.guards`."""
        for guards, made in self._entries.get(state.key, ()):
            if guards.is_unchanged():
                state.guards.extend(guards)
                return made
        return None

    def add(self, observation: Observation, made: _T) -> bool:
        """Cache `made`, and add its guards to the fingerprint's. Return whether one was evicted."""
        state = observation.state
        state.guards.extend(observation.guards)
        variants = [(observation.guards, made), *self._entries.get(state.key, ())]
        self._entries[state.key] = variants[:_MAX_VARIANTS]
        dropped = list(self._entries)[: -self._capacity]
        for key in dropped:
            self._entries.pop(key, None)
        return bool(dropped)

    def clear(self) -> None:
        self._entries.clear()
