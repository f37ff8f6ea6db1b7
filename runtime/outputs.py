"""Allocating a function's results, in the framework of its inputs and with extents from theirs."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi

from cute.core.numeric import DTYPES, DType
from cute.errors import ArgumentError
from cute.runtime import dlpack
from cute.runtime.arguments import TensorArgument

_GPU_ALIGNMENT, TORCH_CPU_ALIGNMENT = 256, 64

_OPERATIONS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")}
_OPERATIONS["max"] = max


class Output(NamedTuple):
    """A result to allocate as the native argument at `position`. Every field is JSON-serializable.

    An extent is a number; ``[position, mode, factor]`` for an input's extent times `factor`; or
    ``[operation, extent, extent]``, with "max" or the name of a function in Python's `operator`.
    `steps` has ``[mode, stride, multiple]`` from the fastest mode on. A stride of None is the span
    of the earlier modes, rounded up to `multiple`. A workspace is a vector of bytes, of
    at least its stated extent, and is not returned.
    """

    position: int
    element: str
    shape: Sequence[Any]
    steps: Sequence[Any]
    alignment: int
    is_workspace: bool = False


def with_largest_workspace(alternatives: Sequence[Sequence[Any]]) -> list[Any]:
    """The first of these "outputs" of a manifest, with a workspace that is enough for them all."""
    sizes = [x["shape"][0] for each in alternatives for x in each if x.get("is_workspace")]
    shape = [reduce(lambda a, b: a if a == b else ["max", a, b], sizes)] if sizes else None
    return [x | {"shape": shape} if x.get("is_workspace") else x for x in alternatives[0]]


def unwrapped(argument: Any) -> Any:
    return argument.array if isinstance(argument, TensorArgument) else argument


def _extent(wanted: Any, arguments: Sequence[Any], names: Sequence[str]) -> Any:
    if isinstance(wanted, int):
        return wanted
    if isinstance(wanted[0], str):
        return _OPERATIONS[wanted[0]](*(_extent(each, arguments, names) for each in wanted[1:]))
    position, mode, factor = wanted
    shape = getattr(unwrapped(arguments[position]), "shape", ())
    if len(shape) <= mode:
        raise ArgumentError(
            f"argument `{names[position]}` has no mode {mode}, whose extent a result takes",
            fix="pass an array like the one that it was compiled with.",
        )
    return shape[mode] * factor


def shape_of(output: Output, arguments: Sequence[Any], names: Sequence[str]) -> list[Any]:
    shape = [_extent(each, arguments, names) for each in output.shape]
    if any(type(extent) is int and extent < 0 for extent in shape):
        raise ArgumentError(
            f"the result `{names[output.position]}` would have the shape {tuple(shape)}",
            fix="pass inputs that are large enough for the expressions of its extents.",
        )
    return shape


def strides_of(output: Output, shape: Sequence[Any]) -> tuple[list[Any], Any]:
    """The strides, and how many elements they span."""
    strides, span = [0] * len(shape), 1
    for mode, stride, multiple in output.steps:
        strides[mode] = (span + multiple - 1) // multiple * multiple if stride is None else stride
        span = (
            span + strides[mode] * (shape[mode] - 1)
            if stride is not None
            else strides[mode] * shape[mode]
        )
    return strides, span


def empty(
    like: Any,
    dtype: DType,
    shape: Sequence[Any],
    strides: Sequence[Any],
    span: Any,
    alignment: int = 1,
) -> Any:
    """A new array of `like`'s framework and device."""
    framework, name, size = dlpack.framework_of(like), dlpack.NAMES[dtype], dtype.memory_bits // 8
    if framework == "torch":
        kind = getattr(sys.modules["torch"], name)
        if alignment <= (_GPU_ALIGNMENT if like.is_cuda else TORCH_CPU_ALIGNMENT):
            return like.new_empty_strided(shape, strides, dtype=kind)
        buffer = like.new_empty(max(span, 0) + alignment, dtype=kind)
        skipped = -buffer.data_ptr() % alignment if type(buffer).__module__ == "torch" else 0
        return buffer.as_strided(shape, strides, skipped // size)
    if framework == "numpy":
        kind = dlpack.numpy_dtype(dtype)
        buffer = np.empty(max(span, 0) * size + alignment, np.uint8)
        skipped = -buffer.ctypes.data % alignment
        return np.ndarray(shape, kind, buffer, skipped, [stride * size for stride in strides])
    if framework == "cupy":
        cupy = sys.modules["cupy"]
        with like.device:
            memory = cupy.cuda.alloc(max(span, 0) * size)
        return cupy.ndarray(shape, dlpack.numpy_dtype(dtype), memory, [x * size for x in strides])
    if framework == "jax" and (0 in shape or list(strides) == sorted(strides, reverse=True)):
        return sys.modules["jax.numpy"].empty(shape, name, device=like.device)
    if hasattr(like, "__cute_empty__"):  # A placeholder, while a library function is compiled.
        return like.__cute_empty__(dtype, shape, strides)
    raise ArgumentError(
        f"cannot allocate a result with the strides {tuple(strides)} like a {type(like).__name__}",
        fix="for JAX, give the result a row-major stride_order; else pass it as an argument.",
    )


def writable(new: Any) -> Any:
    """A writable view of a new array.

    JAX arrays are immutable, but nothing else has seen this one yet.
    """
    return tvm_ffi.from_dlpack(new.block_until_ready()) if dlpack.is_read_only(new) else new


def allocate(outputs: Sequence[Output], arguments: list[Any], names: Sequence[str]) -> Any:
    """Fill in `arguments`. Returns the one new result, a tuple of several, or None."""
    like = next(filter(dlpack.is_array, map(unwrapped, arguments)), None)
    made = []
    for output in outputs:
        shape, dtype = shape_of(output, arguments, names), DTYPES[output.element]
        new = empty(like, dtype, shape, *strides_of(output, shape), output.alignment)
        arguments[output.position] = writable(new)
        if not output.is_workspace:
            made.append(new)
    return made[0] if len(made) == 1 else tuple(made) or None
