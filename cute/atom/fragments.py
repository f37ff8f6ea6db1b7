"""The operands of an MMA that are not in registers: descriptors, and tensors in tensor memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from cute.core import leaves, modes, tuples
from cute.core.layout import Layout, concatenate, unchecked_layout
from cute.core.numeric import DType
from cute.core.swizzle import ComposedLayout
from cute.core.tensor import AddressSpace, PointerType, Tensor, check_tensor
from cute.dialects.ir.builder import current
from cute.dialects.ir.handles import MatrixDescriptor, Pointer, from_address
from cute.dialects.ir.operands import can_hold
from cute.dialects.ir.types import text_of
from cute.errors import AlignmentError, ArgumentError, LayoutError
from cute.isa.nvidia.mma import WarpgroupMma
from cute.isa.nvidia.shared_tiles import UNIT, MatrixFormat, matrix_format, tcgen05_format
from cute.isa.nvidia.tcgen05 import Tcgen05Mma
from cute.tensor import check_pointer

TMEM_ALIGNMENT = 16


def descriptor_at(pointer: Pointer, form: MatrixFormat) -> MatrixDescriptor:
    start = current().emit("cute.make_matrix_desc", text_of(form), pointer=pointer.value)
    return MatrixDescriptor(start, form)


def steps_in_units(tensor: Tensor, rest: Iterable[Layout], reader: str) -> Layout:
    """The modes `rest`, which step from tile to tile of `tensor`, in a descriptor's units."""
    unit, steps = 8 * UNIT // tensor.element_type.memory_bits, concatenate(rest)
    strides = [stride for extent, stride in steps.leaves() if not leaves.same(extent, 1)]
    if tensor.iterator.alignment % UNIT or leaves.common_divisor(*strides) % unit:
        raise AlignmentError(
            f"{reader} needs each tile to start on a {UNIT}-byte boundary, but got {tensor}",
            fix="allocate it with byte_alignment=1024, and slice it by whole tiles.",
        )
    in_units = tuples.transform_leaf(lambda stride: leaves.floordiv(stride, unit), steps.stride)
    return unchecked_layout(steps.shape, in_units)


def descriptors(record: WarpgroupMma | Tcgen05Mma, operand: str, partition: Any) -> Tensor:
    """One descriptor for each instruction's tile of `partition`, derived from its layout."""
    name, dtype = record.family, record.container(operand)
    role = f"{operand} of a {name}"
    pointer = check_pointer(check_tensor(partition, role).iterator, role, AddressSpace.smem)
    if not can_hold(record, operand, pointer.dtype) or isinstance(partition.layout, ComposedLayout):
        raise ArgumentError(
            f"{name} cannot take {partition} for {operand}, which it needs as {dtype}",
            fix="allocate it with that type and a layout tiled from make_smem_layout_atom.",
        )
    rows, major = (record.m, record.a_major) if operand == "A" else (record.n, record.b_major)
    (tile, *rest), swizzle = partition.domain, pointer.type.swizzle
    form: MatrixFormat
    if isinstance(record, Tcgen05Mma):
        k_bytes = record.k * dtype.width // 8
        form = tcgen05_format(tile, rows // record.cta_group, dtype, major, swizzle, k_bytes)
    else:
        form = matrix_format(tile, rows, dtype, major, swizzle)
    steps = steps_in_units(partition, rest, name)
    layout = unchecked_layout((1, *steps.shape), (0, *steps.stride))
    return Tensor(descriptor_at(pointer, form), layout)


def in_tensor_memory(record: Tcgen05Mma, operand: str, like: Any) -> Tensor:
    """The operand of the shape of `like`. It starts where `like` does, or else at address 0."""
    shape, dtype = modes.shape(like), record.container(operand)
    values = modes.size(record.layouts["ABC".index(operand)], 1)
    if not modes.is_static(shape) or modes.rank(shape) < 3 or modes.size(shape, 0) != values:
        raise LayoutError(
            f"{tuples.pretty_str(shape)} is not the shape of a partition of {operand} for "
            f"`{record}`",
            fix=f"pass what partition_shape_{operand} gives, with any stages appended.",
        )
    return Tensor(_start(like, dtype), record.tmem_layout(operand, shape))


def _start(like: Any, dtype: DType) -> Pointer:
    start = getattr(like, "iterator", None)
    if isinstance(start, Pointer) and start.memspace is AddressSpace.tmem:
        return start.cast(replace(start.type, dtype=dtype))
    return from_address(0, PointerType(dtype, AddressSpace.tmem, TMEM_ALIGNMENT))
