"""TMA's im2col mode, which makes a gather that has a `window`."""

from __future__ import annotations

from typing import Any, NamedTuple

from cute.core.numeric import Float64, Int32, facts_of
from cute.dialects.ir.types import pattern_of
from cute.math import floor
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.ir.graph import Node
from cute.tile.lowering.emitter import Emitter

_MAX_STRIDE = 8


class Axis(NamedTuple):
    """A spatial axis of a window. The filter's corner goes from `lower` to `upper` past the end."""

    outputs: Any
    offset: Any
    lower: int
    upper: int
    stride: int
    largest_offset: int


def _axes(window: Any) -> list[Axis]:
    return [Axis(*each) for each in window[1:]]


def corners(node: Node) -> tuple[tuple[int, int, int], ...]:
    """What the descriptor holds for each spatial axis, from the last."""
    return tuple((x.lower, x.upper, x.stride) for x in _axes(pattern_of(node["window"].kind)))


def can_load(region: MemoryRegion) -> bool:
    window = pattern_of(region.node["window"].kind)
    limit = 16 if len(axes := _axes(window)) == 3 else 128
    in_range = all(
        max(-x.lower, -x.upper) <= limit > x.upper
        and x.largest_offset < 2 * limit
        and x.stride <= _MAX_STRIDE
        for x in axes
    )
    is_narrow = getattr(window[0], "width", None) == 32 or (
        type(window[0]) is int and facts_of(window[0]).within(Int32.limits)
    )
    return in_range and is_narrow and region.mode == len(axes) + 1 and not region.padded_axes


def _divmod(x: Any, divisor: Any) -> tuple[Any, Any]:
    """Exact for 32-bit integers. LLVM hoists this out of a loop, but no integer division."""
    if divisor.is_constant:
        return x // divisor, x % divisor
    quotient = Int32(floor((Float64(x) + 0.5) * (1 / Float64(divisor))))
    return quotient, x - quotient * divisor


def coordinates(node: Node, gpu: Emitter, channel: Any, row: Any) -> list[Any]:
    """The channel, corner, image and tap of the box that starts at a `row` of the tile."""
    window = gpu.unpacked(node["window"])
    rest, corner = Int32(window[0]) + row, []
    for axis in (axes := _axes(window)):
        rest, position = _divmod(rest, Int32(axis.outputs))
        corner.append(position * axis.stride + axis.lower)
    return [channel, *corner, rest, *(Int32(each.offset) for each in axes)]
