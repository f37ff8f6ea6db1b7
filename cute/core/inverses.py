"""Complements and inverses, and what follows from them."""

from __future__ import annotations

import sys
from itertools import accumulate, groupby, pairwise
from typing import Any

from cute.core import leaves, modes, tuples
from cute.core.basis import ScaledBasis
from cute.core.layout import (
    Layout,
    Shaped,
    as_layout,
    compact_strides,
    concatenate,
    domain_of,
    from_leaves,
    unchecked_layout,
)
from cute.core.leaves import Leaf, same
from cute.core.numeric import require
from cute.core.simplify import coalesce_static, filter, merged
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.core.tuples import Tree, flatten_to_tuple
from cute.errors import LayoutError


def _indexed_leaves(layout: Layout) -> list[tuple[Leaf, Leaf, Leaf]]:
    """Each coalesced mode's extent, its stride, and its stride in the index."""
    pairs = merged(layout.leaves())
    if any(isinstance(stride, ScaledBasis) for _, stride in pairs):
        raise LayoutError(
            f"{layout} gives coordinates, not offsets", fix="use a layout with integer strides."
        )
    steps = accumulate((extent for extent, _ in pairs[:-1]), leaves.mul, initial=1)
    return [(extent, stride, step) for (extent, stride), step in zip(pairs, steps, strict=False)]


def _by_stride(layout: Layout, purpose: str) -> list[tuple[Leaf, Leaf, Leaf]]:
    """The modes with nonzero strides, from the smallest stride to the largest."""
    strided = [mode for mode in _indexed_leaves(layout) if not same(mode[1], 0)]
    strides = [stride for _, stride, _ in strided]
    if any(type(stride) is int and stride < 0 for stride in strides):
        raise LayoutError(
            f"{layout} has a negative stride, so it has no {purpose}", fix="use positive strides."
        )
    if all(type(stride) is int for stride in strides):
        return sorted(strided, key=lambda mode: mode[1])
    chain = _chain(strided) if len(strided) > 1 else strided
    if len(chain) < len(strided):
        raise LayoutError(
            f"the order of the strides of {layout} is unknown, so it has no {purpose}",
            fix="use compile-time strides, or work on one mode at a time.",
        )
    return chain


def _chain(candidates: list[tuple[Leaf, Leaf, Leaf]]) -> list[tuple[Leaf, Leaf, Leaf]]:
    """The modes that are known to cover offsets 0, 1, 2, ... without a gap, in that order."""
    chain: list[tuple[Leaf, Leaf, Leaf]] = []
    remaining, covered = list(candidates), 1
    while found := [i for i, mode in enumerate(remaining) if same(mode[1], covered)]:
        chain.append(remaining.pop(found[0]))
        covered = leaves.mul(covered, chain[-1][0]) if remaining else 0
    return chain


def complement(input: Layout, cotarget: Any = None) -> Layout:
    """Compute the layout of the offsets at which copies of `input` start, to cover `cotarget`.

    Law: no offset of the result but 0 is an offset of `input`, and the two together, as modes of
    one layout, are injective wherever `input` is.

    Args:
        input: A layout or a shape.
        cotarget: The size or the shape to cover. By default it is the cosize of `input`.

    Returns:
        A layout whose offsets increase.

    Raises:
        LayoutError: If the modes of `input` overlap, a stride is negative, or the order of its
            run-time strides is unknown.

    Example:
        >>> print(complement(Layout((2, 2), (1, 6)), 24))
        (3,2):(2,12)
    """
    layout = filter(as_layout(input))
    return _complement(layout, modes.cosize(layout) if cotarget is None else modes.shape(cotarget))


def tile_starts(tile: Layout, extents: Tree) -> Layout:
    """The complement of `tile`, with a check that its copies leave no index between them."""
    layout = filter(tile)
    starts = _complement(layout, extents)
    strided = _by_stride(layout, "complement")
    for (extent, below, _), (_, stride, _) in pairwise(strided):
        covered = leaves.mul(extent, below)
        require(
            same(stride, covered) or leaves.mod(stride, leaves.at_least_one(covered)) == 0,
            LayoutError,
            "copies of the tile {} would miss elements: its stride {} is not a multiple of {}",
            *(tile, stride, covered),
            fix="make each stride a multiple of all that the smaller strides cover.",
        )
    return starts


def _complement(layout: Layout, target: Tree) -> Layout:
    gaps, covered = [], 1
    for extent, stride, _ in _by_stride(layout, "complement"):
        gap = 1 if same(stride, covered) else leaves.floordiv(stride, leaves.at_least_one(covered))
        require(
            gap > 0,
            LayoutError,
            "{} has no complement, because its modes overlap",
            layout,
            fix="use a layout that gives each offset at most once.",
        )
        gaps.append((gap, covered))
        covered = leaves.mul(stride, extent)
    counts = flatten_to_tuple(tuples.ceil_div(target, leaves.at_least_one(covered)))
    rest = tuple(tuples.product(tuple(run)) for _, run in groupby(counts, tuples.is_static_leaf))
    return coalesce_static(
        concatenate([from_leaves(gaps), unchecked_layout(rest, compact_strides(rest, covered))])
    )


def _unswizzled_first(layout: ComposedLayout, inverse: Layout, count: Leaf) -> ComposedLayout:
    """A swizzle undoes itself, so the inverse applies it and then the inverse of the rest."""
    if not isinstance(layout.inner, Swizzle):
        raise LayoutError(f"cannot invert {layout}", fix="invert its two layouts separately.")
    unswizzle = ComposedLayout(layout.on_elements, 0, count)
    return ComposedLayout(inverse, leaves.mul(layout.offset, -1), unswizzle)


def right_inverse(input: Layout | ComposedLayout) -> Any:
    """Compute the longest layout that finds the offsets 0, 1, 2, ... in `input`.

    Law: ``input(right_inverse(input)(i)) == i`` for each ``i`` in the result's domain.

    Args:
        input: A layout, which may be swizzled.

    Returns:
        A layout from an offset to the index at which `input` gives it.

    Example:
        >>> print(right_inverse(Layout((3, 2), (2, 1))))
        (2,3):(3,1)
    """
    if isinstance(input, ComposedLayout):
        inverse, span = right_inverse(input.outer), getattr(input.on_elements, "span", 1)
        whole_spans = leaves.mul(leaves.floordiv(modes.size(inverse), span), span)
        count = leaves.at_least_one(whole_spans) if same(input.offset, 0) else 0
        return _unswizzled_first(input, inverse, count)
    chain = _chain(_indexed_leaves(as_layout(input)))
    return from_leaves(merged((extent, step) for extent, _, step in chain))


def left_inverse(input: Layout | ComposedLayout) -> Any:
    """Compute a layout that maps each offset of `input` back to an index that gives it.

    Law: ``input(left_inverse(input)(input(i))) == input(i)``.

    Args:
        input: A layout, which may be swizzled.

    Returns:
        A layout from offsets to indices.

    Raises:
        LayoutError: If modes overlap, or a stride is not a multiple of the next smaller one.

    Example:
        >>> print(left_inverse(Layout((8, 8), (1, 32))))
        (32,8):(1,8)
    """
    if isinstance(input, ComposedLayout):
        return _unswizzled_first(input, left_inverse(input.outer), modes.footprint(input))
    layout = as_layout(input)
    strided = _by_stride(layout, "left inverse")
    if not strided:
        return coalesce_static(layout)
    pairs, (last_extent, last_stride, last_step) = [], (1, 1, 0)
    for extent, stride, step in strided:
        ratio = leaves.floordiv(stride, leaves.at_least_one(last_stride))
        require(
            (leaves.mul(ratio, last_stride) == stride) & (ratio >= last_extent),
            LayoutError,
            "{} has no left inverse: stride {} is not a multiple of {} that clears its {} steps",
            *(layout, stride, last_stride, last_extent),
            fix="use modes that do not overlap, each stride a multiple of the next smaller one.",
        )
        pairs.append((ratio, last_step))
        last_extent, last_stride, last_step = extent, stride, step
    return from_leaves(merged([*pairs, (last_extent, last_step)]))


def _unswizzled_run(x: Shaped) -> int:
    """How many neighbouring elements stay together under any swizzle of `x`."""
    layout = getattr(x, "layout", x)
    pointer = getattr(getattr(x, "iterator", None), "type", None)
    if pointer and (swizzle := getattr(pointer, "swizzle", None)):
        run_bytes = min(1 << swizzle.num_base, pointer.alignment)
        return min(max(int(run_bytes * 8 // pointer.dtype.memory_bits), 1), _unswizzled_run(layout))
    if not isinstance(layout, ComposedLayout):
        return sys.maxsize
    inner = layout.on_elements
    if not isinstance(inner, Swizzle):
        return 1
    run = leaves.common_divisor(1 << inner.num_base, layout.offset)
    return run if inner.num_bits else sys.maxsize


def max_common_layout(a: Shaped, b: Shaped) -> Layout:
    """Find the longest run of offsets 0, 1, 2, ... that `a` and `b` have at the same indices.

    Law: ``a(result(i)) == i == b(result(i))``.

    Args:
        a: A layout or a tensor.
        b: Another layout or tensor.

    Returns:
        The compile-time layout of those indices.

    Example:
        >>> print(max_common_layout(Layout((3, 8), (1, 3)), Layout((3, 8), (1, 6))))
        3:1
    """
    limit = min(_unswizzled_run(a), _unswizzled_run(b))
    common = []
    in_a, in_b = (right_inverse(domain_of(x)).leaves() for x in (a, b))
    for (extent_a, step_a), (extent_b, step_b) in zip(in_a, in_b, strict=False):
        if type(step_a) is not int or not same(step_a, step_b):
            break
        extent = min(leaves.divisor(extent_a), leaves.divisor(extent_b), limit)
        common.append((extent, step_a))
        if not (same(extent, extent_a) and same(extent, extent_b)):
            break
        limit //= max(extent, 1)
    return from_leaves(merged(common))


def max_common_vector(a: Shaped, b: Shaped) -> Leaf:
    """Count how many elements can be copied between `a` and `b` as one vector.

    Args:
        a: A layout or a tensor.
        b: Another layout or tensor.

    Returns:
        The size of `max_common_layout`.

    Example:
        >>> cute.max_common_vector(cute.Layout((4, 8)), cute.Layout((4, 8), (1, 16)))
        4
    """
    return modes.size(max_common_layout(a, b))
