"""The size of the array that a pointer or a tensor view points into."""

from __future__ import annotations

from typing import Any, NamedTuple

from cute.core.numeric import Int64
from cute.dialects.ir.builder import current
from cute.dialects.ir.packing import unpack
from cute.dialects.ir.types import TensorType, from_text, text_of
from cute.dialects.lowering.overflow import matchers
from cute.dialects.lowering.overflow.ranges import HostView, greatest

_VIEWS = ("cute.make_tensor", "cute.iterator_of", "cute.offset", "cute.cast_ptr")


class Origin(NamedTuple):
    """The first and last tensors known to the host on the def-use chain from a view to its memory.

    Both are None for a raw pointer. `is_moved` says that the view starts at an offset.
    """

    nearest: Any
    root: Any
    is_moved: bool


def origin_of(view: Any, host: HostView) -> Origin:
    tensors, is_moved = [], False
    while view is not None:
        if str(view.type).startswith("!cute.tensor") and host.knows(view):
            tensors.append(view)
        operator, operands = matchers.definition_of(view)
        is_moved |= operator == "cute.offset" and not tensors
        if view in host.passed:
            view = host.passed[view]
        elif operator == "scf.if":
            view = matchers.branch_values(view)[0] if not host.knows(view) else None
        elif operator in _VIEWS:
            view = operands[0]
        else:
            view = (carried := matchers.carried_by(view)) and carried.initial
    return Origin(tensors[0], tensors[-1], is_moved) if tensors else Origin(None, None, is_moved)


def _modes(tensor: Any, host: HostView) -> list[tuple[Any, Any]]:
    kind = from_text(str(tensor.type))
    assert isinstance(kind, TensorType)
    packed = current().emit("cute.layout_of", text_of(kind.layout), tensor=host.value(tensor))
    layout = unpack(packed, kind.layout)
    return [(Int64(e), Int64(s)) for e, s in getattr(layout, "outer", layout).leaves()]


def _element_bits(view: Any) -> int:
    kind = from_text(str(view.type))
    bits: int = getattr(kind, "iterator", kind).dtype.memory_bits
    return bits


def longest_mode(tensor: Any, host: HostView) -> Any:
    return greatest(Int64(0), *(extent for extent, _ in _modes(tensor, host)))


def span_of(tensor: Any, view: Any, host: HostView) -> Any:
    """The larger of the tensor's size and cosize, in elements of `view`."""
    count, reach = Int64(1), Int64(1)
    for extent, stride in _modes(tensor, host):
        count, reach = count * extent, reach + abs(stride) * (extent - 1)
    span, ours, theirs = greatest(count, reach), _element_bits(view), _element_bits(tensor)
    return span if ours == theirs else span * theirs // ours
