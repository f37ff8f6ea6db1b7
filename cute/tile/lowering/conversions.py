"""Converting a tile between register layouts inside each warp, by selects and shuffles."""

from __future__ import annotations

from functools import cache, reduce
from typing import Any

from cute import arch
from cute.core.numeric import Int32, select
from cute.dialects.ir.builder import current
from cute.dialects.ir.vectors import TensorSSA, from_scalars, regrouped
from cute.tile.analysis.conversions import values_per_shuffle, within_warps
from cute.tile.ir.register_layout import CoordinateMap, RegisterLayout, identity
from cute.tile.lowering.helpers import picker


def convert(
    values: TensorSSA,
    source: RegisterLayout,
    wanted: RegisterLayout,
    at: CoordinateMap,
    thread: Any,
) -> TensorSSA:
    """From a tile in `source`, to this thread's values in `wanted` of the view that `at` takes."""
    if at is identity and wanted == source:
        return values
    warp_size = current().target.warp_size
    plan = within_warps(source, wanted, at, warp_size)
    assert plan, "a conversion between warps must go through a buffer"
    if plan.is_permutation:
        return values.gathered([each for (each,) in plan.choices], wanted.size)
    packed = values_per_shuffle(values.dtype, source.size)
    scalars, pick = values.scalars(), picker(values)

    def owner(value: int) -> tuple[Any, Any]:
        return source.owner(at(wanted(thread, value)), thread)

    @cache
    def shuffled(word: int, lanes: int) -> list[Any]:
        lane = owner(lanes)[0] % warp_size
        if packed == 1:
            return [arch.shuffle_sync(scalars[word], lane)]
        bits = regrouped(pick(range(word * packed, (word + 1) * packed)), Int32)
        return regrouped(arch.shuffle_sync(bits, lane), values.dtype).scalars()

    def chosen(value: int) -> Any:
        lanes = plan.lanes[value]
        (_, first), *others = (
            (
                each,
                scalars[each] if lanes is None else shuffled(each // packed, lanes)[each % packed],
            )
            for each in plan.choices[value]
        )
        number = owner(value)[1] if others else None
        return reduce(lambda old, new: select(number == new[0], new[1], old), others, first)

    return from_scalars(list(map(chosen, range(wanted.size))), wanted.size)
