"""Sorting and top-k. Elements become integer keys of the same order, which `tile.sort` sorts."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import (
    DTYPES,
    BFloat16,
    DType,
    Float,
    Float16,
    Float32,
    Float64,
    Int16,
    Int32,
    Int64,
)
from cute.dialects.ir.vectors import where
from cute.errors import ArgumentError
from cute.tile.analysis.axis_layouts import with_extent
from cute.tile.joining import concatenate, take_along_axis
from cute.tile.values import (
    Tile,
    as_int,
    axis_of,
    check_tile,
    full,
    make,
    positions,
)

_MANTISSA_BITS: dict[DType, int] = {Float16: 10, BFloat16: 7, Float32: 23, Float64: 52}


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class _Keys:
    """A one-to-one map from the elements of a type to signed integers in the order to sort by.

    Every NaN is greater than infinity, whatever its sign.
    """

    def __init__(self, dtype: DType, descending: bool) -> None:
        self._dtype, self._descending, self.is_float = dtype, descending, issubclass(dtype, Float)
        if self.is_float:
            self.wide = dtype if dtype in _MANTISSA_BITS else Float64 if dtype.is_weak else Float32
        else:
            self.wide = dtype if dtype.width >= 16 else Int16
        self.dtype: Any = DTYPES[f"i{self.wide.width}"]

    def _magnitudes_reversed(self, bits: Tile) -> Any:
        return bits ^ (bits >> self.dtype.width - 1 & self.dtype.limits.high)

    def encode(self, x: Tile) -> Tile:
        keys = x.to(self.wide).bitcast(self.dtype)
        if self.is_float:  # Negative NaNs wrap around, from the bottom to the top.
            keys = self._magnitudes_reversed(keys) - ((1 << _MANTISSA_BITS[self.wide]) - 1)
        elif self.wide is not self.dtype:
            keys ^= self.dtype.limits.low
        return ~keys if self._descending else keys

    def decode(self, keys: Tile) -> Tile:
        keys = (~keys if self._descending else keys).to(self.dtype)
        if self.is_float:
            keys = self._magnitudes_reversed(keys + ((1 << _MANTISSA_BITS[self.wide]) - 1))
        elif self.wide is not self.dtype:
            keys ^= self.dtype.limits.low
        return keys.bitcast(self.wide).to(self._dtype)

    def encode_with_ties(self, x: Tile) -> Tile:
        """As `encode`, but both zeros have one key, and so have all NaNs."""
        x = x.to(self.wide)
        return self.encode(where(x != x, float("nan"), where(x == 0, 0, x)) if self.is_float else x)


def _padded(x: Tile, axis: int) -> Tile:
    if (missing := _power_of_two(x.shape[axis]) - x.shape[axis]) == 0:
        return x
    return concatenate([x, full(with_extent(x.shape, axis, missing), 0, x.dtype)], axis)


def _least(keys: Any, axis: int, extent: int, count: int) -> Tile:
    """The `count` least of the first `extent` keys, in order. Up to a power of two, the rest."""
    if extent < keys.shape[axis]:
        keys = where(positions(keys.shape, axis) < extent, keys, keys.dtype.limits.high)
    shape = with_extent(keys.shape, axis, _power_of_two(count))
    return make("sort", keys.dtype, shape, x=keys, axis=axis) if extent > 1 else keys


def _first(x: Tile, axis: int, count: int) -> Tile:
    part: Tile = x[(*[slice(None)] * axis, slice(count))]
    return part


def _with_indices(x: Tile, axis: int, count: int, descending: bool) -> tuple[Tile, Tile]:
    """The first `count` elements of a stable sort, and their positions in `x`."""
    extent, keys = x.shape[axis], _Keys(x.dtype, descending)
    if keys.dtype is Int64:  # No type holds a key and a position, so sort by each half in turn.
        whole = keys.encode_with_ties(x)
        order = _with_indices(whole.to(DTYPES["u32"]), axis, extent, False)[1]
        high = take_along_axis((whole >> 32).to(Int32), order, axis)
        order = take_along_axis(order, _with_indices(high, axis, count, False)[1], axis)
        return take_along_axis(x, order, axis), order
    # From the top, an integer holds the key, the position, and whether the element is -0.0.
    x = _padded(x, axis)
    packed = Int32 if keys.dtype is Int16 and extent <= 1 << 15 else Int64
    half, low = packed.width // 2, positions(x.shape, axis) * 2
    if keys.is_float:
        low |= (x.to(keys.wide).bitcast(keys.dtype) == keys.dtype.limits.low).to(Int32)
    both = _least(keys.encode_with_ties(x).to(packed) << half | low.to(packed), axis, extent, count)
    values = keys.decode(both >> half)
    if keys.is_float:
        values = where(both & 1 != 0, -0.0, values.to(keys.wide)).to(x.dtype)
    indices = (both & (1 << half) - 1).to(Int32) >> 1
    return _first(values, axis, count), _first(indices, axis, count)


def sort(x: Tile, axis: int = -1, descending: bool = False) -> Tile:
    """Sort a tile along an axis.

    As in PyTorch, a NaN is greater than any number. -0.0 comes before 0.0 in ascending order.

    Args:
        x: A tile of any type and extents.
        axis: The axis to sort along.
        descending: Put the greatest element first.

    Returns:
        A tile with the shape and type of `x`.
    """
    check_tile(x, "`x`")
    axis, keys = axis_of(x, axis), _Keys(x.dtype, bool(descending))
    encoded, extent = keys.encode(_padded(x, axis)), x.shape[axis]
    encoded = encoded.to(Int32) if keys.dtype is Int16 else encoded
    return _first(keys.decode(_least(encoded, axis, extent, extent)), axis, extent)


def argsort(x: Tile, axis: int = -1, descending: bool = False) -> Tile:
    """Find the positions that sort a tile along an axis, as ``torch.argsort(stable=True)`` does.

    Args:
        x: A tile of any type and extents. A NaN is greater than any number.
        axis: The axis to sort along.
        descending: Put the greatest element first. Equal elements keep their order either way.

    Returns:
        An `Int32` tile with the shape of `x`.
    """
    check_tile(x, "`x`")
    axis = axis_of(x, axis)
    return _with_indices(x, axis, x.shape[axis], bool(descending))[1]


def topk(x: Tile, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tile, Tile]:
    """Find the `k` greatest elements along an axis, from the greatest, and their positions.

    Args:
        x: A tile of any type and extents. A NaN is greater than any number.
        k: How many to find, a compile-time integer.
        axis: The axis to search along.
        largest: If false, find the least elements, from the least.

    Returns:
        The values and their `Int32` positions, with the extent `k` along `axis`. Of equal
        elements, the one with the lower position comes first.

    Raises:
        ArgumentError: If `k` is not from 1 to the extent of the axis.

    Example:
        ::

            weights, experts = tile.topk(logits, 2)

    Example:
        >>> @cute.kernel
        ... def best_two(x, out):
        ...     values, positions = tile.topk(tile.load(x, 0, 4), 2)
        ...     tile.store(out, tile.stack([values, positions]), (0, 0))
        >>> best_two(np.int32([30, 10, 40, 20]), out := np.zeros((2, 2), np.int32)).launch(block=32)
        >>> out.tolist()
        [[40, 30], [2, 0]]
    """
    check_tile(x, "`x`")
    axis, k = axis_of(x, axis), as_int(k, "`k`")
    if not 1 <= k <= x.shape[axis]:
        raise ArgumentError(
            f"cannot take the top {k} along axis {axis} of the {x!r}",
            fix=f"give a `k` from 1 to {x.shape[axis]}.",
        )
    return _with_indices(x, axis, k, bool(largest))
