"""Finding the tools that compiling for AMD GPUs needs."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cute.errors import SourceLine, ToolchainError
from cute.runtime.hip import rocm_folder

_OLDEST_LLD, _NEWEST_LLD = 15, 30
"""Older ones refuse code object version 5."""


def package(name: str) -> Any:
    """Import a module of the extra `amd`."""
    try:
        return import_module(name)
    except ImportError as error:
        raise ToolchainError(
            f"compiling for an AMD GPU needs {name.partition('.')[0]}: {error}",
            fix="run `pip install 'opencute[amd]'`.",
        ) from None


def run_linker(*command: str, folder: str | None = None) -> subprocess.CompletedProcess[str]:
    """LD_LIBRARY_PATH is left out: it may lead to ROCm's libLLVM, which breaks another's lld."""
    variables = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    return subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, check=False
    )


@cache
def _lld_version(path: str) -> int:
    found = re.search(r"LLD (\d+)", run_linker(path, "--version").stdout)
    return int(found[1]) if found else 0


def find_linker() -> str:
    """ROCm's `ld.lld`, or else one on the PATH. Debian's names end in their versions."""
    numbered = (f"ld.lld-{version}" for version in range(_NEWEST_LLD, _OLDEST_LLD - 1, -1))
    for name in (str(rocm_folder() / "llvm/bin/ld.lld"), "ld.lld", *numbered):
        if (path := shutil.which(name)) and _lld_version(path) >= _OLDEST_LLD:
            return path
    raise ToolchainError(
        f"linking a code object for an AMD GPU needs ld.lld {_OLDEST_LLD} or later",
        fix="install ROCm and set ROCM_PATH, or put LLVM's lld on the PATH.",
    )


def device_libraries() -> Path | None:
    """The folder that has `ocml.bc` and `ockl.bc`."""
    chosen, triton = os.environ.get("HIP_DEVICE_LIB_PATH"), find_spec("triton")
    prefixes = (rocm_folder(), Path(sys.prefix, "lib"), *Path("/usr/lib").glob("*-linux-gnu"))
    folders = [Path(chosen)] if chosen else [each / "amdgcn/bitcode" for each in prefixes]
    if triton and triton.origin and not chosen:  # PyTorch for ROCm depends on it.
        folders.append(Path(triton.origin).parent / "backends/amd/lib")
    return next((each for each in folders if (each / "ocml.bc").is_file()), None)


def find_device_library(symbol: str, where: SourceLine | None) -> Path:
    """The bitcode that defines `symbol`, such as "__ocml_sin_f32"."""
    name = f"{symbol.split('_')[2]}.bc"
    if (folder := device_libraries()) and (folder / name).is_file():
        return folder / name
    raise ToolchainError(
        f"this calls {symbol}, but ROCm's device library {name} was not found",
        fix="install rocm-device-libs, or set HIP_DEVICE_LIB_PATH to the folder that has it.",
        where=where,
    )
