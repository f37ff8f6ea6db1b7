"""Passing on to the caller what a trace does to a list, a dict or a dataclass that it was given.

The traced function gets a copy of each, with run-time values in place of its arrays and numbers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

from cute.core.numeric import Numeric
from cute.errors import TraceError
from cute.frontend.parameters import Fields, Group, Parameter
from cute.frontend.state import merging
from cute.frontend.state.snapshot import (
    ABSENT,
    Mutability,
    Snapshot,
    mutability_of,
    parts_of,
    set_parts,
)


class Path(NamedTuple):
    """A parameter's name, and then the keys that lead to a part of its argument."""

    keys: tuple[Any, ...]

    def follow(self, arguments: Mapping[str, Any]) -> Any:
        found = arguments[self.keys[0]]
        for key in self.keys[1:]:
            found = parts_of(found)[key]
        return found


class Change(NamedTuple):
    """The new contents of one container. Each is a constant, or the `Path` that it came from.

    `run_time_keys` are those that were set to a number which only the compiled code knows.
    """

    container: Path
    parts: dict[Any, Any]
    run_time_keys: list[Any]


def is_compile_time(value: Any) -> bool:
    return isinstance(merging.parameterize(merging.capture(value), Snapshot(())), merging.Fixed)


def _walk(parameter: Parameter, copy: Any, *keys: Any) -> Iterator[tuple[Path, Parameter, Any]]:
    yield Path(keys), parameter, copy
    if isinstance(parameter, Group) and type(parameter) in (Group, Fields):
        for key, part in parts_of(copy).items():
            yield from _walk(parameter.members[key], part, *keys, key)


class ArgumentCopies:
    """The copies of the arguments, recorded before the trace so that its changes can be found."""

    def __init__(self, parameters: Mapping[str, Parameter], copies: Mapping[str, Any]) -> None:
        self._found = [
            x for name in parameters for x in _walk(parameters[name], copies[name], name)
        ]
        self._paths = {id(copy): path for path, _, copy in self._found}
        self._containers = [
            (path, isinstance(parameter, Fields), copy, parts_of(copy))
            for path, parameter, copy in self._found
            if type(parameter) in (Group, Fields) and mutability_of(copy) is Mutability.MUTABLE
        ]

    def changes(self) -> list[Change]:
        changes = []
        for path, has_fields, copy, before in self._containers:
            change, now = Change(path, {}, []), parts_of(copy)
            for key, part in now.items():
                if has_fields and isinstance(getattr(type(copy), key, None), cached_property):
                    part = before.get(key, ABSENT)
                if part is before.get(key):
                    change.parts[key] = Path((*path.keys, key)) if key in before else part
                elif id(part) in self._paths:
                    change.parts[key] = self._paths[id(part)]
                elif part is not ABSENT and is_compile_time(part):
                    change.parts[key] = part
                elif isinstance(part, Numeric) and (key in before or not has_fields):
                    change.run_time_keys.append(key)
                elif key in before:  # A view of a tensor means nothing outside of the trace.
                    change.parts[key] = Path((*path.keys, key))
            unchanged = [(key, Path((*path.keys, key))) for key in before]
            is_moved = all(type(part) is Path for part in change.parts.values())
            if change.run_time_keys or not is_moved or [*change.parts.items()] != unchanged:
                changes.append(change)
        return changes


def apply(changes: Sequence[Change], arguments: Mapping[str, Any]) -> None:
    """Make the same changes to the arguments of a call."""

    def value_of(part: Any) -> Any:
        if isinstance(part, Path):
            return part.follow(arguments)
        return deepcopy(part) if type(part) in (list, dict, set) else part

    for change in changes:
        for key in change.run_time_keys:
            raise TraceError(
                f"the function stores a run-time number in its argument "
                f"`{change.container.keys[0]}`, at {key!r}, where its caller cannot get it",
                fix="return the number or write it to a tensor; or change a copy of the argument.",
            )
    updates = [
        (each.container.follow(arguments), {key: value_of(x) for key, x in each.parts.items()})
        for each in changes
    ]
    for container, parts in updates:
        set_parts(container, parts)
