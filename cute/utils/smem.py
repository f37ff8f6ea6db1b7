"""Allocating a block's shared memory."""

from __future__ import annotations

from math import gcd
from typing import Any

from cute.arch.operands import immediate
from cute.core import modes
from cute.core.numeric import DType, NumericMeta, Uint8, check_dtype
from cute.core.swizzle import Swizzle
from cute.core.tensor import MAX_ALIGNMENT, AddressSpace, PointerType, Tensor
from cute.core.tuples import round_up
from cute.dialects.ir.builder import current
from cute.dialects.ir.context import location_of
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.types import text_of
from cute.errors import ArgumentError, SourceLine
from cute.tensor import make_tensor, recast_ptr
from cute.utils.hardware import get_smem_capacity_in_bytes
from cute.utils.sizes import as_alignment, bytes_of, tensor_extent
from cute.utils.structs import MemoryType

_VECTOR_BYTES = 16


def _reserve(size: int, alignment: int) -> int:
    """The offset of `size` more bytes of the kernel's pool."""
    builder = current()
    builder.check_in_kernel("shared memory")
    function = builder.scope.function
    start: int = round_up(function.shared_bytes, alignment)
    builder.target.check_shared_memory(start + size)
    function.shared_bytes = start + size
    return start


def _array(dtype: DType, count: int, start: int, declared: SourceLine | None = None) -> Pointer:
    """The CPU's checker keeps accesses inside each of these, and quotes the line `declared`."""
    builder, kind = current(), PointerType(dtype, AddressSpace.smem, gcd(MAX_ALIGNMENT, start))
    outer, builder.location = (
        builder.location,
        location_of(declared) if declared else builder.here(),
    )
    try:
        value = builder.emit("cute.alloc_smem", text_of(kind), start=start, count=count)
    finally:
        builder.location = outer
    return Pointer(value, kind)


def lengthened(array: Pointer, count: int) -> Pointer:
    """If `array` starts an allocation of under `count` elements, one that runs on past its end."""
    op = array.value.ir.owner
    if getattr(op, "name", "") != "cute.alloc_smem" or op.attributes["count"].value >= count:
        return array
    return _array(array.dtype, count, op.attributes["start"].value)


def start_of_pool(dtype: DType) -> Pointer:
    """For a kernel that lays out by hand the shared memory that its launch asks for."""
    check_dtype(dtype)
    current().check_in_kernel("shared memory")
    return _array(dtype, 0, 0)


class SmemAllocator:
    """Hands out shared memory inside a kernel. The launch asks for as much as was handed out.

    All the allocators of a kernel draw on one pool, so no two allocations overlap.
    """

    def __init__(self) -> None:
        current().check_in_kernel("shared memory")

    @staticmethod
    def capacity_in_bytes(compute_capability: str | None = None) -> int:
        """Return the most shared memory of a block, as `get_smem_capacity_in_bytes` does.

        Args:
            compute_capability: A target such as "sm_90". By default, the one that is being compiled
                for.

        Returns:
            The size in bytes.
        """
        return get_smem_capacity_in_bytes(compute_capability)

    def allocate(self, size_or_type: int | DType | MemoryType, byte_alignment: int = 1) -> Any:
        """Allocate a struct, one element, or a number of bytes.

        Args:
            size_or_type: A class marked `cute.struct`, an element type, or a compile-time number of
                bytes.
            byte_alignment: The least alignment of the address, a power of 2.

        Returns:
            An instance of the struct, or a pointer to the element or the bytes.
        """
        if isinstance(size_or_type, MemoryType):
            alignment = max(as_alignment(byte_alignment), size_or_type.__alignof__())
            return size_or_type.at_offset(_reserve(size_or_type.size_in_bytes(), alignment), _array)
        if isinstance(size_or_type, NumericMeta):
            return self.allocate_array(size_or_type, 1, byte_alignment)
        if isinstance(size_or_type, type):
            raise ArgumentError(
                f"cannot allocate the class {size_or_type.__name__}",
                fix="mark it with @cute.struct.",
            )
        return self.allocate_array(Uint8, size_or_type, byte_alignment)

    def allocate_array(
        self, element_type: DType, num_elems: int = 1, byte_alignment: int = 1
    ) -> Pointer:
        """Allocate an array, whose elements start undefined.

        Args:
            element_type: The element type.
            num_elems: The compile-time number of elements.
            byte_alignment: The least alignment of the address, a power of 2.

        Returns:
            A pointer to the first element.
        """
        check_dtype(element_type)
        count = immediate(num_elems, "the number of elements", range(1 << 62))
        alignment = max(as_alignment(byte_alignment), bytes_of(element_type))
        return _array(element_type, count, _reserve(bytes_of(element_type, count), alignment))

    def allocate_tensor(
        self,
        element_type: DType,
        layout: Any,
        byte_alignment: int = 1,
        swizzle: Swizzle | None = None,
    ) -> Tensor:
        """Allocate a tensor, whose elements start undefined.

        It is aligned for vector accesses, and to the pattern of any swizzle on its byte addresses.

        Args:
            element_type: The element type.
            layout: A compile-time layout or shape.
            byte_alignment: The least alignment of the address, a power of 2.
            swizzle: A swizzle that acts on byte addresses.

        Returns:
            The tensor.
        """
        needed = tensor_extent(element_type, layout, swizzle)
        modes.static(needed.layout)
        alignment = max(as_alignment(byte_alignment), needed.period, _VECTOR_BYTES)
        pointer = self.allocate_array(element_type, needed.count, alignment)
        return make_tensor(recast_ptr(pointer, swizzle), needed.layout)
