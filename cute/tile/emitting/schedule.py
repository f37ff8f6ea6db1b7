"""Which blocks of the grid each block that is launched stands for, and in what order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from cute import arch
from cute.core import leaves
from cute.core.facts import Facts
from cute.core.numeric import Int32, operate
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.definitions import GRID_AXES, MULTIPROCESSORS, SWIZZLE
from cute.tile.emitting.basics import counting
from cute.tile.emitting.boxes import Parameters
from cute.tile.emitting.emitter import Emitter
from cute.tile.planning.graph import Node

MOST_CLUSTERS = 1 << 30


@dataclass(frozen=True)
class Schedule:
    """With either field, the clusters of the grid are numbered, and launched in a row.

    Beyond its first `axes`, the grid is known to be one cluster deep.
    """

    swizzle: int
    multiprocessors: int
    axes: int

    @classmethod
    def of(cls, kernel: Node) -> Schedule:
        swizzle, multiprocessors = (kernel.attribute(x, 0) for x in (SWIZZLE, MULTIPROCESSORS))
        return cls(swizzle, multiprocessors, kernel.attribute(GRID_AXES, 3))

    @property
    def is_plain(self) -> bool:
        return not (self.swizzle or self.multiprocessors)

    @contextmanager
    def each_block(self, emitter: Emitter, parameters: Parameters) -> Iterator[None]:
        """The body sees the grid that it was written for."""
        if self.is_plain:
            yield
            return
        cluster, positive = emitter.plan.cluster, Facts(1, MOST_CLUSTERS)
        counts = [scalar(parameters.get(axis), Int32, positive) for axis in range(3)]
        number = arch.block_idx()[0] // cluster[0]
        with ExitStack() as stack:
            if self.multiprocessors:
                total, step = counts[0] * counts[1] * counts[2], arch.grid_dim()[0] // cluster[0]
                number = stack.enter_context(counting(number, total, step))
                stack.enter_context(emitter.threads.room.repeatedly(as_other_blocks=True))
            position = self._position(number, counts, max(self.swizzle // cluster[0], 1))
            parts = zip("xyz", position, counts, cluster, arch.block_in_cluster_idx(), strict=True)
            for axis, at, count, size, inside in parts:
                emitter.registers |= {f"clusterid.{axis}": at, f"nclusterid.{axis}": count}
                emitter.registers |= {
                    f"ctaid.{axis}": at * size + inside,
                    f"nctaid.{axis}": count * size,
                }
            yield

    def _position(self, number: Any, counts: list[Any], band: int) -> tuple[Any, Any, Any]:
        """A swizzle takes `band` values of x at a time, through every y."""
        wide, high, _ = counts
        if self.axes == 1:
            return leaves.natural(number), Int32(0), Int32(0)
        z, number = _divided(number, wide * high) if self.axes == 3 else (Int32(0), number)
        if not self.swizzle:
            y, x = _divided(number, wide)
            return x, y, z
        width = operate("min", wide, band)
        bands, number = _divided(number, high * width)
        y, x = _divided(number, operate("min", wide - bands * width, width))
        return bands * width + x, y, z


def _divided(a: Any, b: Any) -> tuple[Any, Any]:
    a, b = leaves.natural(a), leaves.knowing(b, Facts(1, MOST_CLUSTERS))
    return (quotient := a // b), a - quotient * b
