"""A store by TMA, box by box: each warp sends its own, and waits for no other."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cute import arch
from cute.dialects.ir.builder import current
from cute.dialects.ir.vectors import TensorSSA
from cute.isa.nvidia import tma
from cute.isa.nvidia.targets import WARP_SIZE
from cute.tile.distribution import Distribution
from cute.tile.emitting import shared
from cute.tile.emitting.basics import when
from cute.tile.emitting.boxes import Boxes, Parameters, as_operands
from cute.tile.emitting.exchange import Threads
from cute.tile.emitting.room import Span, address_of
from cute.tile.emitting.shared import Shared
from cute.tile.planning.arrangement import Arrangement
from cute.tile.planning.memory import Part


@dataclass
class Staging:
    """Each warp has `stages` buffers in `span`. If it `is_repeated`, they may still be in use."""

    part: Part
    held: Distribution
    box: Distribution
    arrangement: Arrangement
    span: Span
    stages: int
    threads: Threads
    parameters: Parameters
    is_repeated: bool

    @cached_property
    def corners(self) -> Distribution:
        """From a warp's first thread and a box's number, to where in the tile that box starts."""
        outside = tuple(digit for digit in self.held.values if digit not in self.box.values)
        return replace(self.held, values=outside)

    def contents(self) -> list[list[int]]:
        """Which of a thread's values each box has."""
        by_corner: dict[tuple[int, ...], list[int]] = {}
        for value in range(self.held.size):
            pairs = zip(self.held.of_value(value), self.box.shape, strict=True)
            by_corner.setdefault(tuple(x - x % extent for x, extent in pairs), []).append(value)
        return [by_corner[tuple(self.corners.of_value(n))] for n in range(self.corners.size)]

    def send(self, number: Any, among: dict[int, TensorSSA], starts: list[Any]) -> None:
        """One box of the tile at `starts`. Its `number` may be a run-time one, except for box 0."""
        with when(self.held.is_first(self.threads.warp * WARP_SIZE)):
            stage = self._free_stage(number, min(among), max(among))
            write = shared.writer(stage, self.box, self.threads.index % WARP_SIZE)
            for each, values in among.items():
                with when(number == each):
                    write(values)
            arch.fence_view_async_shared()
            arch.sync_warp()
            axis = self.arrangement.axis
            extents = self.box.shape[1 - axis], self.box.shape[axis]
            boxes = Boxes(self.parameters, self.part, starts, self.arrangement, *extents)
            _issue(boxes, stage, boxes.corner(self.corners(self.threads.warp * WARP_SIZE, number)))

    def _free_stage(self, number: Any, lowest: int, highest: int) -> Shared:
        dtype, stages = self.part.tile.dtype, self.stages
        place = Shared(self.arrangement, dtype, address_of(self.span, dtype), self.span)
        stage = place.stage(self.threads.warp * stages + number % stages)
        if highest >= stages or self.is_repeated:
            follows_itself = lowest == 0 and self.corners.size % stages
            arch.cp_async_bulk_wait_group(0 if follows_itself else stages - 1, read=True)
            arch.sync_warp()
        return stage


def _issue(boxes: Boxes, stage: Shared, at: list[Any]) -> None:
    is_inside = boxes.exists
    for each in at:
        is_inside &= each >= 0
    with arch.elect_one():
        with when(is_inside):
            current().emit(
                "isa.tma_store",
                src=stage.pointer(0, tma.SHARED_ALIGNMENT).value,
                policy=boxes.policy,
                map=boxes.map,
                coord=as_operands(at),
                operation="exch",
                element=stage.dtype.short_name,
            )
        arch.cp_async_bulk_commit_group()
