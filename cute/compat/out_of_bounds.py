"""Reads past the end of a register tensor, in loops that run further than their authors meant.

Such a value is undefined, so a compiler may drop a store of it. Programs have come to rely on that.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any, NoReturn

from cute.core.numeric import Operators
from cute.core.swizzle import Static
from cute.core.tensor import AddressSpace, Tensor
from cute.core.tuples import is_inside
from cute.dialects.ir.builder import current
from cute.errors import LayoutError, user_frame

_get, _set = Tensor.__getitem__, Tensor.__setitem__


class ReadPastTheEnd(Operators, Static):
    """It can be stored, which stores nothing. Any other use raises the error of its read."""

    def __init__(self, error: LayoutError) -> None:
        self.error = error

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise self.error

    _operate = __bool__ = __index__ = __float__ = to = bitcast = ir_value = _refuse

    def __repr__(self) -> str:
        return f"<no value: {self.error.message}>"


def _read(self: Tensor, coord: Any) -> Any:
    try:
        return _get(self, coord)
    except LayoutError as error:
        in_registers = self.in_memory and self.memspace is AddressSpace.rmem
        if in_registers and type(coord) is int and coord >= 0 and not is_inside(coord, self.shape):
            return ReadPastTheEnd(error)
        raise


def _write(self: Tensor, coord: Any, value: Any) -> None:
    if type(value) is not ReadPastTheEnd:
        return _set(self, coord, value)
    current().is_repeatable = False
    return warnings.warn(
        "the value is from past the end of a register tensor, so nothing is stored",
        RuntimeWarning,
        stacklevel=_depth_of_user(),
    )


def _depth_of_user() -> int:
    frame, depth, user = sys._getframe(1), 1, user_frame()
    while frame is not user and frame.f_back:
        frame, depth = frame.f_back, depth + 1
    return depth


MEMBERS: dict[type, dict[str, Any]] = {Tensor: {"__getitem__": _read, "__setitem__": _write}}
