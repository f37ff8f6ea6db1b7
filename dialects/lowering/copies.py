"""The rule for `cute.copy`: one instruction for each of the atom's groups of values."""

from __future__ import annotations

from contextlib import nullcontext
from functools import singledispatch
from typing import Any

from cute.core import leaves, modes, tuples
from cute.core.compose import composition
from cute.core.numeric import Boolean, Int32, Uint16
from cute.core.tensor import AddressSpace, Tensor
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.control import for_range, only_if
from cute.dialects.ir.operands import box_corner, check_copy, values_per_instruction
from cute.dialects.ir.types import CopyType, register_text
from cute.dialects.ir.vectors import elements, from_elements
from cute.dialects.lowering import memory
from cute.dialects.lowering.blackwell import descriptor
from cute.dialects.lowering.driver import lowers
from cute.dialects.lowering.views import Address, Atom, address_at, displaced
from cute.errors import ArgumentError
from cute.isa.copy import CopyRecord, OrderedCopy, VectorCopy
from cute.isa.nvidia.copy import (
    AsyncCopy,
    BulkCopy,
    BulkLoad,
    BulkStore,
    ByteMatrixLoad,
    ByteMatrixStore,
    MatrixLoad,
    MatrixStore,
    RemoteStore,
    TmaLoad,
    TmaStore,
)
from cute.isa.nvidia.tma import PACKINGS
from cute.isa.nvidia.tmem import SharedToTmem, TmemAccess, TmemLoad, TmemStore


class Access:
    """The elements of one tensor that a single copy instruction moves."""

    def __init__(self, tensor: Tensor, number: Any, count: int) -> None:
        self.tensor, self.first, self.count = tensor, leaves.mul(number, count), count

    @property
    def address(self) -> Any:
        return address_at(self.tensor, self.first)

    @property
    def bytes(self) -> Value:
        return value_of(leaves.mul(self.count, self.tensor.iterator.type.element_bytes), Int32)

    def _values(self) -> tuple[Tensor, range]:
        """The accessed elements, as a tensor and compile-time indices into it."""
        if type(self.first) is int:
            return self.tensor, range(self.first, self.first + self.count)
        layout = self.tensor.domain
        own = self.tensor.with_domain(composition(layout, self.count), layout(self.first))
        return own, range(self.count)

    def read(self, eviction: str = memory.NORMAL) -> Value:
        return memory.read(*self._values(), eviction)

    def write(self, values: Value, eviction: str = memory.NORMAL) -> None:
        tensor, indices = self._values()
        memory.write(tensor, values, indices, eviction)

    def read_words(self) -> Value:
        return memory.read_words(*self._values())

    def write_words(self, words: Value) -> None:
        tensor, indices = self._values()
        memory.write_words(tensor, words, indices)

    def coordinates(self, rank: int) -> list[Value]:
        return box_corner(self.tensor, self.first, rank)


@lowers("cute.make_copy_atom")
def _make_copy_atom(kind: CopyType, **state: Any) -> Atom:
    return Atom(kind, state)


@lowers("cute.copy")
def _copy(atom: Atom, src: Tensor, dst: Tensor, pred: Tensor | None) -> None:
    check_copy(atom.type, src, dst, pred, atom.state["map"])
    record, (in_src, in_dst) = atom.type.record, values_per_instruction(atom.type)
    count = leaves.floordiv(modes.size(src), in_src)
    if isinstance(record, BulkCopy) and record.whole:
        in_src = in_dst = modes.size(src, 0)
        count = tuples.product(tuples.modes(src.shape)[1:]) if not leaves.same(in_src, 0) else 0
    if (
        isinstance(record, VectorCopy)
        and record.widen
        and pred is None
        and modes.is_static((src.shape, dst.shape))
    ):
        return (
            memory.write(dst, memory.read(src, None, record.eviction), None, record.eviction)
            if count
            else None
        )

    is_shared = pred is not None and leaves.same(modes.size(pred), 1)

    def instruction(number: Any) -> None:
        entry = 0 if is_shared else number
        predicate = (
            None
            if pred is None
            else Boolean(scalar(memory.load(address_at(pred, entry)), pred.element_type))
        )
        _issue(
            record, Access(src, number, in_src), Access(dst, number, in_dst), predicate, atom.state
        )

    if type(count) is int:
        for number in range(count):
            instruction(number)
    else:
        with for_range(count) as number:
            instruction(number)
    if isinstance(record, TmemLoad):  # The registers cannot be used before this.
        current().emit("isa.tcgen05_wait", stores=False)
    return None


@singledispatch
def _issue(
    record: CopyRecord, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    raise TypeError(f"`{record}` is not a copy atom")


@_issue.register
def _vector(
    record: VectorCopy, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    with nullcontext() if predicate is None else only_if(predicate):
        dst.write(src.read(record.eviction), record.eviction)


@_issue.register
def _ordered(
    record: OrderedCopy, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    dtype = src.tensor.element_type
    attributes = {"element": dtype.short_name, "scope": record.scope}
    load_order, store_order = (
        order if record.order in (order, "acq_rel") else "relaxed"
        for order in ("acquire", "release")
    )
    with nullcontext() if predicate is None else only_if(predicate):
        for index in range(src.count):
            source, target = (address_at(x.tensor, leaves.add(x.first, index)) for x in (src, dst))
            if src.tensor.memspace is AddressSpace.rmem:
                value = memory.load(source)
            else:
                value = current().emit(
                    "isa.atomic_load",
                    register_text(dtype),
                    address=source.swizzled,
                    order=load_order,
                    **attributes,
                )
            if dst.tensor.memspace is AddressSpace.rmem:
                memory.store(target, value)
            else:
                current().emit(
                    "isa.atomic_store",
                    address=target.swizzled,
                    value=value,
                    order=store_order,
                    **attributes,
                )


@_issue.register
def _cp_async(
    record: AsyncCopy, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    current().emit(
        "isa.cp_async",
        dst=dst.address.swizzled,
        src=src.address.swizzled,
        read=None if predicate is None else value_of(predicate, Boolean),
        bytes=record.bits // 8,
        l1=record.l1,
    )


@_issue.register
def _ldmatrix(
    record: MatrixLoad, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    result = register_text(Int32, record.count)
    words = current().emit(
        "isa.ldmatrix", result, src=src.address.swizzled, transpose=record.transpose
    )
    dst.write_words(words)


@_issue.register
def _stmatrix(
    record: MatrixStore, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    words = src.read_words()
    current().emit(
        "isa.stmatrix", dst=dst.address.swizzled, words=words, transpose=record.transpose
    )


@_issue.register
def _tma_load(
    record: TmaLoad, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    pair = {}
    if record.cta_group == 2:
        rank = current().emit("isa.special_register", "i32", register="cluster.ctarank")
        pair["block"] = value_of(scalar(rank, Int32) & -2, Int32)
    # TMA applies the swizzle itself.
    current().emit(
        "isa.tma_load_pair" if pair else "isa.tma_load",
        **pair,
        dst=dst.address.value,
        map=state["map"].value,
        barrier=state["barrier"].value,
        blocks=state["blocks"],
        policy=state["policy"],
        coord=src.coordinates(len(state["map"].type.box)),
    )


@_issue.register
def _tma_store(
    record: TmaStore, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    current().emit(
        "isa.tma_store",
        src=src.address.value,
        map=state["map"].value,
        policy=state["policy"],
        coord=dst.coordinates(len(state["map"].type.box)),
        operation=record.operation,
        element=src.tensor.element_type.short_name,
    )


@_issue.register
def _bulk_load(
    record: BulkLoad, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    current().emit(
        "isa.bulk_load",
        dst=dst.address.swizzled,
        src=src.address.value,
        barrier=state["barrier"].value,
        blocks=state["blocks"],
        policy=state["policy"],
        bytes=src.bytes,
    )


@_issue.register
def _bulk_store(
    record: BulkStore, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    current().emit(
        "isa.bulk_store",
        dst=dst.address.value,
        src=src.address.swizzled,
        policy=state["policy"],
        bytes=src.bytes,
        operation=record.operation,
        element=src.tensor.element_type.short_name,
    )


@_issue.register
def _ldmatrix_bytes(
    record: ByteMatrixLoad, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    words = current().emit(
        "isa.ldmatrix_bytes",
        register_text(Int32, record.count),
        src=src.address.swizzled,
        matrix_shape="m16n16" if record.transpose else "m8n16",
        packing=PACKINGS[record.packed_bits],
    )
    if record.permuted:
        words = _swap_middle_halves(words)
    dst.write(memory.bitcast(words, register_text(dst.tensor.element_type, dst.count)))


def _swap_middle_halves(words: Value) -> Value:
    """Turn each pair of registers from the order of ldmatrix.m16n16 into that of its atom."""
    halves = elements(memory.bitcast(words, register_text(Uint16, 2 * (words.lanes or 1))))
    order = (at + i for at in range(0, len(halves), 4) for i in (0, 2, 1, 3))
    return from_elements([halves[index] for index in order])


@_issue.register
def _stmatrix_bytes(
    record: ByteMatrixStore, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    words = memory.as_words(src.read(), src.tensor.element_type)
    current().emit("isa.stmatrix_bytes", dst=dst.address.swizzled, words=words)


def _access(record: TmemAccess, tensor: Access) -> dict[str, Any]:
    shape = {"access_shape": record.shape, "half_offset": record.half_offset}
    return {"address": tensor.address.value, **shape}


@_issue.register
def _tmem_load(
    record: TmemLoad, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    dtype, place = dst.tensor.element_type, _access(record, src)
    result = register_text(Int32, record.registers + bool(record.reduction))
    if record.reduction:
        how = {"operation": record.reduction, "element": dtype.short_name}
        words = current().emit("isa.tcgen05_ld_reduce", result, **place, **how)
    else:
        words = current().emit("isa.tcgen05_ld", result, **place, packed=record.packed)
    dst.write(memory.bitcast(words, register_text(dtype, dst.count)))


@_issue.register
def _tmem_store(
    record: TmemStore, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    words = memory.as_words(src.read(), src.tensor.element_type)
    current().emit("isa.tcgen05_st", words=words, packed=record.packed, **_access(record, dst))


@_issue.register
def _shared_to_tmem(
    record: SharedToTmem, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    current().emit(
        "isa.tcgen05_cp",
        address=dst.address.value,
        source=descriptor(src.address),
        cta_group=record.cta_group,
        copy_shape=record.shape,
        warps=record.warps,
    )


def _unmapped(address: Address) -> tuple[Value, Value]:
    """The address in this block, and the other block's rank, that gave a mapped pointer."""
    mapping, scope = address.base.ir.owner, address.base.scope
    if getattr(mapping, "name", "") != "isa.map_shared":
        raise ArgumentError(
            "st.async takes pointers that are a constant offset from what map_dsmem_ptr returned",
            fix="add run-time offsets first, and map the result just before the copy.",
        )
    own, block = (Value(each, "i32", scope) for each in mapping.operands)
    return displaced(own, address.steps, address.step_bytes), block


@_issue.register
def _store_async(
    record: RemoteStore, src: Access, dst: Access, predicate: Any, state: dict[str, Any]
) -> None:
    (place, block), (barrier, _) = _unmapped(dst.address), _unmapped(state["barrier"])
    for index, word in enumerate(elements(memory.as_words(src.read(), src.tensor.element_type))):
        at = displaced(place, index, 4)
        current().emit("isa.store_async", dst=at, value=word, barrier=barrier, block=block)
