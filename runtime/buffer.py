"""GPU memory for programs that have no array framework, as the command line has none."""

from __future__ import annotations

import ctypes
from typing import Any

from cute.runtime.driver import call


def upload(array: Any) -> int:
    """The address of a copy of a contiguous NumPy array."""
    address, size = ctypes.c_uint64(), ctypes.c_size_t(array.nbytes)
    call("cuMemAlloc_v2", ctypes.byref(address), size)
    call("cuMemcpyHtoD_v2", address, ctypes.c_void_p(array.ctypes.data), size)
    return address.value


def download(address: int, array: Any) -> None:
    size = ctypes.c_size_t(array.nbytes)
    call("cuMemcpyDtoH_v2", ctypes.c_void_p(array.ctypes.data), ctypes.c_uint64(address), size)


def synchronize() -> None:
    call("cuCtxSynchronize")
