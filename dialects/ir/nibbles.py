"""Memory of 4- and 6-bit elements. It is accessed as bytes, so the lowering never meets it."""

from __future__ import annotations

from dataclasses import replace
from math import gcd
from typing import Any

from cute.core import leaves, modes, tuples
from cute.core.leaves import Leaf
from cute.core.numeric import Uint4, Uint8, Uint32
from cute.core.recast import recast_layout
from cute.core.swizzle import ComposedLayout
from cute.core.tensor import AddressSpace, Tensor
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.vectors import TensorSSA, from_scalars, regrouped
from cute.errors import AlignmentError


def byte_pointer(pointer: Any) -> Any:
    return pointer.cast(replace(pointer.type, dtype=Uint8))


def whole_bytes(pointer: Any, elements: Leaf) -> Leaf:
    bits = pointer.dtype.width
    group = 8 // gcd(bits, 8)
    if leaves.divisor(elements) % group:
        raise AlignmentError(
            f"{pointer} cannot move by {elements} elements, as that may end inside a byte",
            fix=f"slice at multiples of {group}; promise that of a run-time one with cute.assume.",
        )
    return leaves.mul(leaves.floordiv(elements, group), bits * group // 8)


def _six_bits(pointer: Any, offset: Leaf) -> tuple[Any, Any, Any, Any]:
    """The first and last bytes that hold a 6-bit element, their bits, and its place in those."""
    first, last, bytes = offset * 3 >> 2, offset * 3 + 2 >> 2, byte_pointer(pointer)
    both = Uint32(bytes.read(first)) | Uint32(bytes.read(last)) << 8
    return first, last, both, Uint32(offset * 6 & 7)


def read_one(pointer: Any, offset: Leaf) -> Any:
    if pointer.dtype.width == 6:
        *_, both, shift = _six_bits(pointer, offset)
        return pointer.dtype(current().pure("arith.trunci", "i6", (both >> shift).value))
    byte = byte_pointer(pointer).read(offset >> 1)
    return Uint4(byte >> Uint8(offset & 1) * 4).bitcast(pointer.dtype)


def write_one(pointer: Any, offset: Leaf, value: Any) -> None:
    if pointer.memspace is not AddressSpace.rmem:
        raise AlignmentError(
            f"one {pointer.dtype} cannot be written to {pointer}: another thread may have the "
            "rest of its byte",
            fix="store or copy pairs of neighbours, from a register tensor or a TensorSSA.",
        )
    if pointer.dtype.width == 6:
        first, last, both, at = _six_bits(pointer, offset)
        wide = current().pure("arith.extui", "i32", value_of(value, pointer.dtype))
        both = both & ~(Uint32(0x3F) << at) | scalar(wide, Uint32) << at
        byte_pointer(pointer).write(Uint8(both >> 8), last)
        byte_pointer(pointer).write(Uint8(both), first)
        return
    bytes, shift = byte_pointer(pointer), Uint8(offset & 1) * 4
    kept = bytes.read(offset >> 1) & Uint8(0xF0) >> shift
    bytes.write(kept | Uint8(value.bitcast(Uint4)) << shift, offset >> 1)


def pair_step(tensor: Tensor) -> Any:
    """How far apart in index order two elements that share a byte are, if all are so paired."""
    pairs = [pair for pair in tensor.domain.leaves() if not leaves.same(pair[0], 1)]
    odd = [index for index, (_, stride) in enumerate(pairs) if leaves.divisor(stride) % 2]
    start = tensor.layout.offset if isinstance(tensor.layout, ComposedLayout) else 0
    if tensor.element_type.width != 4 or len(odd) != 1 or not leaves.same(pairs[odd[0]][1], 1):
        return None
    step = tuples.product(tuple(extent for extent, _ in pairs[: odd[0]]))
    is_whole = leaves.common_divisor(pairs[odd[0]][0], start) % 2 == 0
    return step if is_whole else None


def as_bytes(tensor: Tensor) -> Tensor:
    if pair_step(tensor) is None:
        raise AlignmentError(
            f"the elements of {tensor} are not known to fill whole bytes",
            fix="give it an even extent in its mode of stride 1, and even strides in the others; "
            "see 6-bit elements as bytes, with cute.recast_tensor(x, cute.Uint8).",
        )
    return Tensor(byte_pointer(tensor.iterator), recast_layout(8, 4, tensor.layout))


def _positions(count: int, step: int) -> list[int]:
    """Where each element is among the halves of the bytes."""
    return [2 * (i // (2 * step) * step + i % step) + i // step % 2 for i in range(count)]


def read_all(tensor: Tensor) -> TensorSSA:
    count = modes.size(tensor)
    if (step := pair_step(tensor)) is None:
        return from_scalars([tensor[index] for index in range(count)], tensor.shape)
    halves = regrouped(as_bytes(tensor).load(), tensor.element_type)
    return halves.gathered(_positions(count, step), tensor.shape)


def write_all(tensor: Tensor, values: TensorSSA) -> None:
    count = modes.size(tensor)
    if (step := pair_step(tensor)) is None:
        for index, value in enumerate(values.scalars()):
            tensor[index] = value
        return
    order = sorted(range(count), key=_positions(count, step).__getitem__)
    bytes = as_bytes(tensor)
    bytes.store(regrouped(values.gathered(order, count), Uint8).reshape(bytes.shape))
