"""Layouts of the same memory in wider or narrower elements."""

from __future__ import annotations

from typing import Any

from cute.core import leaves, tuples
from cute.core.layout import Layout, as_layout, concatenate, unchecked_layout
from cute.core.leaves import same
from cute.core.numeric import require
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.core.tuples import Tree
from cute.errors import LayoutError


def _upcast(shape: Tree, stride: Tree, factor: int, whole: Layout) -> Layout:
    if isinstance(shape, tuple):
        return concatenate(_upcast(s, d, factor, whole) for s, d in zip(shape, stride, strict=True))
    if type(stride) is int and stride and factor % stride == 0:
        return unchecked_layout(
            leaves.ceil_div(shape, factor // abs(stride)), stride // abs(stride)
        )
    if not same(shape, 1):
        require(
            leaves.mod(stride, factor) == 0,
            LayoutError,
            "{} cannot be counted in groups of {} elements, because of the stride {}",
            *(whole, factor, stride),
            fix="make each stride a multiple or a divisor of the group's size.",
        )
    return unchecked_layout(shape, leaves.floordiv(stride, factor))


def upcast(layout: Layout, factor: int) -> Layout:
    """The layout of groups of `factor` neighbouring elements. A partial group counts as one."""
    return _upcast(layout.shape, layout.stride, factor, layout) if factor > 1 else layout


def _downcast(layout: Layout, factor: int) -> Layout:
    pairs = layout.leaves()
    units = [i for i, (_, stride) in enumerate(pairs) if same(stride, 1) or same(stride, -1)]
    units = units or [i for i, (extent, _) in enumerate(pairs) if same(extent, 1)]
    if not units:
        raise LayoutError(
            f"{layout} has no mode of stride 1 in which to split its elements",
            fix="recast a contiguous tensor, or prepend a mode 1:1.",
        )
    chosen = next((i for i in units if not same(pairs[i][0], 1)), units[0])
    scaled = [(extent, leaves.mul(stride, factor)) for extent, stride in pairs]
    extent, stride = pairs[chosen]
    scaled[chosen] = (leaves.mul(extent, factor), -1 if same(stride, -1) else 1)
    return unchecked_layout(
        *(tuples.unflatten(part, layout.shape) for part in zip(*scaled, strict=True))
    )


def recast_layout(new_type_bits: int, old_type_bits: int, src_layout: Any) -> Any:
    """Compute the layout of the same memory, counted in elements of another width.

    Args:
        new_type_bits: The width of the new elements.
        old_type_bits: The width of the elements that `src_layout` counts.
        src_layout: A layout, which may be swizzled.

    Returns:
        A layout in the new elements.

    Raises:
        LayoutError: If the strides do not fit wider elements, or there is no mode of stride 1 in
            which to split them into narrower ones.

    Example:
        >>> print(recast_layout(32, 16, Layout((4, 8), (8, 1))))
        (4,4):(4,1)
    """
    if not all(type(bits) is int and bits > 0 for bits in (new_type_bits, old_type_bits)):
        raise LayoutError(
            f"cannot recast from {old_type_bits!r} to {new_type_bits!r} bits",
            fix="pass two positive widths, such as cute.Float32.width.",
        )
    if isinstance(src_layout, ComposedLayout):
        inner, bits = src_layout.inner, src_layout.element_bits
        if not isinstance(inner, Swizzle):
            raise LayoutError(
                f"cannot recast {src_layout}", fix="recast its two layouts separately."
            )
        offset_bits = leaves.mul(src_layout.offset, old_type_bits)
        require(
            leaves.mod(offset_bits, new_type_bits) == 0,
            LayoutError,
            "{} starts inside a {}-bit element",
            *(src_layout, new_type_bits),
            fix="recast before slicing, or slice at a multiple of the new width.",
        )
        return ComposedLayout(
            inner if bits else inner.rescaled(new_type_bits, old_type_bits),
            leaves.floordiv(offset_bits, new_type_bits),
            recast_layout(new_type_bits, old_type_bits, src_layout.outer),
            bits and new_type_bits,
        )
    common = leaves.common_divisor(new_type_bits, old_type_bits)
    layout = upcast(as_layout(src_layout), new_type_bits // common)
    return _downcast(layout, old_type_bits // common) if old_type_bits > common else layout
