"""Rules for layouts, pointers and tensors: they become index arithmetic."""

from __future__ import annotations

from typing import Any

from cute.core import leaves
from cute.core.numeric import DType, Int32, Int64, Uint8, Uint32
from cute.core.tensor import PointerType, Tensor
from cute.dialects.ir import types
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.types import CoordType, LayoutType, TensorType, register_text
from cute.dialects.lowering import memory
from cute.dialects.lowering.driver import lowers
from cute.dialects.lowering.views import Address, address_type, step_bytes_of
from cute.isa.nvidia.shared_tiles import UNIT, MatrixFormat

_DESCRIPTOR_ADDRESS_MASK = 0x3FFF


@lowers("cute.make_layout")
@lowers("cute.make_coord")
def _make_layout(kind: LayoutType | CoordType, narrow: list[Value], wide: list[Value]) -> Any:
    given = {32: iter(narrow), 64: iter(wide)}
    dynamic_leaves = types.run_time_leaves(types.pattern_of(kind))
    return types.filled(kind, [next(given[leaf.width]) for leaf in dynamic_leaves])


@lowers("cute.leaf")
def _leaf(kind: str, of: Any, index: int) -> Any:
    return types.run_time_leaves(of)[index].value


@lowers("cute.make_tensor")
def _make_tensor(kind: TensorType, iterator: Any, layout: Any) -> Tensor:
    return Tensor(iterator, layout)


@lowers("cute.iterator_of")
def _iterator_of(kind: Any, tensor: Tensor) -> Any:
    return tensor.iterator


@lowers("cute.layout_of")
def _layout_of(kind: LayoutType, tensor: Tensor) -> Any:
    return tensor.layout


def _in_whole_bytes(kind: PointerType, count: int) -> tuple[DType, int]:
    if kind.is_packed:
        return Uint8, (count * kind.dtype.width + 7) // 8
    return memory.stored_as(kind.dtype), count


@lowers("cute.alloc_rmem")
def _alloc_rmem(kind: PointerType, count: int) -> Address:
    dtype, count = _in_whole_bytes(kind, count)
    return Address(kind, memory.allocate(register_text(dtype), count, kind.alignment))


@lowers("cute.alloc_smem")
def _alloc_smem(kind: PointerType, start: int, count: int) -> Address:
    dtype, count = _in_whole_bytes(kind, count)
    array = {"start": start, "count": count, "element": dtype.short_name}
    return Address(kind, current().emit("isa.shared_array", "i32", **array))


@lowers("cute.offset")
def _offset(kind: PointerType | MatrixFormat, base: Address, steps: Value) -> Address:
    is_constant = steps.facts.low == steps.facts.high
    amount = (
        steps.facts.low if is_constant else scalar(steps, Int32 if steps.type == "i32" else Int64)
    )
    moved = base + leaves.as_leaf(amount)
    return Address(kind, moved.base, moved.steps)


@lowers("cute.cast_ptr")
def _cast_ptr(kind: PointerType, pointer: Address) -> Address:
    steps, left_over = divmod(pointer.steps * pointer.step_bytes, step_bytes_of(kind))
    return Address(kind, pointer.value) if left_over else Address(kind, pointer.base, steps)


@lowers("cute.stream_to_int")
def _stream_to_int(kind: str, stream: Value) -> Value:
    return stream


@lowers("cute.ptr_to_int")
def _ptr_to_int(kind: str, pointer: Address) -> Value:
    address = pointer.value
    return address if address.type == kind else current().pure("llvm.ptrtoint", kind, address)


@lowers("cute.int_to_ptr")
def _int_to_ptr(kind: PointerType, address: Value) -> Address:
    text = address_type(kind)
    return Address(
        kind, address if text == "i32" else current().pure("llvm.inttoptr", text, address)
    )


@lowers("cute.make_matrix_desc")
def _make_matrix_desc(kind: MatrixFormat, pointer: Address) -> Address:
    start = scalar(pointer.value, Uint32) // UNIT & _DESCRIPTOR_ADDRESS_MASK
    return Address(kind, value_of(start | Uint32(kind.descriptor), Uint32))


@lowers("cute.load")
def _load(kind: str, pointer: Address) -> Value:
    return memory.load(pointer)


@lowers("cute.store")
def _store(pointer: Address, value: Value) -> None:
    memory.store(pointer, value)


@lowers("cute.load_vector")
def _load_vector(kind: str, tensor: Tensor) -> Value:
    return memory.read(tensor)


@lowers("cute.store_vector")
def _store_vector(tensor: Tensor, values: Value) -> None:
    memory.write(tensor, values)
