"""The region of memory that a load, store or atomic names, and how wide its accesses can be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from math import gcd, prod
from typing import Any

from cute.core import leaves
from cute.core.layout import Layout
from cute.core.tensor import AddressSpace
from cute.dialects.ir.builder import current
from cute.dialects.ir.types import pattern_of
from cute.tile.analysis import vectorization
from cute.tile.analysis.views import varies
from cute.tile.ir.graph import Node, Var
from cute.tile.ir.register_layout import RegisterLayout, Shape

OPERANDS = {"memory": "any", "at": "coord", "indices": "tile*", "mask": "tile?", "end": "coord?"}
ATTRIBUTES = {"axes": tuple, "gathered": tuple}
"""How an op names a region. `axes` has, for each of the tensor's modes, the tile's axis along it
or -1. `gathered` lists the modes whose coordinates are `indices`. `end` has, for each mode,
the extent to use in place of the tensor's, or -1."""
PADDING: dict[str, type] = {"extents": tuple, "zeroed": tuple}
"""What pad-extents adds: the tile's true `extents`, and the axes whose padding must be zeros."""


class MemoryRegion:
    """What is known about it at compile time. `item` is the bytes of an element."""

    def __init__(self, node: Node) -> None:
        self.node, self.memory, self.axes = node, node["memory"], node["axes"]
        self.tile: Var = node.get("x") or node.get("dst") or node.result
        self.item: int = self.tile.dtype.memory_bits // 8
        self.starts = pattern_of(node["at"].kind)
        self.extents: Shape = node.get("extents", self.tile.shape)
        self.is_masked_or_gathered = bool(node["indices"] or node["mask"])
        ends = enumerate(pattern_of(node["end"].kind) if node["end"] else ())
        self.ends = {mode: end for mode, end in ends if not leaves.same(end, -1)}

    def bounded(self, extents: Sequence[Any], unpack: Callable[[Var], Any]) -> list[Any]:
        """`extents`, with the value of its bound for each mode that has one."""
        ends = unpack(self.node["end"]) if self.ends else ()
        return [ends[mode] if mode in self.ends else x for mode, x in enumerate(extents)]

    @property
    def is_global(self) -> bool:
        return not self.memory.is_tile and self.memory.kind.iterator.space is not AddressSpace.smem

    @property
    def is_whole(self) -> bool:
        """Whether it is all of a tile in shared memory."""
        return (
            self.memory.is_tile
            and not self.is_masked_or_gathered
            and self.tile.shape == self.extents == self.memory.shape
            and set(self.starts) == {0}
        )

    @property
    def padded_axes(self) -> list[int]:
        return [axis for axis, extent in enumerate(self.extents) if extent < self.tile.shape[axis]]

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
        """The mode along which the tile's elements are contiguous in memory."""
        if self.memory.is_tile:
            units = [len(self.axes) - 1]
        else:
            units = [at for at, (_, step) in enumerate(self.pairs or ()) if leaves.same(step, 1)]
        spanned = [at for at in units if self.axes[at] >= 0 and at not in self.node["gathered"]]
        return max(spanned, key=lambda at: self.tile.shape[self.axes[at]], default=None)

    @property
    def axis(self) -> int | None:
        """The tile's axis along `mode`."""
        return None if self.mode is None else self.axes[self.mode]

    @cached_property
    def row_alignment(self) -> int:
        """How many elements each row of the tile is known to be aligned to, up to a vector."""
        assert self.mode is not None
        found = gcd(
            current().target.vector_bytes // self.item, leaves.divisor(self.starts[self.mode])
        )
        if self.pairs is None:
            return found
        others = [
            s for at, (e, s) in enumerate(self.pairs) if at != self.mode and not leaves.same(e, 1)
        ]
        return gcd(
            found, self.memory.kind.iterator.alignment // self.item, leaves.common_divisor(*others)
        )

    @cached_property
    def vector_size(self) -> int:
        """The most elements that one access can take: aligned, and all wanted or none."""
        if "vector_size" in self.node.named:
            return int(self.node["vector_size"])
        choosers = [*self.node["indices"], *filter(None, [self.node["mask"]])]
        if self.mode is None or any(varies(each, self.axes[self.mode]) for each in choosers):
            return 1
        extent = self.pairs[self.mode][0] if self.pairs else self.memory.shape[self.mode]
        length = gcd(*(x[self.axes[self.mode]] for x in (self.tile.shape, self.extents)))
        return gcd(self.row_alignment, leaves.divisor(self.ends.get(self.mode, extent)), length)

    def coalesced(self) -> RegisterLayout:
        """The layout in which consecutive threads access consecutive vectors."""
        threads = self.node.threads
        return RegisterLayout.blocked(self.tile.shape, threads, self.axis, self.vector_size)

    def layout_to_access(self, layout: RegisterLayout) -> RegisterLayout:
        """`layout`, unless it is quicker to convert from or to the coalesced one."""
        if self.axis is None or not self.is_global:
            return layout
        widest, target = self.vector_size * self.item, current().target
        if prod(self.tile.shape) * self.item >= target.shared.capacity:  # No room to convert it.
            return layout
        is_good = vectorization.coalesces(layout, self.axis, self.item, widest, target)
        return layout if is_good else self.coalesced()

    def vectors(self, layout: RegisterLayout, vector_size: int) -> list[list[int]]:
        """Which of a thread's values each access takes, with at most `vector_size` in one."""
        if self.axis is None:
            return [[value] for value in range(layout.size)]
        return vectorization.along(layout, self.axis, self.item, vector_size * self.item)[1].groups


def default_layout(var: Var) -> RegisterLayout:
    """For a tile that nothing has a reason to lay out otherwise."""
    vector_size = current().target.vector_bytes * 8 // var.dtype.memory_bits
    return RegisterLayout.blocked(var.shape, var.origin.threads, None, vector_size)
