"""Loops over a tile: one at a time along most axes, and a vector at a time along one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cute.core.numeric import Int64, operate
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import arguments_of
from cute.dialects.ir.vectors import TensorSSA
from cute.tile.ir.register_layout import Coordinates, Shape

_ROLLED = {"loop_annotation": "#llvm.loop_annotation<unroll = <disable = true>>"}

Vectors = Sequence[TensorSSA]


def fold(
    bounds: tuple[Any, Any, int], first: Vectors, body: Callable[[Any, Vectors], Vectors]
) -> Vectors:
    """Emit a loop over ``range(*bounds)`` that carries vectors, starting from `first`."""
    if all(type(each) is int for each in bounds) and len(iterations := range(*bounds)) < 2:
        return body(iterations[0], first) if iterations else first
    builder, types = current(), [each.value.type for each in first]
    operands = [*(value_of(each, Int64) for each in bounds), *(each.value for each in first)]
    made = builder.operation("scf.for", types, operands, _ROLLED, regions=1)
    received = ["i64", *types]
    locations = [builder.here()] * len(received)
    block = made.regions[0].blocks.append(*map(builder.type, received), arg_locs=locations)

    def typed(values: Sequence[Any]) -> Vectors:
        return [TensorSSA(x, like.type) for x, like in zip(values, first, strict=True)]

    with builder.entering(builder.inner_scope(block)) as scope:
        index, *carried = arguments_of(scope, received)
        results = body(scalar(index, Int64), typed(carried))
        builder.operation("scf.yield", (), [each.value for each in results])
    return typed(builder.results_of(made, types))


def repeat(bounds: tuple[Any, Any, int], body: Callable[[Any], object]) -> None:
    def iteration(index: Any, nothing: Vectors) -> Vectors:
        body(index)
        return nothing

    fold(bounds, [], iteration)


def strips(extent: int, limit: int) -> list[tuple[int, int, int]]:
    """The bounds of a loop with steps of `limit`, and of one step for what is left."""
    whole = extent - extent % limit
    return [
        each for each in ((0, whole, limit), (whole, extent, extent - whole)) if each[1] > each[0]
    ]


def sweep(
    shape: Shape,
    axis: int | None,
    lanes: int,
    body: Callable[[Coordinates, int], object],
    ends: Sequence[Any] = (),
    first: Any = 0,
) -> None:
    """Call `body` with the start and length of each vector.

    Those past `ends` may be left out, and so may those before `first`, a multiple of `lanes`.
    """
    order = sorted(range(len(shape)), key=lambda each: each == axis)

    def nest(at: dict[int, Any], count: int) -> None:
        if len(at) == len(shape):
            body([at[each] for each in range(len(shape))], count)
            return
        along = order[len(at)]
        for start, stop, step in strips(shape[along], lanes if along == axis else 1):
            is_cut = ends and ends[along] is not None and stop - start > step
            end = operate("min", ends[along], stop) if is_cut else stop
            if along == axis and stop - start > step:
                start = first
            repeat((start, end, step), lambda x, step=step: nest({**at, along: x}, step))  # type: ignore[misc]

    nest({}, 1)
