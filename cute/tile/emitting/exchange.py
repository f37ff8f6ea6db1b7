"""Moving a tile between threads by the cheapest means, and reducing it, for any distribution."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from cute import arch
from cute.core.numeric import BFloat16, Boolean, DType, Float, Float16, Int32, select
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.reductions import ReductionOp, combine, combine_all
from cute.dialects.ir.vectors import TensorSSA, from_scalars, regrouped
from cute.isa.nvidia.targets import WARP_SIZE
from cute.tile.distribution import Digit, Distribution, Mapping, count, placed, same_place
from cute.tile.emitting import pointwise, shared
from cute.tile.emitting.basics import Fragment, picker
from cute.tile.emitting.room import Access, Room, address_of
from cute.tile.emitting.shared import Shared
from cute.tile.planning.accesses import best_arrangement
from cute.tile.planning.arrangement import Arrangement

_MOST_CHOICES = 4
"""For one value, among registers or shuffles. Beyond that, shared memory is quicker."""


class Move(NamedTuple):
    """A change of layout that was emitted, for `explain` to tell of."""

    location: Any
    tile: object
    source: Distribution
    target: Distribution
    shuffles: int = 0
    shared_bytes: int = 0


@dataclass
class Threads:
    """The threads that hold tiles, as the one numbered `index`, of `warp`, sees them."""

    index: Any
    warp: Any
    room: Room
    moves: list[Move] = field(default_factory=list)

    def allocate(
        self, arrangement: Arrangement, dtype: DType, purpose: str, stages: int = 1
    ) -> Shared:
        span = self.room.take(arrangement.bytes * stages, arrangement.alignment, purpose)
        return Shared(arrangement, dtype, address_of(span, dtype), span)

    def write(self, place: Shared, fragment: Fragment) -> None:
        self.room.touch(Access(place.span, "write"))
        shared.write(place, fragment, self.index)
        place.publish()

    def read(self, place: Shared, held: Distribution, at: Mapping) -> TensorSSA:
        self.room.touch(Access(place.span, "read"))
        return shared.read(place, held, at, self.index)

    @contextmanager
    def spilled(
        self, fragment: Fragment, arrangement: Arrangement, purpose: str
    ) -> Iterator[Shared]:
        place = self.allocate(arrangement, fragment.values.dtype, purpose)
        self.write(place, fragment)
        yield place
        self.room.free(place.span)

    def through_shared(
        self, fragment: Fragment, wanted: Distribution, at: Mapping, tile: object
    ) -> TensorSSA:
        item, has = fragment.values.dtype.memory_bits // 8, shared.has_stmatrix(fragment.held)
        arrangement = best_arrangement(item, fragment.held, wanted, at, stmatrix=has)
        self.moves.append(
            Move(current().location, tile, fragment.held, wanted, 0, arrangement.bytes)
        )
        with self.spilled(fragment, arrangement, f"{tile}, as it moves between warps") as place:
            return self.read(place, wanted, at)

    def exchange(
        self, fragment: Fragment, wanted: Distribution, at: Mapping, tile: object
    ) -> TensorSSA:
        """This thread's values under `wanted` of the view that `at` takes of the fragment."""
        if at is same_place and wanted == fragment.held:
            return fragment.values

        def holder(thread: Any, value: Any) -> tuple[Any, Any]:
            return fragment.held.holder(at(wanted(thread, value)), thread)

        move = Move(current().location, tile, fragment.held, wanted)
        own = wanted.table(lambda thread, _: thread)
        threads = wanted.table(lambda thread, value: holder(thread, value)[0])
        values = wanted.table(lambda thread, value: holder(thread, value)[1])
        if (threads == own).all() and (values == values[0]).all():
            self.moves += [move] * (at is same_place)
            return fragment.values.gathered(values[0].tolist(), wanted.size)
        if (threads // WARP_SIZE == own // WARP_SIZE).all():
            choices = [np.unique(column).tolist() for column in values.T]
            if max(map(len, choices)) <= _MOST_CHOICES:
                moved, shuffles = _within_warps(
                    fragment.values, threads, choices, lambda v: holder(self.index, v)
                )
                self.moves.append(move._replace(shuffles=shuffles))
                return moved
        return self.through_shared(fragment, wanted, at, tile)

    def reduce(self, fragment: Fragment, op: ReductionOp, axis: int, tile: object) -> Fragment:
        """Over each thread's values, then over lanes, then over what is left."""
        held, scalars = fragment.held, fragment.values.scalars()
        result = held.projected((*held.shape[:axis], 1, *held.shape[axis + 1 :]))
        rows: list[list[Any]] = [[] for _ in range(result.size)]
        for value, each in enumerate(scalars):
            rows[result.holder(held.of_value(value), 0)[1]].append(each)
        partials, threads, apart = [_combined(op, row) for row in rows], [], list[Digit]()
        for weight, digit in placed(held.threads):
            if digit.axis == axis and digit.extent == 2 and WARP_SIZE % (2 * weight) == 0:
                partials = [_symmetric(op, x, arch.shuffle_sync_bfly(x, weight)) for x in partials]
                digit = Digit(2)
            elif digit.axis == axis:
                apart.append(digit := digit._replace(stride=count(apart)))
            threads.append(digit)
        values = from_scalars(partials, result.size)
        if not apart:
            return Fragment(values, result)
        together = result.repeated(axis, count(apart))
        parts = Fragment(values, Distribution(together.shape, tuple(threads), result.values))
        what = f"what each warp has reduced of {tile}"
        gathered = Fragment(self.through_shared(parts, together, same_place, what), together)
        return self.reduce(gathered, op, axis, tile)


def _combined(op: ReductionOp, values: list[Any]) -> Any:
    """One instruction takes the extremes of two pairs of 16-bit floats."""
    dtype = values[0].dtype
    if op is ReductionOp.ADD or dtype not in (Float16, BFloat16) or len(values) % 2:
        return combine_all(op, values)
    pairs = [from_scalars(values[at : at + 2], 2) for at in range(0, len(values), 2)]
    while len(pairs) > 1:
        pairs = [*pairs[2:], pointwise.apply(op.value, dtype, pairs[:2])]
    return combine_all(op, pairs[0].scalars())


def _symmetric(op: ReductionOp, a: Any, b: Any) -> Any:
    """Both lanes must get the same bits, which they would not if one product were fused in."""
    if op is not ReductionOp.ADD or not isinstance(a, Float):
        return combine(op, a, b)
    x, y = (value_of(each, a.dtype) for each in (a, b))
    return scalar(current().pure("arith.addf", x.type, x, y), a.dtype)


def _within_warps(
    source: TensorSSA, threads: Any, choices: list[list[int]], holder: Callable[[int], Any]
) -> tuple[TensorSSA, int]:
    """Each value is one of its `choices` in one lane. Values that share a word move together.

    It also returns how many shuffles that takes.
    """
    dtype, size = source.dtype, source.shape
    packed = max(32 // dtype.width, 1) if dtype is not Boolean else 1
    packed = packed if size % packed == 0 else 1
    scalars, pick, own = source.scalars(), picker(source), np.arange(len(threads))
    first: dict[bytes, int] = {}

    @cache
    def word_from(word: int, like: int) -> list[Any]:
        lane = holder(like)[0] % WARP_SIZE
        if packed == 1:
            return [arch.shuffle_sync(scalars[word], lane)]
        bits = regrouped(pick(range(word * packed, (word + 1) * packed)), Int32)
        return regrouped(arch.shuffle_sync(bits, lane), dtype).scalars()

    def chosen(value: int) -> Any:
        like = first.setdefault(threads[:, value].tobytes(), value)
        stays = (threads[:, value] == own).all()
        options = [
            (each, scalars[each] if stays else word_from(each // packed, like)[each % packed])
            for each in choices[value]
        ]
        number = holder(value)[1] if len(options) > 1 else None
        return reduce(
            lambda old, new: select(number == new[0], new[1], old), options[1:], options[0][1]
        )

    moved = from_scalars(list(map(chosen, range(len(choices)))), len(choices))
    return moved, word_from.cache_info().currsize * max(dtype.width // 32, 1)
