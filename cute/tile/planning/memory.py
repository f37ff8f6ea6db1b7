"""What a kernel's ops read and write, and how wide its tensors let an access be."""

from __future__ import annotations

from functools import cached_property
from math import gcd
from typing import Any, NamedTuple

from cute.core import leaves
from cute.core.layout import Layout
from cute.core.tensor import AddressSpace
from cute.dialects.ir.types import TensorType, pattern_of
from cute.dialects.lowering.driver import named_arguments
from cute.isa.nvidia import tma
from cute.isa.nvidia.shared_tiles import UNIT
from cute.tile.distribution import Distribution
from cute.tile.planning.graph import Node, Var
from cute.tile.planning.views import varies

TRANSFERS = ("tile.load", "tile.store", "tile.atomic")


class Effect(NamedTuple):
    """An access through a tensor, pointer or descriptor, in global or in shared memory."""

    node: Node
    through: Var
    writes: bool

    @property
    def is_shared(self) -> bool:
        return '"smem"' in self.through.type or "matrix_desc" in self.through.type

    @property
    def argument(self) -> Var | None:
        """The kernel's tensor that it is a view of, if that is known."""
        var = self.through
        while var.node.block and var.node.is_pure and var.node.listed:
            if var.node.name == "cute.int_to_ptr":  # Any argument may have gone into the address.
                return None
            var = var.node.listed[0]
        return var if not var.node.block and isinstance(var.kind, TensorType) else None


def effects_of(node: Node) -> list[Effect]:
    """Those of one op, apart from any on registers or on a `tile.shared`."""
    if node.name in TRANSFERS:
        memory = node["memory"]
        return [] if memory.is_tile else [Effect(node, memory, node.name != "tile.load")]
    if (
        node.is_tile_op
        or node.blocks
        or node.carries
        or (node.is_pure and node.name != "cute.ptr_to_int")
    ):
        return []
    read = node.listed if node.name in ("cute.load", "cute.load_vector", "cute.gemm") else []
    if node.name == "cute.copy":
        read = [named_arguments(node.op, node.listed)["src"]]
    marks = ('"gmem"', '"smem"', '"generic"', "matrix_desc", "tensor_map", '"tma_store')
    reached = (var for var in node.listed if any(mark in var.type for mark in marks))
    return [Effect(node, var, var not in read) for var in reached]


class Part:
    """What is known at compile time about the part of memory that a transfer names."""

    def __init__(self, node: Node) -> None:
        self.node, self.memory, self.axes = node, node["memory"], node["axes"]
        self.tile: Var = node.named.get("x") or node.result
        self.item: int = self.tile.dtype.memory_bits // 8
        self.starts = pattern_of(node["at"].kind)
        self.is_selective = bool(node["indices"] or node["mask"])

    @property
    def is_global(self) -> bool:
        return not self.memory.is_tile and self.memory.kind.iterator.space is not AddressSpace.smem

    @cached_property
    def pairs(self) -> list[tuple[Any, Any]] | None:
        """The extent and stride of each of a tensor's modes, if that is all there is to them."""
        layout = None if self.memory.is_tile else pattern_of(self.memory.kind.layout)
        if not isinstance(layout, Layout) or self.memory.kind.iterator.swizzle:
            return None
        pairs = layout.leaves()
        return pairs if len(pairs) == len(self.axes) else None

    @cached_property
    def mode(self) -> int | None:
        """The mode along which the tile's elements are neighbours in memory."""
        if self.memory.is_tile:
            units = [len(self.axes) - 1]
        else:
            units = [at for at, (_, step) in enumerate(self.pairs or ()) if leaves.same(step, 1)]
        spanned = [at for at in units if self.axes[at] >= 0 and at not in self.node["gathered"]]
        return max(spanned, key=lambda at: self.tile.shape[self.axes[at]], default=None)

    @property
    def axis(self) -> int | None:
        return None if self.mode is None else self.axes[self.mode]

    @cached_property
    def _aligned_run(self) -> int:
        """How many elements each row of the tile is known to be aligned to."""
        assert self.mode is not None
        run = gcd(UNIT // self.item, leaves.divisor(self.starts[self.mode]))
        if self.pairs is None:
            return run
        others = [
            s for at, (e, s) in enumerate(self.pairs) if at != self.mode and not leaves.same(e, 1)
        ]
        return gcd(
            run, self.memory.kind.iterator.alignment // self.item, leaves.common_divisor(*others)
        )

    @cached_property
    def run(self) -> int:
        """The most elements that one access can take: aligned, and all wanted or none."""
        choosers = [*self.node["indices"], *filter(None, [self.node["mask"]])]
        if self.mode is None or any(varies(each, self.axes[self.mode]) for each in choosers):
            return 1
        extent = self.pairs[self.mode][0] if self.pairs else self.memory.shape[self.mode]
        return gcd(self._aligned_run, leaves.divisor(extent), self.tile.shape[self.axes[self.mode]])

    @property
    def suits_tma(self) -> bool:
        return (
            not self.is_selective
            and self.pairs is not None
            and self.memory.kind.iterator.space is AddressSpace.gmem
            and self.mode is not None
            and self._aligned_run * self.item == UNIT
            and len(self.axes) <= tma.MAX_RANK
            and len(self.tile.shape) <= 2
            and not any(type(step) is int and step < 0 for _, step in self.pairs)
        )

    def coalesced(self, threads: int) -> Distribution:
        return Distribution.blocked(self.tile.shape, threads, self.axis, self.run)
