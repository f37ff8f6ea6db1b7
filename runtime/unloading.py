"""Unloading a CUBIN once nothing can use it: no function, no queued launch and no CUDA graph.

A host function keeps a `Usage` in its own memory. When the function is freed, its CUBIN is retired.
Unloading must wait for the GPU, which would break a stream capture, so a finalizer cannot do it.
It is left to `unload_retired`, which is called at points where the caller's streams are known.
"""

from __future__ import annotations

import ctypes
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from ctypes import byref, c_int, c_uint8, c_uint64, c_void_p
from typing import Any, NamedTuple

from cute.runtime import driver
from cute.runtime.objects import LinkedObject

USAGE = "__cute_usage"
"""The function in a host object that returns the address of its `Usage`."""
MAX_DEVICES = 64
_Semaphore = c_uint64 * 8  # At least a sem_t. Zeroed, it has the value 0.


class Usage(ctypes.Structure):
    """The loaded CUBIN's handle, and a flag for each GPU that it was launched on.

    Two semaphores serve as atomic counters: of the launches that graphs have captured, and of those
    whose graphs have since been destroyed. The driver calls `sem_post` for the second.
    """

    _fields_ = (
        ("library", c_void_p),
        ("devices", c_uint8 * MAX_DEVICES),
        ("captured", _Semaphore),
        ("destroyed", _Semaphore),
    )


class _Retired(NamedTuple):
    """`code` owns the memory of `usage`, and the CUBIN's image."""

    cuda: Any
    usage: Usage
    code: LinkedObject


retired: deque[_Retired] = deque()


class Owner:
    """What a host function keeps alive. Freeing it retires the function's CUBIN."""

    def __init__(self, code: LinkedObject) -> None:
        usage = Usage.from_address(ctypes.CFUNCTYPE(c_uint64)(code.address_of(USAGE).value or 0)())
        weakref.finalize(self, _retire, _Retired(driver.library(), usage, code)).atexit = False


def _retire(entry: _Retired) -> None:
    if entry.usage.library:
        retired.append(entry)


def _count(semaphore: Any) -> int:
    ctypes.pythonapi.sem_getvalue(semaphore, byref(value := c_int()))
    return value.value


def _is_capturing(cuda: Any, stream: int) -> bool:
    """For the default stream, the query fails while any blocking stream is being captured."""
    return bool(
        cuda.cuStreamIsCapturing(c_void_p(stream), byref(status := c_int())) or status.value
    )


def _unload(entry: _Retired, streams: list[int]) -> bool:
    cuda, usage, _ = entry
    if _count(usage.destroyed) != _count(usage.captured):
        return False
    for index in (index for index, is_used in enumerate(usage.devices) if is_used):
        with driver.using_device(index, cuda=cuda):
            if any(_is_capturing(cuda, each) for each in (*streams, 0)) or cuda.cuCtxSynchronize():
                return False
    cuda.cuLibraryUnload(c_void_p(usage.library))
    return True


def unload_retired(streams: Iterable[int]) -> None:
    """Unload the retired CUBINs that no graph holds, unless one of `streams` is being captured."""
    in_use = list(streams)
    with suppress(IndexError):  # Another thread has taken the rest.
        for _ in range(len(retired)):
            if not _unload(entry := retired.popleft(), in_use):
                retired.append(entry)
