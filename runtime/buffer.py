"""GPU memory for programs that have no array framework, as the command line has none."""

from __future__ import annotations

import ctypes
from typing import Any

from cute.runtime.driver import call


def allocate(size: int) -> int:
    address = ctypes.c_uint64()
    call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    return address.value


def write(address: int, array: Any) -> None:
    size = ctypes.c_size_t(array.nbytes)
    call("cuMemcpyHtoD_v2", ctypes.c_uint64(address), ctypes.c_void_p(array.ctypes.data), size)


def upload(array: Any) -> int:
    """The address of a copy of a contiguous NumPy array."""
    write(address := allocate(array.nbytes), array)
    return address


def download(address: int, array: Any) -> None:
    size = ctypes.c_size_t(array.nbytes)
    call("cuMemcpyDtoH_v2", ctypes.c_void_p(array.ctypes.data), ctypes.c_uint64(address), size)
