"""A hashable summary of the Python state that a trace can read, to know when to trace again."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Callable, Hashable, ValuesView
from enum import Enum
from functools import cache, cached_property, partial
from numbers import Number
from operator import call, is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from cute.compiler.traceable import Traceable
from cute.core.numeric import Numeric
from cute.dialects.ir.packing import Handle
from cute.dialects.ir.state import ABSENT, INSTALLED, Form, form_of, held_by, names_in, parts_of
from cute.errors import Identity, is_library_module

_CACHED_FUNCTION = type(cache(len))
_METHODS = (FunctionType, Traceable, staticmethod, classmethod)


def _is_users(module: str | None, file: str | None) -> bool:
    """Installed code is taken not to change under a running program."""
    return (
        not is_library_module(module or "") and file is not None and not file.startswith(INSTALLED)
    )


def _is_users_module(name: str) -> bool:
    return _is_users(name, getattr(sys.modules.get(name), "__file__", None))


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", "" if kind.__module__ == "__main__" else None)
    return _is_users(kind.__module__, file)


class Watch:
    """The places that a fingerprint was read from. To look at them again is far quicker."""

    def __init__(self) -> None:
        self._readers: list[Callable[[], object]] = []
        self._seen: list[object] = []
        self._places: set[Hashable] = set()

    def add(self, read: Callable[..., object], *arguments: Any) -> None:
        place = (read.__name__, id(getattr(read, "__self__", None)), *map(id, arguments))
        if place in self._places:
            return
        self._places.add(place)
        self._readers.append(partial(read, *arguments))
        self._seen.append(read(*arguments))

    def add_parts(self, value: Any) -> None:
        if isinstance(value, CellType) and parts_of(value):
            self.add(getattr, value, "cell_contents")
        elif form_of(value) is Form.MUTABLE:
            self.add(_has_parts, value, (*parts_of(value),), (*parts_of(value).values(),))

    def is_unchanged(self) -> bool:
        try:
            return all(map(is_, map(call, self._readers), self._seen))
        except ValueError:  # A cell has been emptied.
            return False


def _has_parts(value: Any, keys: tuple[Any, ...], parts: tuple[Any, ...]) -> bool:
    now = parts_of(value)
    return (*now,) == keys and all(map(is_, now.values(), parts))


def _is_shown_as(value: Any, shown: str) -> bool:
    return repr(value) == shown


def _has_members(kind: type, members: tuple[Any, ...]) -> bool:
    now = vars(kind).values()
    return len(now) == len(members) and all(map(is_, now, members))


def _is_environment(variables: dict[str, str]) -> bool:
    return os.environ == variables


class _Walk:
    """`names` are those that the enclosing function mentions: of a module, only they can matter."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.seen: dict[int, tuple[int, object]] = {}
        self.mentioned: dict[str, None] = {}
        self.modules: list[ModuleType] = []

    def of_modules(self) -> Hashable:
        """Any function may be handed a module, so each name that one mentions may be read there."""
        done: set[tuple[int, str]] = set()
        found = []
        while unread := [
            (module, name)
            for module in self.modules
            for name in self.mentioned
            if name in vars(module) and (id(module), name) not in done
        ]:
            done.update((id(module), name) for module, name in unread)
            found += [self._named(vars(module), (name,)) for module, name in unread]
        return tuple(found)

    def of(self, value: Any, names: tuple[str, ...] = ()) -> Hashable:
        kind: Any = type(value)
        if kind in (int, bool, str, bytes, type(None)):
            return kind, value
        if isinstance(value, Numeric | Handle | Number) and not isinstance(value, Enum):
            # The text tells 0.0 from -0.0, and finds NaN equal to itself.
            return kind, repr(value), self._users_class(kind)
        key = hash((id(value), names)) if kind is ModuleType else id(value)
        if key in self.seen and kind is not tuple:
            return self.seen[key][0]
        self.seen[key] = (len(self.seen), value)
        return kind, self._contents(value, names)

    def _users_class(self, kind: type) -> Hashable:
        return self.of(kind) if _is_users_class(kind) else None

    def _named(
        self, namespace: Any, names: tuple[str, ...], *, is_globals: bool = False
    ) -> Hashable:
        for name in names if namespace is not sys.modules else filter(_is_users_module, names):
            # Most names are of attributes. A new global matters only if it hides a built-in one.
            if name in namespace or not is_globals or hasattr(builtins, name):
                self.watch.add(namespace.get, name, ABSENT)
        return tuple([self.of(namespace[name], names) for name in names if name in namespace])

    def _environment(self, names: tuple[str, ...]) -> Hashable:
        if "environ" not in names and "getenv" not in names:
            return None
        self.watch.add(_is_environment, variables := dict(os.environ))
        return frozenset(variables.items())

    def _contents(self, value: Any, names: tuple[str, ...]) -> Hashable:
        if isinstance(value, Traceable | staticmethod | classmethod):
            return self.of(value.__wrapped__)
        if isinstance(value, MethodType | partial | property | cached_property):
            fields = ("__func__", "__self__", "func", "args", "keywords", "fget")
            return tuple([self.of(getattr(value, field, None)) for field in fields])
        if isinstance(value, FunctionType):
            code = value.__code__
            is_users = _is_users(value.__module__, code.co_filename)
            # It can import any module that it names.
            scopes = (value.__globals__, sys.modules) if is_users else ()
            own = names_in(code)
            self.mentioned |= dict.fromkeys(own if is_users else ())
            read = tuple([self._named(x, own, is_globals="globals" not in own) for x in scopes])
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                if is_users and getattr(value, name) is not None:
                    self.watch.add(getattr, value, name)
            self.watch.add(len, vars(value))
            captured = (
                value.__closure__,
                value.__defaults__,
                value.__kwdefaults__,
                vars(value) or None,
            )
            environment = is_users and self._environment(own)
            return Identity(code), read, environment, self.of(captured, own)
        if isinstance(value, ModuleType):
            is_users = _is_users(value.__name__, getattr(value, "__file__", None))
            self.modules += [value] * (is_users and value not in self.modules)
            wanted = names or tuple(name for name in vars(value) if not name.startswith("__"))
            return value, self._named(vars(value), wanted) if is_users else None
        if isinstance(value, type):
            return value, self._class_members(value)
        if form_of(value) is not Form.ATOM:
            self.watch.add_parts(value)
            items = parts_of(value).items()
            parts = tuple([(self.of(key), self.of(part, names)) for key, part in items])
            if type(value) is tuple:
                return parts
            is_container = isinstance(value, tuple | list | dict | set)
            attributes = getattr(value, "__dict__", None) if is_container else None
            return parts, self.of(attributes, names), self.of(type(value))
        return self._atom(value), self._behind(value, names)

    def _behind(self, atom: Any, names: tuple[str, ...]) -> Hashable:
        """What an atom shows or wraps, and what its methods read."""
        if isinstance(atom, ValuesView):  # Unlike the other views, it has a hash.
            self.watch.add(_is_shown_as, atom, repr(atom))
        wrapped = atom.__wrapped__ if isinstance(atom, _CACHED_FUNCTION) else None
        held = [each for each in held_by(atom) if not isinstance(each, ModuleType)]
        return self.of((*held, wrapped), names), self._users_class(type(atom))

    def _atom(self, value: Any) -> Hashable:
        # Equal ranges and sets can still differ, as ``range(0)`` and ``range(1, 1)`` do.
        shown = repr(value) if type(value).__module__ in sys.stdlib_module_names else None
        try:
            return Identity(value) if hasattr(value, "__dlpack__") else (hash(value), value, shown)
        except TypeError:  # It can change, as a mapping proxy or a bytearray does.
            if shown is not None:
                self.watch.add(_is_shown_as, value, shown)
            return Identity(value), shown

    def _class_members(self, kind: type) -> Hashable:
        if not _is_users_class(kind):
            return None
        self.watch.add(_has_members, kind, (*vars(kind).values(),))
        members = [
            member
            for name, member in vars(kind).items()
            if isinstance(member, _METHODS) or not name.startswith(("__", "_abc"))
        ]
        return tuple([self.of(each) for each in (*members, *kind.__bases__, type(kind))])


def fingerprint(value: Any, watch: Watch | None = None) -> Hashable:
    """Equal for two values that trace alike. It follows attributes, closures, globals and callees.

    It does not see into arrays, or into objects that keep their state outside of attributes.
    """
    walk = _Walk(watch or Watch())
    return walk.of(value), walk.of_modules()
