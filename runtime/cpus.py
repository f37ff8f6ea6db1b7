"""This machine's processor: its caches, and the instructions that kernels may use."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cute.errors import ArgumentError

SETTING = "CUTE_CPU_CAPABILITY"
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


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
