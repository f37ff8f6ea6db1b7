"""Loads of tiles by `buffer_load`, which gives zeros for an offset that is out of range.

The buffer starts at the tile's first element. A lane that is outside the tensor or masked passes an
offset beyond it, so that ragged edges need no branches and addresses need only 32 bits.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cute.core import leaves
from cute.core.numeric import Boolean, Int32, Int64, Uint64, facts_of, select
from cute.core.tensor import AddressSpace
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import truth
from cute.dialects.ir.types import VectorType, register_text
from cute.dialects.ir.vectors import TensorSSA, where
from cute.tensor import make_rmem_tensor
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.backend import Rules
from cute.tile.ir.graph import Node
from cute.tile.lowering import global_memory
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.global_memory import ThreadAccesses, both
from cute.tile.lowering.helpers import assembled, either, hidden_zero

_BUFFER_BYTES, _OUT_OF_RANGE = 2**31 - 16, -(2**31)


def _spanned_strides(gpu: Emitter, region: MemoryRegion) -> dict[int, Any]:
    """The tensor's stride in each mode along which the tile has several elements."""
    strides = [stride for _, stride in gpu.unpacked(region.memory).layout.leaves()]
    modes = (at for at, axis in enumerate(region.axes) if axis >= 0 and region.tile.shape[axis] > 1)
    return {mode: strides[mode] for mode in modes}


def _fits_buffer(gpu: Emitter, region: MemoryRegion) -> Any:
    """Whether no stride is negative, and the whole tile is within reach of its first element."""
    strides, fits = _spanned_strides(gpu, region), Boolean(True)
    for mode, stride in strides.items():
        limit = _BUFFER_BYTES // (len(strides) * region.tile.shape[region.axes[mode]] * region.item)
        fits = both(fits, Uint64(Int64(stride)) <= limit)
    return fits


def _buffer_load(gpu: Emitter, region: MemoryRegion) -> TensorSSA:
    node, tensor, dtype = region.node, gpu.unpacked(region.memory), region.tile.dtype
    layout, strides = node.result.layout, _spanned_strides(gpu, region)
    base, own = tensor.iterator, layout.of_thread(gpu.thread)
    for start, (_, stride) in zip(gpu.unpacked(node["at"]), tensor.layout.leaves(), strict=True):
        base += leaves.as_leaf(Int64(start) * Int64(stride))

    def offset_of(steps: Any) -> Any:
        return sum((Int32(steps[mode]) * Int32(x) for mode, x in strides.items()), Int32(0))

    first, pieces = offset_of({mode: own[region.axes[mode]] for mode in strides}), []
    for values, _, steps, inside in ThreadAccesses(
        gpu, region, layout, region.vector_size
    ).places():
        offset = select(inside, (first + offset_of(steps)) * region.item, _OUT_OF_RANGE)
        given = {"bytes": value_of(_BUFFER_BYTES, Int32), "offset": value_of(offset, Int32)}
        made = current().emit(
            "isa.buffer_load", register_text(dtype, len(values)), base=base.value, **given
        )
        loaded = TensorSSA(made, VectorType(dtype, len(values)))
        if node["fill"]:
            loaded = where(inside, loaded, gpu.number(node["fill"], dtype))
        pieces.append((values, loaded))
    return assembled(pieces, range(layout.size))


def _in_place(gpu: Emitter) -> Emitter:
    """With a thread index that LLVM cannot see through, so that it hoists no address or predicate.

    Each predicate that it keeps for later holds two of a wave's 102 scalar registers.
    """
    return replace(gpu, thread=leaves.with_facts(gpu.thread + hidden_zero(), facts_of(gpu.thread)))


def _load(node: Node, gpu: Emitter) -> Any:
    region, layout, dtype = MemoryRegion(node), node.result.layout, node.result.dtype
    is_strided = region.pairs is not None and not node["indices"] and bool(node.result.shape)
    is_plain = is_strided and region.memory.kind.iterator.space is AddressSpace.gmem
    fits = is_plain and dtype is not Boolean and _fits_buffer(gpu, region)
    if truth(fits) is False:
        return global_memory.load(gpu, region, layout)

    def by_offset() -> TensorSSA:
        is_prefetch = any(user.name == "tile.fragment_store" for user in node.result.users)
        return _buffer_load(gpu if is_prefetch or not node.is_in_loop else _in_place(gpu), region)

    def by_address() -> TensorSSA:
        return global_memory.load(_in_place(gpu), region, layout)

    if truth(fits) is True:
        return by_offset()
    result = make_rmem_tensor(layout.size, dtype)
    either(fits, lambda: result.store(by_offset()), lambda: result.store(by_address()))
    return result.load()


def _store(node: Node, gpu: Emitter) -> None:
    node.definition.lower(node, _in_place(gpu) if MemoryRegion(node).is_global else gpu)


RULES: Rules = {"tile.load": _load, "tile.store": _store}
