"""`tile.aligned`: declaring a tensor's alignment for code that is compiled ahead of time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cute.core import leaves, modes, numeric, tuples
from cute.core.layout import Layout, unchecked_layout
from cute.core.numeric import (
    Numeric,
)
from cute.core.tensor import Tensor
from cute.dialects.ir.builder import current
from cute.dialects.ir.nibbles import as_bytes
from cute.errors import AlignmentError
from cute.tensor import check_pointer, recast_tensor
from cute.tile.memory import is_packed


def aligned(tensor: Tensor) -> Tensor:
    """Promise that the rows of a tensor start and end on 16-byte boundaries.

    Vector accesses and TMA need this alignment. A direct call detects it, so you need this function
    only with `cute.compile`. Call it in host code, where each call checks it.

    Args:
        tensor: A tensor, whose rows lie along its mode of stride 1.

    Returns:
        A tensor of the same elements, whose type records the alignment.

    Raises:
        AlignmentError: If no mode has the stride 1, or a call breaks the promise.
    """
    current().check_on_host("tile.aligned")
    pointer = check_pointer(getattr(tensor, "iterator", None), "the iterator of `tensor`")
    if is_packed(tensor):
        return recast_tensor(aligned(as_bytes(tensor)), pointer.dtype)
    width = current().target.vector_bytes
    layout, unit = tensor.layout, width // pointer.type.element_bytes
    pairs = layout.leaves() if isinstance(layout, Layout) else []
    rows = [(leaves.same(e, 1), -at) for at, (e, step) in enumerate(pairs) if leaves.same(step, 1)]
    fix = f"pass contiguous rows of a multiple of {unit} elements; or leave out tile.aligned."
    if not rows:
        raise AlignmentError(f"no mode of {tensor} has the stride 1", fix=fix)
    row, is_empty = -min(rows)[1], modes.size(tensor) == 0

    def checked(leaf: Any, or_else: Any) -> Any:
        message = f"the rows of the layout {{}} of {pointer.dtype} are not {width}-byte aligned"
        numeric.require((leaf % unit == 0) | or_else, AlignmentError, message, layout, fix=fix)
        return leaf // unit * unit if leaves.divisor(leaf) % unit else leaf  # Now provably aligned.

    shape = [checked(e, is_empty) if at == row else e for at, (e, _) in enumerate(pairs)]
    stride = [
        s if at == row else checked(s, (e == 1) | is_empty) for at, (e, s) in enumerate(pairs)
    ]
    address: Numeric = pointer.toint()
    message = f"the tensor starts {{}} bytes past a {width}-byte boundary"
    numeric.require(address % width == 0, AlignmentError, message, address % width, fix=fix)
    start = pointer.cast(replace(pointer.type, alignment=max(pointer.alignment, width)))
    trees = (tuples.unflatten(each, layout.shape) for each in (shape, stride))
    return Tensor(start, unchecked_layout(*trees))
