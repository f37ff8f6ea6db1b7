"""Finding NVIDIA's tools. It imports no MLIR, so that `cute doctor` can ask without it."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from cute.errors import ToolchainError
from cute.runtime import driver

_WHEELS = {
    12: ("nvidia-cuda-nvcc-cu12", "cuda_nvcc/bin/ptxas"),
    13: ("nvidia-cuda-nvcc", "cu13/bin/ptxas"),
}
"""For each major version of CUDA: the wheel that has its ptxas, and the path under `nvidia`."""


def find_ptxas() -> str:
    """The ptxas for the major version of CUDA in CUTE_CUDA_VERSION, or else for this driver.

    A CUBIN loads on drivers of its ptxas's major version, and on later ones.
    """
    stated = os.environ.get("CUTE_CUDA_VERSION")
    if stated and stated not in map(str, _WHEELS):
        raise ToolchainError(f"CUTE_CUDA_VERSION is {stated!r:.80}", fix="set it to 12 or 13.")
    return _ptxas_for(int(stated or 0) or (12 if 0 < driver.version() < 13_000 else 13))


@cache
def _ptxas_for(major: int) -> str:
    """That of the wheel, or else of an installed toolkit that is no newer."""
    wheel, path = _WHEELS[major]
    folders = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", None) or ()
    if in_wheels := [file for each in folders if (file := Path(each, path)).is_file()]:
        return str(in_wheels[0])
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    for found in (shutil.which("ptxas"), shutil.which("ptxas", path=toolkit)):
        if found and major_version_of(found) <= major:
            return found
    raise ToolchainError(
        f"ptxas for CUDA {major}, which turns PTX into a CUBIN, was not found",
        fix=f"pip install {wheel}, or put the bin folder of a CUDA {major} toolkit on PATH.",
    )


@cache
def major_version_of(ptxas: str) -> int:
    for major, (_, path) in _WHEELS.items():
        if ptxas.endswith(f"/nvidia/{path}"):  # Starting it would take 4 ms.
            return major
    said = subprocess.run([ptxas, "--version"], capture_output=True, text=True, check=False)
    if not (release := re.search(r"release (\d+)\.", said.stdout)):
        raise ToolchainError(
            f"{ptxas} does not state its version\n{said.stderr:.2000}", fix="install it again."
        )
    return int(release[1])
