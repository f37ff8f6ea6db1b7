"""A kernel's last stores, by TMA: each warp sends its own boxes, and waits for no other."""

from __future__ import annotations

from typing import Any

from cute import arch
from cute.core import leaves
from cute.core.numeric import Boolean
from cute.dialects.ir.builder import current
from cute.isa import tma
from cute.isa.architecture import HOPPER, WARP_SIZE
from cute.isa.shared_tiles import ROW_BYTES, UNIT
from cute.tile.distribution import Digit, Distribution, count, placed
from cute.tile.emitting import shared, transfers
from cute.tile.emitting.basics import Fragment, picker, when
from cute.tile.emitting.boxes import Boxes, Parameters, as_operands
from cute.tile.emitting.emitter import Emitter
from cute.tile.emitting.room import Access, address_of
from cute.tile.emitting.shared import Shared
from cute.tile.planning import accesses
from cute.tile.planning.arrangement import Arrangement
from cute.tile.planning.graph import LOOPS, Node
from cute.tile.planning.lookahead import from_arguments
from cute.tile.planning.memory import Part, effects_of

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
    def __init__(self, emitter: Emitter, parameters: Parameters, *, is_repeated: bool) -> None:
        self._parameters, self._is_repeated, self._is_used = parameters, is_repeated, False
        root = emitter.plan.root
        for node in root.inner() if current().arch.has(HOPPER) else ():
            if node.name == "tile.store" and _suits_tma(Part(node)) and _is_last(node, root):
                emitter.hooks.rules[node] = self._store

    def _store(self, emitter: Emitter, node: Node) -> None:
        part, held, room = Part(node), emitter.held_now(node["x"]), emitter.threads.room
        axis, warps = part.axis or 0, emitter.plan.threads // WARP_SIZE
        is_wide = (
            len(accesses.along(held, axis, part.item, UNIT, WARP_SIZE)[1].groups[0]) == part.run
        )
        box = None if is_wide else _warp_box(held, axis, part.item)
        # A box must not straddle the start of the tensor, which TMA cannot clip.
        if box and all(
            (type(start) is int and start >= 0) or leaves.divisor(start) % box.shape[each] == 0
            for start, each in zip(part.starts, part.axes, strict=True)
            if each >= 0
        ):
            arrangement = Arrangement.for_hardware(box.shape, part.item, axis)
            # With room for all its boxes a warp never waits. That must not cost a second block.
            is_alone, boxes = 2 * room.peak > current().arch.shared_bytes, held.size // box.size
            for stages in (
                (boxes if is_alone else min(boxes, 2), 2, 1) if arrangement.swizzle else ()
            ):
                size = arrangement.bytes * stages * warps, arrangement.alignment
                if room.place(*size, unused=self._is_repeated):
                    span = room.take(*size, f"storing {part.tile}", unused=self._is_repeated)
                    place = Shared(
                        arrangement, part.tile.dtype, address_of(span, part.tile.dtype), span
                    )
                    return self._send(emitter, part, box, place, stages)
        return transfers.store(emitter, node)

    def _send(
        self, emitter: Emitter, part: Part, box: Distribution, place: Shared, stages: int
    ) -> None:
        fragment, threads, axis = (
            emitter.fragment(part.tile),
            emitter.threads,
            place.arrangement.axis,
        )
        held, self._is_used = fragment.held, True
        # In a loop over blocks, the room is the warps' own for good.
        own = [] if self._is_repeated else [Access(place.span, "write")]
        threads.room.touch(*own, *emitter.accesses(part.node))
        boxes = Boxes(
            emitter, self._parameters, part, place.arrangement, box.shape[1 - axis], box.shape[axis]
        )
        by_corner: dict[tuple[int, ...], list[int]] = {}
        for value in range(held.size):
            pairs = zip(held.of_value(value), box.shape, strict=True)
            by_corner.setdefault(tuple(x - x % extent for x, extent in pairs), []).append(value)
        first, pick = threads.warp * WARP_SIZE, picker(fragment.values)
        with when(held.is_first(first)):
            for number, (corner, values) in enumerate(by_corner.items()):
                stage = place.stage(threads.warp * stages + number % stages)
                if number >= stages or self._is_repeated:
                    follows_itself = number == 0 and len(by_corner) % stages
                    arch.cp_async_bulk_wait_group(0 if follows_itself else stages - 1, read=True)
                    arch.sync_warp()
                shared.write(stage, Fragment(pick(values), box), threads.index % WARP_SIZE)
                arch.fence_view_async_shared()
                arch.sync_warp()
                at = boxes.corner(
                    [a + b for a, b in zip(held.of_thread(first), corner, strict=True)]
                )
                self._issue(boxes, stage, at)

    def _issue(self, boxes: Boxes, stage: Shared, at: list[Any]) -> None:
        is_inside = boxes.exists
        for each in at:
            is_inside &= each >= 0
        with arch.elect_one():
            with when(is_inside):
                source, element = (
                    stage.pointer(0, tma.SHARED_ALIGNMENT).value,
                    stage.dtype.short_name,
                )
                current().emit(
                    "isa.tma_store",
                    src=source,
                    policy=boxes.policy,
                    map=boxes.map,
                    coord=as_operands(at),
                    operation="exch",
                    element=element,
                )
            arch.cp_async_bulk_commit_group()

    def finish(self) -> None:
        if self._is_used:
            arch.cp_async_bulk_wait_group(0, read=True)
