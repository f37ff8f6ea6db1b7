"""`Vector`: a flat `TensorSSA`, as CuTe DSL packs and unpacks registers with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cute.core.numeric import DTYPES, DType
from cute.dialects.ir.raw import Raw
from cute.dialects.ir.vectors import TensorSSA, from_scalars, regrouped, static_size
from cute.errors import ArgumentError

__all__ = ["Vector"]


def as_tensor(x: Any, dtype: DType | None = None) -> TensorSSA:
    """A `TensorSSA` or an MLIR vector, flat. The integers of the second are taken as signed."""
    if isinstance(x, Vector):
        x = x.values
    value = x.held.value if isinstance(x, Raw) else x.value
    own = DTYPES[value.element] if isinstance(x, Raw) else x.dtype
    return TensorSSA(Raw.of(value), value.lanes, dtype or own)  # type: ignore[call-arg, arg-type]


class Vector:
    def __init__(self, value: Any, *, dtype: DType | None = None) -> None:
        self.values = as_tensor(value, dtype)

    @classmethod
    def from_elements(cls, scalars: Sequence[Any], dtype: DType) -> Vector:
        return cls(from_scalars([dtype(each) for each in scalars], len(scalars)))

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def __len__(self) -> int:
        return static_size(self.values, "a Vector's")

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Vector.from_elements(self.to_elements()[index], self.dtype)
        return self.values[index]

    def to_elements(self) -> tuple[Any, ...]:
        return tuple(self.values.scalars())

    def to(self, dtype: DType) -> Vector:
        return Vector(self.values.to(dtype))

    def bitcast(self, dtype: DType) -> Vector:
        """The same bits, low ones first, as more or fewer elements."""
        if len(self) * self.dtype.width % dtype.width:
            raise ArgumentError(
                f"{len(self)} of {self.dtype} are not a whole number of {dtype}",
                fix="pad the vector, or choose a narrower type.",
            )
        return Vector(regrouped(self.values, dtype))

    def ir_value(self) -> Raw:
        return Raw.of(self.values.value)
