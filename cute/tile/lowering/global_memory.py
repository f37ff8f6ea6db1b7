"""The addresses and predicates with which threads access a region of a tensor or a buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from operator import gt
from typing import Any

from cute.core import leaves, tuples
from cute.core.layout import Layout
from cute.core.numeric import Boolean, Int32, Int64, Uint32, Uint64, facts_of
from cute.core.tensor import Tensor
from cute.dialects.ir.control import truth
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.vectors import TensorSSA, full
from cute.tensor import make_rmem_tensor
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.helpers import assembled, when
from cute.tile.lowering.positions import by_position
from cute.tile.lowering.shared_memory import SharedArray


class ThreadAccesses:
    """One thread's accesses to a region, in `layout`, of up to `vector_size` elements each."""

    def __init__(
        self, gpu: Emitter, region: MemoryRegion, layout: RegisterLayout, vector_size: int
    ) -> None:
        node, memory, self._region, self._layout = region.node, region.memory, region, layout
        self._groups = region.vectors(layout, vector_size)
        indices = (gpu.read(each, layout).scalars() for each in node["indices"])
        self._indices = dict(zip(node["gathered"], indices, strict=True))
        self._mask = node["mask"] and gpu.read(node["mask"], layout).scalars()
        self._memory = gpu[memory] if memory.is_tile else gpu.unpacked(memory)
        extents = memory.shape if memory.is_tile else tuples.product_each(self._memory.shape)
        self._extents = region.bounded(extents, gpu.unpacked)
        self._is_true = [
            by_position(layout, axis, gpu.thread, partial(gt, region.extents[axis]))
            for axis in region.padded_axes
        ]
        own, self._starts = layout.of_thread(gpu.thread), []
        for mode, start in enumerate(gpu.unpacked(node["at"])):
            is_spanned = region.axes[mode] >= 0 and mode not in self._indices
            inside = own[region.axes[mode]] if is_spanned else 0
            self._starts.append(self._index_type(mode, start)(start) + inside)

    def _index_type(self, mode: int, start: Any) -> Any:
        """A coordinate that wraps in this is outside the tensor, as it would be if it did not."""
        fits = all(facts_of(each).within(Int32.limits) for each in (start, self._extents[mode]))
        return Int32 if fits else Int64

    def __iter__(self) -> Iterator[tuple[list[int], Tensor, Any]]:
        """For each access: which of the thread's values, where they are, and its predicate."""
        for values, at, steps, predicate in self.places():
            pointer = self._pointer(at, steps, len(values) * self._region.item)
            yield values, Tensor(pointer, Layout(len(values))), predicate

    def places(self) -> Iterator[tuple[list[int], list[Any], list[Any], Any]]:
        """The same with coordinates for addresses: in the tensor, and from the thread's first."""
        for values in self._groups:
            first = values[0]
            further = self._layout.of_value(first)
            steps = [further[axis] if axis >= 0 else 0 for axis in self._region.axes]
            for mode, indices in self._indices.items():
                steps[mode] = indices[first]
            at = [start + step for start, step in zip(self._starts, steps, strict=True)]
            predicate = self._mask[first] if self._mask else Boolean(True)
            for is_true in self._is_true:
                predicate = both(predicate, Boolean(is_true[first]))
            for x, extent in zip(at, self._extents, strict=True):
                unsigned = Uint32 if x.width == 32 else Uint64
                predicate = both(predicate, unsigned(x) < unsigned(extent))
            yield values, at, steps, predicate

    def _pointer(self, at: list[Any], steps: list[Any], alignment: int) -> Any:
        if isinstance(self._memory, SharedArray):
            return self._memory.pointer(Int32(self._memory.layout(at)), alignment)
        pointer: Pointer = self._memory.iterator
        if self._region.pairs is None:
            inside = tuple(leaves.maximum(leaves.as_leaf(x), 0) for x in at)
            return pointer + self._memory.layout(inside)
        strides = [stride for _, stride in self._memory.layout.leaves()]
        first, rest = (
            [leaves.mul(leaves.as_leaf(x), s) for x, s in zip(each, strides, strict=True)]
            for each in (self._starts, steps)
        )
        # Constants last, where they become the instruction's own offset.
        for offset in (reduce(leaves.add, first, 0), *sorted(rest, key=lambda x: type(x) is int)):
            pointer += offset
        return pointer.cast(replace(pointer.type, alignment=alignment))


def both(a: Any, b: Any) -> Any:
    return b if truth(a) is True else a if truth(b) is True else a & b


def predicated(predicate: Any, otherwise: TensorSSA, compute: Callable[[], Any]) -> Any:
    if truth(predicate) is True:
        return compute()
    registers = make_rmem_tensor(otherwise.shape, otherwise.dtype)
    registers.store(otherwise)
    with when(predicate):
        registers.store(compute())
    return registers.load()


def load(gpu: Emitter, region: MemoryRegion, layout: RegisterLayout) -> TensorSSA:
    accesses, dtype = ThreadAccesses(gpu, region, layout, region.vector_size), region.tile.dtype
    fill = gpu.number(region.node["fill"], dtype) if region.node["fill"] else 0
    pieces = (
        (values, predicated(predicate, full(len(values), fill, dtype), source.load))
        for values, source, predicate in accesses
    )
    return assembled(pieces, range(layout.size))
