"""Allocating a function's results, in the framework of its inputs and with extents from theirs."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi

from cute.core.numeric import DTYPES, DType
from cute.errors import ArgumentError
from cute.runtime import dlpack
from cute.runtime.arguments import TensorArgument

_GPU_ALIGNMENT, _TORCH_CPU_ALIGNMENT = 256, 64


class Output(NamedTuple):
    """A result to allocate as the native argument at `position`. Every field is JSON-serializable.

    An extent is a number, or ``[position, mode, factor]`` for an input's extent times `factor`.
    `steps` has ``[mode, stride, multiple]`` from the fastest mode on. A stride of None is the span
    of the earlier modes, rounded up to `multiple`.
    """

    position: int
    element: str
    shape: Sequence[Any]
    steps: Sequence[Any]
    alignment: int


def _unwrapped(argument: Any) -> Any:
    return argument.array if isinstance(argument, TensorArgument) else argument


def _extent(wanted: Any, arguments: Sequence[Any], names: Sequence[str]) -> Any:
    if isinstance(wanted, int):
        return wanted
    position, mode, factor = wanted
    shape = getattr(_unwrapped(arguments[position]), "shape", ())
    if len(shape) <= mode:
        raise ArgumentError(
            f"argument `{names[position]}` has no mode {mode}, whose extent a result takes",
            fix="pass an array like the one that it was compiled with.",
        )
    return shape[mode] * factor


def _strides(output: Output, shape: Sequence[Any]) -> tuple[list[Any], Any]:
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
        if alignment <= (_GPU_ALIGNMENT if like.is_cuda else _TORCH_CPU_ALIGNMENT):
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
    """Fill in `arguments`. Returns the one new array, or a tuple of them."""
    like = next(filter(dlpack.is_array, map(_unwrapped, arguments)), None)
    made = []
    for output in outputs:
        shape = [_extent(each, arguments, names) for each in output.shape]
        made.append(
            empty(like, DTYPES[output.element], shape, *_strides(output, shape), output.alignment)
        )
        arguments[output.position] = writable(made[-1])
    return made[0] if len(made) == 1 else tuple(made)
