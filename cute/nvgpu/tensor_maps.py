"""TMA descriptors that a kernel keeps in memory, so that it can point them at other tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cute import arch
from cute.atom.base import expect
from cute.atom.copy import CopyAtom
from cute.core import leaves, tuples
from cute.core.basis import ScaledBasis
from cute.core.layout import Layout, as_layout, unchecked_layout
from cute.core.numeric import DTYPES, Int32, Int64, require, select
from cute.core.recast import upcast
from cute.core.tensor import AddressSpace, PointerType, Tensor, check_tensor
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.handles import Pointer, TensorMap, from_address
from cute.dialects.ir.types import VectorType, text_of
from cute.dialects.ir.vectors import TensorSSA
from cute.errors import AlignmentError, ArgumentError, LayoutError
from cute.isa.nvidia import tma
from cute.isa.nvidia.copy import TmaStore
from cute.isa.nvidia.shared_tiles import UNIT
from cute.tensor import check_pointer, recast_ptr

_WORDS = UNIT // 4


def map_of(atom: CopyAtom) -> TensorMap:
    maker = "make_tiled_tma_atom"
    return expect(expect(atom, CopyAtom, maker).tensor_map, TensorMap, maker)


def packed_pointer(pointer: Pointer, pack: int) -> Pointer:
    """`pointer`, with each `pack` neighbouring elements as one unsigned integer."""
    if pack == 1:
        return pointer
    return recast_ptr(pointer, pointer.type.swizzle, DTYPES[f"u{pack * pointer.dtype.width}"])


def in_map_elements(atom: CopyAtom, tensor: Tensor) -> Tensor:
    """One side of a TMA copy, counted in the elements of the atom's descriptor."""
    pack = atom.dimensions.pack if atom.dimensions else 1
    if pack == 1:
        return tensor
    if tensor.in_memory:
        return Tensor(packed_pointer(tensor.iterator, pack), upcast(tensor.domain, pack))

    def counted(extent: Any, step: Any) -> tuple[Any, Any]:
        if not isinstance(step, ScaledBasis) or step.path != (0,) or leaves.same(extent, 1):
            return extent, step
        along = upcast(unchecked_layout(extent, step.value), pack)
        return along.shape, ScaledBasis(along.stride, 0)

    parts = zip(*(counted(*pair) for pair in tensor.domain.leaves()), strict=True)
    first, *others = tensor.iterator
    layout = unchecked_layout(*(tuples.unflatten(part, tensor.shape) for part in parts))
    return Tensor((leaves.floordiv(first, pack), *others), layout)


def _descriptor_pointer(pointer: Any, *spaces: AddressSpace) -> Pointer:
    """A generic pointer is taken to be into global memory. The CPU checks the alignment."""
    given = check_pointer(pointer, "a descriptor's address")
    is_generic = given.memspace is AddressSpace.generic
    kind = PointerType(Int32, AddressSpace.gmem if is_generic else given.memspace, UNIT)
    if kind.space not in spaces or given.type.swizzle:
        raise ArgumentError(
            f"a TMA descriptor cannot be at {given} here",
            fix=f"point into {' or '.join(space.name for space in spaces)}, with no swizzle.",
        )
    return from_address(given.toint(), kind) if is_generic else given.cast(kind)


def map_at(pointer: Pointer, kind: str) -> Value:
    """The descriptor in global memory at `pointer`, as an operand of the type `kind`."""
    address = _descriptor_pointer(pointer, AddressSpace.gmem).value
    found: Value = current().emit("isa.map_in_memory", kind, address=address)
    return found


def copy_tensormap(tma_atom: CopyAtom, tensormap_ptr: Pointer) -> None:
    """Copy the atom's descriptor to 128 bytes of global or shared memory. One thread calls this.

    Args:
        tma_atom: The atom from `make_tiled_tma_atom`.
        tensormap_ptr: The destination, aligned to 64 bytes in global memory or to 128 in shared
            memory.
    """
    first, kind = (
        _descriptor_pointer(tensormap_ptr, AddressSpace.gmem, AddressSpace.smem),
        VectorType(Int32, _WORDS),
    )
    for offset in range(0, tma.MAP_BYTES, UNIT):
        words = current().emit(
            "isa.read_map", text_of(kind), map=map_of(tma_atom).value, offset=offset
        )
        Tensor(first + offset // 4, Layout(_WORDS)).store(TensorSSA(words, kind))


def _view(atom: CopyAtom, tensor: Tensor) -> tuple[Pointer, Layout]:
    """The tensor, with its modes in the order of the atom's descriptor."""
    pointer = check_pointer(check_tensor(tensor, "`gmem_tensor`").iterator, "its iterator")
    layout, dimensions = as_layout(tensor.layout), atom.dimensions
    assert dimensions
    if pointer.dtype.width == dimensions.unpacked_bits:
        pointer = recast_ptr(pointer, dtype=atom.value_type)
    if pointer.dtype is not atom.value_type or len(layout.leaves()) != dimensions.leaf_count:
        raise ArgumentError(
            f"the atom has {dimensions.leaf_count} modes of {atom.value_type}, but got {tensor}",
            fix="pass a tensor with the type and the modes of the one that it was made for.",
        )
    if pointer.memspace is AddressSpace.generic:
        pointer = from_address(pointer.toint(), replace(pointer.type, space=AddressSpace.gmem))
    pointer, view = packed_pointer(pointer, dimensions.pack), dimensions.view(layout)
    tma.check_addressable(pointer.type, Layout(1))
    (row, step), *others = view.leaves()
    fix = "keep the contiguous mode of the tensor that the atom was made for."
    message = "the descriptor's first dimension cannot have the stride {}"
    require((row == 1) | (step == 1), LayoutError, message, step, fix=fix)
    unit = UNIT // pointer.type.element_bytes
    for extent, stride in others:
        is_whole = (extent <= 1) | (stride >= 0) & (leaves.mod(stride, unit) == 0)
        fix = f"pad it to a multiple of {unit}, from 0 up."
        require(is_whole, AlignmentError, "TMA cannot take the stride {}", stride, fix=fix)
    if isinstance(atom.type.record, TmaStore):
        tma.check_storable(pointer.type, view)
    return pointer, view


def update_tma_descriptor(tma_atom: CopyAtom, gmem_tensor: Tensor, tma_desc_ptr: Pointer) -> None:
    """Give a copy of the atom's descriptor the address, extents and strides of `gmem_tensor`.

    A whole warp calls this, and one lane edits. TMA sees the edit after `fence_tma_desc_release`,
    or for one in shared memory `cp_fence_tma_desc_release`; and then `fence_tma_desc_acquire`.

    Args:
        tma_atom: The atom from `make_tiled_tma_atom`.
        gmem_tensor: A tensor with the type, the modes and the contiguous mode of the one that the
            atom was made for.
        tma_desc_ptr: The copy to edit, in global or shared memory.

    Raises:
        ArgumentError: If the tensor has another type or other modes.
        AlignmentError: If a stride is not a multiple of 16 bytes.
    """
    map_of(tma_atom)
    descriptor = _descriptor_pointer(tma_desc_ptr, AddressSpace.gmem, AddressSpace.smem)
    pointer, view = _view(tma_atom, gmem_tensor)
    op = (
        "isa.edit_shared_map" if descriptor.memspace is AddressSpace.smem else "isa.edit_global_map"
    )

    def edit(field: str, ordinal: int, value: Any) -> None:
        new = value_of(Int64(value), Int64)
        current().emit(op, address=descriptor.value, value=new, map_field=field, ordinal=ordinal)

    with arch.elect_one():
        edit("global_address", 0, pointer.toint())
        for dimension, (extent, stride) in enumerate(view.leaves()):
            edit("global_dim", dimension, extent)
            if dimension:
                step = select(Int64(extent) <= 1, 0, Int64(stride))
                edit("global_stride", dimension - 1, step * Int64(pointer.type.element_bytes))


def cp_fence_tma_desc_release(tma_desc_global_ptr: Pointer, tma_desc_shared_ptr: Pointer) -> None:
    """Copy a descriptor from shared to global memory, and release it. A whole warp calls this.

    Args:
        tma_desc_global_ptr: The destination in global memory.
        tma_desc_shared_ptr: The edited descriptor in shared memory.
    """
    dst = _descriptor_pointer(tma_desc_global_ptr, AddressSpace.gmem)
    src = _descriptor_pointer(tma_desc_shared_ptr, AddressSpace.smem)
    arch.sync_warp()  # One lane made the edits.
    current().emit("isa.publish_map", dst=dst.value, src=src.value)


def fence_tma_desc_release() -> None:
    """A release fence for earlier edits of TMA descriptors in global memory."""
    current().emit("isa.release_maps")


def fence_tma_desc_acquire(tma_desc_ptr: Pointer) -> None:
    """Acquire a descriptor, so that later copies see the edits that were released.

    Args:
        tma_desc_ptr: The descriptor in global memory.
    """
    current().emit(
        "isa.acquire_map", address=_descriptor_pointer(tma_desc_ptr, AddressSpace.gmem).value
    )
