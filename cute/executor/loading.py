"""Getting the executor's machine code into this process, or into an export."""

from __future__ import annotations

import ctypes
import platform
import sys
from collections.abc import Callable
from enum import StrEnum, auto
from functools import cache
from importlib import import_module

from cute.dialects.targets import machine, portable
from cute.dialects.targets.cpu import abi
from cute.errors import ToolchainError
from cute.executor.external_memory import FIRST_PAGE
from cute.runtime import objects, versions
from cute.runtime.cache import cached

_OPT_LEVEL, _POOL_OPT_LEVEL = 2, 1
_ROOTS = (
    "launch",
    "atomics",
    "buffers",
    "cp_async",
    "hints",
    "matrices",
    "mfma",
    "mma",
    "numbers",
    "polling",
    "pool",
    "registers",
    "tensor_maps",
    "wgmma",
)
_BLACKWELL_PACKAGE = "cute.executor.blackwell"
_BLACKWELL_ROOTS = ("allocation", "launch_control", "mma", "mma_sync", "moves")


class Part(StrEnum):
    """Each part is built on its own, with copies of the functions that it calls."""

    POOL = auto()
    """All that pure tile kernels need. It is far quicker to build than the scheduler."""
    SCHEDULER = auto()
    """The scheduler, the checker, and all models but Blackwell's."""
    BLACKWELL = auto()


def _roots(part: Part) -> list[str]:
    from cute.executor.language import defined_functions

    blackwell = [f"blackwell.{name}" for name in _BLACKWELL_ROOTS]
    for name in {Part.POOL: ["pool"], Part.SCHEDULER: _ROOTS, Part.BLACKWELL: blackwell}[part]:
        import_module(f"cute.executor.{name}")
    if part is Part.POOL:
        return list(abi.POOL)
    return [
        symbol
        for symbol, home in defined_functions().items()
        if home.startswith(_BLACKWELL_PACKAGE) == (part is Part.BLACKWELL)
    ]


def _compile(finish: Callable[[], bytes], roots: list[str]) -> bytes:
    from cute.executor.language import compile_all

    return compile_all(finish, roots)


def build(part: Part = Part.SCHEDULER) -> bytes:
    roots, level = _roots(part), _POOL_OPT_LEVEL if part is Part.POOL else _OPT_LEVEL
    return _compile(lambda: machine.object_code(roots[-1], level), roots)


def portable_bitcode(callers: list[bytes], *, pool_only: bool) -> bytes:
    """The executor for the bitcode `callers`, on any processor of this machine's family."""
    _check_platform()
    parts = [Part.POOL if pool_only else Part.SCHEDULER]
    if any(name.encode() in each for name in abi.BLACKWELL for each in callers):
        parts.append(Part.BLACKWELL)

    def make() -> bytes:
        roots = [symbol for part in parts for symbol in _roots(part)]
        return _compile(lambda: portable.optimised(machine.llvm_text(), _OPT_LEVEL), roots)

    return cached("bitcode", [versions.of_compiler(), platform.machine(), *map(str, parts)], make)


def _check_platform() -> None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise ToolchainError(
            f"kernels cannot run on the CPU under {sys.platform} on {platform.machine()}",
            fix="use Linux on x86-64 or aarch64.",
        )


@cache
def _linked(part: Part) -> objects.LinkedObject:
    _check_platform()
    key = [versions.of_compiler(), objects.processor(), str(part)]
    linked = objects.LinkedObject(cached("executor", key, lambda: build(part)), {})
    if part is Part.SCHEDULER:
        _call(linked.address_of(f"{abi.PREFIX}set_external_pages"), FIRST_PAGE)
    return linked


def _call(function: ctypes.c_void_p, word: int) -> None:
    assert function.value
    ctypes.CFUNCTYPE(None, ctypes.c_int64)(function.value)(word)


_first: dict[Part, objects.LinkedObject] = {}


def address_of(symbol: str) -> ctypes.c_void_p:
    # Threads that race here may link it twice, but all use the first.
    part = Part.BLACKWELL if symbol.startswith(abi.BLACKWELL) else Part.SCHEDULER
    part = Part.POOL if symbol in abi.POOL else part
    return _first.setdefault(part, _linked(part)).address_of(symbol)


def change_checking(step: int) -> None:
    """Add to the number of open `checked` contexts. While there is one, launches are checked."""
    _call(address_of(f"{abi.PREFIX}change_checking"), step)
