"""Loads and stores, as wide as a tensor's layout and alignment allow."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from math import gcd, prod
from typing import Any

from mlir import ir

from cute.core import leaves, modes, tuples
from cute.core.layout import Layout, static_key, unchecked_layout
from cute.core.numeric import Boolean, DType, Int32, Int64, Uint8, operate
from cute.core.simplify import merged
from cute.core.tensor import AddressSpace, PointerType, Tensor
from cute.dialects.ir import arithmetic
from cute.dialects.ir.builder import Value, attribute_of, current
from cute.dialects.ir.operands import aligned_run
from cute.dialects.ir.types import register_text
from cute.dialects.ir.vectors import elements, from_elements
from cute.dialects.lowering.views import POINTER, Address, address_at
from cute.errors import TraceError

WIDEST_ACCESS = 16
REGISTER_BYTES = 4
NORMAL = "evict_normal"
EVICTION = "cute.eviction"
"""The attribute of a load or a store that has a hint for L1."""


def allocate(text: str, count: int, alignment: int) -> Value:
    """Allocate stack space in the entry block, where LLVM can promote it to registers."""
    builder = current()
    entry = builder.scope.function.entry
    one = builder.operation(
        "arith.constant",
        ["i32"],
        (),
        {"value": "1 : i32"},
        at=ir.InsertionPoint.at_block_begin(entry),
    )
    attributes = {"elem_type": f"!llvm.array<{count} x {text}>", "alignment": str(alignment)}
    size = Value(one.result, "i32", builder.scope)
    op = builder.operation(
        "llvm.alloca", [POINTER], [size], attributes, at=ir.InsertionPoint.after(one)
    )
    return Value(op.result, POINTER, builder.scope)


def offset_range(pairs: Iterable[tuple[Any, Any]]) -> tuple[Any, Any]:
    """The lowest offset that these extents and strides reach, and the one after the highest."""
    reaches = [Int64(stride) * (Int64(extent) - 1) for extent, stride in pairs]
    low, high = (sum(operate(side, each, 0) for each in reaches) for side in ("min", "max"))
    return low, high + 1


def stored_as(dtype: DType) -> DType:
    return Uint8 if dtype is Boolean else dtype


def _pointer(address: Address, lanes: int | None) -> Value:
    if address.type.space is AddressSpace.tmem:
        raise TraceError(
            "a thread cannot index, load or store tensor memory by itself",
            fix="copy it with a tiled copy from cute.nvgpu.tcgen05.make_tmem_copy.",
        )
    if address.type.space is not AddressSpace.rmem and not current().scope.function.reaches_tensors:
        raise TraceError(
            "host code cannot read or write a tensor that is on the GPU, or that kernels use",
            fix="access it in a @cute.kernel function, or pass the value as a scalar.",
        )
    if check := current().scope.function.check_access:
        check(address, address.type.element_bytes * (lanes or 1))
    place = address.swizzled
    return current().pure("llvm.inttoptr", "!llvm.ptr<3>", place) if place.type == "i32" else place


def _attributes(address: Address, lanes: int | None, eviction: str) -> dict[str, Any]:
    attributes = {"alignment": str(address.type.element_bytes * (lanes or 1))}
    if eviction != NORMAL and address.type.space is AddressSpace.gmem:
        attributes[EVICTION] = attribute_of(eviction)
    return attributes


def load(address: Address, lanes: int | None = None, eviction: str = NORMAL) -> Value:
    """One element, or one aligned vector of `lanes`."""
    dtype = address.type.dtype
    text = register_text(stored_as(dtype), lanes)
    value = current().value(
        "llvm.load", text, _pointer(address, lanes), **_attributes(address, lanes, eviction)
    )
    return (
        arithmetic.convert(value.with_facts(Uint8.limits), Uint8, Boolean)
        if dtype is Boolean
        else value
    )


def store(address: Address, value: Value, eviction: str = NORMAL) -> None:
    if address.type.dtype is Boolean:
        value = arithmetic.convert(value, Boolean, Uint8)
    current().operation(
        "llvm.store",
        (),
        [value, _pointer(address, value.lanes)],
        _attributes(address, value.lanes, eviction),
    )


def _groups(tensor: Tensor, indices: range) -> list[range]:
    """Split `indices` into groups that are contiguous in memory, and can use one vector access."""
    pairs = merged(tensor.domain.leaves())
    position = next((i for i, (_, stride) in enumerate(pairs) if leaves.same(stride, 1)), None)
    gap = None if position is None else tuples.product(tuple(e for e, _ in pairs[:position]))
    run = 1
    if position is not None and type(gap) is int and gcd(indices.start, len(indices)) % gap == 0:
        # Registers are accessed a register at a time, so that LLVM gives each a value of its own.
        widest = REGISTER_BYTES if tensor.memspace is AddressSpace.rmem else WIDEST_ACCESS
        limit = max(widest // tensor.iterator.type.element_bytes, 1)
        run = gcd(aligned_run(tensor, position), limit, indices.start // gap, len(indices) // gap)
    step = gap if run > 1 and gap else 1
    return [range(i, i + run * step, step) for i in indices if i // step % run == 0]


@lru_cache(maxsize=4096)
def _static_accesses(
    kind: PointerType, shape: Any, stride: Any, indices: range
) -> list[tuple[range, PointerType, int]]:
    """`_accesses` without a base. A kernel accesses many fragments that have one layout."""
    tensor = Tensor(Address(kind, None), unchecked_layout(shape, stride))  # type: ignore[arg-type]
    addresses = ((group, address_at(tensor, group[0])) for group in _groups(tensor, indices))
    return [(group, address.type, address.steps) for group, address in addresses]


def _accesses(tensor: Tensor, indices: range) -> Iterator[tuple[range, Address]]:
    """Each of the `_groups`, with its address."""
    layout, start = tensor.layout, tensor.iterator
    if type(layout) is Layout and static_key(layout):
        found = _static_accesses(start.type, layout.shape, layout.stride, indices)
        return ((x, Address(kind, start.base, start.steps + steps)) for x, kind, steps in found)
    return ((group, address_at(tensor, group[0])) for group in _groups(tensor, indices))


def read(tensor: Tensor, indices: range | None = None, eviction: str = NORMAL) -> Value:
    """The elements at `indices`, or all of them, as a vector."""
    indices = range(modes.size(tensor)) if indices is None else indices
    found: dict[int, Value] = {}
    for group, address in _accesses(tensor, indices):
        value = load(address, len(group) if len(group) > 1 else None, eviction)
        if len(group) == len(indices) > 1:
            return value
        found.update(zip(group, elements(value) if value.lanes else [value], strict=True))
    return from_elements([found[index] for index in indices])


def write(
    tensor: Tensor, values: Value, indices: range | None = None, eviction: str = NORMAL
) -> None:
    indices = range(modes.size(tensor)) if indices is None else indices
    given: dict[int, Value] = {}
    for group, address in _accesses(tensor, indices):
        if len(group) == len(indices) > 1:
            return store(address, values, eviction)
        given = given or dict(zip(indices, elements(values), strict=True))
        parts = [given[index] for index in group]
        store(address, from_elements(parts) if len(parts) > 1 else parts[0], eviction)
    return None


def bit_width(text: str) -> int:
    """The width in bits of a builtin type, given as text."""
    return 64 if "ptr" in text else prod(map(int, re.findall(r"\d+", text)))


def bitcast(values: Value, text: str) -> Value:
    return values if values.type == text else current().pure("llvm.bitcast", text, values)


def as_words(values: Value, dtype: DType) -> Value:
    """Bitcast a vector to the 32-bit registers that instructions take."""
    return bitcast(values, register_text(Int32, (values.lanes or 1) * dtype.width // 32))


def _word_addresses(tensor: Tensor, indices: range) -> list[Address] | None:
    """Where the elements at `indices` are, if they fill whole registers of `tensor` in order."""
    dtype = tensor.element_type
    if tensor.memspace is not AddressSpace.rmem or dtype.width not in (8, 16):
        return None
    groups, addresses = zip(*_accesses(tensor, indices), strict=True)
    if len(groups[0]) * dtype.width != 32 or groups[0].step != 1:
        return None
    return list(addresses)


def read_words(tensor: Tensor, indices: range | None = None) -> Value:
    """`as_words` of `read`. Whole registers are not taken apart, which LLVM would have to undo."""
    indices = range(modes.size(tensor)) if indices is None else indices
    if (addresses := _word_addresses(tensor, indices)) is None:
        return as_words(read(tensor, indices), tensor.element_type)
    load_word = partial(current().value, "llvm.load", "i32", alignment="4")
    return from_elements([load_word(_pointer(each, 1)) for each in addresses])


def write_words(tensor: Tensor, words: Value, indices: range) -> None:
    """The inverse of `read_words`."""
    if (addresses := _word_addresses(tensor, indices)) is None:
        write(tensor, bitcast(words, register_text(tensor.element_type, len(indices))), indices)
        return
    for address, word in zip(addresses, elements(words), strict=True):
        current().operation("llvm.store", (), [word, _pointer(address, 1)], {"alignment": "4"})
