"""Run-time values other than numbers: pointers, descriptors and streams."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cute.core import leaves, modes, tuples
from cute.core.leaves import Leaf
from cute.core.numeric import DType, Int32, Int64, Integer, Numeric, adapts_to, as_numeric
from cute.core.tensor import AddressSpace, MemoryIterator, PointerType, Tensor
from cute.dialects.ir import nibbles, packing
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.packing import Handle
from cute.dialects.ir.types import StreamType, VectorType, register_text, text_of
from cute.dialects.ir.vectors import TensorSSA, full, static_size
from cute.errors import ArgumentError, LayoutError
from cute.isa.nvidia.shared_tiles import MatrixFormat
from cute.isa.nvidia.tma import TensorMapType


def _advance(start: Handle, steps: Leaf, result: Any) -> Any:
    offset = value_of(steps, type(as_numeric(steps)))
    value = current().emit("cute.offset", text_of(result), base=start.value, steps=offset)
    return type(start)(value, result)


def _as_steps(x: Any) -> Leaf:
    if (steps := leaves.as_leaf(x)) is None:
        raise LayoutError(
            f"a pointer cannot be moved by {tuples.pretty_str(x)}",
            fix="add an integer; a tensor in memory needs integer strides.",
        )
    return steps


def _address_type(space: AddressSpace) -> type[Integer]:
    return Int32 if space in (AddressSpace.smem, AddressSpace.tmem) else Int64


class Pointer(Handle, MemoryIterator, holds=PointerType):
    """An address with an element type, a memory space and a known alignment.

    ``pointer + n`` moves by `n` elements. A swizzle applies when memory is accessed.
    """

    __slots__ = ()
    type: PointerType

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self.type.dtype

    @property
    def memspace(self) -> AddressSpace:
        """The memory that it points into."""
        return self.type.space

    @property
    def alignment(self) -> int:
        """The number of bytes that the address is known to be a multiple of."""
        return self.type.alignment

    def __add__(self, elements: Leaf) -> Pointer:
        steps = _as_steps(elements)
        if self.memspace is AddressSpace.rmem and isinstance(steps, Integer):
            steps.value.needed_at_compile_time()  # A run-time index would spill the registers.
        if leaves.same(steps, 0):
            return self
        if self.type.is_packed:
            in_bytes: Pointer = nibbles.byte_pointer(self) + nibbles.whole_bytes(self, steps)
            return in_bytes.cast(replace(in_bytes.type, dtype=self.dtype))
        moved: Pointer = _advance(self, steps, self.type.advanced(steps))
        return moved

    __radd__ = __add__

    def __sub__(self, elements: Leaf) -> Pointer:
        return self.__add__(leaves.mul(_as_steps(elements), -1))

    def cast(self, kind: PointerType) -> Pointer:
        """:meta private:"""
        if kind == self.type:
            return self
        return Pointer(current().emit("cute.cast_ptr", text_of(kind), pointer=self.value), kind)

    def toint(self) -> Numeric:
        """The address: an `Int32` in shared and tensor memory, else an `Int64`.

        In tensor memory it is ``lane << 16 | column``, with a byte's place in its column on top.
        """
        dtype = _address_type(self.memspace)
        divisor = (
            max(self.alignment // 4, 1) if self.memspace is AddressSpace.tmem else self.alignment
        )
        value = current().emit("cute.ptr_to_int", register_text(dtype), pointer=self.value)
        address: Numeric = scalar(value, dtype, dtype.limits._replace(divisor=divisor))
        return address

    def align(self, min_align: int) -> Pointer:
        """Round the address up to a multiple of `min_align` bytes.

        Args:
            min_align: A power of 2.

        Returns:
            A pointer that is known to have that alignment.
        """
        kind = replace(self.type, alignment=min_align)
        if self.alignment >= min_align:
            return self
        return from_address((self.toint() + (min_align - 1)) & -min_align, kind)

    def _at(self, offset: Leaf) -> Value:
        """``(self + offset).value``, cached, as the same few registers are accessed repeatedly."""
        if type(offset) is not int:
            moved: Value = (self + offset).value
            return moved
        builder, key = current(), (self.value.identity, offset)
        if (found := builder.find_available(key)) is None:
            found = builder.scope.pure_results[key] = (self + offset).value
        return found

    def read(self, offset: Leaf = 0) -> Any:
        if self.type.is_packed:
            return nibbles.read_one(self, _as_steps(offset))
        value = current().value("cute.load", register_text(self.dtype), self._at(offset))
        return scalar(value, self.dtype)

    def write(self, value: Any, offset: Leaf = 0) -> None:
        if self.type.is_packed:
            return nibbles.write_one(self, _as_steps(offset), self.dtype(value))
        current().operation("cute.store", (), [self._at(offset), value_of(value, self.dtype)])

    def read_all(self, tensor: Tensor) -> TensorSSA:
        static_size(tensor, "loaded whole")
        if self.type.is_packed:
            return nibbles.read_all(tensor)
        kind = VectorType(self.dtype, tensor.shape)
        value = current().emit("cute.load_vector", text_of(kind), tensor=packing.pack(tensor))
        return TensorSSA(value, kind)

    def write_all(self, tensor: Tensor, values: Any) -> None:
        if not isinstance(values, TensorSSA) or not adapts_to(values.dtype, self.dtype):
            raise ArgumentError(
                f"cannot store {values!r} into a tensor of {self.dtype}",
                fix=f"store a TensorSSA after `.to({self.dtype})`; `.fill` takes scalars.",
            )
        extents = (tuples.product_each(tensor.shape), tuples.product_each(values.shape))
        same_rank = len(extents[0]) == len(extents[1])
        if static_size(tensor, "stored whole") != modes.size(values) or (
            same_rank and extents[0] != extents[1]
        ):
            raise LayoutError(
                f"cannot store {values!r} into the shape {tuples.pretty_str(tensor.shape)}",
                fix="slice or partition both in the same way.",
            )
        if self.type.is_packed:
            return nibbles.write_all(tensor, values)
        stored = values.to(self.dtype).value
        current().emit("cute.store_vector", tensor=packing.pack(tensor), values=stored)

    def fill(self, tensor: Tensor, value: Any) -> None:
        if static_size(tensor, "filled", may_be_empty=True):
            self.write_all(tensor, full(tensor.shape, value, self.dtype))


def from_address(address: Any, kind: PointerType) -> Pointer:
    value = value_of(address, _address_type(kind.space))
    return Pointer(current().emit("cute.int_to_ptr", text_of(kind), address=value), kind)


class MatrixDescriptor(Handle, MemoryIterator, holds=MatrixFormat):
    """How an MMA finds a tile in shared memory. Adding 1 moves it by 16 bytes."""

    __slots__ = ()
    type: MatrixFormat

    def __add__(self, elements: Leaf) -> MatrixDescriptor:
        moved: MatrixDescriptor = _advance(self, _as_steps(elements), self.type)
        return moved


class TensorMap(Handle, holds=TensorMapType):
    """A TMA descriptor. The host function encodes it; a kernel gets it as a parameter."""

    __slots__ = ()


class Stream(Handle, holds=StreamType):
    """A CUDA stream that was passed to a jit function."""

    __slots__ = ()
