"""Noticing that a program has changed this package, which a stored trace must not outlive."""

from __future__ import annotations

import sys
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from cute.errors import is_library_module, module_of
from cute.frontend.dependencies.origins import package_of
from cute.frontend.traceable import Traceable

_IMPORTED_BY_US = {"jax", "ml_dtypes", "mlir", "nanobind", "numpy", "torch", "transformers"}
_IMPORTED_BY_US |= {*map(package_of, sys.stdlib_module_names)} - {"main__", "unittest"}
_OURS = ("cute", "cutlass")
_WRAPPERS: dict[Any, str] = {
    staticmethod | classmethod | MethodType: "__func__",
    property: "fget",
    partial: "func",
    Traceable: "__wrapped__",
}


def _members(owner: Any, names: Collection[str]) -> dict[str, Any]:
    """Those of `names` that a class or a module has. A module may make one on first use."""
    namespace = vars(owner)
    if not hasattr(owner, "__getattr__") or isinstance(owner, type):
        return {name: namespace[name] for name in names if name in namespace}
    offered, found = {*namespace, *namespace.get("__all__", names)}, {}
    for name in filter(offered.__contains__, names):
        with suppress(Exception):
            found[name] = getattr(owner, name)
    return found


def _summary(value: Any) -> Hashable:
    """What tells one of our definitions from another. Data stays as it is."""
    if isinstance(value, partial):
        return _summary(value.func), value.args, (*value.keywords.items(),)
    if not callable(value) and not hasattr(type(value), "__get__"):
        return (value,)
    names = (getattr(value, each, None) for each in ("__module__", "__qualname__"))
    return type(value).__name__, *(each for each in names if isinstance(each, str))


def named_members(reached: Iterable[Any], names: Collection[str]) -> list[Hashable]:
    """What `names` give in those of our modules and classes that a program can get to.

    The result differs if the program has set a variable there, or swapped one function for another.
    """
    names = [each for each in names if not each.startswith("__") or each == "__version__"]
    owners, found = dict.fromkeys(reached), list[Hashable]()
    for owner in (pending := [*owners]):
        for name, value in _members(owner, names).items():
            if not isinstance(value, ModuleType):
                found.append((name, _summary(value)))
            if is_ours(value) and value not in owners:
                owners[value] = None
                pending.append(value)
    return found


def is_ours(value: Any) -> bool:
    """Whether it is one of this package's modules or classes."""
    if isinstance(value, ModuleType):
        return is_library_module(value.__name__)
    return isinstance(value, type) and is_library_module(module_of(value))


def has_foreign_code() -> bool:
    """Whether someone has put code of their own into one of this package's modules or classes."""
    loaded = [*sys.modules.items()]
    modules = [x for name, x in loaded if name.startswith(_OURS) and is_library_module(name)]
    values = [x for each in modules for x in [*getattr(each, "__dict__", {}).values()]]
    kinds = set(map(type, values))
    metaclasses = {kind for kind in kinds if issubclass(kind, type)}
    classes = {x for x in values if type(x) in metaclasses}
    values += [
        x for kind in classes if module_of(kind).startswith(_OURS) for x in vars(kind).values()
    ]
    kinds = set(map(type, values))
    fields = {x: name for x in kinds for base, name in _WRAPPERS.items() if issubclass(x, base)}
    values += [getattr(x, fields[type(x)]) for x in values if type(x) in fields]
    homes = {x.__globals__.get("__name__") for x in values if type(x) is FunctionType}
    homes |= {module_of(kind) for kind in (*kinds, *classes)}
    named = (home for home in homes if home and not home.startswith("namedtuple_"))
    return any(not is_library_module(x) and package_of(x) not in _IMPORTED_BY_US for x in named)
