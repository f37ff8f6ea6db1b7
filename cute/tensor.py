"""Making pointers and tensors inside traced functions, and recasting them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NoReturn

from cute.core import leaves, modes, tuples
from cute.core.basis import ScaledBasis
from cute.core.layout import Layout, as_layout, fragment_layout
from cute.core.numeric import Boolean, DType, Scalar, check_dtype, require
from cute.core.recast import recast_layout
from cute.core.simplify import filter_zeros
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.core.tensor import AddressSpace, MemoryIterator, PointerType, Tensor, check_tensor
from cute.dialects.ir.builder import current
from cute.dialects.ir.handles import Pointer, from_address
from cute.dialects.ir.printing import printf
from cute.dialects.ir.reductions import ReductionOp
from cute.dialects.ir.types import text_of
from cute.dialects.ir.vectors import MAX_ELEMENTS, TensorSSA, full, static_size, where
from cute.errors import AlignmentError, ArgumentError, LayoutError
from cute.frontend.printing import print_tensor

__all__ = [
    "Pointer",
    "ReductionOp",
    "TensorSSA",
    "all_",
    "any_",
    "empty_like",
    "full",
    "full_like",
    "make_fragment",
    "make_fragment_like",
    "make_ptr",
    "make_rmem_tensor",
    "make_rmem_tensor_like",
    "make_tensor",
    "ones_like",
    "print_tensor",
    "printf",
    "recast_ptr",
    "recast_tensor",
    "where",
    "zeros_like",
]

_REGISTER_ALIGNMENT = 16


def check_pointer(x: object, role: str, space: AddressSpace | None = None) -> Pointer:
    if not isinstance(x, Pointer) or space not in (None, x.memspace):
        raise ArgumentError(
            f"{role} must be a pointer{f' into {space.name}' if space else ''}, not {x!r:.100}",
            fix="pass a tensor's `.iterator`, or what SmemAllocator returned.",
        )
    return x


def make_ptr(
    dtype: DType,
    value: Any,
    mem_space: AddressSpace = AddressSpace.generic,
    *,
    assumed_align: int | None = None,
) -> Pointer:
    """Make a pointer from an integer address, in traced code.

    Args:
        dtype: The element type.
        value: The address.
        mem_space: The memory that it points into. It cannot be registers.
        assumed_align: A power of 2 that the address is promised to be a multiple of. By default it
            is the size of an element.

    Returns:
        The pointer.
    """
    check_dtype(dtype)
    if not isinstance(mem_space, AddressSpace) or mem_space is AddressSpace.rmem:
        raise ArgumentError(
            f"an integer cannot point into {mem_space}", fix="use AddressSpace.gmem, smem or tmem."
        )
    size = max(dtype.memory_bits // 8, 1)
    return from_address(value, PointerType(dtype, mem_space, max(assumed_align or size, size)))


def recast_ptr(
    ptr: Pointer, swizzle_: Swizzle | None = None, dtype: DType | None = None
) -> Pointer:
    """Give a pointer another element type, or a swizzle on its byte addresses.

    Args:
        ptr: The pointer.
        swizzle_: A swizzle, for shared memory only. Any swizzle that `ptr` has is dropped.
        dtype: The new element type. By default it is unchanged.

    Returns:
        A pointer to the same address.

    Raises:
        AlignmentError: If the address is not known to be aligned for `dtype`.
    """
    dtype = dtype or check_pointer(ptr, "`ptr`").dtype
    check_dtype(dtype)
    in_shared = check_pointer(ptr, "`ptr`").memspace is AddressSpace.smem
    if swizzle_ is not None and not (isinstance(swizzle_, Swizzle) and in_shared):
        raise ArgumentError(
            f"cannot swizzle {ptr} by {swizzle_!r}",
            fix="give a Swizzle for a pointer to shared memory, and a type as `dtype=`.",
        )
    swizzle = swizzle_ if swizzle_ and swizzle_.num_bits else None
    whole = min(ptr.alignment, 1 << swizzle.num_base) if swizzle else ptr.alignment
    if whole * 8 < dtype.memory_bits:
        raise AlignmentError(
            f"{dtype} needs {dtype.memory_bits // 8}-byte alignment, but {whole} is all that is "
            f"known of {ptr}",
            fix="promise more with assumed_align or cute.assume, or use `pointer.align(n)`.",
        )
    return ptr.cast(replace(ptr.type, dtype=dtype, swizzle=swizzle))


def make_tensor(iterator: Any, layout: Any) -> Tensor:
    """Make a tensor from an iterator and a layout. No memory is allocated.

    Args:
        iterator: A pointer. An integer or a tuple makes a tensor of offsets or of coordinates.
        layout: A layout, or a shape, which stands for its compact column-major layout.

    Returns:
        The tensor.

    Raises:
        LayoutError: If a pointer is given a layout with basis strides.

    Example:
        >>> cute.make_tensor(100, cute.make_layout((4, 8), stride=(8, 1)))[1, 2]
        110
    """
    if not isinstance(layout, ComposedLayout):
        layout = as_layout(layout)
    if tuples.is_int_tuple(iterator):
        return Tensor(tuples.as_int_tuple(iterator, "coordinate"), layout)
    if not hasattr(iterator, "read_all"):
        check_pointer(iterator, "`iterator`")
    if isinstance(layout, Layout) and any(isinstance(d, ScaledBasis) for _, d in layout.leaves()):
        raise LayoutError(
            f"{layout} gives coordinates, so it cannot address {iterator}",
            fix="use integer strides, or cute.make_identity_tensor for a tensor of coordinates.",
        )
    if isinstance(layout, ComposedLayout) and layout.element_bits:
        if layout.element_bits != iterator.type.dtype.memory_bits:
            raise ArgumentError(
                f"the layout {layout} is for {layout.element_bits}-bit elements, not {iterator}",
                fix="give make_smem_layout_atom the tensor's element type.",
            )
        return Tensor(recast_ptr(iterator, layout.inner) + layout.offset, layout.outer)
    return Tensor(iterator, layout)


def recast_tensor(src: Tensor, dtype: DType) -> Tensor:
    """View the memory of a tensor as elements of another type.

    Args:
        src: A tensor in memory.
        dtype: The new element type.

    Returns:
        A tensor whose mode of stride 1 has grown or shrunk to fit.

    Raises:
        LayoutError: If the layout is not made of whole, contiguous elements of `dtype`.
        AlignmentError: If the tensor is not known to be aligned for `dtype`.
    """
    old = check_tensor(src, "`src`").element_type
    pointer = recast_ptr(
        src.iterator, check_pointer(src.iterator, "its iterator").type.swizzle, dtype
    )
    # An element is addressed by its lowest byte, which a backward mode reaches last.
    if dtype.memory_bits != old.memory_bits and any(
        type(stride) is int
        and not leaves.same(extent, 1)
        and (stride == -1 or -dtype.memory_bits < stride * old.memory_bits < 0)
        for extent, stride in src.domain.leaves()
    ):
        raise LayoutError(
            f"the layout {src.domain} of {old} runs backwards within elements of {dtype}",
            fix="recast the tensor first, then reverse it.",
        )
    layout = recast_layout(dtype.memory_bits, old.memory_bits, src.layout)
    counts = [modes.size(filter_zeros(each)) for each in (src.domain, layout.domain)]
    require(
        leaves.mul(counts[0], old.memory_bits) == leaves.mul(counts[1], dtype.memory_bits),
        LayoutError,
        f"the layout {{}} of {old} is not made of whole, contiguous elements of {dtype}",
        src.domain,
        fix="recast a tensor whose mode of stride 1 has a multiple of the wider type's bytes.",
    )
    return Tensor(pointer, layout)


class _Unallocated(MemoryIterator):
    """The start of a register tensor of `layout`, which is too large to allocate."""

    __slots__ = ("layout", "type")
    layout: Layout

    def __init__(self, type: PointerType, layout: Layout) -> None:
        self._set(type=type, layout=layout)

    def __add__(self, elements: Any) -> _Unallocated:
        return self

    def _refuse(self) -> NoReturn:
        raise LayoutError(
            f"the layout {self.layout} cannot be kept in registers: "
            f"that takes a compile-time size from 1 to {MAX_ELEMENTS}",
            fix="make a tensor of one thread's part, as `make_fragment_like` of a partition does.",
        )


def make_rmem_tensor(layout_or_shape: Any, dtype: DType) -> Tensor:
    """Allocate a tensor in one thread's registers. Its elements start undefined.

    Index it with compile-time coordinates, or it is kept in slow local memory instead. One that is
    too large for a thread takes no registers: it can be sliced and partitioned, to get the layout
    of a thread's part, but not read or written.

    Args:
        layout_or_shape: A compile-time layout or shape.
        dtype: The element type.

    Returns:
        The new tensor.
    """
    check_dtype(dtype)
    layout = as_layout(layout_or_shape)
    kind = PointerType(dtype, AddressSpace.rmem, _REGISTER_ALIGNMENT)
    if modes.is_static(layout) and modes.footprint(layout) > MAX_ELEMENTS:
        return Tensor(_Unallocated(kind, layout), layout)
    if type(modes.size(layout)) is not int or not modes.size(layout):
        static_size(layout, "kept in registers")
    count = static_size(modes.footprint(layout), "kept in registers")
    return Tensor(
        Pointer(current().emit("cute.alloc_rmem", text_of(kind), count=count), kind), layout
    )


make_fragment = make_rmem_tensor


def _element_type(like: Any, dtype: DType | None) -> DType:
    if dtype is None and not isinstance(like, Tensor | TensorSSA):
        raise ArgumentError(
            f"the {type(like).__name__} {like!r:.80} has no element type",
            fix="pass a tensor or a TensorSSA, or give `dtype`.",
        )
    return dtype or like.element_type


def make_rmem_tensor_like(src: Any, dtype: DType | None = None) -> Tensor:
    """Allocate a compact, column-major register tensor with the shape of `src`.

    Args:
        src: A tensor or a `TensorSSA`.
        dtype: The element type. By default it is that of `src`.

    Returns:
        The new tensor, whose elements start undefined.
    """
    return make_rmem_tensor(modes.shape(src), _element_type(src, dtype))


def make_fragment_like(src: Any, dtype: DType | None = None) -> Any:
    """Allocate a register tensor with the shape of a thread's partition.

    The first mode, which holds an atom's values, is contiguous. The others keep their order.

    Args:
        src: A tensor, a `TensorSSA` or a layout.
        dtype: The element type. By default it is that of `src`.

    Returns:
        The new tensor. For a layout and no `dtype`, only its layout.
    """
    layout = fragment_layout(src.domain if hasattr(src, "domain") else Layout(modes.shape(src)))
    dtype = dtype or getattr(src, "element_type", None)
    return layout if dtype is None else make_rmem_tensor(layout, dtype)


def full_like(a: Any, fill_value: Scalar, dtype: DType | None = None) -> TensorSSA:
    """Make a `TensorSSA` with the shape of `a`, and `fill_value` in every element.

    Args:
        a: A tensor or a `TensorSSA`.
        fill_value: A scalar.
        dtype: The element type. By default it is that of `a`.

    Returns:
        The new value.
    """
    return full(modes.shape(a), fill_value, _element_type(a, dtype))


def zeros_like(a: Any, dtype: DType | None = None) -> TensorSSA:
    """Make a `TensorSSA` of zeros with the shape of `a`.

    Args:
        a: A tensor or a `TensorSSA`.
        dtype: The element type. By default it is that of `a`.

    Returns:
        The new value.
    """
    return full_like(a, 0, dtype)


def ones_like(a: Any, dtype: DType | None = None) -> TensorSSA:
    """Make a `TensorSSA` of ones with the shape of `a`.

    Args:
        a: A tensor or a `TensorSSA`.
        dtype: The element type. By default it is that of `a`.

    Returns:
        The new value.
    """
    return full_like(a, 1, dtype)


def empty_like(a: Any, dtype: DType | None = None) -> TensorSSA:
    """Make a `TensorSSA` with the shape of `a`, for a value that is about to be replaced.

    Args:
        a: A tensor or a `TensorSSA`.
        dtype: The element type. By default it is that of `a`.

    Returns:
        A value whose elements are unspecified.
    """
    return zeros_like(a, dtype)


def _truths(x: TensorSSA) -> TensorSSA:
    if not isinstance(x, TensorSSA):
        raise ArgumentError(
            f"{x!r:.100} is not a TensorSSA", fix="pass what a tensor's .load() gives."
        )
    return x.to(Boolean)


def any_(x: TensorSSA) -> Boolean:
    """Test whether any element is true.

    Args:
        x: A `TensorSSA`.

    Returns:
        A `Boolean`.
    """
    return _truths(x).reduce(ReductionOp.OR, False, 0)


def all_(x: TensorSSA) -> Boolean:
    """Test whether every element is true.

    Args:
        x: A `TensorSSA`.

    Returns:
        A `Boolean`.
    """
    return _truths(x).reduce(ReductionOp.AND, True, 0)
