"""A fingerprint that means the same in another process, so that a trace can be kept on disk.

Within a process, a function's code, its annotations and this package are taken to stay the same.
Between processes they may not, so they are covered here. There is no digest if a trace can reach
anything that is not understood: it is then made again, which is always right.
"""

from __future__ import annotations

import marshal
import re
import sys
from collections.abc import Hashable, Iterator
from enum import Enum
from functools import partial, reduce
from hashlib import sha256
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from cute.core.numeric import Numeric
from cute.errors import Identity, is_library_module
from cute.frontend.annotations import resolved_signature
from cute.frontend.dependencies.contents import is_constant
from cute.frontend.dependencies.fingerprint import Fingerprint, StructuralType
from cute.frontend.dependencies.name_uses import imports_in
from cute.frontend.dependencies.origins import is_users, is_users_class, may_have_state, package_of
from cute.frontend.state.snapshot import names_in, parts_of
from cute.frontend.traceable import Traceable

_PLAIN = (int, bool, float, str, bytes, type(None))
_HAS_EFFECT = re.compile(r"p?print(?!f$|_tensor$).*|warn|show|draw|save|breakpoint|eval|exec")
"""Names of functions that a user expects to run, or that can read anything."""
_REFLECTIVE = frozenset({"__dict__", "attrgetter", "dir", "getattr", "hasattr", "vars"})
_IMPORTED_BY_US = {"ml_dtypes", "mlir", "nanobind", "numpy", "torch"}
_IMPORTED_BY_US |= {*map(package_of, sys.stdlib_module_names)} - {"main__", "unittest"}
_WRITE_METHODS = ("dataclasses", "reprlib")
"""The modules whose functions stand in for a dataclass's methods, under its module's name."""
_OURS = ("cute", "cutlass")
_WRAPPERS: dict[Any, str] = {
    staticmethod | classmethod | MethodType: "__func__",
    property: "fget",
    partial: "func",
    Traceable: "__wrapped__",
}
_MAX_DEPTH = 200


class _UnknownError(Exception):
    """The fingerprint holds something whose contents cannot be compared between processes."""


def _words_in(code: CodeType) -> Iterator[str]:
    """The words in its strings, as an annotation that is evaluated later is a string."""
    for each in code.co_consts:
        for part in each if type(each) is tuple else (each,):
            if isinstance(part, CodeType):
                yield from _words_in(part)
            elif isinstance(part, str):
                yield from re.findall(r"\w+", part)


class PortableFingerprint(Fingerprint):
    """A `Fingerprint` that also has sources, names and annotations, and so has a `digest`."""

    def __init__(self, *arguments: Any) -> None:
        self._traceables: list[Traceable] = []
        super().__init__(*arguments)

    def _contents(self, value: Any, names: tuple[str, ...]) -> Hashable:
        if self.opaque or self.packages:
            return None  # There can be no digest, and a library's walk would take seconds.
        if isinstance(value, FunctionType) and value.__globals__.get("__name__") in _WRITE_METHODS:
            return value.__qualname__, self._of(getattr(value, "__wrapped__", None))
        return super()._contents(value, names), self._definition(value)

    def _definition(self, value: Any) -> Hashable:
        if isinstance(value, Traceable):
            self._traceables.append(value)
            sources = sha256(ascii(value._sources).encode()).hexdigest()
            return value.__name__, value.__doc__, sources
        if isinstance(value, FunctionType) and is_users(
            value.__module__, value.__code__.co_filename
        ):
            parameters = resolved_signature(value).parameters.values()
            annotations = [_name_of(each.annotation) for each in parameters]
            names = value.__name__, value.__qualname__, value.__doc__
            return *names, *annotations, self._named_in_strings(value)
        if isinstance(value, type) and is_users_class(value):
            members = vars(value).items()
            data = {key: x for key, x in members if key[:2] == "__" and type(x) in (*_PLAIN, tuple)}
            return value.__name__, self._of((data, getattr(value, "__annotations__", None)))
        if isinstance(value, StructuralType):
            return self._of(vars(value))
        return None

    def _named_in_strings(self, function: FunctionType) -> Hashable:
        code = function.__code__
        reads_anything = "globals" in names_in(code) or "__annotations__" in code.co_names
        if reads_anything or any(map(may_have_state, imports_in(code))):
            self.packages.add("importlib")
        if not any(isinstance(each, CodeType) for each in code.co_consts):
            return None
        documented = function.__doc__ is not None
        words = tuple(_words_in(code.replace(co_consts=code.co_consts[documented:])))
        self._mentioned |= dict.fromkeys(x for x in words if not _HAS_EFFECT.fullmatch(x))
        return self._named(function.__globals__, tuple(dict.fromkeys(words)), is_globals=True)

    def _is_complete(self) -> bool:
        """Whether the key has all that the trace can read, and the trace has no effect."""
        names = self._mentioned.keys()
        modules = [namespace for namespace, is_own in self._namespaces.values() if is_own]
        private = {x for each in self._traceables for x in vars(each) if x[0] == "_" != x[-1]}
        return not (
            self.opaque
            or self.packages
            or any(map(_HAS_EFFECT.fullmatch, names))
            or (modules and names & _REFLECTIVE)
            or any("__getattr__" in namespace for namespace in modules)
            or names & private
        )

    def digest(self) -> str | None:
        """Equal in two processes only if they would trace alike. None if that cannot be known."""
        try:
            text = _text_of(self.key, 0) if self._is_complete() else None
        except _UnknownError:
            return None
        if text is None or _is_library_patched():
            return None
        return sha256(f"{sys.version} {sys.flags.optimize} {text}".encode()).hexdigest()


def _name_of(annotation: Any) -> str:
    return f"{getattr(annotation, '__module__', '')}.{getattr(annotation, '__qualname__', '')}"


def _is_importable(value: Any) -> bool:
    """Whether its name identifies it, as it does not for one that a factory has made."""
    module = sys.modules.get(value.__module__)
    return (
        reduce(lambda x, name: getattr(x, name, None), value.__qualname__.split("."), module)
        is value
    )


def _text_of(value: Any, depth: int) -> str:
    """The text of a part of a key. Other parts of the key have the contents of a user's objects."""
    kind, inner = type(value), partial(_text_of, depth=depth + 1)
    if depth > _MAX_DEPTH:
        raise _UnknownError
    if kind in _PLAIN or is_constant(value):
        return hex(value) if kind is int else ascii(value)
    if kind in (tuple, list):
        return f"({','.join(map(inner, value))})"
    if kind is Identity:
        return inner(value.value)
    if kind is CodeType:
        return marshal.dumps(value, 2).hex()  # Later versions depend on reference counts.
    if kind is ModuleType:
        return f"module {value.__name__!a}"
    if isinstance(value, type):
        is_named = not is_library_module(value.__module__) or _is_importable(value)
        if is_named or issubclass(value, Numeric):
            return f"class {_name_of(value)!a}"
    elif isinstance(value, Enum):
        return f"{inner(kind)} {value.name!a} {inner(value.value)}"
    elif kind is FunctionType and is_library_module(value.__globals__["__name__"]):
        if not value.__closure__:
            return inner(value.__code__)
    elif kind is BuiltinFunctionType:
        return f"built-in {value.__module__} {value.__qualname__}"
    elif isinstance(value, StructuralType):
        return inner(kind)
    elif is_library_module(kind.__module__) and kind.__module__.startswith("cute"):
        return f"{inner(kind)} {inner([*parts_of(value).items()])}"
    elif kind in (range, type(...)) or (
        kind is frozenset and all(type(x) in _PLAIN for x in value)
    ):
        return ascii(sorted(map(ascii, value)) if kind is frozenset else value)
    elif kind.__module__ in ("builtins", "collections", "_collections", "typing"):
        is_accessor = callable(value) or hasattr(kind, "__get__") or kind.__module__ == "typing"
        if is_accessor and " at 0x" not in (text := ascii(value)):
            return text
    raise _UnknownError


def _is_library_patched() -> bool:
    """Whether someone has put code of their own into one of this package's modules or classes."""
    loaded = [*sys.modules.items()]
    modules = [x for name, x in loaded if name.startswith(_OURS) and is_library_module(name)]
    values = [x for each in modules for x in [*getattr(each, "__dict__", {}).values()]]
    kinds = set(map(type, values))
    metaclasses = {kind for kind in kinds if issubclass(kind, type)}
    classes = {x for x in values if type(x) in metaclasses}
    values += [
        x for kind in classes if kind.__module__.startswith(_OURS) for x in vars(kind).values()
    ]
    kinds = set(map(type, values))
    fields = {x: name for x in kinds for base, name in _WRAPPERS.items() if issubclass(x, base)}
    values += [getattr(x, fields[type(x)]) for x in values if type(x) in fields]
    homes = {x.__globals__.get("__name__") for x in values if type(x) is FunctionType}
    homes |= {kind.__module__ for kind in (*kinds, *classes)}
    named = (home for home in homes if home and not home.startswith("namedtuple_"))
    return any(not is_library_module(x) and package_of(x) not in _IMPORTED_BY_US for x in named)
