"""Where a slice of a swizzled tensor keeps its offset: here in its layout, not in its pointer."""

from __future__ import annotations

from typing import Any

import cute
from cute.core import leaves
from cute.core.swizzle import ComposedLayout
from cute.core.tensor import Tensor
from cute.dialects.ir import raw
from cute.dialects.ir.handles import Pointer
from cute.errors import LayoutError

__all__ = ["make_tensor"]


def make_tensor(iterator: Any, layout: Any) -> Tensor:
    """An address that the program has computed may hold that offset too, and count it twice."""
    if (
        isinstance(layout, ComposedLayout)
        and not leaves.same(layout.offset, 0)
        and isinstance(iterator, Pointer)
        and raw.is_from_integer(iterator)
    ):
        raise LayoutError(
            f"{layout} holds the offset of a slice, which CuTe DSL may move to the slice's pointer",
            fix="use the slice itself; or make the whole tensor at the address, and then slice it.",
        )
    return cute.make_tensor(iterator, layout)
