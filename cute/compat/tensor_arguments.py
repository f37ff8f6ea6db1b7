"""The arrays and fake tensors that the alias's functions wrap.

They are used outside any trace, where no decorator tells whose rules apply. So they have a class
of their own, and those that native code wraps are as they were.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from cute.core.numeric import DType, Float, check_dtype
from cute.errors import ArgumentError, LayoutError
from cute.runtime import arguments, dlpack
from cute.runtime.arguments import HostPointer


class LeadingModeError(LayoutError, RuntimeError):
    """Also a `RuntimeError`, which programs catch to try again with a `leading_dim`."""


class TensorArgument(arguments.TensorArgument):
    __slots__ = ()

    @classmethod
    def of(cls, x: arguments.TensorArgument) -> TensorArgument:
        made = cls(x.iterator, x.layout, x.array, x.description, x.stride_width)
        made._set(order=x.order)
        return made

    @property
    def shape(self) -> Any:
        """The array's own extents, even those that are marked dynamic."""
        return (self.description or self.layout).shape

    @property
    def data_ptr(self) -> int:
        if self.array is None:
            raise AttributeError("a fake tensor has no `data_ptr`")
        address: int = self.iterator.address
        return address

    @property
    def _assumed_align(self) -> int:
        alignment: int = self.iterator.type.alignment
        return alignment

    @property
    def __cache_key__(self) -> tuple[Any, str]:
        return self.iterator.type, str(self.layout)

    def mark_layout_dynamic(self, leading_dim: int | None = None) -> arguments.TensorArgument:
        """Libraries key their caches by the leading mode, so it is never guessed among several."""
        array = self._described()
        extents = [n for n, stride in zip(array.shape, array.strides, strict=True) if stride == 1]
        if leading_dim is None and len(extents) > 1 and sum(n > 1 for n in extents) != 1:
            raise LeadingModeError(
                f"cannot deduce the leading dimension of {self}: several modes have the stride 1",
                fix="name one as leading_dim.",
            )
        return super().mark_layout_dynamic(leading_dim)

    def __setattr__(self, name: str, value: Any) -> None:
        """``x.element_type = dtype`` is how programs pass types that torch once lacked."""
        if name != "element_type":
            return super().__setattr__(name, value)
        check_dtype(value)
        old = self.iterator.type
        if value is old.dtype:
            return None
        is_packed = (value.memory_bits, old.dtype.width) == (4, 8)
        if value.memory_bits != old.dtype.memory_bits and not is_packed:
            raise ArgumentError(
                f"{self} cannot hold {value}, which has another width",
                fix="wrap an array whose elements are as wide; or bytes, for a 4-bit type.",
            )
        if self.description is not None:
            self._set(
                array=_viewed(self, value), description=self.description._replace(dtype=value)
            )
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
