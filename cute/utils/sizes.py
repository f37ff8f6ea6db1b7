"""The size and alignment of allocations in shared memory."""

from __future__ import annotations

from typing import Any, NamedTuple

from cute.core import modes
from cute.core.layout import Layout, as_layout
from cute.core.numeric import DType, check_dtype
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.core.tensor import MAX_ALIGNMENT
from cute.core.tuples import as_count, round_up
from cute.errors import ArgumentError


def bytes_of(dtype: DType, count: int = 1) -> int:
    """Elements narrower than a byte are packed."""
    return (count * dtype.memory_bits + 7) // 8


def as_alignment(byte_alignment: Any) -> int:
    alignment = as_count(byte_alignment, "byte alignment")
    if not 0 < alignment <= MAX_ALIGNMENT or alignment & (alignment - 1):
        raise ArgumentError(
            f"cannot align to {alignment} bytes", fix=f"use a power of two up to {MAX_ALIGNMENT}."
        )
    return alignment


class TensorExtent(NamedTuple):
    """A tensor's `layout` reaches `count` elements. Its swizzle repeats every `period` bytes."""

    layout: Layout | ComposedLayout
    count: Any
    period: int


def tensor_extent(dtype: DType, layout: Any, swizzle: Swizzle | None) -> TensorExtent:
    """`swizzle` acts on byte addresses."""
    check_dtype(dtype)
    shaped = layout if isinstance(layout, ComposedLayout) else as_layout(layout)
    on_bytes = (
        shaped.inner if isinstance(shaped, ComposedLayout) and shaped.element_bits else swizzle
    )
    if swizzle is not None and swizzle != on_bytes:
        raise ArgumentError(
            f"the layout {shaped} brings its own swizzle, which is not {swizzle}",
            fix="leave out `swizzle`, or pass the layout's `.outer`.",
        )
    count = modes.footprint(shaped)
    if not isinstance(on_bytes, Swizzle):
        return TensorExtent(shaped, count, 1)
    if on_bytes.span > MAX_ALIGNMENT:
        raise ArgumentError(
            f"{on_bytes} permutes runs of {on_bytes.span} bytes, but shared memory is "
            f"aligned to {MAX_ALIGNMENT}, so accesses could leave the allocation",
            fix="swizzle element offsets instead, with cute.make_composed_layout.",
        )
    count = round_up(count, max(on_bytes.span * 8 // dtype.memory_bits, 1))
    return TensorExtent(shaped, count, min(on_bytes.period, MAX_ALIGNMENT))
