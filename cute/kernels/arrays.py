"""Checking the arrays that the library is given, and allocating its results."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, NamedTuple, Protocol, TypeVar

import cute
from cute.runtime import dlpack, outputs
from cute.runtime.dlpack import Array


class ArrayLike(Protocol):
    """An array of PyTorch, NumPy or another framework."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def ndim(self) -> int: ...


ArrayT = TypeVar("ArrayT", bound=Any)
"""The first input of a function, whose class the result has too."""

HALF_TYPES = (cute.BFloat16, cute.Float16)
VECTOR_BYTES = 16
"""The widest access. Every new array is aligned for it."""


class Result(NamedTuple):
    """A compact array that a call allocates.

    `order` lists its modes from the outermost in memory. By default it is row-major.
    """

    dtype: type[cute.Numeric]
    shape: tuple[int, ...]
    order: tuple[int, ...] = ()

    @property
    def strides(self) -> tuple[int, ...]:
        modes = (self.order or range(len(self.shape)))[::-1]
        spans = accumulate((max(self.shape[mode], 1) for mode in modes), mul, initial=1)
        return tuple(span for _, span in sorted(zip(modes, spans, strict=False)))

    def described(self, device: tuple[int, int]) -> Array:
        return Array(self.dtype, self.shape, self.strides, 0, device)

    def allocate(self, like: Any) -> Any:
        """Allocate it uninitialized, in the framework of `like` and on its device."""
        size = prod(self.shape)
        return outputs.empty(like, self.dtype, self.shape, self.strides, size, VECTOR_BYTES)

    def scratch(self, like: Any) -> Any:
        """As `allocate`, for an array that only kernels see."""
        return outputs.writable(self.allocate(like))


def order_of(array: Array) -> tuple[int, ...]:
    """The `Result.order` that keeps the order in memory of all but the last mode of `array`."""
    strides = array.strides[:-1]
    if any(hasattr(stride, "symbols") or stride <= 0 for stride in strides):
        return ()  # It is stated with a `sym_int`, broadcast or reversed.
    order = (*sorted(range(len(strides)), key=lambda mode: -strides[mode]), len(strides))
    return () if order == tuple(sorted(order)) else order


def as_returned(made: list[Any]) -> Any:
    """What a call returns: its only result, a tuple of several, or None."""
    return made[0] if len(made) == 1 else tuple(made) or None


def check_type(name: str, array: Array, allowed: Collection[type[cute.Numeric]]) -> None:
    if array.dtype not in allowed:
        raise cute.ArgumentError(
            f"`{name}` holds {array.dtype}, which this function does not take",
            fix=f"convert it to {' or '.join(dlpack.NAMES[dtype] for dtype in allowed)}.",
        )


def check_rank(name: str, array: Array, ranks: Collection[int], expected: str) -> None:
    if len(array.shape) not in ranks:
        raise cute.ArgumentError(
            f"`{name}` has the shape {array.shape}", fix=f"pass an array of {expected}."
        )


def check_shape(name: str, array: Array, shape: Sequence[int], *, fix: str) -> None:
    if array.shape != tuple(shape):
        raise cute.ArgumentError(f"`{name}` needs {tuple(shape)}, not {array.shape}", fix=fix)
