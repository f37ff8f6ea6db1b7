"""Loads, stores and atomics that threads make themselves, each access under its own predicate."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from cute import arch
from cute.core import leaves, tuples
from cute.core.layout import Layout
from cute.core.numeric import Boolean, Int32, Int64, Uint32, Uint64, facts_of
from cute.core.tensor import AddressSpace, Tensor
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import truth
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.vectors import full
from cute.isa.nvidia.shared_tiles import UNIT
from cute.isa.nvidia.targets import BANK_BYTES
from cute.tensor import make_rmem_tensor
from cute.tile.distribution import Distribution, same_place
from cute.tile.emitting import shared
from cute.tile.emitting.basics import Fragment, assembled, picker, when
from cute.tile.emitting.emitter import Emitter, emits
from cute.tile.emitting.room import Access
from cute.tile.emitting.shared import Shared
from cute.tile.planning import accesses
from cute.tile.planning.graph import Node, Var
from cute.tile.planning.memory import Part
from cute.tile.planning.placement import is_whole


def _suitable(emitter: Emitter, part: Part, held: Distribution) -> Distribution:
    """`held`, unless converting from or to a coalesced one is quicker."""
    if (
        part.axis is None
        or not part.is_global
        or accesses.coalesces(held, part.axis, part.item, part.run * part.item)
    ):
        return held
    return part.coalesced(emitter.plan.threads)


class Site:
    """One thread's accesses to the part of memory that a transfer names."""

    def __init__(self, emitter: Emitter, part: Part, held: Distribution, run: int) -> None:
        node, self._part, self._held = part.node, part, held
        self.groups = [[value] for value in range(held.size)]
        if part.axis is not None:
            self.groups = accesses.along(held, part.axis, part.item, run * part.item)[1].groups
        indices = (emitter.fetch(each, held).scalars() for each in node["indices"])
        self._indices = dict(zip(node["gathered"], indices, strict=True))
        self._mask = node["mask"] and emitter.fetch(node["mask"], held).scalars()
        memory = part.memory
        self.memory = emitter.views[memory] if memory.is_tile else emitter.unpacked(memory)
        self._extents = memory.shape if memory.is_tile else tuples.product_each(self.memory.shape)
        own, self._starts = held.of_thread(emitter.threads.index), []
        for mode, start in enumerate(emitter.unpacked(node["at"])):
            inside = own[part.axes[mode]] if self._is_spanned(mode) else 0
            self._starts.append(self._type(mode, start)(start) + inside)

    def _is_spanned(self, mode: int) -> bool:
        return self._part.axes[mode] >= 0 and mode not in self._indices

    def _type(self, mode: int, x: Any) -> Any:
        """A coordinate that wraps in this is outside the tensor, as it would be if it did not."""
        return (
            Int32
            if all(facts_of(each).within(Int32.limits) for each in (x, self._extents[mode]))
            else Int64
        )

    def touch(self, emitter: Emitter, kind: str) -> None:
        own = [Access(self.memory.span, kind)] if isinstance(self.memory, Shared) else []
        emitter.threads.room.touch(*own, *emitter.accesses(self._part.node, kind=kind))

    def publish(self) -> None:
        if isinstance(self.memory, Shared):
            self.memory.publish()

    def __iter__(self) -> Iterator[tuple[list[int], Tensor, Any]]:
        """The values of each access, where they are, and whether it is to be made."""
        for values in self.groups:
            further, wanted = (
                self._held.of_value(values[0]),
                self._mask[values[0]] if self._mask else Boolean(True),
            )
            steps = [
                self._indices[mode][values[0]]
                if mode in self._indices
                else further[axis]
                if axis >= 0
                else 0
                for mode, axis in enumerate(self._part.axes)
            ]
            at = [start + step for start, step in zip(self._starts, steps, strict=True)]
            for x, extent in zip(at, self._extents, strict=True):
                unsigned = Uint32 if x.width == 32 else Uint64
                wanted = _both(wanted, unsigned(x) < unsigned(extent))
            pointer = self._pointer(at, steps, len(values) * self._part.item)
            yield values, Tensor(pointer, Layout(len(values))), wanted

    def _pointer(self, at: list[Any], steps: list[Any], alignment: int) -> Any:
        if isinstance(self.memory, Shared):
            return self.memory.pointer(Int32(self.memory.arrangement(at)), alignment)
        pointer: Pointer = self.memory.iterator
        if self._part.pairs is None:
            return pointer + self.memory.layout(
                tuple(leaves.maximum(leaves.as_leaf(x), 0) for x in at)
            )
        strides = [stride for _, stride in self.memory.layout.leaves()]
        first, rest = (
            [leaves.mul(leaves.as_leaf(x), s) for x, s in zip(each, strides, strict=True)]
            for each in (self._starts, steps)
        )
        # Constants last, where they become the instruction's own offset.
        for offset in (reduce(leaves.add, first, 0), *sorted(rest, key=lambda x: type(x) is int)):
            pointer += offset
        return pointer.cast(replace(pointer.type, alignment=alignment))


def _both(a: Any, b: Any) -> Any:
    return b if truth(a) is True else a if truth(b) is True else a & b


def _guarded(wanted: Any, fill: Any, compute: Any) -> Any:
    if truth(wanted) is True:
        return compute()
    place = make_rmem_tensor(fill.shape, fill.dtype)
    place.store(fill)
    with when(wanted):
        place.store(compute())
    return place.load()


def _load(emitter: Emitter, part: Part, held: Distribution) -> Fragment:
    site, dtype = Site(emitter, part, held, part.run), part.tile.dtype
    fill = emitter.number(part.node["fill"], dtype) if part.node["fill"] else 0
    site.touch(emitter, "read")
    pieces = (
        (values, _guarded(wanted, full(len(values), fill, dtype), source.load))
        for values, source, wanted in site
    )
    return Fragment(assembled(pieces, list(range(held.size))), held)


def start_copy(emitter: Emitter, load: Node, place: Shared) -> None:
    """Into shared memory, with cp.async if it can be used. The caller orders it and waits."""
    part, thread = Part(load), emitter.threads.index
    held = part.coalesced(emitter.plan.threads)
    site = Site(emitter, part, held, part.run)
    size = len(site.groups[0]) * part.item
    is_exact = load["fill"] is None and part.tile.dtype is not Boolean
    if (
        size < BANK_BYTES
        or not is_exact
        or site.memory.memspace is not AddressSpace.gmem
        or site.memory.iterator.type.swizzle
    ):
        return shared.write(place, _load(emitter, part, held), thread)
    site.touch(emitter, "read")
    offset, addresses = (
        accesses.offsets_in(place.arrangement, held, same_place),
        shared.Addresses(place),
    )
    table = held.table(offset)
    with when(held.is_first(thread)):
        for values, source, wanted in site:
            target = addresses.of(table[:, values[0]], partial(offset, thread, values[0]), size)
            read = None if truth(wanted) is True else value_of(wanted, Boolean)
            given = {"dst": target.value, "src": source.iterator.value, "read": read}
            current().emit("isa.cp_async", **given, bytes=size, l1=size < UNIT)
    return None


def _copy_into(emitter: Emitter, load: Node, var: Var, place: Shared) -> None:
    emitter.threads.room.touch(Access(place.span, "write"))
    start_copy(emitter, load, place)
    emitter.copies.add(var, place, emitter.accesses(load))


@emits("tile.load")
def load(emitter: Emitter, node: Node) -> Fragment | Shared | None:
    part, var = Part(node), node.result
    if var in emitter.plan.direct:
        return None
    if var not in emitter.plan.shared:
        held = emitter.plan.held(var)
        loaded = _load(emitter, part, _suitable(emitter, part, held))
        return Fragment(emitter.threads.exchange(loaded, held, same_place, var), held)
    _copy_into(emitter, node, var, place := emitter.allocate_until_unused(var))
    return place


@emits("tile.store")
def store(emitter: Emitter, node: Node) -> None:
    part, x = Part(node), node["x"]
    if x in emitter.plan.direct:
        return _copy_into(emitter, x.node, part.memory, emitter.views[part.memory])
    if part.memory.is_tile and is_whole(node):
        return emitter.threads.write(emitter.views[part.memory], emitter.fragment(x))
    held = _suitable(emitter, part, emitter.held_now(x))
    pick, site = picker(emitter.fetch(x, held)), Site(emitter, part, held, part.run)
    site.touch(emitter, "write")
    with when(held.is_first(emitter.threads.index)):
        for values, target, wanted in site:
            with when(wanted):
                target.store(pick(values))
    return site.publish()


@emits("tile.atomic")
def _atomic(emitter: Emitter, node: Node) -> Fragment | None:
    part, update = Part(node), getattr(arch, f"atomic_{node['function']}")
    held = _suitable(emitter, part, emitter.held_now(node["x"]))
    scalars, site = emitter.fetch(node["x"], held).scalars(), Site(emitter, part, held, 1)
    site.touch(emitter, "fetch" if node.result.users else node["function"])
    is_first, dtype = held.is_first(emitter.threads.index), part.tile.dtype

    def old(value: int, target: Tensor) -> Any:
        return full(1, update(target.iterator, scalars[value]), dtype)

    pieces = [
        (
            values,
            _guarded(_both(is_first, wanted), full(1, 0, dtype), partial(old, values[0], target)),
        )
        for values, target, wanted in site
    ]
    site.publish()
    if not node.result.users:
        return None
    found = Fragment(assembled(pieces, list(range(held.size))), held)
    if truth(is_first) is True:
        return found
    return Fragment(emitter.threads.through_shared(found, held, same_place, node.result), held)
