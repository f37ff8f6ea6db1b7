"""Reading the description of any array that supports DLPack."""

from __future__ import annotations

import ctypes
import sys
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi

from cute.core import numeric
from cute.core.numeric import DTYPES, DType
from cute.errors import ArgumentError
from cute.runtime import hip

CPU, CUDA, ROCM = 1, 2, 10
DEVICE_NAMES = {CPU: "the CPU", CUDA: "a CUDA GPU", ROCM: "an AMD GPU"}
DEVICE_TYPES = {"cpu": CPU, "cuda": CUDA, "rocm": ROCM}
"""By the names that a bundle's manifest gives them."""

_FLOAT_CODES = {"bf16": 4, "e4m3": 10, "e5m2": 12, "e2m1": 17}
_FLOAT_CODES |= {"e4m3fnuz": 11, "e5m2fnuz": 13, "e8m0": 14}


def code_of(dtype: DType) -> int:
    """DLDataType as one integer: its kind, its bits, and its lanes. Packed types have two."""
    if issubclass(dtype, numeric.Integer):
        kind = 6 if dtype is numeric.Boolean else 0 if dtype.signed else 1
    else:
        kind = _FLOAT_CODES.get(dtype.short_name, 2)
    return kind | dtype.memory_bits << 8 | max(8 // dtype.memory_bits, 1) << 16


def codes_for(dtype: DType) -> list[int]:
    """The types of the arrays that may be passed for `dtype`. No framework has packed integers."""
    is_bytes = dtype.memory_bits < 8 and issubclass(dtype, numeric.Integer)
    others: list[DType] = [numeric.Int8, numeric.Uint8] if is_bytes else []
    return [code_of(each) for each in (dtype, *others)]


# Reversed, so that an f32 array holds Float32 and not TFloat32.
_BY_CODE = {code_of(dtype): dtype for dtype in reversed(DTYPES.values())}
NAMES = {dtype: str(dtype).lower().replace("8e", "8_e") for dtype in DTYPES.values()}
NAMES |= {numeric.Boolean: "bool", numeric.TFloat32: "float32"}
"""The frameworks' name for each type."""
BY_NAME = {NAMES[dtype]: dtype for dtype in reversed(DTYPES.values())}
_EXTRA_DTYPES = {
    NAMES[DTYPES[name]]: DTYPES[name]
    for name in ("bf16", "e4m3", "e5m2", "e8m0", "e4m3fnuz", "e5m2fnuz")
}

_VERSIONED_HEADER_BYTES, _DTYPE_OFFSET, _BYTE_OFFSET = 32, 20, 40
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_TORCH_DTYPES: dict[Any, DType] = {}


class Array(NamedTuple):
    """Strides count elements. `device` is a DLPack device type and an index."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    device: tuple[int, int]


def is_array(x: object) -> bool:
    kind = type(x)
    return hasattr(kind, "__dlpack__") and not issubclass(kind, _numpy_scalar())


def is_scalar_with_dlpack(x: object) -> bool:
    """NumPy's scalars have `__dlpack__` since version 2.6, so TVM-FFI takes them for tensors."""
    return hasattr(type(x), "__dlpack__") and not is_array(x)


def _numpy_scalar() -> Any:
    return getattr(sys.modules.get("numpy"), "generic", ())


def _element_type(view: Any) -> DType | None:
    try:
        kind = view.dtype
    except ValueError:  # TVM-FFI has no name for complex types.
        return None
    return _BY_CODE.get(kind.type_code | kind.bits << 8 | kind.lanes << 16)


@cache
def _framework_of(kind: type) -> str:
    packages = [base.__module__.partition(".")[0].removesuffix("lib") for base in kind.__mro__]
    return next((each for each in packages if each in ("torch", "numpy", "cupy", "jax")), "other")


def framework_of(array: Any) -> str:
    return _framework_of(array.__class__)


def is_read_only(array: Any) -> bool:
    framework = framework_of(array)
    return framework == "jax" or (framework == "numpy" and not array.flags.writeable)


@cache
def torch_gpu_type() -> int:
    """The device type of torch's "cuda" tensors, once torch has been imported."""
    return ROCM if hip.is_torchs() else CUDA


def device_type_of(array: Any) -> int:
    if framework_of(array) == "torch":  # Five times as fast.
        return torch_gpu_type() if array.is_cuda else CPU
    return int(array.__dlpack_device__()[0])


def numpy_dtype(dtype: DType) -> Any:
    if dtype.short_name in _FLOAT_CODES:
        import_module("ml_dtypes")  # It teaches NumPy their names.
    return np.dtype(NAMES[dtype])


def _view_of(exporter: Any, name: str) -> Any:
    try:
        return tvm_ffi.from_dlpack(exporter() if isinstance(exporter, partial) else exporter)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if type(exporter).__name__.endswith("Tracer"):
            raise ArgumentError(
                f"{name} is being traced by JAX, so it has no data",
                fix="call the function through cute.jax.custom_op.",
            ) from None
        raise ArgumentError(
            f"{name} cannot be shared through DLPack: {error}",
            fix="pass a dense array of a numeric type, in this machine's byte order.",
        ) from None


def _retyped(array: Any, dtype: DType, **options: Any) -> Any:
    """The capsule of an array whose type its framework's DLPack lacks, as with ml_dtypes."""
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    tensor = _capsule_pointer(capsule, b"dltensor_versioned") + _VERSIONED_HEADER_BYTES
    ctypes.c_uint32.from_address(tensor + _DTYPE_OFFSET).value = code_of(dtype)
    return capsule


def _lacks_storage(tensor: Any) -> bool:
    """As a fake tensor does, or one that FSDP has freed. A slice's address is still not null."""
    try:
        return bool(tensor.numel()) and not tensor.untyped_storage().data_ptr()
    except (RuntimeError, ValueError):
        return True


def to_ffi_argument(array: Any, name: str) -> Any:
    """Convert an array to an argument for TVM-FFI, without synchronizing with any stream."""
    framework = framework_of(array)
    if framework == "torch" and array.is_neg():
        raise ArgumentError(f"{name} is a lazily negated view", fix="pass `x.resolve_neg()`.")
    if framework == "torch" and _lacks_storage(array):
        raise ArgumentError(f"{name} has no memory", fix="pass a real tensor that has its data.")
    if framework not in ("numpy", "cupy"):
        return array
    # Only this version of DLPack can say that an array is read-only.
    options: Any = {"max_version": (1, 0), "stream": -1 if framework == "cupy" else None}
    if dtype := array.dtype.isnative and _EXTRA_DTYPES.get(array.dtype.type.__name__):
        return _view_of(partial(_retyped, array, dtype, **options), name)
    return _view_of(partial(array.__dlpack__, **options), name)


def view_of(array: Any, name: str) -> Any:
    """An array of any framework as a `tvm_ffi.Tensor`."""
    converted = to_ffi_argument(array, name)
    return converted if isinstance(converted, tvm_ffi.Tensor) else _view_of(array, name)


def address_of(view: Any) -> int:
    """The address of the first element of a `tvm_ffi.Tensor`."""
    if hasattr(view, "data_ptr"):  # TVM-FFI 0.1.11 and 0.1.12 lack it.
        return int(view.data_ptr())
    capsule = view.__dlpack__()
    tensor = _capsule_pointer(capsule, b"dltensor")
    return sum(ctypes.c_uint64.from_address(tensor + at).value for at in (0, _BYTE_OFFSET))


def moved(view: Any, distance: int) -> Any:
    """A `tvm_ffi.Tensor` like `view`, but offset by `distance` bytes, in memory that the caller
    owns.
    """
    capsule = view.__dlpack__()
    data = ctypes.c_uint64.from_address(_capsule_pointer(capsule, b"dltensor"))
    data.value += distance
    return tvm_ffi.from_dlpack(capsule)


def describe(array: Any, name: str) -> Array:
    if not is_array(array):
        raise ArgumentError(
            f"{name} must be an array, not a {type(array).__name__}",
            fix="pass a torch, CuPy or NumPy array, or any other that supports DLPack.",
        )
    converted = to_ffi_argument(array, name)
    is_torch = (
        type(array).__module__ == "torch"
        and array.is_cuda
        and array.layout is sys.modules["torch"].strided
    )
    if is_torch and (dtype := _TORCH_DTYPES.get(array.dtype)):  # Five times as fast as DLPack.
        place = (torch_gpu_type(), array.get_device())
        return Array(dtype, tuple(array.shape), array.stride(), array.data_ptr(), place)
    view = converted if isinstance(converted, tvm_ffi.Tensor) else _view_of(array, name)
    dtype, device = _element_type(view), view.device
    if dtype is None:
        raise ArgumentError(
            f"{name} holds {getattr(array, 'dtype', 'a type')}, which is not supported",
            fix=f"convert it to one of {', '.join(map(str, DTYPES.values()))}.",
        )
    if is_torch and dtype.memory_bits >= 8:
        _TORCH_DTYPES[array.dtype] = dtype
    place = (device.dlpack_device_type(), device.index)
    if place[0] not in DEVICE_NAMES:
        raise ArgumentError(f"{name} is on {device}", fix="move it to a GPU or the CPU.")
    described = Array(dtype, tuple(view.shape), tuple(view.strides), address_of(view), place)
    return described if dtype.memory_bits >= 8 else _unpacked(described, name)


def outline(array: Any, name: str) -> Array:
    """An array's type, layout and kind of device, with 4-bit elements left in pairs.

    It has no address. So it also takes PyTorch's fake tensors, whose extents may be symbolic.
    """
    if isinstance(array, Array):
        return array
    if framework_of(array) == "torch" and (dtype := BY_NAME.get(str(array.dtype)[len("torch.") :])):
        place = (CUDA, array.get_device()) if array.is_cuda else (CPU, 0)
        return Array(dtype, tuple(array.shape), array.stride(), 0, place)
    described, view = describe(array, name), view_of(array, name)
    return described._replace(shape=tuple(view.shape), strides=tuple(view.strides), address=0)


def leading_mode(array: Array) -> int | None:
    """The mode to give stride 1.

    A mode of extent 1 is chosen only if no longer mode has that stride.
    """
    modes = range(len(array.shape))[::-1]
    long_modes = [mode for mode in modes if array.shape[mode] > 1 and 0 not in array.shape]
    candidates = [mode for mode in long_modes if array.strides[mode] == 1]
    return next(iter(candidates or [mode for mode in modes if mode not in long_modes]), None)


def _unpacked(pairs: Array, name: str) -> Array:
    """Describe an array of packed pairs in terms of single elements, packed along its contiguous
    mode.
    """
    ones = [mode for mode, stride in enumerate(pairs.strides) if stride == 1]
    if (packed := ones[-1] if ones else leading_mode(pairs)) is None:
        raise ArgumentError(
            f"{name} holds pairs of {pairs.dtype}, but has no mode of stride 1",
            fix="pass a contiguous copy.",
        )
    shape = tuple(extent << (mode == packed) for mode, extent in enumerate(pairs.shape))
    strides = tuple(
        1 if mode == packed else 2 * stride for mode, stride in enumerate(pairs.strides)
    )
    return pairs._replace(shape=shape, strides=strides)


def name_of(device: tuple[int, int]) -> str:
    return "the CPU" if device[0] == CPU else f"GPU {device[1]}"
