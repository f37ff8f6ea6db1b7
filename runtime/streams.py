"""Streams, events and graphs, as needed to time work on a GPU."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p
from typing import Any

import tvm_ffi

from cute.errors import ArgumentError
from cute.runtime import driver, hip
from cute.runtime.driver import call

_NON_BLOCKING = 1  # CUstream_flags
_CAPTURE_RELAXED = 2  # CUstreamCaptureMode


def is_stream(x: object) -> bool:
    return (
        hasattr(x, "__cuda_stream__") or hasattr(x, "cuda_stream") or type(x).__name__ == "CUstream"
    )


def handle_of(stream: Any) -> int:
    """The address of a stream of torch, CuPy or cuda-python."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    if type(stream) is int or type(stream).__name__ == "CUstream":
        return int(stream)
    raise ArgumentError(
        f"{stream!r:.100} is not a stream", fix="pass a CUDA stream, or its address as an int."
    )


def _torch_cuda() -> Any:
    """torch keeps a current stream of its own, on which calls with its tensors launch."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def has_frameworks() -> bool:
    """Whether any framework that keeps a current stream may have set one."""
    return bool(_torch_cuda() or sys.modules.get("cupy"))


def of_frameworks(device: int) -> int:
    """torch's current stream, or CuPy's if that is the default one."""
    cuda, cupy = _torch_cuda(), sys.modules.get("cupy")
    stream = int(cuda.current_stream(device).cuda_stream) if cuda else 0
    return stream or (int(cupy.cuda.get_current_stream(device).ptr) if cupy else 0)


def _ffi_device(index: int) -> Any:
    """TVM-FFI keeps the streams of an AMD GPU apart, although torch calls it "cuda" too."""
    return tvm_ffi.device("rocm" if hip.is_default() else "cuda", index)


def of_tvm_ffi(device: int) -> int:
    return int(tvm_ffi.get_raw_stream(_ffi_device(device)))


def for_tvm_ffi(device: int, stream: int) -> Any:
    """A context in which this is TVM-FFI's current stream."""
    return tvm_ffi.use_raw_stream(_ffi_device(device), stream)


def current(device: int) -> int:
    return of_frameworks(device) or of_tvm_ffi(device)


@contextmanager
def using(device: int, stream: int) -> Iterator[None]:
    """Make launches that name no stream go to this one, whichever framework has the arrays."""
    with ExitStack() as stack:
        if (cuda := _torch_cuda()) and cuda.current_stream(device).cuda_stream != stream:
            wrapped = cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
            stack.enter_context(cuda.stream(wrapped))
        stack.enter_context(for_tvm_ffi(device, stream))
        yield


@contextmanager
def _owned(create: str, destroy: str, *arguments: Any) -> Iterator[c_void_p]:
    made = c_void_p()
    call(create, byref(made), *arguments)
    try:
        yield made
    finally:
        # Ignore errors here, which would mask an earlier one.
        getattr(driver.library(), destroy)(made)


@contextmanager
def temporary() -> Iterator[int]:
    with _owned("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING) as stream:
        yield stream.value or 0


def seconds_taken(stream: int, enqueue: Callable[[], None]) -> float:
    """How long a stream takes over the work that `enqueue` gives it."""
    event, milliseconds = ("cuEventCreate", "cuEventDestroy_v2", 0), c_float()
    with _owned(*event) as start, _owned(*event) as end:
        call("cuEventRecord", start, c_void_p(stream))
        enqueue()
        call("cuEventRecord", end, c_void_p(stream))
        call("cuEventSynchronize", end)
        call("cuEventElapsedTime", byref(milliseconds), start, end)
    return milliseconds.value / 1000


@contextmanager
def captured(stream: int, enqueue: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Record what `enqueue` gives a stream as a graph, and yield the function that launches it."""
    handle, graph, nodes = c_void_p(stream), c_void_p(), c_size_t()
    call("cuStreamBeginCapture_v2", handle, _CAPTURE_RELAXED)
    with ExitStack() as stack:
        stack.callback(lambda: graph and driver.library().cuGraphDestroy(graph))
        try:
            enqueue()
        except BaseException:
            driver.library().cuStreamEndCapture(handle, byref(graph))
            raise
        call("cuStreamEndCapture", handle, byref(graph))
        call("cuGraphGetNodes", graph, None, byref(nodes))
        if not nodes.value:
            raise ArgumentError(
                f"nothing was launched on the stream {stream:#x}, so the graph is empty",
                fix="pass as `stream` the one that the function launches on.",
            )
        making = _owned("cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, c_uint64(0))
        executable = stack.enter_context(making)
        call("cuGraphUpload", executable, handle)
        yield lambda: call("cuGraphLaunch", executable, handle)
