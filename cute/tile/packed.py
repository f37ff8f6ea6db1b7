"""Tiles of 4-bit elements, and bitcasts between widths.

The compiler addresses bytes. So a 4-bit tile is traced as a tile of bytes, each of which holds two
neighbours along one axis.
"""

from __future__ import annotations

from typing import Any, NoReturn

from cute.core import numeric
from cute.core.numeric import DTYPES, Boolean, DType, Float32, Int32, Integer, Uint4, Uint8
from cute.dialects.ir.types import PackedTileType
from cute.errors import ArgumentError, LayoutError
from cute.tile.analysis.axis_layouts import with_extent
from cute.tile.values import Tile, axis_of, make, pointwise


class PackedTile(Tile, holds=PackedTileType):
    """A tile of 4-bit elements. It can be rearranged, converted, stored and multiplied."""

    __slots__ = ()
    type: PackedTileType

    @property
    def axis(self) -> int:
        """The axis along which two elements share a byte."""
        return self.type.axis

    @property
    def bytes(self) -> Tile:
        return Tile(self.value, self.type.bytes)

    def along(self, axis: int) -> PackedTile:
        """The same elements, packed along `axis`."""
        return self if axis == self.axis else _with_codes(self._codes(), self.dtype, axis)

    def _codes(self) -> Tile:
        """The bits of each element, in a byte of its own."""
        return packed(self.bytes, Uint4, self.axis).to(Uint8)

    def to(self, dtype: DType) -> Tile:
        numeric.check_dtype(dtype)
        if dtype is self.dtype:
            return self
        if dtype.width == 4:
            return narrowed(self.to(_intermediate(self.dtype)), dtype, self.axis)
        if dtype.width not in (8, 16, 32) or dtype.is_weak:
            return self.to(_intermediate(self.dtype)).to(dtype)
        pairs = _convert_pairs(self.bytes, self.dtype, dtype)
        return bitcast(pairs, dtype, self.axis)

    def transpose(self, *order: Any) -> Tile:
        moved = self.bytes.transpose(*order)
        axes = self._axes(order[0] if len(order) == 1 else order) or self._axes(None)[::-1]
        return packed(moved, self.dtype, axes.index(self.axis))

    def __getitem__(self, key: Any) -> Any:
        parts = [*(key if isinstance(key, tuple) else [key])]
        if len(parts) <= len(self.shape) and all(isinstance(each, slice) for each in parts):
            parts += [slice(None)] * (len(self.shape) - len(parts))
            taken = self._range(parts[self.axis], self.shape[self.axis])
            if taken.step == 1 and taken.start % 2 == len(taken) % 2 == 0:
                parts[self.axis] = slice(taken.start // 2, taken.stop // 2)
                return packed(self.bytes[tuple(parts)], self.dtype, self.axis)
        codes = self._codes()[key]
        is_tile = isinstance(codes, Tile)
        return _with_codes(codes, self.dtype) if is_tile else Uint4(codes).bitcast(self.dtype)

    def reshape(self, *shape: Any) -> Tile:
        codes = self._codes().reshape(*shape)
        if codes.shape == self.shape:
            return self
        if self.axis == len(self.shape) - 1 and codes.shape[-1] % 2 == 0:
            return packed(self.bytes.reshape(*codes.shape[:-1], -1), self.dtype, -1)
        return _with_codes(codes, self.dtype)

    def broadcast_to(self, shape: Any) -> Tile:
        codes = self._codes().broadcast_to(shape)
        return self if codes.shape == self.shape else _with_codes(codes, self.dtype)

    def _operate(self, *_: Any) -> NoReturn:
        raise ArgumentError(
            f"there is no arithmetic on the {self!r}",
            fix=f"convert it first, as with `.to(cute.{_intermediate(self.dtype)})`.",
        )

    apply_function = _reduce = _position_of = _operate  # type: ignore[assignment]


def _intermediate(dtype: DType) -> DType:
    return Int32 if issubclass(dtype, Integer) else Float32


def packed(data: Tile, dtype: DType, axis: int) -> PackedTile:
    """A tile of bytes as one of 4-bit elements."""
    axis = axis_of(data, axis)
    shape = with_extent(data.shape, axis, 2 * data.shape[axis])
    return PackedTile(data.value, PackedTileType(dtype, shape, axis))


def _convert_pairs(pairs: Tile, source: DType, target: DType) -> Tile:
    """Each element of `pairs` holds two of `source`, and each of the result two of `target`."""
    function = f"convert:{source.short_name}:{target.short_name}"
    return pointwise(function, DTYPES[f"u{2 * target.width}"], (pairs, pairs.dtype))


def narrowed(x: Tile, dtype: DType, axis: int | None = None) -> PackedTile:
    """Convert to a 4-bit type, packed along `axis`: by default, the last whose extent is even."""
    if axis is None:
        axis = max((at for at, extent in enumerate(x.shape) if extent % 2 == 0), default=None)
    if axis is None or x.shape[axis] % 2:
        raise LayoutError(
            f"{x.shape} elements of {dtype} cannot be packed into bytes",
            fix="use an even extent along the axis in which two elements share a byte.",
        )
    if x.dtype.width == 64 and not x.dtype.is_weak and not issubclass(x.dtype, Integer):
        x = _to_odd(x)
    elif x.dtype.width not in (8, 16, 32) or x.dtype.is_weak:
        x = x.to(Int32 if issubclass(x.dtype, Integer) and issubclass(dtype, Integer) else Float32)
    pairs = bitcast(x, DTYPES[f"u{2 * x.dtype.width}"], axis)
    return packed(_convert_pairs(pairs, x.dtype, dtype), dtype, axis)


def _to_odd(x: Tile) -> Tile:
    """Round doubles to `Float32` with round-to-odd, so that a second rounding is still correct."""
    back = (nearest := x.to(Float32)).to(x.dtype)
    truncated = nearest.bitcast(Int32) - (abs(back) > abs(x)).to(Int32)
    odd: Tile = (truncated | (back != x).to(Int32)).bitcast(Float32)
    return odd


def _with_codes(codes: Tile, dtype: DType, axis: int | None = None) -> PackedTile:
    made = narrowed(codes, Uint4, axis)
    return packed(made.bytes, dtype, made.axis)


def bitcast(x: Tile, dtype: DType, axis: int | None) -> Tile:
    """`Tile.bitcast` for 4-bit types, and for types of different widths."""
    if isinstance(x, PackedTile):
        x = x if axis is None else x.along(axis_of(x, axis))
        return x.bytes.bitcast(dtype, x.axis)
    if Boolean in (x.dtype, dtype) or dtype.width == 6 or not x.shape:
        numeric.check_same_width(x.dtype, dtype)
    axis = axis_of(x, -1 if axis is None else axis)
    if dtype.width == 4:
        return packed(x if x.dtype is Uint8 else x.bitcast(Uint8, axis), dtype, axis)
    extent, rest = divmod(x.shape[axis] * x.dtype.width, dtype.width)
    if rest:
        raise LayoutError(
            f"axis {axis} of the {x!r} does not hold a whole number of {dtype}",
            fix=f"make its extent a multiple of {dtype.width // x.dtype.width}.",
        )
    return make("regroup", dtype, with_extent(x.shape, axis, extent), x=x, axis=axis)
