"""`cutlass.torch`: making torch tensors to test kernels with, and naming torch's streams."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from math import prod
from types import SimpleNamespace
from typing import Any

import torch

from cute import testing
from cute.compat.cuda import as_stream
from cute.compat.runtime import from_dlpack
from cute.core.numeric import DType, Float, Float8E4M3FN, Float8E5M2, Integer, check_dtype
from cute.errors import ArgumentError
from cute.runtime import dlpack, driver
from cute.runtime.arguments import TensorArgument

__all__ = [
    "GaussianInitConfig",
    "RandomInitConfig",
    "ScalarInitConfig",
    "TensorInitType",
    "as_tensor",
    "convert_cute_tensor",
    "create_and_permute_torch_tensor",
    "create_cute_tensor_for_fp8",
    "current_stream",
    "cute_tensor_like",
    "default_stream",
    "dtype",
    "from_dlpack",
    "get_leading_dim",
    "is_fp8_dtype",
    "matrix",
]


class TensorInitType(Enum):
    SKIP = "skip"
    SCALAR = "scalar"
    RANDOM = "random"
    GAUSSIAN = "gaussian"


@dataclass
class ScalarInitConfig:
    value: float = 0.0

    def fill(self, tensor: Any) -> None:
        tensor.fill_(self.value)


@dataclass
class RandomInitConfig:
    """Whole numbers from `min_val`, and below `max_val`. Sums of their products are exact."""

    min_val: int = -2
    max_val: int = 2

    def fill(self, tensor: Any) -> None:
        tensor.random_(self.min_val, self.max_val)


@dataclass
class GaussianInitConfig:
    mean: float = 0.0
    std: float = 1.0
    scale: float = 1.0

    def fill(self, tensor: Any) -> None:
        tensor.normal_(self.mean, self.std).mul_(self.scale)


_CONFIGS: dict[TensorInitType, Any] = {
    TensorInitType.SCALAR: ScalarInitConfig,
    TensorInitType.RANDOM: RandomInitConfig,
    TensorInitType.GAUSSIAN: GaussianInitConfig,
}


def dtype(ty: DType) -> Any:
    check_dtype(ty)
    found = getattr(torch, dlpack.NAMES[ty], None) if ty.memory_bits >= 8 else None
    if found is None:
        raise ArgumentError(
            f"torch has no type like {ty}", fix="make the tensor with cute_tensor_like."
        )
    return found


def is_fp8_dtype(dtype: DType) -> bool:
    return dtype in (Float8E4M3FN, Float8E5M2)


def current_stream() -> Any:
    return as_stream(torch.cuda.current_stream().cuda_stream)


def default_stream() -> Any:
    return as_stream(torch.cuda.default_stream().cuda_stream)


def get_leading_dim(torch_tensor: Any) -> int | None:
    return dlpack.leading_mode(dlpack.describe(torch_tensor, "the tensor"))


def as_tensor(pointer: int, shape: Sequence[int], torch_type: Any) -> Any:
    """A row-major tensor over memory of the GPU's, which it does not own."""
    size = prod(shape) * torch_type.itemsize
    if driver.is_hidden():
        storage = torch.frombuffer((ctypes.c_char * size).from_address(pointer), dtype=torch.uint8)
    else:
        interface = {"shape": (size,), "typestr": "|u1", "data": (pointer, False), "version": 2}
        storage = torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=interface), device="cuda"
        )
    return storage.view(torch_type).view(*shape)


def create_and_permute_torch_tensor(
    shape: Sequence[int],
    dtype: Any,
    permute_order: Sequence[int] | None = None,
    init_type: TensorInitType = TensorInitType.RANDOM,
    init_config: Any = None,
    device: Any = None,
) -> Any:
    """A row-major tensor of `shape`, whose modes are then put in `permute_order`."""
    if init_type is TensorInitType.SKIP:
        made = torch.empty(tuple(shape), dtype=dtype, device=device)
    else:
        if (kind := _CONFIGS.get(init_type)) is None or not isinstance(init_config, kind | None):
            raise ArgumentError(
                f"the init_type {init_type} does not go with the init_config {init_config}",
                fix="pass a TensorInitType, and the config that is named after it.",
            )
        # torch draws no random numbers in its narrowest floats, and wraps none into unsigned types.
        is_wide = dtype.itemsize == 8 or dtype in (torch.int32, torch.uint32)
        drawn = torch.float64 if is_wide else torch.float32
        made = torch.empty(tuple(shape), dtype=drawn, device=device)
        config: Any = init_config or kind()
        config.fill(made)
        made = made.to(dtype)
    return made if permute_order is None else made.permute(*permute_order)


def matrix(
    l: int,  # noqa: E741
    mode0: int,
    mode1: int,
    is_mode0_major: bool,
    cutlass_dtype: DType,
    init_type: TensorInitType = TensorInitType.RANDOM,
    init_config: Any = None,
    device: Any = None,
) -> Any:
    """`l` matrices, with the shape (mode0, mode1, l). A type that torch lacks is stored as f32."""
    check_dtype(cutlass_dtype)
    is_unsigned = issubclass(cutlass_dtype, Integer) and not cutlass_dtype.signed
    if init_type is TensorInitType.RANDOM and init_config is None and is_unsigned:
        init_config = RandomInitConfig(0, 4)
    storage_dtype = dtype(cutlass_dtype) if cutlass_dtype.memory_bits >= 8 else torch.float32
    if is_fp8_dtype(cutlass_dtype) and init_type is TensorInitType.RANDOM:
        storage_dtype = torch.int8  # Programs compute their references with these small integers.
    shape, order = ((mode1, mode0), (2, 1, 0)) if is_mode0_major else ((mode0, mode1), (1, 2, 0))
    return create_and_permute_torch_tensor(
        (l, *shape), storage_dtype, order, init_type, init_config, device
    )


def convert_cute_tensor(
    f32_torch_tensor: Any, cute_tensor: TensorArgument, dtype: DType, is_dynamic_layout: bool = True
) -> TensorArgument:
    """Fill `cute_tensor`, if its type is too narrow for torch to have filled it, and return it.

    `is_dynamic_layout` decides only what is compiled for the copy, which here is always dynamic.
    """
    if cute_tensor.element_type is not dtype:
        raise ArgumentError(
            f"{cute_tensor} does not hold {dtype}", fix="set its `element_type` first."
        )
    if _is_stored_as_bytes(dtype):
        _fill(cute_tensor, f32_torch_tensor)
    return cute_tensor


def _is_stored_as_bytes(dtype: DType) -> bool:
    return dtype.memory_bits < 8 or (issubclass(dtype, Float) and dtype.width == 8)


def _fill(target: TensorArgument, values: Any) -> None:
    assert target.description
    is_on_gpu = target.description.device[0] == dlpack.CUDA
    values = values.to(target.array.device) if is_on_gpu else values.cpu()
    testing.convert(values.float(), target)
    if is_on_gpu:  # Programs go on to launch on a stream of their own.
        torch.cuda.synchronize(values.device)


def cute_tensor_like(
    data_ref: Any, cutlass_dtype: DType, is_dynamic_layout: bool, assumed_align: int | None = None
) -> tuple[TensorArgument, Any]:
    """A copy on the GPU, and the torch tensor that owns it: of int8 if the type is a narrow one."""
    check_dtype(cutlass_dtype)
    is_narrow = _is_stored_as_bytes(cutlass_dtype)
    storage_dtype = torch.int8 if is_narrow else dtype(cutlass_dtype)
    owner = torch.empty_like(data_ref, dtype=storage_dtype, device="cuda")
    made = from_dlpack(owner, assumed_align)
    made.element_type = cutlass_dtype  # type: ignore[misc]
    if is_narrow:
        _fill(made, data_ref)
    else:
        owner.copy_(data_ref)
    return TensorArgument.mark_layout_dynamic(made) if is_dynamic_layout else made, owner


def create_cute_tensor_for_fp8(
    storage_tensor: Any, dtype: DType, leading_dim: int, source_f32_tensor: Any = None
) -> TensorArgument:
    """Wrap a tensor, which for an 8-bit float holds bytes that `source_f32_tensor` fills."""
    made = from_dlpack(storage_tensor, assumed_align=16)
    made.element_type = dtype  # type: ignore[misc]
    if is_fp8_dtype(dtype) and source_f32_tensor is not None:
        _fill(made, source_f32_tensor)
    return made.mark_layout_dynamic(leading_dim)
