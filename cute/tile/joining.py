"""Joining, splitting and rearranging tiles, and counting their values."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from cute.core.numeric import Boolean, Int32, Integer, Numeric
from cute.errors import ArgumentError, LayoutError
from cute.tile.analysis.axis_layouts import with_extent
from cute.tile.atomics import atomic_add
from cute.tile.memory import load, shared
from cute.tile.values import (
    Axes,
    Tile,
    as_int,
    axis_of,
    check_tile,
    common_type,
    full,
    make,
    positions,
)


def _tiles(tiles: Sequence[Tile]) -> list[Tile]:
    if not (isinstance(tiles, tuple | list) and tiles):
        raise ArgumentError(
            f"this takes a list or a tuple of tiles, not {tiles!r:.80}", fix="write `[a, b]`."
        )
    return [check_tile(each, "each item") for each in tiles]


def concatenate(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Join tiles along an axis that they have.

    Args:
        tiles: Tiles whose shapes differ only along `axis`. Their types combine as for ``+``.
        axis: The axis to join along.

    Returns:
        A tile whose extent along `axis` is the sum of theirs.

    Raises:
        LayoutError: If their other extents differ.
    """
    tiles = _tiles(tiles)
    axis, dtype = axis_of(tiles[0], axis), common_type(tiles)
    if len({(len(x.shape), with_extent(x.shape, axis, 0)) for x in tiles}) > 1:
        raise LayoutError(
            f"cannot join the shapes {', '.join(str(x.shape) for x in tiles)} along axis {axis}",
            fix="make their other extents equal, as with `x.broadcast_to`.",
        )
    if (half := len(tiles) // 2) == 0:
        return tiles[0]
    a, b = (concatenate(part, axis).to(dtype) for part in (tiles[:half], tiles[half:]))
    shape = with_extent(a.shape, axis, a.shape[axis] + b.shape[axis])
    return make("concatenate", dtype, shape, a=a, b=b, axis=axis)


def stack(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Join tiles of one shape along a new axis.

    Args:
        tiles: The tiles. Their types combine as for ``+``.
        axis: The place of the new axis in the result. With -1, a reshape then interleaves them.

    Returns:
        A tile with one more axis, whose extent is ``len(tiles)``.

    Raises:
        LayoutError: If their shapes differ.
    """
    tiles = _tiles(tiles)
    if len({x.shape for x in tiles}) > 1:
        raise LayoutError(
            f"cannot stack the shapes {', '.join(str(x.shape) for x in tiles)}",
            fix="make them equal, as with `x.broadcast_to`.",
        )
    axis, shape = axis_of(tiles[0][None], axis), tiles[0].shape
    return concatenate([x.reshape(*shape[:axis], 1, *shape[axis:]) for x in tiles], axis)


def split(x: Tile, sections: int | Sequence[int], axis: int = 0) -> tuple[Tile, ...]:
    """Cut a tile into parts along an axis, as `numpy.split` does.

    Args:
        x: The tile.
        sections: The number of equal parts, or the increasing positions at which to cut.
        axis: The axis to cut. The parts keep it.

    Returns:
        The parts, which are views of `x`.

    Raises:
        LayoutError: If the parts cannot be equal, or one would be empty.
    """
    axis = axis_of(check_tile(x, "`x`"), axis)
    extent = x.shape[axis]
    if isinstance(sections, tuple | list):
        cuts = [0, *(as_int(each, "a position") for each in sections), extent]
    else:
        count = as_int(sections, "`sections`")
        cuts = [*range(0, extent + 1, extent // count)] if count > 0 == extent % count else [0, 0]
    if any(start >= stop for start, stop in pairwise(cuts)):
        raise LayoutError(
            f"cannot split axis {axis} of the {x!r} by {sections}",
            fix=f"give a count that divides {extent}, or increasing positions inside it.",
        )
    return tuple(x[(*[slice(None)] * axis, slice(*bounds))] for bounds in pairwise(cuts))


def flip(x: Tile, axis: Axes = None) -> Tile:
    """Reverse the order of the elements along some axes.

    Args:
        x: The tile.
        axis: An axis or a tuple of them; by default, all.

    Returns:
        A view of `x` with the same shape.
    """
    axes = check_tile(x, "`x`")._axes(axis)
    flipped: Tile = x[tuple(slice(None, None, -1 if a in axes else 1) for a in range(len(x.shape)))]
    return flipped


def _check_integers(x: Tile, role: str) -> None:
    if not issubclass(check_tile(x, role).dtype, Integer) or x.dtype is Boolean:
        raise ArgumentError(
            f"{role} must be a tile of integers, not the {x!r}",
            fix="convert it with `.to(cute.Int32)`.",
        )


def take_along_axis(x: Tile, indices: Tile, axis: int = -1, *, fill: Numeric | float = 0) -> Tile:
    """Pick elements of `x` by their positions along an axis. It goes through shared memory.

    Args:
        x: The tile to pick from.
        indices: Integers, with as many axes as `x`. Its other extents broadcast with those of `x`.
        axis: The axis that `indices` counts along.
        fill: The result for an index that is negative or too large.

    Returns:
        A tile of the type of `x`, with the extent of `indices` along `axis`.

    Raises:
        LayoutError: If the shapes do not match.
    """
    axis = axis_of(check_tile(x, "`x`"), axis)
    _check_integers(indices, "`indices`")
    pairs = zip(with_extent(x.shape, axis, 1), indices.shape, strict=False)
    if len(indices.shape) != len(x.shape) or any(len({1, *pair}) > 2 for pair in pairs):
        raise LayoutError(
            f"the {indices!r} cannot index axis {axis} of the {x!r}",
            fix="give it as many axes, and along the others the same extents or 1.",
        )
    (table := shared(x.shape, x.dtype)).store(x)
    at = [indices if each == axis else positions(x.shape, each) for each in range(len(x.shape))]
    taken: Tile = load(table, at, fill=fill)
    return taken


def histogram(x: Tile, bins: int, *, mask: Tile | None = None) -> Tile:
    """Count how often each integer from 0 to ``bins - 1`` occurs in a tile.

    Args:
        x: A tile of integers, of any shape. Those outside the range are not counted.
        bins: The number of counts, a compile-time integer.
        mask: If given, only the elements that it marks are counted.

    Returns:
        An `Int32` tile of the shape ``(bins,)``.
    """
    _check_integers(x, "`x`")
    (counts := shared((as_int(bins, "`bins`"),), Int32)).store(0)
    atomic_add(counts, full(x.shape, 1, Int32), (x,), mask=mask)
    return counts.load()
