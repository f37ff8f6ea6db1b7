"""Getting the executor's machine code into this process, or into an export."""

from __future__ import annotations

import ctypes
import platform
import sys
from collections.abc import Callable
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


def _compile(finish: Callable[[], bytes], *, pool_only: bool) -> bytes:
    from cute.executor import language

    for name in ["pool"] if pool_only else _ROOTS:
        import_module(f"cute.executor.{name}")
    return language.compile_all(finish, abi.POOL if pool_only else ())


def build(*, pool_only: bool = False) -> bytes:
    entry, level = abi.POOL[0], _POOL_OPT_LEVEL if pool_only else _OPT_LEVEL
    return _compile(lambda: machine.object_code(entry, level), pool_only=pool_only)


def portable_bitcode(*, pool_only: bool) -> bytes:
    """The executor for any processor of this machine's family."""
    _check_platform()

    def finish() -> bytes:
        return portable.optimised(machine.llvm_text(), _OPT_LEVEL)

    key = [versions.of_compiler(), platform.machine(), pool_only]
    return cached("bitcode", key, lambda: _compile(finish, pool_only=pool_only))


def _check_platform() -> None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise ToolchainError(
            f"kernels cannot run on the CPU under {sys.platform} on {platform.machine()}",
            fix="use Linux on x86-64 or aarch64.",
        )


@cache
def _linked(pool_only: bool) -> objects.LinkedObject:
    """Pure tile kernels need only the pool, which is far quicker to build."""
    _check_platform()
    key = [versions.of_compiler(), objects.processor(), pool_only]
    linked = objects.LinkedObject(cached("executor", key, lambda: build(pool_only=pool_only)), {})
    if not pool_only:
        _call(linked.address_of(f"{abi.PREFIX}set_external_pages"), FIRST_PAGE)
    return linked


def _call(function: ctypes.c_void_p, word: int) -> None:
    assert function.value
    ctypes.CFUNCTYPE(None, ctypes.c_int64)(function.value)(word)


_first: dict[bool, objects.LinkedObject] = {}


def address_of(symbol: str) -> ctypes.c_void_p:
    # Threads that race here may link it twice, but all use the first.
    pool_only = symbol in abi.POOL
    return _first.setdefault(pool_only, _linked(pool_only)).address_of(symbol)


def change_checking(step: int) -> None:
    """Add to the number of open `checked` contexts. While there is one, launches are checked."""
    _call(address_of(f"{abi.PREFIX}change_checking"), step)
