"""`cutlass.cuda`: the few calls to the driver that programs make without a framework."""

from __future__ import annotations

import ctypes
from importlib import import_module
from typing import Any

from cute.compat.cuda_errors import checkCudaErrors
from cute.errors import ToolchainError
from cute.runtime import driver, streams

__all__ = [  # noqa: F822
    "cuda",
    "default_stream",
    "get_device_attribute",
    "initialize_cuda_context",
    "stream_sync",
]


def _bindings() -> Any:
    try:
        return import_module("cuda.bindings.driver")
    except ImportError:
        raise ToolchainError(
            "CuTe DSL's streams and devices are those of cuda-bindings, which is not installed",
            fix="pip install cuda-bindings.",
        ) from None


def __getattr__(name: str) -> Any:
    if name != "cuda":
        raise AttributeError(name)
    return _bindings()


def as_stream(address: int) -> Any:
    return _bindings().CUstream(address)


def get_device_attribute(attribute: Any, device_id: int = 0) -> int:
    value: int = checkCudaErrors(_bindings().cuDeviceGetAttribute(attribute, device_id))
    return value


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
