"""What a piece of Python can change: variables, attributes and the items of containers.

Branches, loops and launches all trace a function between a `Snapshot` and its `restore`. What the
function changed, by assignment or through any method, is then put back in place, so objects keep
their identity.
"""

from __future__ import annotations

import sys
import sysconfig
import threading
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from functools import cached_property, partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple, NoReturn
from weakref import ProxyTypes, ReferenceType

from cute.core.layout import Immutable, Shaped
from cute.core.numeric import Numeric, Operators
from cute.core.swizzle import Static
from cute.dialects.ir.packing import Handle
from cute.errors import BODY_PREFIX, TraceError, is_library_module, module_of
from cute.frontend.state import caches
from cute.frontend.state.mentions import imports_in, names_in
from cute.frontend.state.opaque import AttributesWatch, Watch, watch_for

ABSENT: Any = object()
"""What an unbound variable, or a missing attribute or item, holds."""

GIVE_A_VALUE = "give it a value of one type before the branch or loop, and keep that type."

_FRAMEWORKS = frozenset({"cupy", "jax", "numpy", "torch"})
_NOT_USERS = sys.stdlib_module_names | _FRAMEWORKS
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = frozenset({int, bool, float, str, type(None)})
_CONTAINERS = (list, dict, set, deque)
_RECORDS = (SimpleNamespace, UserDict, UserList, ChainMap)
"""The standard classes whose attributes are the user's data."""
_VIEWS: tuple[Any, ...] = (frozenset, type({}.keys()), type({}.values()), type({}.items()))
_DESCRIPTORS = (property, classmethod, cached_property)
_REFERRING = (ModuleType, MappingProxyType, *ProxyTypes, *_DESCRIPTORS, *_VIEWS)
"""The atoms, other than callables, through which further objects can be reached."""


@dataclass(frozen=True)
class Globals:
    """The part of a module's namespace that one function names."""

    namespace: dict[str, Any]
    names: tuple[str, ...]


@dataclass(frozen=True)
class ClassAttributes:
    """The data and the methods that one class holds itself."""

    kind: type


class Undefined(Operators, Static):
    """What an attribute or a global holds if only some paths set it. Any use of it is refused.

    If it were missing, ``getattr`` and ``hasattr`` would answer as if no path had set it.
    """

    def __init__(self, label: str, reason: str) -> None:
        self._label, self._reason = label, reason

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(f"`{self._label}` has no value here: {self._reason}", fix=GIVE_A_VALUE)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    def __repr__(self) -> str:
        return f"<`{self._label}`, which has no value: {self._reason}>"

    _operate = __bool__ = __index__ = __call__ = __getitem__ = __setitem__ = __iter__ = refuse


def _slot_names(kind: type) -> list[str]:
    """The names of the slots as they are stored, so with private names mangled."""
    members = (
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


class Mutability(Enum):
    ATOM = "has no parts that tracing follows"
    FROZEN = "has parts, which never change"
    MUTABLE = "has parts that can change"


_FORMS: dict[type, Mutability] = {}


def mutability_of(value: object) -> Mutability:
    kind = type(value)
    if (form := _FORMS.get(kind)) is None:
        form = _classify(kind)
        if is_library_module(module_of(kind)) or kind.__module__ == "builtins":
            _FORMS[kind] = form  # Caching a user's class would keep it alive.
    return form


def _classify(kind: type) -> Mutability:
    if issubclass(kind, (*_CONTAINERS, *_RECORDS, CellType, Globals, ClassAttributes)):
        return Mutability.MUTABLE
    if (module_of(kind), kind.__name__) == ("argparse", "Namespace"):
        return Mutability.MUTABLE
    if issubclass(kind, Numeric | Handle | Static | Enum | type | ModuleType):
        return Mutability.ATOM
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    if issubclass(kind, tuple | Immutable) or is_frozen:
        return Mutability.FROZEN
    is_standard = module_of(kind).partition(".")[0] in sys.stdlib_module_names
    is_standard &= not hasattr(kind, "__dataclass_params__")  # `make_dataclass` names `types`.
    foreign = is_standard or hasattr(kind, "__dlpack__")
    has_attributes = kind.__dictoffset__ or _slot_names(kind)
    return Mutability.MUTABLE if has_attributes and not foreign else Mutability.ATOM


def _is_data(member: Any) -> bool:
    return not hasattr(type(member), "__get__")


def _class_member(owner: Any, key: Any) -> Any:
    """What reading the attribute `key` finds if `owner` itself lacks it."""
    if isinstance(owner, (*_CONTAINERS, CellType, Globals)):
        return ABSENT
    bases = owner.kind.__mro__[1:] if isinstance(owner, ClassAttributes) else type(owner).__mro__
    return next((vars(base)[key] for base in bases if key in vars(base)), ABSENT)


def _is_cached(owner: Any, key: Any) -> bool:
    return isinstance(_class_member(owner, key), cached_property)


def _default(owner: Any, key: Any) -> Any:
    member = _class_member(owner, key)
    return member if _is_data(member) else ABSENT


def parts_of(value: Any) -> dict[Any, Any]:
    """The parts of a value that is not an atom, by index, key or name."""
    if isinstance(value, tuple | list | deque):
        return dict(enumerate(value))
    if isinstance(value, dict | set):
        return dict(value) if isinstance(value, dict) else dict.fromkeys(value)
    if isinstance(value, CellType):
        try:
            return {None: value.cell_contents}
        except ValueError:
            return {}
    if isinstance(value, Globals):
        return {name: value.namespace[name] for name in value.names if name in value.namespace}
    if isinstance(value, ClassAttributes):
        members = vars(value.kind).items()
        return {name: each for name, each in members if name[:2] != "__" or callable(each)}
    if mutability_of(value) is Mutability.FROZEN and is_dataclass(value):
        names = [field.name for field in fields(value)]
        if not is_library_module(module_of(type(value))):  # `__post_init__` may have set more.
            names += [n for n in getattr(value, "__dict__", ()) if not _is_cached(value, n)]
    else:
        names = [*_slot_names(type(value)), *getattr(value, "__dict__", ())]
    return {name: part for name in names if (part := getattr(value, name, ABSENT)) is not ABSENT}


def extra_attributes(value: Any) -> dict[str, Any]:
    """The attributes that a container has besides its items."""
    if type(value) in (tuple, list, dict) or not isinstance(value, (tuple, *_CONTAINERS)):
        return {}
    names = ("maxlen", "default_factory", *getattr(value, "__dict__", ()))
    return {name: part for name in names if (part := getattr(value, name, None)) is not None}


def held_by(value: Any) -> tuple[Any, ...]:
    """What can be reached through one of the standard atoms that wrap or show other objects."""
    if type(value) in ProxyTypes:
        return (value.__repr__.__self__,)
    if isinstance(value, BuiltinMethodType | MethodWrapperType):
        return (value.__self__,)
    if isinstance(value, ReferenceType):
        return (value(),)
    if isinstance(value, MappingProxyType):
        return (*value.items(),)
    return (*value,) if isinstance(value, _VIEWS) else ()


def set_parts(owner: Any, parts: dict[Any, Any]) -> None:
    """Make `parts` the whole of a mutable object's contents."""
    if isinstance(owner, list | deque):
        owner.clear()
        owner.extend(parts[index] for index in sorted(parts))
    elif isinstance(owner, dict | set):
        owner.clear()
        owner.update(parts)
    else:
        for key in {*parts_of(owner), *parts}:
            _set_part(owner, key, parts.get(key, ABSENT))


def _set_part(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, Globals):
        owner.namespace.pop(key) if value is ABSENT else owner.namespace.update({key: value})
        return
    if isinstance(owner, ClassAttributes):
        delattr(owner.kind, key) if value is ABSENT else setattr(owner.kind, key, value)
        return
    if isinstance(owner, dict | threading.local):
        items = owner if isinstance(owner, dict) else vars(owner)
        items.pop(key) if value is ABSENT else items.__setitem__(key, value)
        return
    name = "cell_contents" if isinstance(owner, CellType) else key
    object.__delattr__(owner, name) if value is ABSENT else object.__setattr__(owner, name, value)


def rebuilt(prototype: Any, parts: dict[Any, Any]) -> Any:
    """A new object of the class of `prototype`, with other parts. No constructor runs."""
    kind: Any = type(prototype)
    is_tuple, extras = isinstance(prototype, tuple), extra_attributes(prototype)
    made = tuple.__new__(kind, parts.values()) if is_tuple else kind.__new__(kind)
    if isinstance(made, deque):
        deque.__init__(made, (), extras.pop("maxlen", None))
    for name, each in extras.items():
        object.__setattr__(made, name, each)
    if not is_tuple:
        set_parts(made, parts)
    return made


def _is_users(module: str) -> bool:
    package = module.partition(".")[0]
    return not is_library_module(package) and package not in _NOT_USERS


def is_installed(module: str, file: str) -> bool:
    """A package may be outside this environment, as in the user's or the system's site folder."""
    is_in_site = "/site-packages/" in file or "/dist-packages/" in file
    return is_in_site or file.startswith(_INSTALLED) or module.partition(".")[0] in _FRAMEWORKS


def holds_users_data(module: str) -> bool:
    """Whether to look into this module's data. An installed package's can reach almost anything."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return _is_users(module) and not is_installed(module, file)


def _captured_by(value: Any) -> Iterator[tuple[str, Any]]:
    """What calling `value`, or looking into it, can reach."""
    if isinstance(value, MethodType):
        yield from (("self", value.__self__), ("", value.__func__))
    elif isinstance(value, _DESCRIPTORS):
        yield from (("", getattr(value, n, None)) for n in ("fget", "fset", "func", "__func__"))
    elif isinstance(value, partial):
        yield from (("", (value.func, value.args)), ("keywords", value.keywords or None))
    elif isinstance(value, FunctionType):
        yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        if not is_library_module(value.__globals__.get("__name__") or ""):
            yield "", Globals(value.__globals__, names_in(value.__code__))
            yield from (
                (name, sys.modules.get(name)) for name in sorted(imports_in(value.__code__))
            )
            defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
            if not _PLAIN.issuperset(map(type, defaults)):
                yield "", (value.__defaults__, *(value.__kwdefaults__ or {}).values())
            if vars(value) or BODY_PREFIX not in value.__qualname__:
                yield f"vars({value.__name__})", vars(value)
    else:
        yield from (("self", each) for each in held_by(value))
    if isinstance(value, type):
        yield from (("", base) for base in value.__bases__ if _is_users(module_of(base)))
        if holds_users_data(module_of(value)):
            yield value.__name__, ClassAttributes(value)
        if _is_users(module_of(value)):
            yield from (("", member) for member in vars(value).values() if not _is_data(member))
    else:
        yield "", getattr(value, "__wrapped__", None)


def _has_uncarried_attributes(atom: Any, watch: type[Watch] | None) -> bool:
    """Whether a program may keep state in its attributes, as in those of an array or an error."""
    kind = type(atom)
    if not kind.__dictoffset__ or is_library_module(module_of(kind)) or callable(atom):
        return False
    is_excluded = isinstance(atom, (Numeric, Handle, Static, *_REFERRING))
    # A signal to another thread is an effect of tracing, as printing is.
    is_excluded |= module_of(kind).startswith(("asyncio", "concurrent", "multiproc", "threading"))
    return hasattr(kind, "__dlpack__") or not (watch or is_excluded)


def _label(owner: Any, name: str, key: Any) -> str:
    if isinstance(owner, CellType | Globals):
        return str(key or name)
    return (
        f"{name}[{key!r}]"
        if isinstance(owner, tuple | list | deque | dict | set)
        else f"{name}.{key}"
    )


class Place(NamedTuple):
    """One variable, attribute or item. `owner` counts the mutable objects of a snapshot."""

    owner: int
    key: Any


class Snapshot:
    """The contents of every mutable object that can be reached from some named roots."""

    def __init__(self, roots: Iterable[tuple[str, Any]], *, follows_code: bool = True) -> None:
        self.owners: list[tuple[Any, str, dict[Any, Any]]] = []
        self.opaque: list[tuple[str, Any, type[Watch]]] = []
        """The objects whose state is not in places, each with its label and what can watch it."""
        self.caches: list[tuple[str, Any]] = []
        self.installed: list[Any] = []
        """The modules and classes of installed packages. They are not looked into."""
        self.codes: list[CodeType] = []
        self._follows_code = follows_code
        self._seen: dict[int, Any] = {id(sys.modules): sys.modules}  # It reaches the whole process.
        self._claimed: set[tuple[int, str]] = set()
        self._modules: list[ModuleType] = []
        self._reach(roots)
        # Any function may be handed a module, and change `module.count` if it names `count`.
        while self._modules:
            claimed, names = len(self._claimed), self.names()
            self._reach([("", Globals(vars(module), names)) for module in self._modules])
            if len(self._claimed) == claimed:
                break

    def names(self) -> tuple[str, ...]:
        """The globals and attributes that the user's functions mention."""
        return tuple(sorted({name for _, name in self._claimed}))

    def _reach(self, roots: Iterable[tuple[str, Any]]) -> None:
        pending = deque(roots)
        while pending:
            name, value = pending.popleft()
            if type(value) in _PLAIN or id(value) in self._seen:
                continue
            form = (
                Mutability.MUTABLE if isinstance(value, threading.local) else mutability_of(value)
            )
            watches = [watch] if (watch := watch_for(type(value))) else []
            if form is Mutability.ATOM and _has_uncarried_attributes(value, watch):
                watches.append(AttributesWatch)
            for watch in watches:
                self.opaque.append((name, value, watch))
                pending.extend((name, each) for each in watch.held_by(value))
            if (
                not watches
                and form is Mutability.ATOM
                and not (self._follows_code and (callable(value) or isinstance(value, _REFERRING)))
            ):
                continue
            self._seen[id(value)] = value
            if isinstance(value, Globals):
                fresh = [n for n in value.names if (id(value.namespace), n) not in self._claimed]
                if not fresh:
                    continue
                self._claimed.update((id(value.namespace), n) for n in fresh)
                value = Globals(value.namespace, tuple(fresh))
            if form is Mutability.ATOM:
                pending.extend(self._reachable_from(name, value))
            elif not isinstance(value, Shaped):  # A layout or tensor holds nothing mutable.
                parts = parts_of(value)
                if form is Mutability.MUTABLE:
                    self.owners.append((value, name, parts))
                for key, part in parts.items():
                    if type(part) not in _PLAIN and id(part) not in self._seen:
                        pending.append((_label(value, name, key), part))
                pending.append((name, type(value)))  # Its methods may change globals.
                if isinstance(value, dict | set):
                    pending.extend((name, key) for key in parts if type(key) not in (str, int))
                if isinstance(value, (tuple, *_CONTAINERS)) and hasattr(value, "__dict__"):
                    pending.append((name, vars(value)))

    def _reachable_from(self, name: str, atom: Any) -> Iterable[tuple[str, Any]]:
        """The objects reachable through an atom. Record the atom, if it is code or a namespace."""
        if isinstance(atom, FunctionType):
            self.codes.append(atom.__code__)
        elif isinstance(atom, ModuleType):
            if not is_library_module(atom.__name__):
                (self._modules if holds_users_data(atom.__name__) else self.installed).append(atom)
            return ()
        elif isinstance(atom, type):
            if _is_users(module := module_of(atom)) and not holds_users_data(module):
                self.installed.append(atom)
        elif isinstance(atom, caches.CachedFunction) and holds_users_data(atom.__module__ or ""):
            self.caches.append((name, atom))
            results = caches.entries(atom).values()
            kept = [each for each in results if not is_library_module(module_of(type(each)))]
            return [*_captured_by(atom), *((f"{name}(...)", each) for each in kept)]
        return _captured_by(atom)

    def reaches(self, value: object) -> bool:
        return id(value) in self._seen

    def reaches_place(self, owner: Any, key: Any) -> bool:
        """Whether this snapshot covers the given place, which is from another snapshot."""
        if isinstance(owner, Globals):
            return (id(owner.namespace), key) in self._claimed
        return self.reaches(owner.kind if isinstance(owner, ClassAttributes) else owner)

    def places(self) -> Iterator[Place]:
        for index, (_, _, parts) in enumerate(self.owners):
            yield from (Place(index, key) for key in parts)

    def owner(self, place: Place) -> Any:
        return self.owners[place.owner][0]

    def before(self, place: Place) -> Any:
        owner, _, parts = self.owners[place.owner]
        return parts[place.key] if place.key in parts else _default(owner, place.key)

    def undefined_value(self, place: Place, reason: str) -> Any:
        """What `place` holds when paths disagree on its value. A cached property is recomputed."""
        is_cache = _is_cached(self.owner(place), place.key)
        return (
            ABSENT if is_cache or self.is_variable(place) else Undefined(self.label(place), reason)
        )

    def label(self, place: Place) -> str:
        owner, name, _ = self.owners[place.owner]
        return _label(owner, name, place.key)

    def is_variable(self, place: Place) -> bool:
        return isinstance(self.owner(place), CellType)

    def is_item(self, place: Place) -> bool:
        return isinstance(self.owner(place), _CONTAINERS)

    def changes(self) -> dict[Place, Any]:
        """What each place that has changed holds now."""
        changed = {}
        for index, (owner, _, before) in enumerate(self.owners):
            now = parts_of(owner)
            for key in before | now:
                if now.get(key, ABSENT) is not before.get(key, ABSENT):
                    changed[Place(index, key)] = now[key] if key in now else _default(owner, key)
        return changed

    def reordered(self) -> list[int]:
        """The dicts that have the keys that they had, in another order."""
        return [
            index
            for index, (owner, _, before) in enumerate(self.owners)
            if isinstance(owner, dict) and [*owner] != [*before] and owner.keys() == before.keys()
        ]

    def restore(self) -> None:
        changed = self.changes()
        self.assign({at: self.owners[at.owner][2].get(at.key, ABSENT) for at in changed})
        for index in self.reordered():
            set_parts(self.owners[index][0], self.owners[index][2])

    def assign(self, values: dict[Place, Any]) -> None:
        """Set some places. The others are not written, as another thread may be using them."""
        updated: dict[int, dict[Any, Any]] = {}
        for place, value in values.items():
            owner, _, before = self.owners[place.owner]
            if isinstance(owner, _CONTAINERS) and type(owner) is not dict:
                updated.setdefault(place.owner, dict(before))[place.key] = value
            elif value is not ABSENT or place.key in parts_of(owner):
                _set_part(owner, place.key, value)
        for index, parts in updated.items():
            present = {key: part for key, part in parts.items() if part is not ABSENT}
            set_parts(self.owners[index][0], present)
