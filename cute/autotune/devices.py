"""Raw memory and timing, with one interface for the CPU and a GPU."""

from __future__ import annotations

import ctypes
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np

from cute.errors import ArgumentError
from cute.runtime import buffer, dlpack, driver, gpus, hip, streams

_TIMES_L2 = 6
"""Writing this multiple of L2's size flushes it, and keeps the GPU busy while the host queues the
launch to be timed."""
_IN_ANY_DIRECTION = 4  # hipMemcpyDefault


def name_of(place: tuple[int, int]) -> str:
    return "the CPU" if place[0] == dlpack.CPU else gpus.describe(place).name


class Cpu:
    """What it allocates lives until `stack` closes."""

    min_rounds, warm_up_seconds = 3, 0.0

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._kept = stack, list[Any]()
        stack.callback(self._kept.clear)

    def allocate(self, size: int) -> int:
        self._kept.append(np.empty(size, np.uint8))
        return int(self._kept[-1].ctypes.data)

    def read(self, address: int, size: int) -> Any:
        contents = np.empty(size, np.uint8)
        ctypes.memmove(contents.ctypes.data, address, size)
        return contents

    def write(self, address: int, contents: Any) -> None:
        ctypes.memmove(address, contents.ctypes.data, contents.nbytes)

    def copy(self, address: int, source: int, size: int) -> None:
        ctypes.memmove(address, source, size)

    def wait(self) -> None:
        """The CPU's work is done when a call returns."""

    def seconds(self, run: Callable[[], None]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start


class Gpu(Cpu):
    min_rounds, warm_up_seconds = 5, 0.1

    def __init__(self, stack: ExitStack, index: int, stream: int) -> None:
        super().__init__(stack)
        self._index, self._stream = index, stream
        self._flushed_bytes = _TIMES_L2 * driver.device(index).l2_bytes
        self._flushed = self.allocate(self._flushed_bytes)

    def allocate(self, size: int) -> int:
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():  # Its pool may hold all the free memory.
            self._kept.append(torch.empty(size, dtype=torch.uint8, device=f"cuda:{self._index}"))
            return int(self._kept[-1].data_ptr())
        address = buffer.allocate(size)
        self._stack.callback(driver.library().cuMemFree_v2, c_uint64(address))
        return address

    def read(self, address: int, size: int) -> Any:
        self.wait()
        buffer.download(address, contents := np.empty(size, np.uint8))
        return contents

    def write(self, address: int, contents: Any) -> None:
        self.wait()
        buffer.write(address, contents)
        self.wait()  # The copy may still be under way, on a stream that is not ours.

    def copy(self, address: int, source: int, size: int) -> None:
        given = c_uint64(address), c_uint64(source), c_size_t(size), c_void_p(self._stream)
        driver.call("cuMemcpyDtoDAsync_v2", *given)

    def wait(self) -> None:
        driver.synchronize()

    def seconds(self, run: Callable[[], None]) -> float:
        given = c_uint64(self._flushed), 0, c_size_t(self._flushed_bytes), c_void_p(self._stream)
        driver.call("cuMemsetD8Async", *given)
        return streams.seconds_taken(self._stream, run)


class AmdGpu(Cpu):
    min_rounds, warm_up_seconds = Gpu.min_rounds, Gpu.warm_up_seconds

    def __init__(self, stack: ExitStack, index: int, stream: int) -> None:
        super().__init__(stack)
        self._stream, self._flushed_bytes = stream, _TIMES_L2 * hip.device(index).l2_bytes
        self._flushed = self.allocate(self._flushed_bytes)

    def allocate(self, size: int) -> int:
        hip.call("hipMalloc", byref(address := c_void_p()), c_size_t(size))
        self._stack.callback(hip.library().hipFree, address)
        return address.value or 0

    def read(self, address: int, size: int) -> Any:
        self.copy((contents := np.empty(size, np.uint8)).ctypes.data, address, size)
        self.wait()
        return contents

    def write(self, address: int, contents: Any) -> None:
        self.copy(address, contents.ctypes.data, contents.nbytes)
        self.wait()

    def copy(self, address: int, source: int, size: int) -> None:
        given = c_void_p(address), c_void_p(source), c_size_t(size)
        hip.call("hipMemcpyAsync", *given, _IN_ANY_DIRECTION, c_void_p(self._stream))

    def wait(self) -> None:
        hip.synchronize()

    def seconds(self, run: Callable[[], None]) -> float:
        given = c_void_p(self._flushed), 0, c_size_t(self._flushed_bytes), c_void_p(self._stream)
        hip.call("hipMemsetAsync", *given)
        return hip.seconds_taken(self._stream, run)


def _stream_for(index: int, arguments: Sequence[Any]) -> int:
    named = {streams.handle_of(each) for each in arguments if streams.is_stream(each)}
    if len(named) > 1:
        raise ArgumentError(
            f"the arguments name {len(named)} streams, but only the work on one can be timed",
            fix="pass one stream for all of them while tuning.",
        )
    return named.pop() if named else streams.current(index)


@contextmanager
def opened(place: tuple[int, int], arguments: Sequence[Any]) -> Iterator[Cpu]:
    with ExitStack() as stack:
        if place[0] == dlpack.CPU:
            yield Cpu(stack)
            return
        is_amd = place[0] == dlpack.ROCM
        runtime, query = (
            (hip, "hipStreamIsCapturing") if is_amd else (driver, "cuStreamIsCapturing")
        )
        stack.enter_context(runtime.using_device(index := place[1]))
        stream, is_capturing = _stream_for(index, arguments), c_int()
        runtime.call(query, c_void_p(stream), byref(is_capturing))
        if is_capturing.value:
            raise ArgumentError(
                "a function cannot be tuned while a CUDA graph is captured",
                fix="call it once with arrays like these before the capture.",
            )
        stack.enter_context(streams.using(index, stream))
        gpu = (AmdGpu if is_amd else Gpu)(stack, index, stream)
        gpu.wait()  # The arguments may have been filled on another stream.
        yield gpu
