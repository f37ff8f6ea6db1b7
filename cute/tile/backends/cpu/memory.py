"""Loads, stores and atomics. A tile that lies wholly inside its tensor is read in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce
from math import prod
from operator import or_
from typing import TYPE_CHECKING, Any

from cute.core import leaves, tuples
from cute.core.layout import Layout
from cute.core.numeric import DTYPES, Boolean, Int64, Uint8, Uint32, Uint64, operate, select
from cute.core.tensor import Tensor
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.control import truth
from cute.dialects.ir.vectors import TensorSSA, full
from cute.dialects.lowering.memory import offset_range
from cute.dialects.targets import native as c
from cute.dialects.targets.cpu.calls import word
from cute.tile.analysis.effects import effects_of
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.analysis.views import varies
from cute.tile.backends.cpu.loops import repeat, sweep
from cute.tile.backends.cpu.prefetching import LINE_BYTES, Prefetcher, in_rows
from cute.tile.backends.cpu.sweeps import (
    Reader,
    Workspace,
    assign,
    is_transposed,
    read,
    steps_of,
    write,
)
from cute.tile.backends.cpu.values import (
    Array,
    Ragged,
    Splat,
    View,
    bytes_of,
    dense_strides,
    extents,
    spread,
    squeezed,
)
from cute.tile.ir.graph import Node, Var
from cute.tile.ir.register_layout import Coordinates
from cute.tile.lowering.helpers import either, when
from cute.tile.lowering.pointwise import atomically_combined

if TYPE_CHECKING:
    from cute.tile.backends.cpu.kernel import BlockEmitter

_MASKED, _ANYWHERE = "llvm.intr.masked.", {"alignment": "1 : i32"}


def _all(conditions: Iterable[Any]) -> Any:
    open_ones = [Boolean(each) for each in conditions if truth(each) is not True]
    if any(truth(each) is False for each in open_ones):
        return Boolean(False)
    return reduce(lambda a, b: a & b, open_ones) if open_ones else Boolean(True)


def _wide(leaf: Any) -> Any:
    return leaf if type(leaf) is int else Int64(leaf)


def _span(tensor: Tensor) -> tuple[Any, Any]:
    """From its lowest byte to the one after its highest."""
    start, item = c.as_address(tensor.iterator.value), tensor.iterator.type.element_bytes
    low, end = offset_range(tensor.domain.leaves())
    return start + low * item, start + end * item


def is_in_bounds(block: BlockEmitter, memory: Var) -> Any:
    """Whether all of the tensor lies in one of the call's arrays."""
    if not isinstance((tensor := block.view(memory)).layout, Layout):
        return Boolean(False)
    return block.cached_test(memory, lambda: block.call("is_in_arrays", *_span(tensor)) != 0)


def write_only_stores(nodes: list[Node]) -> set[Node]:
    """The stores to an argument through which nothing is read."""
    effects = [effect for node in nodes for effect in effects_of(node)]
    read = {each.argument for each in effects if each.node.name != "tile.store"}
    return set() if None in read else {x.node for x in effects if x.argument not in {None, *read}}


def prefetcher_for(space: Workspace, node: Node) -> Prefetcher | None:
    """A prefetcher for a transfer of whole cache lines of global memory, at a varying position."""
    part = MemoryRegion(node)
    if (
        part.axis is None
        or part.is_masked_or_gathered
        or not part.is_global
        or not node["at"].node.operands
    ):
        return None
    if part.tile.shape[part.axis] * part.item < LINE_BYTES:
        return None
    shape, axis = extents(part.tile.shape), len(extents(part.tile.shape[: part.axis]))
    return Prefetcher(part.tile.dtype, in_rows(shape, axis), space.allocate(LINE_BYTES))


class Access:
    """The region that a load or store accesses. `axis` is the tile's contiguous axis.

    Unless the tensor `is_in_bounds`, every element that is not masked is checked first.
    """

    def __init__(self, block: BlockEmitter, node: Node) -> None:
        self._block, self._region = block, (part := MemoryRegion(node))
        self.dtype, self.shape = part.tile.dtype, extents(part.tile.shape)
        kept = squeezed(range(len(part.tile.shape)), part.tile.shape)
        self._axes = [
            kept.index(axis) if axis in kept and mode not in node["gathered"] else None
            for mode, axis in enumerate(part.axes)
        ]
        self._starts = list(map(_wide, block.view(node["at"])))
        self._describe(block.view(part.memory))
        is_dense = part.mode is not None and self._axes[part.mode] is not None
        is_dense = is_dense and not any(varies(x, part.axis or 0) for x in node["indices"])
        self._mode = part.mode if is_dense else None
        self.axis = None if self._mode is None else self._axes[self._mode]
        pairs = zip(node["gathered"], node["indices"], strict=True)
        self._indices = {mode: self.reader(block.view(x), None) for mode, x in pairs}
        self._mask = node["mask"] and self.reader(block.view(node["mask"]), self.axis)
        self.in_place = None if part.is_masked_or_gathered else self._as_part()
        """The tile as a part of the tensor, which it is only if it `fits`."""
        self._is_streamed = self._can_stream(node)
        if self.in_place and self.axis is not None and (prefetcher := block.prefetchers.get(node)):
            is_far = self.tensor_bytes > block.space.processor.near_bytes
            prefetcher.record(self.in_place, self.axis, _all([is_far, ~self._is_streamed]))
        with when(~self.is_in_bounds):
            repeat((0, prod(self.shape), 1), self._check)

    @property
    def tensor_bytes(self) -> Any:
        return Int64(prod(self._sizes)) * bytes_of(self.dtype)

    def _can_stream(self, node: Node) -> Any:
        """Whether to store past the caches, so that no line is read before it is overwritten.

        That is for whole lines of a tensor that the kernel only writes, and that L3 cannot hold
        beside an input of its size.
        """
        processor, part = self._block.space.processor, self.in_place
        if not (part and processor.streams and node in self._block.write_only):
            return Boolean(False)
        if self.axis is None or self.shape[self.axis] * bytes_of(self.dtype) < LINE_BYTES:
            return Boolean(False)
        starts = part.start, *in_rows(part.strides, self.axis)[:-1]
        is_aligned = reduce(or_, map(Int64, starts)) & LINE_BYTES - 1 == 0
        return _all([self.tensor_bytes > processor.caches.l3 // 2, is_aligned])

    def _check(self, number: Any) -> None:
        """This is seldom run, and one loop is far quicker to compile than a nest."""
        steps = zip(dense_strides(self.shape, 1), self.shape, strict=True)
        at: Coordinates = [Int64(Uint64(number) // step % extent) for step, extent in steps]
        address, coordinates = self.locate(at)
        with when(_all([self.is_inside(coordinates), self.wanted(at, 1) != 0])):
            self._block.check("check_bounds", address, bytes_of(self.dtype))

    def _describe(self, memory: Any) -> None:
        self._tensor, self._whole, self.is_in_bounds = memory, None, Boolean(False)
        if isinstance(memory, Array):
            self._sizes = list(self._region.memory.shape)
            self._whole = replace(memory, strides=tuple(spread(memory.strides, tuple(self._sizes))))
            self.is_in_bounds = Boolean(True)
            return
        sizes = self._region.bounded(tuples.product_each(memory.shape), self._block.view)
        self._sizes = list(map(_wide, sizes))
        if self._region.pairs is not None:
            steps = (_wide(step) * bytes_of(self.dtype) for _, step in memory.layout.leaves())
            self._whole = Array(self.dtype, c.as_address(memory.iterator.value), tuple(steps))
        known = self._block.in_bounds.get(self._region.memory)
        self.is_in_bounds = (
            is_in_bounds(self._block, self._region.memory) if known is None else known
        )

    def reader(self, view: Any, axis: int | None) -> Reader:
        return Reader(self._block.space, view, self.shape, axis)

    def _as_part(self) -> Array | None:
        if self._whole is None:
            return None
        steps = (self._whole.strides[self._axes.index(axis)] for axis in range(len(self.shape)))
        return replace(self._whole, start=self._whole(self._starts), strides=tuple(steps))

    def fits(self, but_end_of: int | None = None) -> Any:
        spans = [1 if axis in (None, but_end_of) else self.shape[axis] for axis in self._axes]
        bounds = zip(self._starts, spans, self._sizes, strict=True)
        inside = (test for x, span, size in bounds for test in (x >= 0, x <= size - span))
        return _all(inside)

    def ends(self) -> list[Any]:
        """Along each axis, where the tile leaves the tensor."""
        bounds = zip(self._axes, self._starts, self._sizes, strict=True)
        known = {axis: size - start for axis, start, size in bounds}
        return [known.get(axis) for axis in range(len(self.shape))]

    def locate(self, at: Coordinates) -> tuple[Any, list[Any]]:
        """The address of an element, and its coordinates in the tensor."""
        coordinates = [
            start + (0 if axis is None else at[axis])
            for start, axis in zip(self._starts, self._axes, strict=True)
        ]
        for mode, index in self._indices.items():
            coordinates[mode] += Int64(index(at, 1)[0])
        if self._whole:
            return self._whole(coordinates), coordinates
        offset = self._tensor.layout(
            tuple(leaves.maximum(leaves.as_leaf(x), 0) for x in coordinates)
        )
        return c.as_address((self._tensor.iterator + offset).value), coordinates

    def is_inside(self, coordinates: list[Any], but: int | None = None) -> Any:
        pairs = enumerate(zip(coordinates, self._sizes, strict=True))
        return _all(Uint64(Int64(x)) < Uint64(size) for mode, (x, size) in pairs if mode != but)

    def wanted(self, at: Coordinates, lanes: int) -> Any:
        """A bit for each lane."""
        return word(self._mask(at, lanes).value) if self._mask else _every(lanes)

    def load_vector(self, at: Coordinates, target: Any, fill: TensorSSA) -> None:
        """Copy a vector to `target`, with `fill` in the lanes that are not wanted."""
        lanes = fill.shape

        def whole(address: Any) -> None:
            write(target, read(address, self.dtype, lanes))

        def partly(address: Any, bits: Any) -> None:
            if self._has_masks:
                operands = c.as_pointer(address), _mask(bits, lanes), (old := _raw(fill))
                c.store(target, current().value(_MASKED + "load", old.type, *operands, **_ANYWHERE))
            else:
                write(target, fill)
                self._block.call("move_lanes", address, target, bytes_of(self.dtype), bits)

        self._move(at, lanes, whole, partly, lambda: write(target, fill))

    def store_vector(self, at: Coordinates, values: TensorSSA, scratch: Any) -> None:
        """Store the lanes that are wanted.

        `scratch` is the address of a buffer for all the lanes.
        """

        def partly(address: Any, bits: Any) -> None:
            if self._has_masks:
                operands = [_raw(values), c.as_pointer(address), _mask(bits, values.shape)]
                current().operation(_MASKED + "store", (), operands, _ANYWHERE)
            else:
                write(scratch, values)
                self._block.call("move_lanes", scratch, address, bytes_of(self.dtype), bits)

        def whole(address: Any) -> None:
            is_in_lines = values.shape * bytes_of(self.dtype) % LINE_BYTES == 0
            either(
                _all([is_in_lines, self._is_streamed]),
                lambda: c.stream(address, _raw(values), LINE_BYTES),
                lambda: write(address, values),
            )

        self._move(at, values.shape, whole, partly, lambda: None)

    @property
    def _has_masks(self) -> bool:
        return bytes_of(self.dtype) >= self._block.space.processor.masked_bytes

    def _move(
        self,
        at: Coordinates,
        lanes: int,
        whole: Callable[[Any], None],
        partly: Callable[[Any, Any], None],
        not_at_all: Callable[[], None],
    ) -> None:
        """Call one of them. `partly` gets the vector's address, and a bit for each wanted lane."""
        (address, coordinates), wanted, mode = self.locate(at), self.wanted(at, lanes), self._mode
        first, size = (0, 1) if mode is None else (coordinates[mode], self._sizes[mode])
        is_inside = self.is_inside(coordinates, but=mode)

        def some() -> None:
            end = operate("min", size - Int64(first), lanes)
            bits = Int64(Uint64(2**64 - 1) >> Uint64(64 - end)) & wanted
            partly(address, bits & Int64(-1) << operate("max", -Int64(first), 0))

        def not_all() -> None:
            tests = [is_inside, first > -lanes, first < size, wanted != 0]
            either(_all(tests), some, not_at_all)

        tests = [is_inside, first >= 0, first <= size - lanes, wanted == _every(lanes)]
        either(_all(tests), lambda: whole(address), not_all if lanes > 1 else not_at_all)


def _raw(values: TensorSSA) -> Value:
    raw = values.to(Uint8) if values.dtype is Boolean else values
    return raw.bitcast(DTYPES[f"u{raw.dtype.memory_bits}"]).value


def _mask(bits: Any, lanes: int) -> Value:
    """Without AVX-512, which alone has more than 32 lanes, LLVM casts bits one at a time."""
    if lanes <= Uint32.width:
        own = full(lanes, 1, Uint32) << steps_of(Uint32, lanes, 1)
        return (own & Uint32(bits) == own).value  # type: ignore[no-any-return]
    builder, narrow = current(), value_of(bits, Int64)
    narrow = narrow if lanes == 64 else builder.pure("arith.trunci", f"i{lanes}", narrow)
    return builder.pure("llvm.bitcast", f"vector<{lanes}xi1>", narrow)


def _every(lanes: int) -> Any:
    return Int64(Uint64((1 << lanes) - 1))


def _is_untouched(block: BlockEmitter, load: Node, writes: list[Node]) -> Any:
    """Whether it is certain that none of the `writes` reaches the memory of a load."""
    if (memory := load["memory"]).is_tile:
        return Boolean(not any(each.get("memory") is memory for each in writes))
    if not isinstance(block.view(memory).layout, Layout):  # Its span is not known.
        return Boolean(not writes)
    targets = dict.fromkeys(effect.argument for each in writes for effect in effects_of(each))
    if None in targets or effects_of(load)[0].argument in targets:
        return Boolean(False)
    if not targets:
        return Boolean(True)

    def are_disjoint() -> Any:
        # A tensor that is made from an argument may reach past it, to anywhere in its array.
        starts = (c.as_address(block.view(each).iterator.value) for each in filter(None, targets))
        span = _span(block.view(memory))
        return _all(block.call("is_array_disjoint", start, *span) != 0 for start in starts)

    return block.cached_test(memory, are_disjoint)


def _copied(
    block: BlockEmitter,
    node: Node,
    access: Access,
    is_wanted: Any = True,
    first: Any = 0,
    end: Any = None,
) -> Array:
    """Copy the tile if it `is_wanted`: at least from `first` to `end` along its contiguous axis.

    A core keeps its copy of a tile that is the same for every block, such as a row of weights.
    """
    copy, dtype = block.space.array(access.dtype, access.shape, access.axis), access.dtype
    fill = block.number(node["fill"], dtype) if node["fill"] else dtype(0)
    is_cached = block.persistent_flag(node.operands)

    def load_vector(at: Coordinates, lanes: int) -> None:
        access.load_vector(at, copy(at), full(lanes, fill, dtype))

    with when(_all([is_wanted, is_cached is None or c.load(is_cached, Uint8) == 0])):
        lanes = access.reader(Splat(fill), access.axis).lanes
        ends = [end if axis == access.axis else None for axis in range(len(access.shape))]
        sweep(access.shape, access.axis, lanes, load_vector, ends, first)
        if is_cached is not None:
            write(is_cached, _is_untouched(block, node, block.fusion.writes))
    return copy


def load(block: BlockEmitter, node: Node) -> View:
    access = Access(block, node)
    part, axis, unit = access.in_place, access.axis, block.space.processor.vector_bytes
    writes = block.fusion.writes_during(node)
    is_unchanged = _is_untouched(block, node, writes) if part else Boolean(False)
    is_direct = _all([access.fits(), is_unchanged])
    if part is None or truth(is_unchanged) is False:
        return _copied(block, node, access)
    if truth(is_direct) is True:
        return part
    if (
        axis is not None
        and access.shape[axis] > unit
        and block.fusion.is_read_in_sweeps(node.result)
    ):
        only_ends_early, extent = _all([access.fits(axis), is_unchanged]), access.shape[axis]
        cut = select(only_ends_early, Int64(access.ends()[axis]) & -unit, 0)
        cut = select(is_direct, extent, cut)
        past = select(only_ends_early, cut + unit, extent)
        copy = _copied(block, node, access, ~is_direct, cut, past + unit)
        return Ragged(part, copy, axis, cut, past)
    return _chosen(is_direct, part, _copied(block, node, access, ~is_direct), axis)


def _chosen(is_direct: Any, part: Array, copy: Array, axis: int | None) -> Array:
    steps = (
        a if each == axis else select(is_direct, Int64(a), Int64(b))
        for each, (a, b) in enumerate(zip(part.strides, copy.strides, strict=True))
    )
    return Array(part.dtype, select(is_direct, part.start, copy.start), tuple(steps))


def store(block: BlockEmitter, node: Node) -> None:
    """A tile is transposed directly into the tensor, if the caches hold the tensor.

    Otherwise it goes through a copy, as DRAM is twice as fast when it is written row by row.
    """
    access, x, space = Access(block, node), block.view(node["x"]), block.space
    is_direct = Boolean(False)
    if access.in_place and access.axis is not None and is_transposed(x, access.axis):
        is_direct = _all([access.fits(), access.tensor_bytes <= 2 * space.processor.caches.l2])
        copy = space.array(access.dtype, access.shape, access.axis)
        assign(space, _chosen(is_direct, access.in_place, copy, access.axis), x, access.shape)
        x = copy
    with when(~is_direct):
        reader = Reader(space, x, access.shape, access.axis, is_last=True)
        scratch = space.allocate(reader.lanes * bytes_of(access.dtype))

        def store_vector(at: Coordinates, lanes: int) -> None:
            access.store_vector(at, reader(at, lanes), scratch)

        sweep(access.shape, access.axis, reader.lanes, store_vector, access.ends())


def _update(address: Any, function: str, old: Any, x: Any, expected: Any = None) -> None:
    """A compare-and-swap loop. The previous value is left at the address `old`."""
    builder, bits = current(), DTYPES[f"u{x.width}"]
    loop = builder.operation("scf.while", regions=2)
    with builder.entering(builder.inner_scope(loop.regions[0].blocks.append())):
        c.store(old, seen := c.load(address, bits))
        new = atomically_combined(function, seen, x, expected)
        has_failed = c.compare_and_swap(address, seen, new) != seen
        builder.operation("scf.condition", (), [value_of(has_failed, Boolean)])
    with builder.entering(builder.inner_scope(loop.regions[1].blocks.append())):
        builder.operation("scf.yield")


def atomic(block: BlockEmitter, node: Node) -> Array:
    access = Access(block, node)
    readers = [access.reader(block.view(x), None) for x in (node["x"], node["expected"]) if x]
    old = block.space.array(access.dtype, access.shape)

    def one(at: Coordinates, _: int) -> None:
        address, coordinates = access.locate(at)
        write(old(at), access.dtype(0))
        with when(_all([access.is_inside(coordinates), access.wanted(at, 1) != 0])):
            _update(address, node["function"], old(at), *(each(at, 1)[0] for each in readers))

    sweep(access.shape, None, 1, one)
    return old
