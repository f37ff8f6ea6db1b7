"""Processes that `multiprocessing` spawns import the script again, and so need the alias first."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import spawn
from typing import Any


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
