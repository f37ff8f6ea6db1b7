"""Where `cutlass._mlir.ir` differs from MLIR's own module."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Float, Numeric
from cute.dialects.ir import raw, types
from cute.dialects.ir.raw import Raw
from cute.dialects.ir.vectors import TensorSSA

__all__ = ["Value", "VectorType"]


class _RunTimeValues(type):
    def __instancecheck__(cls, x: object) -> bool:
        if isinstance(x, Float):  # A type of the program's own must tell bits from a number.
            return raw.is_result(x)
        return not x.is_constant if isinstance(x, Numeric) else isinstance(x, Raw | TensorSSA)


class Value(metaclass=_RunTimeValues):
    """The class of whatever the ops of MLIR's dialects take and give here."""


class _VectorTypes(type):
    def __call__(cls, kind: Any) -> Any:
        return raw.upstream("ir").VectorType(raw.for_mlir(kind))

    def __getattr__(cls, name: str) -> Any:
        return getattr(raw.upstream("ir").VectorType, name)

    def __instancecheck__(cls, kind: object) -> bool:
        return isinstance(kind, (types.VectorType, raw.upstream("ir").VectorType))


class VectorType(metaclass=_VectorTypes):
    """MLIR's class, which here also takes the `type` of a `TensorSSA`."""
