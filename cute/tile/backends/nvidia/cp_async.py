"""Copies into shared memory by `cp.async`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from cute import arch
from cute.core.numeric import Boolean
from cute.core.tensor import AddressSpace
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import truth
from cute.isa.nvidia.targets import WARP_SIZE, WARPGROUP_SIZE
from cute.tile.analysis import vectorization, views
from cute.tile.analysis.effects import COPY_QUEUE
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.analysis.slices import stages_of
from cute.tile.backend import CopyEngine, Rules
from cute.tile.backends.nvidia.tma import Tma
from cute.tile.ir.graph import Node
from cute.tile.ir.register_layout import RegisterLayout, identity
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.global_memory import ThreadAccesses
from cute.tile.lowering.helpers import when
from cute.tile.lowering.shared_memory import Addresses

_FEWEST_BYTES, _BYTES_PAST_L1 = 4, 16
_MOST_COPIES = 8
"""For one tile, in each thread of the producer warp, which has few registers."""


def _can_copy(region: MemoryRegion, layout: RegisterLayout) -> bool:
    pointer = region.memory.kind.iterator
    is_plain = pointer.space is AddressSpace.gmem and not pointer.swizzle
    if not is_plain or region.node["fill"] or region.tile.dtype is Boolean:
        return False
    return len(region.vectors(layout, region.vector_size)[0]) * region.item >= _FEWEST_BYTES


class CpAsync(CopyEngine):
    name = "cp.async"

    def can_load(self, region: MemoryRegion, blocks: int = 1) -> bool:
        return blocks == 1 and _can_copy(region, region.coalesced())


class ProducerCpAsync(CopyEngine):
    """The producer warp's copies of small tiles, such as scale factors, which TMA cannot load."""

    name, producer_threads = "producer cp.async", WARPGROUP_SIZE

    def can_load_small(self, region: MemoryRegion) -> bool:
        if region.is_masked_or_gathered or not _can_copy(region, layout := _in_one_warp(region)):
            return False
        return len(region.vectors(layout, region.vector_size)) <= _MOST_COPIES

    def can_load(self, region: MemoryRegion, blocks: int = 1) -> bool:
        """Only beside TMA. An asynchronous MMA would need a proxy fence to read the tile."""
        tile, copy = region.tile, region.node
        mmas = (each for each in views.readers(tile) if each.name == "tile.mma")
        is_operand = any(views.root_of(mma[name]) is tile for mma in mmas for name in "ab")
        has_tma = any(each.named.get("engine") == Tma.name for each in tile.block.nodes)
        is_wanted = has_tma and stages_of(copy) > 1 and blocks == 1 and not is_operand
        return is_wanted and self.can_load_small(region)


def _in_one_warp(region: MemoryRegion) -> RegisterLayout:
    return RegisterLayout.blocked(region.tile.shape, WARP_SIZE, region.axis, region.vector_size)


def _copy(layout_of: Callable[[MemoryRegion], RegisterLayout], node: Node, gpu: Emitter) -> None:
    layout, array = layout_of(region := MemoryRegion(node)), gpu[node["dst"]]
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
    ("tile.async_copy", CpAsync.name): partial(_copy, MemoryRegion.coalesced),
    ("tile.async_copy", ProducerCpAsync.name): partial(_copy, _in_one_warp),
    "tile.async_commit": lambda node, gpu: arch.cp_async_commit_group(),
    ("tile.async_wait", COPY_QUEUE): lambda node, gpu: arch.cp_async_wait_group(node["pending"]),
}
