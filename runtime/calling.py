"""Handing each framework's arrays to a native function, on the stream that they belong to."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any

from cute.core.numeric import Uint64
from cute.errors import ArgumentError, CuteError
from cute.runtime import dlpack, driver, hip, streams
from cute.runtime.arguments import TensorArgument

ARGUMENT_ERRORS = (ArgumentError, BufferError, OverflowError, RuntimeError, TypeError, ValueError)
"""What a native function, or TVM-FFI, raises for arguments that it cannot take."""


def as_cute_error(error: Exception) -> CuteError:
    if isinstance(error, CuteError):
        return error
    return ArgumentError(
        f"the arguments cannot be passed: {error}",
        fix="pass dense arrays, and numbers that fit in 64 bits.",
    )


def _stream_of(arrays: dict[str, Any], needs_stream: bool) -> Any:
    """A context in which TVM-FFI's current stream is that of the arrays' framework.

    By itself, TVM-FFI finds only torch's, and only if it is given one of torch's tensors.
    """
    if "cupy" in arrays:
        index = arrays["cupy"].device.id
        return streams.for_tvm_ffi(index, sys.modules["cupy"].cuda.get_current_stream(index).ptr)
    if "torch" in arrays or not needs_stream or not streams.has_frameworks():
        return nullcontext()
    place = next(iter(arrays.values())).__dlpack_device__() if arrays else None
    if place and place[0] not in (dlpack.CUDA, dlpack.ROCM):
        return nullcontext()  # The function will refuse it.
    index = place[1] if place else (hip if hip.is_default() else driver).current_device()
    stream = streams.of_frameworks(index)
    # A stream that the caller has given to TVM-FFI comes first.
    if stream and not streams.of_tvm_ffi(index):
        return streams.for_tvm_ffi(index, stream)
    return nullcontext()


def call_without_arrays(function: Callable[..., Any], *arguments: Any) -> Any:
    """A quicker `call`, for pointers and numbers that need no converting."""
    with _stream_of({}, needs_stream=True):
        return function(*arguments)


def call(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    names: Sequence[str],
    written: Callable[[], Container[int]],
    *,
    needs_stream: bool,
    bumps_versions: bool = True,
) -> Any:
    """`written` gives the positions of the arguments that `function` may write to.

    `needs_stream` says that it launches on a GPU's current stream. With `bumps_versions`, autograd
    is told of each torch tensor that was written, so that it refuses a value that it saved before.
    """
    converted, by_framework, changed = list(arguments), {}, []
    for position, (argument, name) in enumerate(zip(arguments, names, strict=False)):
        if dlpack.is_scalar_with_dlpack(argument):
            argument = converted[position] = argument.item()
        is_wrapped = isinstance(argument, TensorArgument) and argument.array is not None
        if dlpack.is_array(array := argument.array if is_wrapped else argument):
            by_framework[framework := dlpack.framework_of(array)] = array
            if dlpack.is_read_only(array) and position in written():
                raise ArgumentError(
                    f"argument `{name}` is a read-only {framework} array, but it is written",
                    fix="pass a writable array; or let out_idx allocate one.",
                )
            if framework == "torch" and bumps_versions and position in written():
                changed.append(array)
            if framework == "jax":
                array.block_until_ready()
            converted[position] = dlpack.to_ffi_argument(array, f"argument `{name}`")
        elif type(argument) is int or isinstance(argument, Uint64 | Integral):
            is_large = int(argument) >> 63 == 1
            # TVM-FFI's integers are signed, so the upper half of Uint64 is passed as a pointer.
            converted[position] = ctypes.c_void_p(int(argument)) if is_large else argument
    try:
        with _stream_of(by_framework, needs_stream):
            result = function(*converted)
    except ARGUMENT_ERRORS as error:
        raise as_cute_error(error) from None
    if changed:
        sys.modules["torch"]._C._increment_version(changed)
    # JAX would free or read its arrays with no regard for a stream that is not its own.
    if (
        "jax" in by_framework
        and (place := by_framework["jax"].__dlpack_device__())[0] != dlpack.CPU
    ):
        runtime = hip if place[0] == dlpack.ROCM else driver
        with runtime.using_device(place[1]):
            runtime.synchronize()
    return result
