"""Where CuTe DSL's slices and tiles differ from those of CuTe C++, which ours follow."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import cute
from cute.core import leaves
from cute.core.layout import Layout, concatenate
from cute.core.numeric import DTYPES
from cute.core.swizzle import ComposedLayout
from cute.core.tensor import AddressSpace, Tensor
from cute.dialects.ir import raw
from cute.dialects.ir.handles import Pointer
from cute.errors import LayoutError

__all__ = ["local_tile", "make_ptr", "make_tensor", "recast_ptr"]


def make_ptr(dtype: Any, value: Any, *args: Any, **kwargs: Any) -> Pointer:
    """`value` may also be a pointer, of which only the address is taken."""
    address = value.toint() if isinstance(value, Pointer) else value
    return cute.make_ptr(dtype, address, *args, **kwargs)


def recast_ptr(ptr: Any, swizzle_: Any = None, dtype: Any = None) -> Pointer:
    """A pointer into global memory is taken to be aligned for its new type, as a cast in C is."""
    if isinstance(ptr, Pointer) and ptr.memspace is AddressSpace.gmem and dtype in DTYPES.values():
        alignment = max(ptr.alignment, dtype.memory_bits // 8)
        ptr = ptr.cast(replace(ptr.type, alignment=alignment))
    return cute.recast_ptr(ptr, swizzle_, dtype)


def make_tensor(iterator: Any, layout: Any) -> Tensor:
    """A slice of a swizzled tensor keeps its offset in its layout here, not in its pointer.

    An address that the program has computed may hold that offset too, and count it twice. One that
    it has swizzled by hand is that of the slice's first element, so the offset is taken off it.
    """
    if (
        isinstance(layout, ComposedLayout)
        and not leaves.same(layout.offset, 0)
        and isinstance(iterator, Pointer)
        and raw.is_from_integer(iterator)
    ):
        swizzle = raw.swizzle_behind(iterator)
        if swizzle and swizzle.rescaled(iterator.dtype.memory_bits, 8) == layout.on_elements:
            on_elements = ComposedLayout(layout.on_elements, layout.offset, layout.outer)
            return cute.make_tensor(iterator - layout(0), on_elements)
        raise LayoutError(
            f"{layout} holds the offset of a slice, which CuTe DSL may move to the slice's pointer",
            fix="use the slice itself; or make the whole tensor at the address, and then slice it.",
        )
    return cute.make_tensor(iterator, layout)


def local_tile(input: Any, tiler: Any, coord: Any, proj: Any = None) -> Any:
    """The one mode of a tiler such as ``(128,)`` is a mode of the result, not a tuple of one.

    A last mode of one element has stride 0, so an index past the tile wraps round.
    """
    tile = cute.local_tile(input, tiler, coord, proj)
    kept = tiler if proj is None else cute.dice(tiler, proj)
    if not isinstance(kept, tuple | list):
        return tile
    modes = list(tile.domain)
    if len(kept) == 1:
        return tile.with_domain(concatenate([modes[0][0], *modes[1:]]))
    if len(modes) == len(kept) and type(kept[-1]) is int and kept[-1] == 1:
        return tile.with_domain(concatenate([*modes[:-1], Layout(1, 0)]))
    return tile
