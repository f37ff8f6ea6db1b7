"""Copies into shared memory by `cp.async`."""

from __future__ import annotations

from functools import partial

from cute import arch
from cute.core.numeric import Boolean
from cute.core.tensor import AddressSpace
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import truth
from cute.tile.analysis import vectorization
from cute.tile.analysis.effects import COPY_QUEUE
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.backend import CopyEngine, Rules
from cute.tile.ir.graph import Node
from cute.tile.ir.register_layout import identity
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.global_memory import ThreadAccesses
from cute.tile.lowering.helpers import when
from cute.tile.lowering.shared_memory import Addresses

_FEWEST_BYTES, _BYTES_PAST_L1 = 4, 16


class CpAsync(CopyEngine):
    name = "cp.async"

    def can_load(self, region: MemoryRegion, blocks: int = 1) -> bool:
        pointer = region.memory.kind.iterator
        is_plain = pointer.space is AddressSpace.gmem and not pointer.swizzle
        if blocks > 1 or not is_plain or region.node["fill"] or region.tile.dtype is Boolean:
            return False
        vector = region.vectors(region.coalesced(), region.vector_size)[0]
        return len(vector) * region.item >= _FEWEST_BYTES


def _copy(node: Node, gpu: Emitter) -> None:
    layout, array = (region := MemoryRegion(node)).coalesced(), gpu[node["dst"]]
    accesses, addresses = ThreadAccesses(gpu, region, layout, region.vector_size), Addresses(array)
    table = layout.table(offset := vectorization.offsets_in(array.layout, layout, identity))
    with when(layout.is_first(gpu.thread)):
        for (first, *others), source, predicate in accesses:
            size = (1 + len(others)) * region.item
            target = addresses.of(table[:, first], partial(offset, gpu.thread, first), size)
            read = None if truth(predicate) is True else value_of(predicate, Boolean)
            given = {"dst": target.value, "src": source.iterator.value, "read": read}
            current().emit("isa.cp_async", **given, bytes=size, l1=size < _BYTES_PAST_L1)


RULES: Rules = {
    ("tile.async_copy", CpAsync.name): _copy,
    "tile.async_commit": lambda node, gpu: arch.cp_async_commit_group(),
    ("tile.async_wait", COPY_QUEUE): lambda node, gpu: arch.cp_async_wait_group(node["pending"]),
}
