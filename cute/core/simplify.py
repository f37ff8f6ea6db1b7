"""Simpler forms of a layout."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from cute.core import leaves
from cute.core.layout import (
    Layout,
    concatenate,
    from_leaves,
    on_domain,
    unchecked_layout,
    without_broadcasts,
)
from cute.core.leaves import Leaf, same
from cute.core.tuples import Tree, as_tree, is_static_leaf, pretty_str
from cute.errors import LayoutError


def by_mode(
    function: Callable[[Layout, Tree], Layout], layout: Layout, guide: tuple[Tree, ...]
) -> list[Layout]:
    """Apply `function` to each mode that `guide` has an entry for; keep the modes beyond."""
    parts = list(layout)
    if len(guide) > len(parts):
        raise LayoutError(
            f"{pretty_str(guide)} has {len(guide)} modes, but {layout} has only {len(parts)}",
            fix="give at most one entry for each mode.",
        )
    return [*map(function, parts, guide), *parts[len(guide) :]]


def _is_product(product: Leaf, a: Leaf, b: Leaf) -> bool:
    """Run-time products are recognised by their operands, so both orders are tried."""
    return same(leaves.mul(a, b), product) or same(leaves.mul(b, a), product)


def merged(
    pairs: Iterable[tuple[Leaf, Leaf]], *, run_time: bool = False
) -> list[tuple[Leaf, Leaf]]:
    """Drop extents of 1, and join each mode to the last if it is contiguous with it.

    A run-time extent joins only if `run_time`, since that hides its neighbour's static extent.
    """
    result: list[tuple[Leaf, Leaf]] = []
    for extent, stride in pairs:
        if same(extent, 1):
            continue
        if result:
            last_extent, last_stride = result[-1]
            comparable = run_time or all(map(is_static_leaf, (extent, last_extent, last_stride)))
            if comparable and _is_product(stride, last_extent, last_stride):
                result[-1] = (leaves.mul(last_extent, extent), last_stride)
                continue
        result.append((extent, stride))
    return result


@on_domain
def coalesce(input: Layout, target_profile: Tree = None) -> Layout:
    """Merge modes, to give the layout with the fewest that maps each index as `input` does.

    Modes with run-time extents merge if that is right for every value, as in ``(4,n):(1,4)`` and
    ``(n,m):(1,n)``.

    Law: ``coalesce(a)(i) == a(i)`` for ``i < size(a)``, and the size is kept.

    Args:
        input: A layout or a tensor.
        target_profile: A tuple whose nesting is kept: each of its modes is coalesced on its own.

    Returns:
        The simplified layout, or a tensor if `input` is one.

    Example:
        >>> print(coalesce(Layout((2, (1, 6)), (1, (6, 2)))))
        12:1
    """
    return _coalesce(input, target_profile, run_time=True)


@on_domain
def coalesce_static(input: Layout, target_profile: Tree = None) -> Layout:
    """As `coalesce`, but run-time modes are not merged, so that static extents remain visible."""
    return _coalesce(input, target_profile, run_time=False)


def _coalesce(layout: Layout, profile: Tree, *, run_time: bool) -> Layout:
    if isinstance(profile, tuple | list):
        return concatenate(by_mode(partial(_coalesce, run_time=run_time), layout, tuple(profile)))
    return from_leaves(merged(layout.leaves(), run_time=run_time))


@on_domain
def filter_zeros(input: Layout, target_profile: Tree = None) -> Layout:
    """Give extent 1 to each mode whose stride is 0.

    Args:
        input: A layout or a tensor.
        target_profile: Numbers to test for 0, in place of the strides.

    Returns:
        A layout or a tensor with the same modes and strides.

    Example:
        >>> print(filter_zeros(Layout((3, 5), (0, 1))))
        (1,5):(0,1)
    """
    guide = input.stride if target_profile is None else as_tree(target_profile)
    return unchecked_layout(without_broadcasts(input.shape, guide), input.stride)


@on_domain
def filter(input: Layout) -> Layout:
    """Drop the modes of stride 0, and coalesce the rest. The set of offsets is kept.

    Args:
        input: A layout or a tensor.

    Returns:
        The simplified layout, or a tensor if `input` is one.

    Example:
        >>> print(filter(Layout((4, 3, 2), (1, 0, 4))))
        8:1
    """
    return coalesce(filter_zeros(input))
