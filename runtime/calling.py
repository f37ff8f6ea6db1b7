"""Handing each framework's arrays to a native function, on the stream that they belong to."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any

import tvm_ffi

from cute.core.numeric import Uint64
from cute.errors import ArgumentError, CuteError
from cute.runtime import dlpack, driver
from cute.runtime.arguments import TensorArgument

REFUSALS = (ArgumentError, BufferError, OverflowError, RuntimeError, TypeError, ValueError)
"""What a native function, or TVM-FFI, raises for arguments that it cannot take."""


def explained(error: Exception) -> CuteError:
    if isinstance(error, CuteError):
        return error
    return ArgumentError(
        f"the arguments cannot be passed: {error}",
        fix="pass dense arrays, and numbers that fit in 64 bits.",
    )


def _stream_of(arrays: dict[str, Any]) -> Any:
    """TVM-FFI finds torch's current stream by itself, but not CuPy's."""
    if "cupy" not in arrays:
        return nullcontext()
    index = arrays["cupy"].device.id
    stream = sys.modules["cupy"].cuda.get_current_stream(index).ptr
    return tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", index), stream)


def call(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    names: Sequence[str],
    written: Callable[[], Container[int]],
) -> Any:
    """`written` gives the positions of the arguments that `function` may write to."""
    crossing, by_framework = list(arguments), {}
    for position, (argument, name) in enumerate(zip(arguments, names, strict=False)):
        is_wrapped = isinstance(argument, TensorArgument) and argument.array is not None
        if dlpack.is_array(array := argument.array if is_wrapped else argument):
            by_framework[framework := dlpack.framework_of(array)] = array
            if dlpack.is_read_only(array) and position in written():
                raise ArgumentError(
                    f"argument `{name}` is a read-only {framework} array, but it is written",
                    fix="pass a writable array; or let out_idx allocate one.",
                )
            if framework == "jax":
                array.block_until_ready()
            crossing[position] = dlpack.crossing(array, f"argument `{name}`")
        elif type(argument) is int or isinstance(argument, Uint64 | Integral):
            is_large = int(argument) >> 63 == 1
            # TVM-FFI's integers are signed, so the upper half of Uint64 crosses as a pointer.
            crossing[position] = ctypes.c_void_p(int(argument)) if is_large else argument
    try:
        with _stream_of(by_framework):
            result = function(*crossing)
    except REFUSALS as error:
        raise explained(error) from None
    # JAX would free or read its arrays with no regard for a stream that is not its own.
    if (
        "jax" in by_framework
        and (place := by_framework["jax"].__dlpack_device__())[0] == dlpack.CUDA
    ):
        with driver.using_device(place[1]):
            driver.synchronize()
    return result
