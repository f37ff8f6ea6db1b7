"""HIP, the runtime of AMD's GPUs. It is loaded only when such a GPU is asked about or used."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from cute.errors import DriverError
from cute.isa.target import TARGETS
from cute.runtime import driver

_L2_BYTES, MAJOR, MINOR, _MULTIPROCESSOR_COUNT = 19, 23, 61, 63  # hipDeviceAttribute_t
LIBRARY_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")
_ARCHITECTURES = {90: "gfx90a", 94: "gfx942", 95: "gfx950"}
"""By the compute capability that HIP reports, which leaves out the last digit of the name."""
_NO_GPU_FIX = (
    "run on a machine with an AMD GPU and ROCm, or pass NumPy arrays or CPU tensors to run the "
    "kernels on the CPU."
)


def rocm_folder() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


def is_torchs() -> bool:
    """Whether torch has been imported and is built for ROCm. It still calls the device "cuda"."""
    version = getattr(sys.modules.get("torch"), "version", None)
    return bool(getattr(version, "hip", None))


@cache
def _has_only_amd_driver() -> bool:
    return os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl")


def is_default() -> bool:
    """Whether a raw address or a fake tensor stands for an AMD GPU's memory. This loads nothing."""
    return (is_torchs() or _has_only_amd_driver()) and not driver.is_hidden()


@cache
def library() -> Any:
    """A copy that is loaded already comes first: torch brings its own, and streams belong to it."""
    mapped = Path("/proc/self/maps").read_text(errors="surrogateescape")
    loaded = re.findall(r" (/.*/libamdhip64\.so[^/\s]*)$", mapped, re.MULTILINE)[:1]
    for name in (
        *loaded,
        *LIBRARY_NAMES,
        *(str(rocm_folder() / "lib" / each) for each in LIBRARY_NAMES),
    ):
        with suppress(OSError):
            return ctypes.CDLL(name)
    raise DriverError(f"there is no {LIBRARY_NAMES[0]} to run kernels", fix=_NO_GPU_FIX)


def address_of(name: str) -> ctypes.c_void_p:
    if not hasattr(library(), name):
        raise DriverError(f"HIP is too old to have {name}", fix="install ROCm 6 or later.")
    return ctypes.cast(getattr(library(), name), ctypes.c_void_p)


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        library().hipGetLastError()  # Else torch would report it for its own next launch.
        raise DriverError(f"{name} failed (error {status})", fix=_NO_GPU_FIX)


def _number(name: str, *arguments: Any) -> int:
    found = ctypes.c_int()
    call(name, ctypes.byref(found), *arguments)
    return found.value


def current_device() -> int:
    return _number("hipGetDevice")


def synchronize() -> None:
    call("hipDeviceSynchronize")


@contextmanager
def using_device(index: int) -> Iterator[None]:
    earlier = current_device()
    call("hipSetDevice", index)
    try:
        yield
    finally:
        call("hipSetDevice", earlier)


def seconds_taken(stream: int, enqueue: Callable[[], None]) -> float:
    """How long a stream takes over the work that `enqueue` gives it."""
    handle, milliseconds = ctypes.c_void_p(stream), ctypes.c_float()
    start, end = ctypes.c_void_p(), ctypes.c_void_p()
    with ExitStack() as stack:
        for event in (start, end):
            call("hipEventCreate", ctypes.byref(event))
            stack.callback(library().hipEventDestroy, event)
        call("hipEventRecord", start, handle)
        enqueue()
        call("hipEventRecord", end, handle)
        call("hipEventSynchronize", end)
        call("hipEventElapsedTime", ctypes.byref(milliseconds), start, end)
    return milliseconds.value / 1000


def devices() -> list[driver.Device]:
    """All the GPUs; none if HIP is missing or finds none."""
    try:
        count = _number("hipGetDeviceCount")
    except DriverError:
        count = 0
    return [device(index) for index in range(count)]


@cache
def device(index: int) -> driver.Device:
    def attribute(code: int) -> int:
        return _number("hipDeviceGetAttribute", code, index)

    generation, name = 10 * attribute(MAJOR) + attribute(MINOR), ctypes.create_string_buffer(256)
    call("hipDeviceGetName", name, len(name), index)
    sizes = attribute(_MULTIPROCESSOR_COUNT), attribute(_L2_BYTES)
    return driver.Device(name.value.decode(errors="replace"), generation, *sizes)


def arch_of(generation: int) -> str:
    """The name for a `Device.generation`, such as "gfx942". It may not be a supported target."""
    return _ARCHITECTURES.get(generation, f"gfx{generation}x")


def has_gpu() -> bool:
    """Whether calls that have no arrays to go by should run on an AMD GPU."""
    with suppress(DriverError):
        return is_default() and arch_of(device(current_device()).generation) in TARGETS
    return False
