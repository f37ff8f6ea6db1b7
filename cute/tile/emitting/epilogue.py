"""Which of a kernel's last stores go by TMA, and through what shared memory."""

from __future__ import annotations

from cute import arch
from cute.core import leaves
from cute.core.numeric import Boolean
from cute.dialects.ir.builder import current
from cute.isa.nvidia.shared_tiles import ROW_BYTES, UNIT
from cute.isa.nvidia.targets import WARP_SIZE
from cute.isa.target import Feature
from cute.tile.distribution import Digit, Distribution, count, placed
from cute.tile.emitting import transfers
from cute.tile.emitting.basics import picker
from cute.tile.emitting.boxes import Parameters, starts_of
from cute.tile.emitting.emitter import Emitter
from cute.tile.emitting.outbox import open_outbox
from cute.tile.emitting.room import Access
from cute.tile.emitting.staging import Staging
from cute.tile.planning import accesses
from cute.tile.planning.arrangement import Arrangement
from cute.tile.planning.graph import LOOPS, Node
from cute.tile.planning.lookahead import from_arguments
from cute.tile.planning.memory import Effect, Part, effects_of

_MOST_ROWS = 16


def _suits_tma(part: Part) -> bool:
    """TMA clips in whole units, so rows must also end on one."""
    is_matrix = len(part.tile.shape) == 2 and part.tile.dtype is not Boolean
    return (
        is_matrix
        and part.suits_tma
        and part.run * part.item == UNIT
        and from_arguments(part.memory)
    )


def _is_last(store: Node, root: Node) -> bool:
    """Whether nothing that comes later could see that it has not finished."""
    (own,) = effects_of(store)
    later = [
        e
        for n in root.inner()
        if n.position > store.position
        for e in effects_of(n)
        if not e.is_shared
    ]
    return not any(each.name in LOOPS for each in store.outwards()) and all(
        each.node.name == "tile.store"
        and None not in (each.argument, own.argument)
        and each.argument is not own.argument
        for each in later
    )


def _global_writes(node: Node) -> list[Effect]:
    return [each for each in effects_of(node) if each.writes and not each.is_shared]


def _follow_earlier_writes(emitter: Emitter, store: Node) -> None:
    """A barrier alone does not order a TMA store with another write."""
    (own,), room = effects_of(store), emitter.threads.room
    before = (node for node in emitter.plan.root.inner() if node.position < store.position)
    arguments = {each.argument for node in before for each in _global_writes(node)}
    if arguments:
        is_certain = own.argument is None or not arguments.isdisjoint([None, own.argument])
        room.order_across_proxies(is_certain or room.outputs_alias())


def _warp_box(held: Distribution, axis: int, item: int) -> Distribution | None:
    """How one warp holds a box that is all its own, and has all its lanes."""
    lanes = tuple(digit for weight, digit in placed(held.threads) if weight < WARP_SIZE)
    extents = [1, 1]
    for digit in sorted((*lanes, *held.values), key=lambda each: each.stride):
        most = ROW_BYTES[-1] // item if digit.axis == axis else _MOST_ROWS
        grown = digit.stride * digit.extent
        if digit.axis is not None and digit.stride == extents[digit.axis] and most % grown == 0:
            extents[digit.axis] = grown

    def is_inside(digit: Digit) -> bool:
        return digit.axis is not None and digit.stride < extents[digit.axis]

    if (
        count(lanes) != WARP_SIZE
        or not all(map(is_inside, lanes))
        or extents[axis] * item not in ROW_BYTES
    ):
        return None
    return Distribution(tuple(extents), lanes, tuple(filter(is_inside, held.values)))


class Epilogue:
    """`registers` are each thread's, if that is known."""

    def __init__(
        self, emitter: Emitter, parameters: Parameters, registers: int | None, *, is_repeated: bool
    ) -> None:
        self._parameters, self._is_repeated, self._is_used = parameters, is_repeated, False
        plan = emitter.plan
        stores = [
            node
            for node in (plan.root.inner() if current().target.has(Feature.TMA) else ())
            if node.name == "tile.store" and _suits_tma(Part(node)) and _is_last(node, plan.root)
        ]
        emitter.hooks.rules |= dict.fromkeys(stores, self._store)
        later = [
            node
            for node in plan.root.inner()
            if stores and node.position > stores[0].position and _global_writes(node)
        ]
        emitter.hooks.rules |= {node: self._plain_store for node in later if node not in stores}
        self._outbox = None
        if is_repeated and registers:  # Only the last store can be put off.
            last = [each for each in stores[-1:] if later[-1:] in ([], [each])]
            self._outbox = open_outbox(emitter, last, registers)

    def _plain_store(self, emitter: Emitter, node: Node) -> None:
        if self._is_used:
            _follow_earlier_writes(emitter, node)
        transfers.store(emitter, node)

    def _store(self, emitter: Emitter, node: Node) -> None:
        staging = self._staging(emitter, Part(node))
        if staging or self._is_used:
            _follow_earlier_writes(emitter, node)
        if not staging:
            transfers.store(emitter, node)
            return
        fragment, threads, self._is_used = emitter.fragment(node["x"]), emitter.threads, True
        # In a loop over blocks, the room is the warps' own for good.
        own = [] if self._is_repeated else [Access(staging.span, "write")]
        threads.room.touch(*own, *emitter.accesses(node))
        starts, pick = starts_of(emitter, staging.part), picker(fragment.values)
        boxes = list(map(pick, staging.contents()))
        if self._outbox and self._outbox.store is node:
            self._outbox.post(staging, boxes, starts)
        else:
            for number, values in enumerate(boxes):
                staging.send(number, {number: values}, starts)

    def _staging(self, emitter: Emitter, part: Part) -> Staging | None:
        """None if the threads' own stores are as good, or if there is no room."""
        held, threads = emitter.held_now(part.tile), emitter.threads
        axis, warps, room = part.axis or 0, emitter.plan.threads // WARP_SIZE, threads.room
        is_wide = (
            len(accesses.along(held, axis, part.item, UNIT, WARP_SIZE)[1].groups[0]) == part.run
        )
        box = None if is_wide else _warp_box(held, axis, part.item)
        # A box must not straddle the start of the tensor, which TMA cannot clip.
        if not box or not all(
            (type(start) is int and start >= 0) or leaves.divisor(start) % box.shape[each] == 0
            for start, each in zip(part.starts, part.axes, strict=True)
            if each >= 0
        ):
            return None
        arrangement = Arrangement.for_hardware(box.shape, part.item, axis)
        # With room for all its boxes a warp never waits. That must not cost a second block.
        is_alone, boxes = 2 * room.peak > current().target.shared.capacity, held.size // box.size
        for stages in (boxes if is_alone else min(boxes, 2), 2, 1) if arrangement.swizzle else ():
            size = arrangement.bytes * stages * warps, arrangement.alignment
            if room.place(*size, unused=self._is_repeated):
                span = room.take(*size, f"storing {part.tile}", unused=self._is_repeated)
                return Staging(
                    part,
                    held,
                    box,
                    arrangement,
                    span,
                    stages,
                    threads,
                    self._parameters,
                    self._is_repeated,
                )
        return None

    def finish(self) -> None:
        if self._outbox:
            self._outbox.finish()
        if self._is_used:
            arch.cp_async_bulk_wait_group(0, read=True)
