"""`cutlass.cuda`: the few calls to the driver that programs make without a framework."""

from __future__ import annotations

import ctypes
from importlib import import_module
from typing import Any

from cute.errors import ToolchainError
from cute.runtime import driver, streams

__all__ = ["default_stream", "initialize_cuda_context", "stream_sync"]


def as_stream(address: int) -> Any:
    try:
        return import_module("cuda.bindings.driver").CUstream(address)
    except ImportError:
        raise ToolchainError(
            "CuTe DSL's streams are those of cuda-bindings, which is not installed",
            fix="pip install cuda-bindings.",
        ) from None


def default_stream() -> Any:
    return as_stream(0)


def initialize_cuda_context(device_id: int = 0) -> None:
    """Make a GPU current in this thread."""
    if not driver.is_hidden():
        context = ctypes.c_void_p()
        driver.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device_id)
        driver.call("cuCtxSetCurrent", context)


def stream_sync(stream: Any) -> None:
    address = ctypes.c_void_p(streams.handle_of(stream))
    if not driver.is_hidden():  # On the CPU a launch returns when it has ended.
        with driver.using_device(driver.current_device()):
            driver.call("cuStreamSynchronize", address)
