"""Divides, which cut a layout into tiles, and products, which repeat one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cute.core import leaves, modes, tuples
from cute.core.compose import as_tile, composition
from cute.core.inverses import complement, tile_starts
from cute.core.layout import (
    Layout,
    Shaped,
    ShapedT,
    as_layout,
    concatenate,
    domain_of,
    from_leaves,
    make_ordered_layout,
    memoized,
    unchecked_layout,
)
from cute.core.leaves import Leaf
from cute.core.modes import append_ones, cosize, dice, rank, size, slice_
from cute.core.numeric import Int32, Operators, Uint16, require
from cute.core.simplify import by_mode, merged
from cute.core.tuples import Tree, pretty_str
from cute.errors import LayoutError

Split = Callable[[Layout, Layout], Layout]
"""Gives a layout of two modes: within a tile, and from tile to tile."""


@memoized
def _divide(layout: Layout, tile: Layout) -> Layout:
    require(size(tile) > 0, LayoutError, "the tile {} is empty", tile, fix="use positive extents.")
    extents = from_leaves(merged(layout.leaves(), run_time=True)).shape
    divided: Layout = composition(layout, concatenate([tile, tile_starts(tile, extents)]))
    return divided


@memoized
def _multiply(block: Layout, tiler: Layout) -> Layout:
    places = complement(block, leaves.mul(size(block), cosize(tiler)))
    if type(found := size(places)) is type(needed := cosize(tiler)) is int and found < needed:
        # The block has gaps that no copy fits into, so the copies reach further.
        places = complement(block, leaves.mul(cosize(block), 2 * needed))
    return concatenate([block, composition(places, tiler)])


def _logical(split: Split, layout: Layout, tiler: Any) -> Layout:
    if tiler is None:
        return layout
    if isinstance(tiler, tuple | list):
        return concatenate(by_mode(lambda m, t: _logical(split, m, t), layout, tuple(tiler)))
    return split(layout, as_tile(tiler))


def _zipped(split: Split, layout: Layout, tiler: Any) -> Layout:
    if tiler is None:
        return concatenate([unchecked_layout(1, 0), layout])
    if not isinstance(tiler, tuple | list):
        return split(layout, as_tile(tiler))
    parts = by_mode(lambda mode, tile: _zipped(split, mode, tile), layout, tuple(tiler))
    pairs, untouched = parts[: len(tiler)], parts[len(tiler) :]
    tiles = concatenate(pair[0] for pair in pairs)
    return concatenate([tiles, concatenate([*(pair[1] for pair in pairs), *untouched])])


def _unpacked(layout: Layout) -> list[Layout]:
    return list(layout) if rank(layout) > 1 else [layout]


def _tiled(split: Split, layout: Layout, tiler: Any) -> Layout:
    tile, rest = _zipped(split, layout, tiler)
    return concatenate([tile, *_unpacked(rest)])


def _flat(split: Split, layout: Layout, tiler: Any) -> Layout:
    tile, rest = _zipped(split, layout, tiler)
    return concatenate([*_unpacked(tile), *_unpacked(rest)])


def _apply(form: Callable[[Split, Layout, Any], Layout], split: Split, x: Any, tiler: Any) -> Any:
    domain = form(split, domain_of(x), tiler)
    return x.with_domain(domain)


def logical_divide(target: ShapedT, tiler: Any) -> ShapedT:
    """Split `target` into (tile, rest); with a tuple for `tiler`, split each mode in that way.

    A last tile that reaches past the end is kept, so the rest rounds up.

    Law: ``logical_divide(a, t) == composition(a, (t, complement(t, size(a))))``.

    Args:
        target: The layout or tensor to divide.
        tiler: A layout or an integer, or a tuple with one for each mode. None skips a mode.

    Returns:
        The divided layout, or a tensor if `target` is one.

    Raises:
        LayoutError: If the tile is empty, or no layout describes the result.

    Example:
        >>> print(logical_divide(Layout((8, 6), (6, 1)), (4, 2)))
        ((4,2),(2,3)):((6,24),(1,2))
    """
    return _apply(_logical, _divide, target, tiler)


def zipped_divide(target: ShapedT, tiler: Any) -> ShapedT:
    """Divide into tiles, with the tile as the first mode and the choice of tile as the second.

    Args:
        target: The layout or tensor to divide.
        tiler: A layout or an integer, or a tuple with one for each mode. None skips a mode.

    Returns:
        `logical_divide`, regrouped as ((tile M, tile N), (rest M, rest N, ...)).

    Example:
        >>> print(zipped_divide(Layout((10, 6), (6, 1)), (4, 3)))
        ((4,3),(3,2)):((6,1),(24,3))
    """
    return _apply(_zipped, _divide, target, tiler)


def tiled_divide(target: ShapedT, tiler: Any) -> ShapedT:
    """Divide into tiles, with the tile as the first mode and the rest as separate modes.

    Args:
        target: The layout or tensor to divide.
        tiler: A layout or an integer, or a tuple with one for each mode. None skips a mode.

    Returns:
        `logical_divide`, regrouped as ((tile M, tile N), rest M, rest N, ...).

    Example:
        >>> print(cute.tiled_divide(cute.Layout((8, 6)), (4, 3)))
        ((4,3),2,2):((1,8),4,24)
    """
    return _apply(_tiled, _divide, target, tiler)


def flat_divide(target: ShapedT, tiler: Any) -> ShapedT:
    """Divide into tiles, with every part as a top-level mode.

    Args:
        target: The layout or tensor to divide.
        tiler: A layout or an integer, or a tuple with one for each mode. None skips a mode.

    Returns:
        `logical_divide`, regrouped as (tile M, tile N, rest M, rest N, ...).

    Example:
        >>> print(cute.flat_divide(cute.Layout((8, 6)), (4, 3)))
        (4,3,2,2):(1,8,4,24)
    """
    return _apply(_flat, _divide, target, tiler)


def logical_product(block: ShapedT, tiler: Any) -> ShapedT:
    """Repeat `block` in the pattern of `tiler`; with a tuple for `tiler`, repeat each mode.

    Law: mode 0 is `block`, and mode 1 is ``composition(complement(block), tiler)``.

    Args:
        block: The layout or tensor to repeat.
        tiler: A layout or an integer, or a tuple with one for each mode. None skips a mode.

    Returns:
        A layout of (block, copies), or one such pair for each mode of a tuple.

    Example:
        >>> print(logical_product(Layout(4, 1), 2))
        (4,2):(1,4)
    """
    return _apply(_logical, _multiply, block, tiler)


def zipped_product(block: ShapedT, tiler: Any) -> ShapedT:
    """Repeat `block`, with the block as the first mode and the copies as the second.

    Args:
        block: The layout or tensor to repeat.
        tiler: A layout or an integer, or a tuple with one for each mode. None skips a mode.

    Returns:
        `logical_product`, regrouped as ((M, N), (copies in M, copies in N, ...)).
    """
    return _apply(_zipped, _multiply, block, tiler)


def tiled_product(block: ShapedT, tiler: Any) -> ShapedT:
    """Repeat `block`, with the block as the first mode and the copies as separate modes.

    Args:
        block: The layout or tensor to repeat.
        tiler: A layout or an integer, or a tuple with one for each mode. None skips a mode.

    Returns:
        `logical_product`, regrouped as ((M, N), copies in M, copies in N, ...).
    """
    return _apply(_tiled, _multiply, block, tiler)


def flat_product(block: ShapedT, tiler: Any) -> ShapedT:
    """Repeat `block`, with every part as a top-level mode.

    Args:
        block: The layout or tensor to repeat.
        tiler: A layout or an integer, or a tuple with one for each mode. None skips a mode.

    Returns:
        `logical_product`, regrouped as (M, N, copies in M, copies in N, ...).
    """
    return _apply(_flat, _multiply, block, tiler)


def _interleave(block: Shaped, tiler: Any, *, block_first: bool) -> Any:
    layouts = (domain_of(block), as_layout(tiler))
    count = max(map(rank, layouts))
    blocks, copies = _multiply(*(concatenate(append_ones(layout, count)) for layout in layouts))
    pairs = zip(blocks, copies, strict=True)
    return block.with_domain(
        concatenate(concatenate(pair if block_first else pair[::-1]) for pair in pairs)
    )


def blocked_product(block: ShapedT, tiler: Layout) -> ShapedT:
    """Arrange whole copies of `block` side by side, in the pattern of `tiler`.

    Args:
        block: The layout or tensor to repeat.
        tiler: The layout of the copies.

    Returns:
        A layout of ((M, copies), (N, copies)).

    Example:
        >>> print(blocked_product(Layout((2, 2)), Layout((3, 4))))
        ((2,3),(2,4)):((1,4),(2,12))
    """
    return _interleave(block, tiler, block_first=True)


def raked_product(block: ShapedT, tiler: Layout) -> ShapedT:
    """Interleave copies of `block`, in the pattern of `tiler`.

    Args:
        block: The layout or tensor to repeat.
        tiler: The layout of the copies.

    Returns:
        A layout of ((copies, M), (copies, N)).

    Example:
        >>> print(raked_product(Layout((2, 2)), Layout((3, 4))))
        ((3,2),(4,2)):((4,1),(12,2))
    """
    return _interleave(block, tiler, block_first=False)


def tile_to_shape(atom: ShapedT, trg_shape: Tree, order: Tree = None) -> ShapedT:
    """Repeat `atom` until it fills `trg_shape`.

    Args:
        atom: The layout to repeat, which may be swizzled.
        trg_shape: The shape to fill.
        order: A number for each mode. The copies are laid out from the mode with the lowest to that
            with the highest, by default from left to right.

    Returns:
        A layout whose modes have the sizes of `trg_shape`.

    Raises:
        LayoutError: If the atom does not divide the shape.

    Example:
        >>> print(tile_to_shape(Layout((2, 2), (2, 1)), (4, 6), order=(1, 0)))
        ((2,2),(2,3)):((2,12),(1,4))
    """
    target = tuples.product_each(tuples.as_int_tuple(trg_shape, "shape"))
    block = append_ones(atom, max(len(target), rank(domain_of(atom))))
    extents = tuples.product_each(block.shape)
    for whole, part in tuples.zip_modes(target, extents, "target shape"):
        if type(whole) is int and type(part) is int and (not part or whole % part):
            raise LayoutError(
                f"copies of {atom} cannot fill the shape {pretty_str(trg_shape)}",
                fix=f"make the extent {whole} a multiple of {part}, or use a smaller atom.",
            )
    counts = tuples.ceil_div(target, extents)
    copies = Layout(counts) if order is None else make_ordered_layout(counts, tuples.modes(order))
    return blocked_product(block, copies)


def ceil_div(input: Any, tiler: Any) -> Tree:
    """Divide and round up, to count the tiles that cover a shape.

    Args:
        input: An integer, a shape, a layout or a tensor. A tile or a `TensorSSA` is divided element
            by element.
        tiler: The divisor: an integer, a shape or a layout.

    Returns:
        The number of tiles in each mode.

    Example:
        >>> ceil_div(1000, 128), ceil_div((10, 6), (4, 3))
        (8, (3, 2))
    """
    if any(isinstance(x, Operators) and hasattr(x, "shape") for x in (input, tiler)):
        values: Any = input  # A tile or a vector stands for its elements, not for its shape.
        return values // tiler + (values % tiler != 0)
    if isinstance(tiler, Layout):
        return complement(tiler, modes.shape(input)).shape
    return tuples.ceil_div(modes.shape(input), modes.shape(tiler))


def local_tile(input: ShapedT, tiler: Any, coord: Tree, proj: Tree = None) -> ShapedT:
    """Divide `input` into tiles, and select one, as a block does to find its part of a tensor.

    Args:
        input: The layout or tensor to divide.
        tiler: The shape of a tile, or any tiler that `zipped_divide` takes.
        coord: The index of the tile in each mode. None keeps all the tiles of that mode.
        proj: Drops the entries of `tiler` and `coord` where it holds None, so that one (M, N, K)
            tiler serves A, B and C. Entries of `coord` past its end stay, and choose along the
            modes that `tiler` leaves whole.

    Returns:
        The modes of the tile, followed by a mode for each None in `coord`.

    Example:
        >>> print(local_tile(Layout((8, 12), (12, 1)), (4, 3), (1, None)))
        (4,3,4):(12,1,3)
    """
    if proj is not None:
        extra = rank(coord) - rank(proj) if isinstance(proj, tuple | list) else 0
        kept = (*proj, *[1] * extra) if extra > 0 else proj
        tiler, coord = dice(tiler, proj), dice(coord, kept)
    tiles = zipped_divide(input, tiler)
    inside = tuples.repeat(None, rank(tiles, 0))
    if isinstance(coord, tuple | list):
        coord = (*coord, *[None] * (rank(tiles, 1) - len(coord)))
        coord = coord if isinstance(tiles.shape[1], tuple) or len(coord) > 1 else coord[0]
    return slice_(tiles, (inside, coord))


def local_partition(target: ShapedT, tiler: Any, index: Leaf, proj: Tree = 1) -> ShapedT:
    """Tile `target` with a grid of threads, and select the elements of one thread.

    Args:
        target: The layout or tensor to divide.
        tiler: The layout from a position in the grid to a thread's index.
        index: The thread's index.
        proj: Drops the modes of `tiler` where it holds None.

    Returns:
        The thread's element of every tile.

    Raises:
        LayoutError: If there is no such thread.

    Example:
        >>> print(local_partition(Layout((8, 6)), Layout((4, 2)), 5))
        (2,3):(4,16)
    """
    threads, index = as_layout(tiler), tuples.as_int_tuple(index, "thread index")
    count = cosize(threads) if modes.is_static(threads) else None
    if isinstance(index, tuple) or (count is not None and not tuples.is_inside(index, count)):
        raise LayoutError(
            f"there is no thread {pretty_str(index)} in {threads}",
            fix="pass one index, such as cute.arch.thread_idx()[0].",
        )
    coord = dice(tuples.modes(threads.get_flat_coord(index)), proj)
    tiles = zipped_divide(target, dice(tuples.product_each(threads.shape), proj))
    return slice_(tiles, (coord, tuples.repeat(None, rank(tiles, 1))))


def make_layout_image_mask(lay: Layout, coord: Tree, mode: int) -> Any:
    """Compute a TMA multicast mask: a bit for each value of `lay` along `mode` through `coord`.

    Args:
        lay: A compile-time layout from a block's position in its cluster to its rank.
        coord: The position of one block.
        mode: The mode along which blocks share the data.

    Returns:
        A 16-bit mask.

    Raises:
        LayoutError: If `lay` has a value above 15.

    Example:
        >>> bin(make_layout_image_mask(Layout((2, 4)), (1, 3), mode=1))
        '0b10101010'
    """
    mode = tuples.as_count(mode, "mode")
    along = modes.static(modes.get(lay, mode))
    if cosize(modes.static(lay)) > 16:
        raise LayoutError(f"{lay} has values past 15", fix="a cluster has at most 16 blocks.")
    others = list(tuples.modes(coord))
    others[mode] = 0
    first = lay(tuple(others) if isinstance(coord, tuple) else 0)
    mask = sum({1 << along(index) for index in range(size(along))})
    return mask << first if type(first) is int else Uint16(Int32(mask) << Int32(first))
