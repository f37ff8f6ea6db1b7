"""Giving child processes the alias.

Those that `multiprocessing` spawns install it before they import the script again. Any other
finds a `cutlass` module on its `PYTHONPATH`, which installs it when it is first imported.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import spawn
from pathlib import Path
from typing import Any

_FOLDER = str(Path(__file__).with_name("child_path"))
_ON_CPU = "CUTE_ALIAS_ON_CPU"


@dataclass(frozen=True)
class _CalledWhenUnpickled:
    function: Callable[[], None]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, ()


def start_with(function: Callable[[], None]) -> None:
    """Run `function` in each child, as it unpickles its setup data before importing the script."""
    describe = spawn.get_preparation_data

    def described(name: str) -> dict[str, Any]:
        return describe(name) | {"cute": _CalledWhenUnpickled(function)}

    spawn.get_preparation_data = described


def add_to_path() -> None:
    """Also to `sys.path`, which launchers such as pytest-xdist copy to their workers."""
    folders = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_FOLDER, *folders]))
    if _FOLDER not in sys.path:
        sys.path.insert(1, _FOLDER)


def keep_on_cpu() -> None:
    os.environ[_ON_CPU] = "1"


def is_parent_on_cpu() -> bool:
    return _ON_CPU in os.environ
