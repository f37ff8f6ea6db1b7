"""Reducing a tile along one axis. Sums of floats are made as a tree, which keeps them accurate."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from cute.core.numeric import DType, Float, Float32, operate
from cute.dialects.ir.vectors import TensorSSA, full
from cute.tile.backends.cpu import functions
from cute.tile.backends.cpu.loops import Vectors, fold, strips, sweep
from cute.tile.backends.cpu.sweeps import Reader, Workspace, best_axis, write
from cute.tile.backends.cpu.values import Array, View
from cute.tile.ir.register_layout import Coordinates, Shape

_MAX_CHAIN = 16
"""The most floats that are added one after another."""


@dataclass(frozen=True)
class _Reduction:
    function: str
    dtype: DType

    @property
    def identity(self) -> Any:
        if self.function == "add":
            return self.dtype(-0.0 if issubclass(self.dtype, Float) else 0)
        ends = (-math.inf, math.inf) if issubclass(self.dtype, Float) else self.dtype.limits  # type: ignore[attr-defined]
        return self.dtype(ends[self.function == "min"])

    def combine(self, a: Any, b: Any) -> Any:
        return a + b if self.function == "add" else functions.extreme(self.function, a, b)

    def of_lanes(self, x: TensorSSA) -> Any:
        if (half := (lanes := x.shape) // 2) == 0:
            return x
        low, high = (x.gathered(range(first, first + half), half) for first in (0, half))
        paired = self.of_lanes(self.combine(low, high))
        return self.combine(paired, x.gathered([lanes - 1], 1)) if lanes % 2 else paired


def _of_vectors(
    reductions: list[_Reduction],
    bounds: tuple[int, int, int],
    lanes: int,
    terms: Callable[[Any], Vectors],
) -> Vectors:
    start, stop, step = bounds
    is_rounded = any(
        reduction.function == "add" and issubclass(reduction.dtype, Float)
        for reduction in reductions
    )
    steps = [step] if stop - start > step else []
    while is_rounded and steps and steps[0] * _MAX_CHAIN < stop - start:
        steps.insert(0, steps[0] * _MAX_CHAIN)

    def level(depth: int, first: Any, span: int) -> Vectors:
        if depth == len(steps):
            return [
                x.to(reduction.dtype) for reduction, x in zip(reductions, terms(first), strict=True)
            ]

        def iteration(at: Any, totals: Vectors) -> Vectors:
            return list(
                map(_Reduction.combine, reductions, totals, level(depth + 1, at, steps[depth]))
            )

        end = operate("min", first + span, stop) if (stop - start) % span else first + span
        identities = [full(lanes, reduction.identity, reduction.dtype) for reduction in reductions]
        return fold((first, end, steps[depth]), identities, iteration)

    return level(0, start, stop - start)


def _wide(dtype: DType) -> DType:
    return Float32 if issubclass(dtype, Float) and dtype.width == 16 else dtype


def reduced(
    space: Workspace, names: list[str], views: list[View], shape: Shape, axis: int
) -> list[Array]:
    """Reduce each view with the function of the corresponding name, all in one sweep."""
    reductions = [_Reduction(name, _wide(x.dtype)) for name, x in zip(names, views, strict=True)]
    along, rest = best_axis(views[0], shape), shape[:axis] + shape[axis + 1 :]
    assert along is not None
    reader = Reader(space, views[0], shape, along, *views[1:], is_whole=True)
    kept = None if along == axis else along - (along > axis)
    results = [space.array(x.dtype, rest, kept) for x in views]

    def over(bounds: tuple[int, int, int], at: Coordinates, lanes: int) -> Vectors:
        return _of_vectors(
            reductions, bounds, lanes, lambda k: reader.each([*at[:axis], k, *at[axis:]], lanes)
        )

    def one(at: Coordinates, lanes: int) -> None:
        if along == axis:
            pieces = [over(each, at, each[2]) for each in strips(shape[axis], reader.lanes)]
            totals: Vectors = [
                reduce(reduction.combine, map(reduction.of_lanes, own))
                for reduction, *own in zip(reductions, *pieces, strict=True)
            ]
        else:
            totals = over((0, shape[axis], 1), at, lanes)
        for result, total in zip(results, totals, strict=True):
            write(result(at), total.to(result.dtype))

    sweep(rest, kept, reader.lanes, one)
    return results
