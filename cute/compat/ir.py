"""Where `cutlass._mlir.ir` differs from MLIR's own module."""

from __future__ import annotations

from cute.core.numeric import Numeric
from cute.dialects.ir.raw import Raw
from cute.dialects.ir.vectors import TensorSSA

__all__ = ["Value"]


class _RunTimeValues(type):
    def __instancecheck__(cls, x: object) -> bool:
        return not x.is_constant if isinstance(x, Numeric) else isinstance(x, Raw | TensorSSA)


class Value(metaclass=_RunTimeValues):
    """The class of whatever the ops of MLIR's dialects take and give here."""
