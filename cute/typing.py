"""Element types, and names for annotations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar

from cute.core.basis import ScaledBasis
from cute.core.layout import Layout
from cute.core.numeric import (
    BFloat16,
    Boolean,
    Float,
    Float4E2M1FN,
    Float6E2M3FN,
    Float6E3M2FN,
    Float8E4M3FN,
    Float8E4M3FNUZ,
    Float8E5M2,
    Float8E5M2FNUZ,
    Float8E8M0FNU,
    Float16,
    Float32,
    Float64,
    Int4,
    Int8,
    Int16,
    Int32,
    Int64,
    Integer,
    Numeric,
    TFloat32,
    Uint4,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
)

__all__ = [
    "BFloat16",
    "Boolean",
    "Constexpr",
    "Coord",
    "Float",
    "Float4E2M1FN",
    "Float6E2M3FN",
    "Float6E3M2FN",
    "Float8E4M3FN",
    "Float8E4M3FNUZ",
    "Float8E5M2",
    "Float8E5M2FNUZ",
    "Float8E8M0FNU",
    "Float16",
    "Float32",
    "Float64",
    "Int",
    "Int4",
    "Int8",
    "Int16",
    "Int32",
    "Int64",
    "IntTuple",
    "Integer",
    "Numeric",
    "Shape",
    "Stride",
    "TFloat32",
    "Tile",
    "Tiler",
    "Uint4",
    "Uint8",
    "Uint16",
    "Uint32",
    "Uint64",
    "XTuple",
]

if TYPE_CHECKING:
    _T = TypeVar("_T")
    Constexpr = Annotated[_T, "known at compile time"]
else:

    class Constexpr:
        """Marks a parameter whose value is known at compile time; each value compiles anew.

        ``Constexpr[int]`` also gives its type, for type checkers and for PyTorch's operators.
        """

        def __class_getitem__(cls, item: Any) -> Any:
            return Annotated[cls, item]


Int: TypeAlias = int | Integer
IntTuple: TypeAlias = int | Integer | tuple["IntTuple", ...]
Shape: TypeAlias = IntTuple
Stride: TypeAlias = int | Integer | ScaledBasis | tuple["Stride", ...]
Coord: TypeAlias = int | Integer | tuple["Coord", ...] | None
Tile: TypeAlias = int | Integer | Layout | tuple["Tile", ...] | None
Tiler: TypeAlias = Tile
XTuple: TypeAlias = IntTuple | Stride | Coord | Tile
