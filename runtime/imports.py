"""Running code once another package has been imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from copy import copy
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _ImportHook:
    """An import finder that delegates to the others, and runs an action after their loader."""

    def __init__(self, package: str, action: Callable[[], None]) -> None:
        self._package, self._action = package, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._package:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (each for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec is None or (loader := spec.loader) is None:
            return spec

        def exec_module(module: ModuleType) -> None:
            module.__loader__ = spec.loader = loader
            loader.exec_module(module)
            sys.meta_path.remove(self)
            self._action()

        spec.loader = copy(loader)  # One loader may serve many modules.
        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def when_imported(package: str, action: Callable[[], None]) -> None:
    """Call `action` now if `package` is imported, or else at the end of its import."""
    if sys.modules.get(package):
        action()
    else:
        sys.meta_path.insert(0, _ImportHook(package, action))
