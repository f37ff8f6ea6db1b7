"""How values of the `cute` dialect are represented during lowering, in terms of builtin values."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from cute.core import leaves
from cute.core.layout import Layout, set_slot
from cute.core.leaves import Leaf
from cute.core.numeric import Int32, Int64, Uint32, as_numeric
from cute.core.swizzle import ComposedLayout
from cute.core.tensor import AddressSpace, MemoryIterator, PointerType, Tensor
from cute.dialects.ir import types
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.packing import Handle
from cute.dialects.ir.types import CoordType, CopyType, LayoutType, MmaType, StreamType, TensorType
from cute.isa.nvidia.shared_tiles import MatrixFormat
from cute.isa.nvidia.tma import TensorMapType
from cute.isa.nvidia.tmem import BYTE_SHIFT

POINTER = "!llvm.ptr"
_ADDRESS_TYPES = {
    AddressSpace.gmem: "!llvm.ptr<1>",
    AddressSpace.smem: "i32",
    AddressSpace.tmem: "i32",
}
_RUN_TIME_INDEX = -(2**31)


def address_type(kind: PointerType | MatrixFormat) -> str:
    """Shared memory is addressed by 32-bit integers, as is the changing half of a descriptor."""
    return "i32" if isinstance(kind, MatrixFormat) else _ADDRESS_TYPES.get(kind.space, POINTER)


def step_bytes_of(kind: PointerType | MatrixFormat) -> int:
    return kind.element_bytes if isinstance(kind, PointerType) and not kind.is_packed else 1


def displaced(base: Value, steps: Leaf, step_bytes: int = 1) -> Value:
    if leaves.same(steps, 0):
        return base
    if base.type == "i32":
        return value_of(scalar(base, Int32) + Int32(steps) * step_bytes, Int32)
    is_short = type(steps) is int and abs(steps) < 2**28
    index = [] if is_short else [value_of(steps, type(as_numeric(steps)))]
    return current().pure(
        "llvm.getelementptr",
        base.type,
        base,
        *index,
        rawConstantIndices=f"array<i32: {steps if is_short else _RUN_TIME_INDEX}>",
        elem_type=f"i{8 * step_bytes}",
    )


def _in_tensor_memory(base: Value, steps: Leaf, step_bytes: int) -> Value:
    """An address counts columns of four bytes. Its top two bits count the bytes inside one."""
    address, count = scalar(base, Uint32), leaves.mul(steps, step_bytes)
    if leaves.divisor(count) % 4 == 0:
        return displaced(base, leaves.floordiv(count, 4))
    in_bytes = (address << 2 | address >> BYTE_SHIFT) + Uint32(count)
    return value_of(in_bytes >> 2 | in_bytes << BYTE_SHIFT, Uint32)


class Address(MemoryIterator):
    """A pointer or descriptor, as an SSA base and a separate constant offset in `steps`.

    Accesses can then share a base, even under a swizzle, and encode the offset as an immediate.
    """

    __slots__ = ("base", "steps", "type")
    base: Value
    steps: int

    def __init__(self, type: Any, base: Value, steps: int = 0) -> None:
        set_slot(self, "type", type)
        set_slot(self, "base", base)
        set_slot(self, "steps", steps)

    @property
    def step_bytes(self) -> int:
        return step_bytes_of(self.type)

    def __add__(self, elements: Leaf) -> Address:
        kind = self.type.advanced(elements) if isinstance(self.type, PointerType) else self.type
        if type(elements) is int:
            return Address(kind, self.base, self.steps + elements)
        return Address(kind, self._displaced(elements), self.steps)

    def _displaced(self, steps: Leaf) -> Value:
        in_tmem = getattr(self.type, "space", None) is AddressSpace.tmem
        return (_in_tensor_memory if in_tmem else displaced)(self.base, steps, self.step_bytes)

    @property
    def value(self) -> Value:
        """The address before any swizzle."""
        return self._displaced(self.steps)

    @property
    def swizzled(self) -> Value:
        """The address that is accessed."""
        builder, kind = current(), self.type
        key = ("address", self.base.identity, self.steps, kind.dtype, kind.space, kind.swizzle)
        if (found := builder.find_available(key)) is None:
            found = builder.scope.pure_results[key] = self._swizzled()
        return found

    def _swizzled(self) -> Value:
        if not (swizzle := self.type.swizzle):
            return self.value
        periods, within = divmod(self.steps * self.step_bytes, swizzle.period)
        builder, key = current(), ("swizzled", self.base.identity, within, swizzle)
        if (moved := builder.find_available(key)) is None:
            address = swizzle(scalar(displaced(self.base, within), Uint32))
            moved = builder.scope.pure_results[key] = value_of(address, Uint32)
        return displaced(moved, periods * swizzle.period)


def address_at(tensor: Tensor, coord: Any) -> Address:
    """The address of one element."""
    start: Address = tensor.iterator
    offset, layout = tensor.domain(coord), tensor.layout
    if isinstance(layout, ComposedLayout):
        period = layout.inner.period
        beyond = offset - offset % period if type(offset) is int else 0
        inside = leaves.add(layout.offset, leaves.add(offset, -beyond))
        inside = inside if start.type.space is AddressSpace.gmem else Int32(inside)
        start, offset = start + leaves.as_leaf(layout.inner(inside)), beyond
    address: Address = start + offset
    return address


class Atom(NamedTuple):
    """An atom's type, and the run-time operands that it was made with."""

    type: Any
    state: dict[str, Any]


@lru_cache(maxsize=4096)
def part_types(text: str) -> tuple[str, ...]:
    kind = types.from_text(text)
    return (text,) if kind is None else _part_types(kind)


def _part_types(kind: Any) -> tuple[str, ...]:
    match kind:
        case PointerType() | MatrixFormat():
            return (address_type(kind),)
        case LayoutType() | CoordType():
            return tuple(f"i{leaf.width}" for leaf in types.run_time_leaves(types.pattern_of(kind)))
        case TensorType(iterator, layout):
            return _part_types(iterator) + _part_types(layout)
        case TensorMapType():
            return (POINTER,)
        case StreamType():
            return ("i64",)
    assert isinstance(kind, CopyType | MmaType)
    raise TypeError("an atom cannot cross a region; its operands do")


def assemble(kind: Any, parts: Iterator[Value]) -> Any:
    """Build a view of type `kind` (None for a builtin type) from the next few `parts`."""
    match kind:
        case PointerType() | MatrixFormat():
            return Address(kind, next(parts))
        case LayoutType() | CoordType():
            return types.filled(kind, [next(parts) for _ in _part_types(kind)])
        case TensorType(iterator, layout):
            return Tensor(assemble(iterator, parts), assemble(layout, parts))
        case TensorMapType():
            return Handle(next(parts), kind)
    return next(parts)


def parts_of(view: Any) -> list[Value]:
    if isinstance(view, Value):
        return [view]
    if isinstance(view, Address | Handle):
        return [view.value]
    if isinstance(view, Tensor):
        return parts_of(view.iterator) + parts_of(view.layout)
    assert isinstance(view, Layout | ComposedLayout | tuple | int | Int32 | Int64), view
    return [leaf.value for leaf in types.run_time_leaves(view)]
