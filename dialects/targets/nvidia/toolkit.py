"""Finding NVIDIA's tools. It imports no MLIR, so that `cute doctor` can ask without it."""

from __future__ import annotations

import importlib.util
import os
import shutil
from functools import cache
from pathlib import Path

from cute.errors import ToolchainError


@cache
def find_ptxas() -> str:
    """The ptxas of the `nvidia-cuda-nvcc` wheel, or else that of an installed toolkit."""
    wheels = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", None) or ()
    if in_wheels := sorted(file for each in wheels for file in Path(each).glob("cu??/bin/ptxas")):
        return str(in_wheels[-1])
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if found := shutil.which("ptxas") or shutil.which("ptxas", path=toolkit):
        return found
    raise ToolchainError(
        "ptxas, which turns PTX into a CUBIN, was not found",
        fix="pip install nvidia-cuda-nvcc, or put a CUDA toolkit's bin folder on PATH.",
    )
