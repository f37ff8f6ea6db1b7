"""`cutlass.base_dsl`: asking what a program is compiled for."""

from __future__ import annotations

import os
from enum import Enum
from functools import total_ordering

from cute.compat import toplevel
from cute.dialects.ir.builder import current, is_building, note_machine_query
from cute.errors import ArgumentError
from cute.runtime import driver
from cute.utils import HardwareInfo

__all__ = ["Arch", "BaseDSL", "CuTeDSL", "target_version"]


@total_ordering
class _Target(Enum):
    """Its value is (major, minor, suffix), and targets are ordered by that."""

    def __init__(self, major: int, minor: int, suffix: str) -> None:
        self.major, self.minor, self.suffix = major, minor, suffix

    def __lt__(self, other: _Target) -> bool:
        return (self.major, self.minor, self.suffix) < (other.major, other.minor, other.suffix)

    def is_family_of(self, other: _Target) -> bool:
        """Whether this has the family-specific instructions of `other`."""
        return bool(self.suffix) and self.major == other.major and self.minor >= other.minor

    @classmethod
    def from_string(cls, name: str) -> _Target:
        if name not in cls.__members__:
            raise ArgumentError(f"there is no target {name!r}", fix='pass one such as "sm_90a".')
        return cls[name]


_SUFFIXES = {
    **dict.fromkeys((80, 86, 87, 89), ("",)),
    90: ("", "a"),
    **dict.fromkeys((100, 101, 103, 110, 120, 121), ("", "a", "f")),
}
Arch = _Target(  # type: ignore[call-arg]
    "Arch",  # type: ignore[arg-type]
    {f"sm_{n}{end}": (*divmod(n, 10), end) for n, ends in _SUFFIXES.items() for end in ends},  # type: ignore[arg-type]
    module=__name__,
)


class _Environment:
    """Workers that compile without seeing the GPU set `arch`, or its variable."""

    _arch: str | None = None

    @property
    def arch(self) -> str | None:
        note_machine_query()
        return self._arch or os.environ.get("CUTE_DSL_ARCH") or None

    @arch.setter
    def arch(self, name: str | None) -> None:
        self._arch = name


def chosen_arch() -> str | None:
    """The target that the program has set. With `--cpu`, the executor's is kept."""
    return None if driver.is_hidden() else BaseDSL.envar.arch


class BaseDSL:
    """Stands for CuTe DSL's compiler object, of which programs only ask and set the target."""

    envar = _Environment()

    @classmethod
    def _get_dsl(cls) -> BaseDSL:
        return cls()

    def get_arch_enum(self) -> _Target:
        return Arch.from_string(
            current().target.name if is_building() else chosen_arch() or HardwareInfo().get_arch()
        )


CuTeDSL = BaseDSL


def target_version(
    *,
    exact_version: str | None = None,
    min_version: str | None = None,
    max_version: str | None = None,
) -> bool:
    """Whether the CUDA release of ptxas is within those, such as "12.9"."""
    note_machine_query()
    found = tuple(toplevel.CUDA_VERSION)
    low, high = (
        tuple(map(int, f"{each}.0".split(".")[:2])) if each else found
        for each in (exact_version or min_version, exact_version or max_version)
    )
    return low <= found <= high
