"""The errors of CUDA's driver and runtime, which programs distinguish by their codes."""

from __future__ import annotations

import re
from typing import Any

from cute.errors import DriverError as DSLCudaRuntimeError

__all__ = ["DSLCudaRuntimeError", "checkCudaErrors"]


def checkCudaErrors(result: tuple[Any, ...]) -> Any:
    """What a call of cuda-bindings gives after its status: nothing, one value or several."""
    status, *values = result
    if int(status):
        raise DSLCudaRuntimeError(
            f"a call to CUDA gave {getattr(status, 'name', status)} (error {int(status)})",
            fix="check the call's arguments, and the GPU with nvidia-smi.",
        )
    return tuple(values) if len(values) > 1 else next(iter(values), None)


def error_code(error: DSLCudaRuntimeError) -> int | None:
    """Native code passes only a message, so the code is read from that."""
    found = re.search(r"\(error (\d+)\)", error.message)
    return int(found[1]) if found else None
