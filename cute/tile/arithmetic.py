"""Common functions of tiles that are written with the others."""

from __future__ import annotations

from typing import Any, overload

from cute import arch
from cute.core import numeric
from cute.core.numeric import DTYPES, Boolean, Float, Float32, Integer, Numeric
from cute.errors import ArgumentError
from cute.math import exp, tanh
from cute.tile.scalar_functions import elementwise
from cute.tile.values import Axes, Tile, as_tile, check_tile, common_shape, common_type, is_scalar


@overload
def mean(x: Tile, axis: None = None, keepdims: bool = False) -> Any: ...
@overload
def mean(x: Tile, axis: int | tuple[int, ...], keepdims: bool = False) -> Tile: ...
def mean(x: Tile, axis: Axes = None, keepdims: bool = False) -> Any:
    """Compute the mean of a tile along some axes.

    Args:
        x: The tile. Elements that a load has filled count too.
        axis: An axis or a tuple of them; by default, all.
        keepdims: Keep those axes, with the extent 1.

    Returns:
        A tile, or a scalar if no axis is left. It is `Float32` unless `x` is `Float64`.
    """
    return check_tile(x, "`x`").mean(axis, keepdims)


@overload
def sigmoid(x: Tile, fastmath: bool = False) -> Tile: ...
@overload
def sigmoid(x: Numeric | float, fastmath: bool = False) -> Float: ...
def sigmoid(x: Tile | Numeric | float, fastmath: bool = False) -> Any:
    """Compute ``1 / (1 + exp(-x))`` for each element.

    Args:
        x: A tile or a scalar. Narrow floats are computed in `Float32`, and rounded once.
        fastmath: Use the GPU's approximate tanh, whose error is absolute rather than relative.

    Returns:
        A tile or a scalar of floats, of the type that `cute.exp` would give.
    """
    given: Any = numeric.as_numeric(x) if is_scalar(x) else check_tile(x, "`x`")
    if not given.dtype.has_arithmetic:
        numeric.refuse_arithmetic(given.dtype)
    dtype = numeric.float_for(given.dtype)
    wide = given.to(dtype if dtype.width == 64 else Float32)
    return (tanh(wide * 0.5, True) * 0.5 + 0.5 if fastmath else 1 / (1 + exp(-wide))).to(dtype)


@overload
def mul_hi(a: Integer | int, b: Integer | int) -> Integer: ...
@overload
def mul_hi(a: Tile, b: Tile | Integer | int) -> Tile: ...
@overload
def mul_hi(a: Integer | int, b: Tile) -> Tile: ...
def mul_hi(a: Tile | Integer | int, b: Tile | Integer | int) -> Any:
    """Compute the upper half of the full product of each pair of integers.

    Args:
        a: A tile or a scalar.
        b: Another. Their common type decides the width, and whether the product is signed.

    Returns:
        A tile of that type, or a scalar if both are scalars.

    Raises:
        ArgumentError: If that is not an integer type.
    """
    if is_scalar(a) and is_scalar(b):
        return arch.mul_hi(a, b)
    given = [x if is_scalar(x) else check_tile(x, "each operand") for x in (a, b)]
    dtype, shape = common_type(given), common_shape(given)
    if dtype is Boolean or not issubclass(dtype, Integer):
        raise ArgumentError(f"mul_hi takes integers, not {dtype}", fix="convert with `.to`.")
    x, y = (as_tile(each, dtype, shape) for each in given)
    if dtype.width == 64:
        return elementwise(arch.mul_hi, x, y)
    wide = DTYPES[f"{dtype.short_name[0]}{2 * dtype.width}"]
    return (x.to(wide) * y.to(wide) >> dtype.width).to(dtype)
