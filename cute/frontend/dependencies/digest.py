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
from dataclasses import fields
from enum import Enum
from functools import partial, reduce
from hashlib import sha256
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, get_args

from cute.core.numeric import Numeric
from cute.errors import Identity, is_library_module, module_of
from cute.frontend.annotations import resolved_signature
from cute.frontend.dependencies import patches
from cute.frontend.dependencies.contents import is_constant
from cute.frontend.dependencies.fingerprint import Fingerprint, StructuralType
from cute.frontend.dependencies.name_uses import strings_in
from cute.frontend.dependencies.origins import is_users, is_users_class, may_have_state
from cute.frontend.state.mentions import imports_in
from cute.frontend.state.snapshot import parts_of
from cute.frontend.traceable import Traceable

_PLAIN = (int, bool, float, str, bytes, type(None))
_HAS_EFFECT = re.compile(r"p?print(?!f$|_tensor$).*|warn|show|draw|save|breakpoint|eval|exec")
"""Names of functions that a user expects to run, or that can read anything."""
_REFLECTIVE = frozenset(
    "__dict__ __getattribute__ attrgetter dir getattr hasattr methodcaller vars".split()  # noqa: SIM905
)
_REACHES_ANYTHING = frozenset(
    "__builtins__ __dataclass_fields__ __globals__ __subclasses__ globals".split()  # noqa: SIM905
)
_DERIVED = frozenset(
    """__abstractmethods__ __annotations__ __dataclass_fields__ __dataclass_params__ __dict__
    __orig_bases__ __parameters__ __weakref__""".split()  # noqa: SIM905
)
"""The members that Python gives a class, and which follow from its others."""
_WRITE_METHODS = ("dataclasses", "reprlib")
"""The modules whose functions stand in for a dataclass's methods, under its module's name."""
_MAX_DEPTH = 200


class _UnknownError(Exception):
    """The fingerprint holds something whose contents cannot be compared between processes."""


def _words_in(code: CodeType) -> Iterator[str]:
    """The words in its strings, as an annotation that is evaluated later is a string."""
    return (word for each in strings_in(code) for word in re.findall(r"\w+", each))


class PortableFingerprint(Fingerprint):
    """A `Fingerprint` that also has sources, names and annotations, and so has a `digest`."""

    def __init__(self, *arguments: Any) -> None:
        self._traceables: list[Traceable] = []
        self._own_names: set[str] = set()
        super().__init__(*arguments)

    def _contents(self, value: Any, names: tuple[str, ...]) -> Hashable:
        if self.opaque or self.packages:
            return None  # There can be no digest, and a library's walk would take seconds.
        if isinstance(value, FunctionType) and value.__globals__.get("__name__") in _WRITE_METHODS:
            self._own_names.add("__dataclass_fields__" if value is fields else "")
            return value.__qualname__, self._of(getattr(value, "__wrapped__", None))
        if isinstance(value, BuiltinFunctionType) or is_library_module(_module_of(value)):
            # It may be known by another name, as in ``log = print``.
            self._own_names.add(getattr(value, "__name__", "") if callable(value) else "")
        return super()._contents(value, names), self._definition(value)

    def _of_users_object(self, value: Any) -> Hashable:
        """A subclass of a number may have any `repr`."""
        base = next((each for each in (int, float) if isinstance(value, each)), None)
        return super()._of_users_object(value), base and base.__repr__(value)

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
            data = {key: x for key, x in members if key[:2] == "__" and key not in _DERIVED}
            return value.__name__, self._of((data, getattr(value, "__annotations__", None)))
        if isinstance(value, StructuralType):
            return self._of(vars(value))
        return None

    def _named_in_strings(self, function: FunctionType) -> Hashable:
        code = function.__code__
        reads_anything = "__annotations__" in code.co_names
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
        names = self._mentioned.keys() | self._own_names
        modules = [namespace for namespace, is_own in self._namespaces.values() if is_own]
        private = {x for each in self._traceables for x in vars(each) if x[0] == "_" != x[-1]}
        return not (
            self.opaque
            or self.packages
            or any(map(_HAS_EFFECT.fullmatch, names))
            or (modules and names & _REFLECTIVE)
            or any("__getattr__" in namespace for namespace in modules)
            or names & (private | _REACHES_ANYTHING)
        )

    def digest(self) -> str | None:
        """Equal in two processes only if they would trace alike. None if that cannot be known."""
        if not self._is_complete():
            return None
        reached = filter(patches.is_ours, (value for _, value in self._seen.values()))
        try:
            text = self._text_of((self.key, patches.named_members(reached, self._mentioned)), 0)
        except _UnknownError:
            return None
        if patches.has_foreign_code():
            return None
        return sha256(f"{sys.version} {sys.flags.optimize} {text}".encode()).hexdigest()

    def _text_of(self, value: Any, depth: int) -> str:
        """The text of a part of a key. Other parts have the contents of a user's objects."""
        kind, inner = type(value), partial(self._text_of, depth=depth + 1)
        if depth > _MAX_DEPTH:
            raise _UnknownError
        if kind in _PLAIN or (is_constant(value) and not callable(value)):
            return hex(value) if kind is int else ascii(value)
        if kind in (tuple, list):
            return f"({','.join(map(inner, value))})"
        if kind is dict:
            return inner([*value.items()])
        if kind is Identity:
            return inner(value.value)
        if kind is CodeType:
            return marshal.dumps(value, 2).hex()  # Later versions depend on reference counts.
        if isinstance(value, ModuleType):
            return f"module {value.__name__!a}"
        if isinstance(value, type):
            if patches.is_ours(value):
                is_known = _is_importable(value) or issubclass(value, Numeric)
            else:  # One of our objects may hold a user's class that was not walked.
                is_known = id(value) in self._seen or not is_users_class(value)
            if is_known:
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
        elif is_library_module(module_of(kind)) and module_of(kind).startswith("cute"):
            return f"{inner(kind)} {inner([*parts_of(value).items()])}"
        elif kind is frozenset and all(type(x) in _PLAIN for x in value):
            return ascii(sorted(map(ascii, value)))
        elif kind in (range, type(...)):
            return ascii(value)
        elif kind.__module__ in ("builtins", "collections", "_collections", "typing"):
            is_accessor = callable(value) or hasattr(kind, "__get__") or kind.__module__ == "typing"
            if is_accessor and " at 0x" not in (text := ascii(value)):
                return f"{text} {inner(get_args(value))}"
        raise _UnknownError


def _module_of(value: Any) -> str:
    return (value.__module__ if isinstance(value, FunctionType) else None) or ""


def _name_of(annotation: Any) -> str:
    return f"{getattr(annotation, '__module__', '')}.{getattr(annotation, '__qualname__', '')}"


def _is_importable(value: Any) -> bool:
    """Whether its name identifies it, as it does not for one that a factory has made."""
    module = sys.modules.get(value.__module__)
    return (
        reduce(lambda x, name: getattr(x, name, None), value.__qualname__.split("."), module)
        is value
    )
