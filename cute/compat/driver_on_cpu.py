"""Answers the calls with which scripts start `cuda.bindings`, ask about the device and allocate."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from importlib import import_module
from typing import Any

from cute import executor
from cute.isa.cpu import cpu_target
from cute.utils import HardwareInfo


def _attributes() -> dict[str, int]:
    info, target = HardwareInfo(), cpu_target()
    return {
        "COMPUTE_CAPABILITY_MAJOR": target.generation // 10,
        "COMPUTE_CAPABILITY_MINOR": target.generation % 10,
        "COOPERATIVE_LAUNCH": 1,
        "L2_CACHE_SIZE": info.get_l2_cache_size_in_bytes(),
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": target.shared.capacity,
        "MAX_THREADS_PER_BLOCK": target.max_block_threads,
        "MAX_THREADS_PER_MULTIPROCESSOR": target.resident_warps * target.warp_size,
        "MULTIPROCESSOR_COUNT": info.get_device_multiprocessor_count(),
        "WARP_SIZE": target.warp_size,
    }


class _Memory:
    """What `cudaMalloc` has given. Each method returns as cuda-bindings' function does."""

    ALIGNMENT = 256

    def __init__(self, codes: Any) -> None:
        self._codes = codes
        self._blocks: dict[int, tuple[int, Any, Callable[[], None]]] = {}

    def allocate(self, size: int) -> tuple[Any, int | None]:
        try:
            buffer = ctypes.create_string_buffer(size + self.ALIGNMENT)
        except MemoryError:
            return self._codes.cudaErrorMemoryAllocation, None
        start = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % self.ALIGNMENT
        self._blocks[start] = size, buffer, executor.register_memory(start, size)
        return self._codes.cudaSuccess, start

    def fill(self, address: Any, value: int, count: int) -> tuple[Any]:
        blocks = self._blocks.items()
        if not any(0 <= int(address) - start <= size - count for start, (size, *_) in blocks):
            return (self._codes.cudaErrorInvalidValue,)
        ctypes.memset(int(address), value, max(count, 0))
        return (self._codes.cudaSuccess,)

    def free(self, address: Any) -> tuple[Any]:
        if block := self._blocks.pop(int(address), None):
            block[-1]()
        is_valid = block or not int(address)
        return (self._codes.cudaSuccess if is_valid else self._codes.cudaErrorInvalidValue,)


def redirect() -> None:
    """For the rest of the process. Other calls still go to the driver, if there is one."""
    driver, runtime = map(import_module, ("cuda.bindings.driver", "cuda.bindings.runtime"))
    codes = driver.CUresult
    success, runtime_success = codes.CUDA_SUCCESS, runtime.cudaError_t.cudaSuccess

    def get_device(ordinal: int) -> tuple[Any, Any]:
        return (codes.CUDA_ERROR_INVALID_DEVICE, None) if ordinal else (success, driver.CUdevice(0))

    def get_attribute(attrib: Any, dev: Any) -> tuple[Any, int | None]:
        value = _attributes().get(attrib.name.removeprefix("CU_DEVICE_ATTRIBUTE_"))
        return codes.CUDA_ERROR_NOT_SUPPORTED if value is None else success, value

    vars(driver).update(
        cuInit=lambda flags: (success,),
        cuDeviceGetCount=lambda: (success, 1),
        cuDeviceGet=get_device,
        cuCtxGetDevice=lambda: get_device(0),
        cuDeviceGetAttribute=get_attribute,
        cuCtxSynchronize=lambda: (success,),
        cuStreamSynchronize=lambda stream: (success,),
    )
    memory = _Memory(runtime.cudaError_t)
    vars(runtime).update(
        cudaMalloc=memory.allocate,
        cudaMemset=memory.fill,
        cudaFree=memory.free,
        cudaGetDeviceCount=lambda: (runtime_success, 1),
        cudaDeviceSynchronize=lambda: (runtime_success,),
        cudaStreamSynchronize=lambda stream: (runtime_success,),
    )
