"""The CUDA driver. It is loaded only when a GPU is asked about or used."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

from cute.errors import DriverError

_MULTIPROCESSOR_COUNT, _L2_BYTES, _MAJOR, _MINOR = 16, 38, 75, 76  # CUdevice_attribute
_CAPTURE_MODE_RELAXED = 2

TOO_OLD_FIX = "install a driver for CUDA 12 or later."
_NO_GPU_FIX = (
    "run on a machine with an NVIDIA GPU and its driver, or pass NumPy arrays or CPU tensors to "
    "run the kernels on the CPU. For a CuTe DSL program, use `cute run --cpu script.py`."
)


class Device(NamedTuple):
    """`generation` is the compute capability without its point: 90 for Hopper."""

    name: str
    generation: int
    multiprocessors: int
    l2_bytes: int


@cache
def library() -> Any:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DriverError(
            f"there is no CUDA driver to run kernels: {error}", fix=_NO_GPU_FIX
        ) from None
    if status := driver.cuInit(0):
        raise DriverError(f"the CUDA driver found no GPU (error {status})", fix=_NO_GPU_FIX)
    return driver


@cache
def _without_starting() -> Any:
    """The driver's library, in which CUDA need not have been started; or None."""
    with suppress(OSError):
        return ctypes.CDLL("libcuda.so.1")
    return None


@cache
def version() -> int:
    """The driver's CUDA version, as 12080 for 12.8; or 0 with no driver. It does not start CUDA."""
    found = ctypes.c_int(0)
    if cuda := _without_starting():
        cuda.cuDriverGetVersion(ctypes.byref(found))
    return found.value


def address_of(name: str) -> ctypes.c_void_p:
    if not hasattr(library(), name):
        raise DriverError(f"the CUDA driver is too old to have {name}", fix=TOO_OLD_FIX)
    return ctypes.cast(getattr(library(), name), ctypes.c_void_p)


def call(name: str, *arguments: Any, cuda: Any = None) -> None:
    """`cuda` is what `library` returned earlier."""
    if status := getattr(cuda or library(), name)(*arguments):
        raise DriverError(f"{name} failed (error {status})", fix="check the GPU with nvidia-smi.")


def synchronize() -> None:
    call("cuCtxSynchronize")


@contextmanager
def using_device(index: int, *, keeps_context: bool = False, cuda: Any = None) -> Iterator[None]:
    """Make a GPU current. What was allocated on it is freed at the end, unless others use it.

    With `keeps_context`, its context lasts as long as the process.
    """
    context = ctypes.c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), index, cuda=cuda)
    call("cuCtxPushCurrent_v2", context, cuda=cuda)
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(context), cuda=cuda)
        if not keeps_context:
            call("cuDevicePrimaryCtxRelease_v2", index, cuda=cuda)


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread make calls that would otherwise invalidate a CUDA graph's capture.

    A compile sets off garbage collections, whose finalizers may free graphs, modules and memory.
    This does not start CUDA.
    """
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    exchange: Any = getattr(_without_starting(), "cuThreadExchangeStreamCaptureMode", None)
    is_changed = exchange and exchange(ctypes.byref(mode)) == 0
    try:
        yield
    finally:
        if is_changed:
            exchange(ctypes.byref(mode))


_hidden = False


def hide() -> None:
    """Let the CPU stand for the GPU from now on: raw addresses are then in its memory."""
    global _hidden
    _hidden = True


def is_hidden() -> bool:
    return _hidden


def has_gpu() -> bool:
    if _hidden:
        return False
    try:
        library()
    except DriverError:
        return False
    return True


def devices() -> list[Device]:
    """All the GPUs; none if there is no driver."""
    count = ctypes.c_int(0)
    if has_gpu():
        call("cuDeviceGetCount", ctypes.byref(count))
    return [device(index) for index in range(count.value)]


def current_device() -> int:
    """The device of this thread's context, or else the first."""
    index = ctypes.c_int(0)
    library().cuCtxGetDevice(ctypes.byref(index))
    return index.value


@cache
def device(index: int) -> Device:
    def attribute(code: int) -> int:
        value = ctypes.c_int()
        if status := library().cuDeviceGetAttribute(ctypes.byref(value), code, index):
            raise DriverError(f"there is no GPU {index} (error {status})", fix=_NO_GPU_FIX)
        return value.value

    generation, name = 10 * attribute(_MAJOR) + attribute(_MINOR), ctypes.create_string_buffer(256)
    library().cuDeviceGetName(name, len(name), index)
    sizes = attribute(_MULTIPROCESSOR_COUNT), attribute(_L2_BYTES)
    return Device(name.value.decode(), generation, *sizes)
