"""Rings of stages that a warp of its own fills with TMA, and that the other warps empty."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, product
from math import prod
from operator import mul
from typing import Any

from cute import arch
from cute.core.layout import Layout
from cute.core.numeric import Int32, Int64, Uint16, select
from cute.core.tensor import AddressSpace, PointerType, Tensor
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import only_if, unless
from cute.dialects.ir.definitions import UNLISTED
from cute.dialects.ir.handles import Pointer, from_address
from cute.isa.nvidia import tma
from cute.isa.nvidia.targets import BANK_BYTES, BANK_ROW_BYTES, WARP_SIZE
from cute.nvgpu import warpgroup
from cute.tile.emitting.basics import Cell, Fragment, counting, when
from cute.tile.emitting.boxes import Boxes, Parameters, as_operands, starts_of
from cute.tile.emitting.emitter import Emitter
from cute.tile.emitting.products import Wgmma, in_registers, values_of
from cute.tile.emitting.room import Access, address_of
from cute.tile.planning.graph import Node
from cute.tile.planning.lookahead import Ring, box_rows
from cute.tile.planning.memory import Part
from cute.tile.planning.plan import Stream

_BARRIER = PointerType(Int64, AddressSpace.smem, 8)
_NONE = -1


class Stages:
    """A ring's memory. Each stage has a barrier that says it is full, and one that it is empty."""

    def __init__(self, emitter: Emitter, ring: Ring) -> None:
        self.ring, plan, self.places = ring, emitter.plan, {}
        for load in ring.sharers:
            load.blame()
            self.places[load] = emitter.allocate(load.result, ring.stages)
        self.blocks = prod(plan.cluster) if ring.is_multicast else 1
        self._releases = plan.threads // WARP_SIZE * self.blocks

    def add_barriers(self, emitter: Emitter) -> None:
        span = emitter.threads.room.take(16 * self.ring.stages, 8, "a pipeline's barriers")
        self._barriers = address_of(span, Int64)

    def full(self, stage: Any) -> Pointer:
        return from_address(self._barriers + 8 * stage, _BARRIER)

    def empty(self, stage: Any) -> Pointer:
        return self.full(stage + self.ring.stages)

    def initialise(self) -> None:
        for stage in range(self.ring.stages):
            arch.mbarrier_init(self.full(stage), 1)
            arch.mbarrier_init(self.empty(stage), self._releases)

    def clear_unloaded(self, parameters: Parameters, thread: Any, threads: int) -> None:
        """Nothing is loaded from an empty tensor, so its stages stay zero. All threads call it."""
        for load, place in self.places.items():
            with unless(parameters.has_elements(Part(load))):
                words = self.ring.stages * place.arrangement.bytes // BANK_BYTES
                with counting(thread, words, threads) as word:
                    current().scope.block.owner.attributes[UNLISTED] = current().attribute("unit")
                    Tensor(
                        replace(place, dtype=Int32).pointer(word * BANK_BYTES, BANK_BYTES),
                        Layout(1),
                    )[0] = 0
                place.publish()
                arch.sync_threads()


class _Side:
    """Where one side has got to in a ring. It moves on each time that the loads are reached."""

    def __init__(self, stages: Stages, phase: int) -> None:
        self._stages, self._stage, self._phase = stages, Cell(0), Cell(phase)

    @property
    def stage(self) -> Any:
        return self._stage.value if self._stages.ring.stages > 1 else Int32(0)

    def _wait(self, barrier: Any) -> None:
        arch.mbarrier_wait(barrier(self.stage), self._phase.value & 1)

    def _advance(self) -> None:
        wraps = self.stage == self._stages.ring.stages - 1
        self._stage.value = select(wraps, 0, self.stage + 1)
        self._phase.value ^= Int32(wraps)


class Producer(_Side):
    def __init__(self, stages: Stages, emitter: Emitter, parameters: Parameters) -> None:
        super().__init__(stages, phase=1)
        self._parameters = parameters
        emitter.hooks.rules |= dict.fromkeys(stages.places, self._load)

    def _load(self, emitter: Emitter, load: Node) -> None:
        stages, loads = self._stages, list(self._stages.places)
        if load is loads[0]:
            self._wait(stages.empty)
            total = sum(
                select(self._parameters.has_elements(part), prod(part.tile.shape) * part.item, 0)
                for part in map(Part, loads)
            )
            with arch.elect_one():
                arch.mbarrier_arrive_and_expect_tx(stages.full(self.stage), total)
        self._issue(emitter, load)
        if load is loads[-1]:
            self._advance()

    def _issue(self, emitter: Emitter, load: Node) -> None:
        """Blocks that share a tile each load some rows of it, for all of them."""
        place, axes = self._stages.places[load].stage(self.stage), self._stages.ring.sharers[load]
        arrangement, cluster = place.arrangement, emitter.plan.cluster
        sharers, axis = prod(cluster[each] for each in axes), arrangement.axis
        rows, columns = box_rows(arrangement, sharers), arrangement.panel
        assert rows
        columns = columns if arrangement.swizzle else BANK_ROW_BYTES // arrangement.item
        part = Part(load)
        boxes = Boxes(self._parameters, part, starts_of(emitter, part), arrangement, rows, columns)
        share, receivers = _share(cluster, axes) if axes else (0, None)
        count = arrangement.rows // sharers
        with when(boxes.exists), arch.elect_one():
            for column, row in product(
                range(0, arrangement.shape[axis], columns), range(0, count, rows)
            ):
                at = [
                    column if each == axis else share * count + row
                    for each in range(len(arrangement.shape))
                ]
                current().emit(
                    "isa.tma_load",
                    dst=place.pointer(arrangement.unswizzled(at), tma.SHARED_ALIGNMENT).value,
                    barrier=self._stages.full(self.stage).value,
                    blocks=receivers and value_of(receivers[0], Uint16),
                    policy=boxes.policy,
                    map=boxes.map,
                    coord=as_operands(boxes.corner(at)),
                )

    def finish(self) -> None:
        """A block must not end while another may still arrive at its barriers."""
        for _ in range(self._stages.ring.stages * self._stages.ring.is_multicast):
            self._wait(self._stages.empty)
            self._advance()


def _share(cluster: tuple[int, ...], axes: list[int]) -> tuple[Any, list[Any]]:
    """This block's number among those that differ only along `axes`, and the mask of them."""
    position, steps = arch.block_in_cluster_idx(), list(accumulate(cluster, mul, initial=1))
    number, first, ranks = 0, Int32(0), [0]
    for axis, extent in enumerate(cluster):
        if axis in axes:
            number = number * extent + position[axis]
            ranks = [rank + each * steps[axis] for rank in ranks for each in range(extent)]
        else:
            first += position[axis] * steps[axis]
    return number, [sum(1 << rank for rank in ranks) << first]


class Consumer(_Side):
    """If `lingers`, a stage is released only when the wgmma after its own has started."""

    def __init__(self, stages: Stages, emitter: Emitter, *, lingers: bool) -> None:
        super().__init__(stages, phase=0)
        self._emitter, self._lingering = emitter, Cell(_NONE) if lingers else None
        emitter.hooks.rules |= dict.fromkeys(stages.places, lambda *_: None)
        emitter.hooks.around[stages.ring.first].append(self._receiving)
        emitter.after(stages.ring.last, self._move_on)

    @contextmanager
    def _receiving(self) -> Iterator[None]:
        self._wait(self._stages.full)
        for load, place in self._stages.places.items():
            self._emitter.views[load.result] = place.stage(self.stage)
        yield

    def _release(self, stage: Any, is_held: Any = True) -> None:
        lane, blocks = self._emitter.threads.index % WARP_SIZE, self._stages.blocks
        if any(self._emitter.plan.is_read_by_threads(x.result) for x in self._stages.places):
            arch.fence_view_async_shared()  # Or TMA could refill the stage under a pending load.
        arch.sync_warp()
        with only_if((lane < blocks) & is_held):
            arch.mbarrier_arrive(self._stages.empty(stage), lane % blocks if blocks > 1 else None)

    def _move_on(self) -> None:
        if self._lingering:
            self.let_go(self.stage)
        else:
            spans = [place.span for place in self._stages.places.values()]
            self._emitter.flights.after_reads(spans, partial(self._release, self.stage))
        self._advance()

    def let_go(self, in_use: Any = _NONE) -> None:
        assert self._lingering
        held, self._lingering.value = self._lingering.value, in_use
        self._release(held, held != _NONE)
        for place in self._stages.places.values():
            self._emitter.threads.room.note(Access(place.span, "read"))


def keep_streaming(emitter: Emitter, stream: Stream, consumers: list[Consumer]) -> None:
    """Let the loop's wgmma run on while the next turn waits for its operands and starts."""
    channel, plan = stream.channels[-1], emitter.plan.products[stream.gemm]

    @contextmanager
    def around() -> Iterator[None]:
        acc = in_registers(emitter.fetch(channel.given[0], plan.c), *plan.repeats[:2])
        # Else a loop of no turns would set the registers on its own path, and for that ptxas
        # would make each wgmma wait for the last.
        warpgroup.fence()

        def start(emitter: Emitter, gemm: Node) -> None:
            Wgmma(emitter, gemm).start(acc)
            warpgroup.wait_group(1)

        emitter.hooks.rules[stream.gemm] = start
        yield
        warpgroup.wait_group(0)
        for each in consumers:
            each.let_go()
        emitter.views[channel.targets[0]] = Fragment(values_of(acc, plan.c.size), plan.c)

    emitter.hooks.around[channel.owner].append(around)
