"""Top-level names of `cutlass` that are not part of the language: versions and type lookup."""

from __future__ import annotations

import re
import subprocess
from typing import Any, NamedTuple

from cute.core.numeric import DTYPES, DType
from cute.dialects.targets.nvidia.toolkit import find_ptxas
from cute.errors import ArgumentError
from cute.runtime import versions

__all__ = ["CUDA_VERSION", "__version__", "dtype", "dynamic_expr"]  # noqa: F822

_RELEASE = "4.9.0"
"""The release of CuTe DSL whose documentation this follows. Programs choose APIs by it."""


def version() -> str:
    """Libraries key their caches of compiled code by it, so it changes with our source."""
    return f"{_RELEASE}+opencute.{versions.of_source():.12}"


class Version(NamedTuple):
    major: int
    minor: int


class UnknownTypeError(ArgumentError, ValueError):
    """Also a `ValueError`, which argparse reports as a bad flag."""


def dtype(name: str) -> DType:
    named = {str(each): each for each in DTYPES.values()}
    if name not in named:
        raise UnknownTypeError(f"there is no type {name!r}", fix=f"use one of {', '.join(named)}.")
    return named[name]


def dynamic_expr(expr: Any) -> Any:
    """Return `expr`: run-time conditions are detected automatically."""
    return expr


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return version()
    if name != "CUDA_VERSION":
        raise AttributeError(name)
    output = subprocess.run([find_ptxas(), "--version"], capture_output=True, text=True, check=True)
    return Version(*map(int, re.findall(r"release (\d+)\.(\d+)", output.stdout)[0]))
