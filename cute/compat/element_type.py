"""``from_dlpack(x).element_type = dtype``: how programs pass types that torch once lacked."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from cute.core.layout import Immutable
from cute.core.numeric import DType, Float, check_dtype
from cute.core.tensor import Tensor
from cute.errors import ArgumentError
from cute.runtime import dlpack
from cute.runtime.arguments import HostPointer, TensorArgument


def set_attribute(self: Tensor, name: str, value: Any) -> None:
    if name == "_dtype" and value is self.element_type:  # CuTe DSL forgets a program's own types.
        return None
    if name != "element_type" or not isinstance(self, TensorArgument):
        return Immutable.__setattr__(self, name, value)
    check_dtype(value)
    old = self.iterator.type
    if value is old.dtype:
        return None
    if value.memory_bits != old.dtype.memory_bits and (value.memory_bits, old.dtype.width) != (
        4,
        8,
    ):
        raise ArgumentError(
            f"{self} cannot hold {value}, which has another width",
            fix="wrap an array whose elements are as wide; or bytes, for a 4-bit type.",
        )
    if self.description is not None:
        self._set(array=_viewed(self, value), description=self.description._replace(dtype=value))
    return self._set(iterator=HostPointer(replace(old, dtype=value), self.iterator.address))


def _viewed(tensor: TensorArgument, dtype: DType) -> Any:
    array, framework = tensor.array, dlpack.framework_of(tensor.array)
    if framework == "torch":
        torch = sys.modules["torch"]
        if dtype.memory_bits >= 8:
            return array.view(getattr(torch, dlpack.NAMES[dtype]))
        pairs = _as_pairs(tensor)
        return pairs.view(torch.float4_e2m1fn_x2) if issubclass(dtype, Float) else pairs
    if framework in ("numpy", "cupy") and dtype.memory_bits >= 8:
        return array.view(dlpack.numpy_dtype(dtype))
    raise ArgumentError(
        f"this {type(array).__name__} cannot be seen as {dtype}", fix="wrap a torch tensor."
    )


def _as_pairs(tensor: TensorArgument) -> Any:
    """The layout stays and now counts nibbles, so only the first half of the bytes is used."""
    assert tensor.description
    shape, strides = list(tensor.description.shape), list(tensor.description.strides)
    leading = dlpack.leading_mode(tensor.description)
    halved = [shape[m] if m == leading else strides[m] * (shape[m] > 1) for m in range(len(shape))]
    if leading is None or any(each % 2 for each in halved):
        raise ArgumentError(
            f"4-bit elements cannot have the layout of {tensor}",
            fix="give it a contiguous mode of an even extent, and even strides.",
        )
    shape[leading] //= 2
    strides = [1 if mode == leading else each // 2 for mode, each in enumerate(halved)]
    return tensor.array.as_strided(shape, strides)
