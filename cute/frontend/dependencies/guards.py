"""Guards: a quick check that the Python state which a trace read is unchanged."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from operator import call, is_
from typing import Any


def _reads_as(read: Callable[[], object], expected: object) -> bool:
    return read() == expected


class Guards:
    """What was read, and the value found. Reading it all again is far quicker than a trace."""

    def __init__(self) -> None:
        self._readers: list[Callable[[], object]] = []
        self._seen: list[object] = []
        self._places: set[Hashable] = set()

    def add(self, read: Callable[..., object], *arguments: Any) -> None:
        """Require ``read(*arguments)`` to return the very object that it returns now."""
        place = (read.__name__, id(getattr(read, "__self__", None)), *map(id, arguments))
        if place in self._places:
            return
        self._places.add(place)
        self._seen.append(read(*arguments))
        self._readers.append(partial(read, *arguments))

    def add_equal(self, read: Callable[[], object], expected: object) -> None:
        """Require ``read()`` to equal `expected`."""
        self._readers.append(partial(_reads_as, read, expected))
        self._seen.append(True)

    def extend(self, other: Guards) -> None:
        self._readers += other._readers
        self._seen += other._seen

    def is_unchanged(self) -> bool:
        try:
            return all(map(is_, map(call, self._readers), self._seen))
        except Exception:  # A place can no longer be read: a cell was emptied, or a buffer closed.
            return False
