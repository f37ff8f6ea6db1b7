"""A hashable summary of the Python state that a trace can reach, to know when to trace again."""

from __future__ import annotations

import builtins
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, ValuesView
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from operator import is_
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from cute.core.numeric import Numeric
from cute.core.swizzle import Static
from cute.dialects.ir.packing import Handle
from cute.errors import Identity, is_library_module, module_of
from cute.frontend.dependencies.contents import has_hidden_state, is_constant, objects_in
from cute.frontend.dependencies.guards import Guards
from cute.frontend.dependencies.name_uses import computes_names, strings_in
from cute.frontend.dependencies.origins import is_users, is_users_class, may_have_state, package_of
from cute.frontend.state.caches import CachedFunction
from cute.frontend.state.mentions import imports_in, names_in
from cute.frontend.state.snapshot import (
    ABSENT,
    Mutability,
    held_by,
    mutability_of,
    parts_of,
)
from cute.frontend.traceable import Traceable

_METHODS = (FunctionType, Traceable, staticmethod, classmethod, partial)
_SCALARS = (int, bool, str, bytes, type(None))
_CONTAINERS = (tuple, list, dict, set)
_BUILTIN_HOMES = ("builtins", "io", "_io", "_sitebuiltins")
_ANY_NAME = "*"
"""Among the names that a function mentions, it stands for those that the function computes."""
_Names = tuple[str, ...]


class StructuralType(Static):
    """A type description. Two with equal attributes are equivalent, whichever trace made them."""


def _has_parts(value: Any, kind: type, keys: tuple[Any, ...], parts: tuple[Any, ...]) -> bool:
    now = parts_of(value)
    return type(value) is kind and (*now,) == keys and all(map(is_, now.values(), parts))


def _is_shown_as(value: Any, shown: str) -> bool:
    return repr(value) == shown


def _has_members(kind: type, members: tuple[Any, ...]) -> bool:
    now = vars(kind).values()
    return len(now) == len(members) and all(map(is_, now, members))


def _is_users_module(module: ModuleType) -> bool:
    return is_users(module.__name__, vars(module).get("__file__"))


def _is_users_object(value: Any) -> bool:
    is_code = isinstance(value, (*_METHODS, MethodType, type))
    return is_code or is_users_class(type(value))


def _added_builtins(names: _Names) -> Iterator[str]:
    """Those under which a program has put data, or its own code, into `builtins`."""
    for name in filter(vars(builtins).__contains__, names):
        value = vars(builtins)[name]
        is_standard = callable(value) and getattr(value, "__module__", "") in _BUILTIN_HOMES
        if not (is_standard or name.startswith("__") or name in ("NotImplemented", "Ellipsis")):
            yield name


def _with_all_names(names: _Names, namespace: Mapping[str, Any]) -> _Names:
    """For code that computes names: `names`, and those of the module's data and own functions."""

    def is_own(value: Any) -> bool:
        has_home = isinstance(value, (*_METHODS, type, BuiltinFunctionType))
        home = getattr(value, "__module__", None) if has_home else namespace.get("__name__")
        return home == namespace.get("__name__") and not isinstance(value, ModuleType)

    others = (name for name, value in namespace.items() if name[:2] != "__" and is_own(value))
    return tuple(dict.fromkeys((*names, *others)))


class Fingerprint:
    """A walk through the attributes, items, closures, globals and callees of a value.

    Methods take the `names` that the enclosing function mentions. Only those attributes of a module
    are followed.

    Attributes:
        key: Equal for two values that trace alike, if their opaque objects hold the same.
        guards: The places that the key was read from.
        opaque: The objects whose contents the key leaves out, such as arrays and iterators.
        packages: The installed packages that were reached, if they may have state of their own.
        wrapped_c_functions: The C functions that a `functools.partial` calls.
    """

    def __init__(
        self, value: Any, arguments: Iterable[tuple[str, Any]] = (), extra: Hashable = None
    ) -> None:
        """`arguments` are further values, each with its parameter's name. `extra` joins the key."""
        self.guards = Guards()
        self.opaque: list[Any] = []
        self.packages: set[str] = set()
        self.wrapped_c_functions: list[Any] = []
        self._seen: dict[int, tuple[int, object]] = {}
        self._mentioned: dict[str, None] = {}
        self._namespaces: dict[int, tuple[Mapping[str, Any], bool]] = {}
        self._names: dict[int, set[str]] = defaultdict(set)
        self._holders: dict[int, set[int]] = defaultdict(set)
        self._holder = 0
        roots = self._of(value), *(self._of(each, (), name) for name, each in arguments)
        self.key: Hashable = roots, self._of_namespaces(), extra

    def names_of(self, value: Any) -> tuple[set[str], set[str]]:
        """The names by which `value` is reached, and those of the containers that hold it."""
        holders, pending = set[int](), [id(value)]
        while pending:
            pending += (more := self._holders[pending.pop()] - holders)
            holders |= more
        return self._names[id(value)], {name for each in holders for name in self._names[each]}

    def _of_namespaces(self) -> Hashable:
        """Any function may be passed a module, so look up every mentioned name in every module."""
        found = []
        searched: dict[int, int] = {}
        while unread := self._unread_names(searched):
            for owner, name in unread:
                namespace, is_own = self._namespaces[owner]
                self.guards.add(namespace.get, name, ABSENT)
                read = self._of if is_own else self._of_installed
                found.append((name, read(namespace[name], (name,), name)))
        return tuple(found)

    def _unread_names(self, searched: dict[int, int]) -> list[tuple[int, str]]:
        """`searched` counts, for each namespace, the mentioned names that it was searched for."""
        order = {name: at for at, name in enumerate(self._mentioned)}
        unread = []
        for owner, (namespace, _) in self._namespaces.items():
            start, searched[owner] = searched.get(owner, 0), len(order)
            new = sorted(
                (order[x], x) for x in order.keys() & namespace.keys() if order[x] >= start
            )
            unread += [(owner, name) for _, name in new]
        return unread

    def _of_installed(self, value: Any, names: _Names, name: str) -> Hashable:
        """The objects of an installed package can reach most of the process, so stop at them."""
        is_followed = callable(value) or isinstance(value, ModuleType | Number)
        if is_followed or mutability_of(value) is not Mutability.MUTABLE:
            return self._of(value, names, name)
        self._names[id(value)].add(name)
        if value is not sys.modules:
            self.opaque.append(value)
        return Identity(value)

    def _of(
        self, value: Any, names: _Names = (), name: object = None, *, is_item: bool = False
    ) -> Hashable:
        """`name` is that of the variable, attribute or key. An item is also read with its owner."""
        kind: Any = type(value)
        if kind in _SCALARS or is_constant(value):
            return kind, value
        if isinstance(value, Numeric | Handle | Number) and not isinstance(value, Enum):
            if kind.__module__ == "decimal":
                self.packages.add("decimal")
            # The text tells 0.0 from -0.0, and finds NaN equal to itself.
            return kind, repr(value), self._of_users_object(value)
        if isinstance(name, str):
            self._names[id(value)].add(name)
        if is_item or not isinstance(name, str):
            self._holders[id(value)].add(self._holder)
        key = hash((id(value), names)) if kind is ModuleType else id(value)
        if key in self._seen and kind is not tuple:
            return self._seen[key][0]
        self._seen[key] = (len(self._seen), value)
        outer, self._holder = self._holder, id(value)
        contents = self._contents(value, names)
        self._holder = outer
        return kind, contents

    def _of_users_object(self, value: Any) -> Hashable:
        """The class and attributes of what is otherwise an atom, such as an `Enum` member."""
        if not is_users_class(type(value)):
            return None
        if (attributes := getattr(value, "__dict__", None)) is None:
            return self._of(type(value))
        self.guards.add_equal(attributes.__len__, len(attributes))
        return self._of(type(value)), self._attributes(attributes)

    def _attributes(self, attributes: dict[str, Any], hidden: _Names = ("__",)) -> Hashable:
        """Those whose names do not start with any of `hidden`."""
        return self._named(attributes, tuple(x for x in attributes if not x.startswith(hidden)))

    def _guard_new_names(self, namespace: Mapping[str, Any], names: _Names) -> None:
        """Guard against new attributes, if the code can detect a missing one."""
        if not {"AttributeError", "getattr", "hasattr"}.isdisjoint(names):
            self.guards.add_equal(namespace.__len__, len(namespace))

    def _named(self, namespace: Any, names: _Names, *, is_globals: bool = False) -> Hashable:
        for name in names:
            # Most names are of attributes. A new global matters only if it hides a built-in one.
            if name in namespace or not is_globals or hasattr(builtins, name):
                self.guards.add(namespace.get, name, ABSENT)
        return tuple([(x, self._of(namespace[x], names, x)) for x in names if x in namespace])

    def _note_package(self, module: object) -> None:
        if may_have_state(module):
            self.packages.add(package_of(module))

    def _contents(self, value: Any, names: _Names) -> Hashable:
        if isinstance(value, Traceable):
            self._guard_new_names(vars(value), names)
            attributes = self._attributes(vars(value), ("_",))
            return self._of(value.__wrapped__), value.conventions, attributes
        if isinstance(value, staticmethod | classmethod):
            return self._of(value.__wrapped__)
        if isinstance(value, MethodType | partial | property | cached_property):
            if isinstance(value, partial) and isinstance(value.func, BuiltinFunctionType):
                self.wrapped_c_functions.append(value.func)
            fields = ("__func__", "__self__", "func", "args", "keywords", "fget", "fset")
            return tuple([self._of(getattr(value, field, None)) for field in fields])
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, ModuleType):
            return value, self._module(value, names)
        if isinstance(value, type):
            return value, self._class_members(value)
        if mutability_of(value) is Mutability.ATOM:
            return self._atom(value), self._reachable_from(value, names)
        return self._parts(value, names)

    def _function(self, function: FunctionType) -> Hashable:
        code, read = function.__code__, None
        own = names_in(code)
        if is_users(function.__module__, code.co_filename):
            self._mentioned |= dict.fromkeys(own)
            own += (_ANY_NAME,) * computes_names(code)
            reads_all = _ANY_NAME in own and not {"eval", "globals"}.isdisjoint(own)
            wanted = _with_all_names(own, function.__globals__) if reads_all else own
            read = self._named(function.__globals__, wanted, is_globals="globals" not in own)
            added = self._named(vars(builtins), tuple(_added_builtins(own)))
            read = read, added, self._imports(function, own)
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, name) is not None:
                    self.guards.add(getattr, function, name)
        else:
            self._note_package(function.__module__)
        self.guards.add(len, vars(function))
        defaults = reversed(function.__defaults__ or ())
        variables = [
            *zip(code.co_freevars, function.__closure__ or (), strict=True),
            *zip(reversed(code.co_varnames[: code.co_argcount]), defaults, strict=False),
        ]
        captured = tuple([self._of(value, own, name) for name, value in variables])
        # Its defaults and attributes are read by name, not whenever the function is.
        self._holder = 0
        tables = self._of(function.__kwdefaults__, own), self._of(vars(function) or None, own)
        return Identity(code), read, captured, tables

    def _imports(self, function: FunctionType, names: _Names) -> Hashable:
        """A function can import any module that it names."""
        if not {"__import__", "__subclasses__", "import_module", "input", "open"}.isdisjoint(names):
            self.packages.add("io")
        modules = [name for name in names if isinstance(sys.modules.get(name), ModuleType)]
        own = tuple(name for name in modules if _is_users_module(sys.modules[name]))
        imported = imports_in(function.__code__) if len(own) < len(modules) else ()
        tested = [*strings_in(function.__code__)] if "modules" in names else []
        for name in tested:  # As in ``"torch" in sys.modules``.
            self.guards.add(sys.modules.__contains__, name)
        found = self._named(sys.modules, own + tuple(name for name in modules if name in imported))
        return found, tuple(name in sys.modules for name in tested)

    def _module(self, module: ModuleType, names: _Names) -> Hashable:
        namespace, is_own = vars(module), _is_users_module(module)
        if is_library_module(module.__name__):
            return None
        if not is_own:
            self._note_package(module.__name__)
            self._guard_new_names(namespace, names)
        self._namespaces[id(module)] = namespace, is_own
        wanted = names or tuple(name for name in namespace if not name.startswith("__"))
        if is_own and _ANY_NAME in names:
            wanted = _with_all_names(names, namespace)
        return self._named(namespace, wanted) if is_own else None

    def _parts(self, value: Any, names: _Names) -> Hashable:
        kind, parts = type(value), parts_of(value)
        if isinstance(value, CellType) and parts:
            self.guards.add(getattr, value, "cell_contents")
        elif kind in (list, dict, set, OrderedDict) and not parts:
            self.guards.add(len, value)  # It is quicker, and each torch module has a dozen.
        elif mutability_of(value) is Mutability.MUTABLE:
            self.guards.add(_has_parts, value, kind, (*parts,), (*parts.values(),))
        is_container = isinstance(value, _CONTAINERS)
        found = tuple(
            [(self._of(k), self._of(x, names, k, is_item=is_container)) for k, x in parts.items()]
        )
        if kind in _CONTAINERS or kind is CellType:
            return found
        for field, item in zip(getattr(kind, "_fields", ()), parts.values(), strict=False):
            self._names[id(item)].add(field)
        if any(base.__module__ in ("_random", "array", "_ctypes") for base in kind.__mro__):
            self.opaque.append(value)  # Its base class keeps state in C.
        attributes = getattr(value, "__dict__", None) if is_container else None
        settings = ("default_factory", "maxlen") if isinstance(value, defaultdict | deque) else ()
        extras = [getattr(value, name, None) for name in settings]
        return found, self._of(attributes, names), self._of(kind), *map(self._of, extras)

    def _reachable_from(self, atom: Any, names: _Names) -> Hashable:
        """The objects that an atom views or wraps, and what its methods read."""
        if isinstance(atom, ValuesView):  # Unlike the other views, it has a hash.
            self.guards.add(_is_shown_as, atom, repr(atom))
        wrapped = atom.__wrapped__ if isinstance(atom, CachedFunction) else None
        held = [each for each in held_by(atom) if not isinstance(each, ModuleType)]
        held += filter(_is_users_object, objects_in(atom))
        return self._of((*held, wrapped), names), self._of_users_object(atom)

    def _atom(self, value: Any) -> Hashable:
        module = module_of(type(value))
        if isinstance(value, BuiltinFunctionType):
            self._note_package("io" if value is input else value.__module__ or "builtins")
        elif not isinstance(value, Enum) and not is_users_class(type(value)):
            self._note_package(module)
        if not isinstance(value, Enum) and has_hidden_state(value):
            self.opaque.append(value)
            return Identity(value)
        # Equal ranges and sets can still differ, as ``range(0)`` and ``range(1, 1)`` do.
        shown = repr(value) if module in sys.stdlib_module_names else None
        try:
            hash(value)
        except TypeError:  # It can change, as a mapping proxy does.
            if shown is not None:
                self.guards.add(_is_shown_as, value, shown)
            return Identity(value), shown
        return value, shown

    def _class_members(self, kind: type) -> Hashable:
        if not is_users_class(kind):
            for base in kind.__mro__:
                self._note_package(module_of(base))
                if may_have_state(module_of(base)):
                    self._namespaces.setdefault(id(base), (vars(base), False))
            return None
        self.guards.add(_has_members, kind, (*vars(kind).values(),))
        members = [
            (name, self._of(member, (), name))
            for name, member in vars(kind).items()
            if isinstance(member, (*_METHODS, int, float, str))
            or not name.startswith(("__", "_abc"))
        ]
        return *members, *map(self._of, (*kind.__bases__, type(kind)))


def is_equivalent(before: Any, after: Any) -> bool:
    """Whether two keys are equal, but for classes that were defined again with the same members.

    A trace that keeps a class of its own making, such as a `cute.struct`, has changed nothing.
    """
    if before == after:
        return True
    if type(before) is tuple and type(after) is tuple:
        return len(before) == len(after) and all(map(is_equivalent, before, after))
    if isinstance(before, StructuralType) and type(before) is type(after):
        return is_equivalent(Fingerprint(vars(before)).key, Fingerprint(vars(after)).key)
    if not (isinstance(before, type) and isinstance(after, type) and is_users_class(after)):
        return False
    return "<locals>" in after.__qualname__ and before.__qualname__ == after.__qualname__
