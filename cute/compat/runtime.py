"""Where `cutlass.cute.runtime` has more than ours: torch's fake tensors, and foreign pointers."""

from __future__ import annotations

import ctypes
from typing import Any

from cute.compat.tensor_arguments import TensorArgument
from cute.core.leaves import SymInt
from cute.core.tensor import AddressSpace
from cute.errors import ArgumentError
from cute.runtime import arguments, dlpack
from cute.runtime.arguments import HostPointer as Pointer
from cute.runtime.arguments import TensorArgument as Tensor

__all__ = [
    "FakeTensor",
    "Pointer",
    "Tensor",
    "from_dlpack",
    "make_fake_compact_tensor",
    "make_fake_tensor",
    "make_ptr",
    "nullptr",
    "sym_int32",
]

FakeTensor = Tensor


def sym_int32(divisibility: int = 1, *, symbol: str | None = None) -> SymInt:
    return arguments.sym_int(32, divisibility=divisibility, symbol=symbol)


def make_fake_compact_tensor(dtype: Any, shape: Any, **options: Any) -> Tensor:
    """With no `stride_order`, programs also pass tensors whose outer modes are permuted.

    So the run-time strides of three or more modes are read from each call.
    """
    fake = arguments.make_fake_compact_tensor(dtype, shape, **options)
    if options.get("stride_order") is None and len(shape) > 2:
        fake._set(order=None)
    return TensorArgument.of(fake)


def make_fake_tensor(*args: Any, **kwargs: Any) -> Tensor:
    return TensorArgument.of(arguments.make_fake_tensor(*args, **kwargs))


def from_dlpack(
    tensor_dlpack: Any,
    assumed_align: int | None = None,
    use_32bit_stride: bool = False,
    **rest: Any,
) -> Tensor:
    """A tensor of torch's FakeTensorMode can be compiled for, though not called with."""
    if type(x := tensor_dlpack).__name__ != "FakeTensor":
        return TensorArgument.of(arguments.from_dlpack(x, assumed_align, use_32bit_stride, **rest))
    dtypes = {f"torch.{name}": dtype for dtype, name in reversed(dlpack.NAMES.items())}
    if str(x.dtype) not in dtypes or any(type(n) is not int for n in (*x.shape, *x.stride())):
        raise ArgumentError(
            f"cannot compile for a fake tensor of {x.dtype} with the shape {tuple(x.shape)}",
            fix="describe it with make_fake_tensor and sym_int.",
        )
    place = (Pointer.device_type() if x.device.type == "cuda" else dlpack.CPU, x.device.index or 0)
    array = dlpack.Array(dtypes[str(x.dtype)], tuple(x.shape), x.stride(), 0, place)
    stride_width = 32 if use_32bit_stride else 64
    return TensorArgument.of(arguments.wrap(None, array, assumed_align, stride_width))


def make_ptr(dtype: Any, value: Any, *args: Any, **kwargs: Any) -> Pointer:
    """`value` may also be a pointer of ctypes or of cuda-bindings."""
    if type(value).__module__.partition(".")[0] == "cuda":
        value = int(value)
    elif isinstance(value, ctypes._Pointer | ctypes.c_void_p):
        value = ctypes.cast(value, ctypes.c_void_p).value or 0
    return arguments.make_ptr(dtype, value, *args, **kwargs)


def nullptr(
    dtype: Any, mem_space: AddressSpace = AddressSpace.generic, assumed_align: int | None = None
) -> Pointer:
    """A pointer to compile with."""
    return arguments.make_ptr(dtype, 0, mem_space, assumed_align)
