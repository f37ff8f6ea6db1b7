"""This machine's processor: its caches, and the instructions that kernels may use."""

from __future__ import annotations

import ctypes
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cute.errors import ArgumentError

SETTING = "CUTE_CPU_CAPABILITY"
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


class Caches(NamedTuple):
    """The bytes in each level of data cache. The defaults stand for an unknown processor."""

    l1: int = 32 << 10
    l2: int = 1 << 20
    l3: int = 32 << 20


@cache
def caches() -> Caches:
    """The sizes that Linux reports. A level that it does not list keeps its default."""
    found = {}
    for folder in _CACHES.glob("index*"):
        with suppress(OSError, ValueError):
            kind, level, size = (
                (folder / x).read_text().strip() for x in ("type", "level", "size")
            )
            if kind != "Instruction" and (kibibytes := int(size.removesuffix("K"))):
                found[f"l{level}"] = kibibytes << 10
    return Caches(**{name: size for name, size in found.items() if name in Caches._fields})


def is_limited_to_avx2() -> bool:
    """Whether the environment switches AVX-512 off, as ``ATEN_CPU_CAPABILITY`` does for PyTorch."""
    if (stated := os.environ.get(SETTING, "")).lower() not in ("", "avx2"):
        raise ArgumentError(f"{SETTING} is {stated!r:.80}", fix="set it to avx2, or unset it.")
    return bool(stated)


@cache
def enable_amx() -> bool:
    """Ask Linux to let this process use AMX's tile registers, and return whether it may."""
    request = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return platform.machine() == "x86_64" and ctypes.CDLL(None).syscall(*request) == 0
