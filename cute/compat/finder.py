"""The `cutlass` modules. Each is a view of some of ours, so patching it does not change ours."""

from __future__ import annotations

import os
import re
import sys
from functools import partial, wraps
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from cute.compat import extensions
from cute.compat.names import MODULES, UNSUPPORTED
from cute.compat.patching import ignoring_location
from cute.compat.toplevel import version
from cute.compat.unsupported import Unsupported, UnsupportedError
from cute.dialects.ir import raw


def _builds_op(source: ModuleType, value: Any) -> bool:
    is_dialect = source.__name__.startswith("mlir.dialects.")
    return is_dialect and (isinstance(value, FunctionType) or hasattr(value, "OPERATION_NAME"))


def _is_shown(source: ModuleType, value: Any) -> bool:
    """A module is shown only if the alias offers it itself: our submodules have views."""
    is_offered = source.__name__.startswith("cute.compat.") and hasattr(source, "__all__")
    return is_offered or not isinstance(value, ModuleType)


def _adapted(source: ModuleType, value: Any) -> Any:
    if _builds_op(source, value):
        return ignoring_location(wraps(value, updated=())(partial(raw.build, value)))
    return ignoring_location(value) if isinstance(value, FunctionType) else value


class View(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        if path in MODULES:
            return import_module(path)
        for source in map(import_module, MODULES[self.__name__]):
            offered = getattr(source, "__all__", None) or vars(source)
            if name in offered and _is_shown(source, value := getattr(source, name)):
                setattr(self, name, _adapted(source, value))
                return vars(self)[name]
        if re.fullmatch(UNSUPPORTED, path) and not name.startswith("__"):
            return import_module(path)
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        # `hasattr` then says no, and ``from ... import`` goes on to ask the finder.
        raise UnsupportedError.of(path)

    def __dir__(self) -> list[str]:
        sources = map(import_module, MODULES[self.__name__])
        offered = (name for each in sources for name in getattr(each, "__all__", vars(each)))
        return sorted(name for name in {*offered} if hasattr(self, name))


class _Release(Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: opencute\nVersion: {version()}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class Finder(MetaPathFinder, Loader):
    """It answers for every name under `cutlass`, so that none is looked for on disk."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_ours = fullname.partition(".")[0] == "cutlass"
        return ModuleSpec(fullname, self, is_package=True) if is_ours else None

    def find_distributions(self, context: Any = None) -> list[Distribution]:
        """Answer lookups by name only, as libraries choose APIs by that distribution's version."""
        name = re.sub("[_.]", "-", getattr(context, "name", None) or "").lower()
        return [_Release()] if name == "nvidia-cutlass-dsl" else []

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return (View if spec.name in MODULES else Unsupported)(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        extensions.add_all()


class UserPackageFinder(MetaPathFinder):
    """A program may have a folder called `cute`. Its modules are found where we have none."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname.rpartition(".")[0] != "cute":
            return None
        return PathFinder.find_spec(fullname, [os.path.join(each, "cute") for each in sys.path])
