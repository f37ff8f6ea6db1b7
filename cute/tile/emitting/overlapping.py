"""Keeping the tensor cores busy through the pointwise work between a loop's two products."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cute import arch
from cute.core.numeric import Boolean, select
from cute.core.tensor import Tensor
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.control import only_if
from cute.isa.nvidia.targets import WARP_SIZE, WARPGROUP_SIZE
from cute.tensor import make_rmem_tensor
from cute.tile.emitting.basics import Fragment, counter_type
from cute.tile.emitting.emitter import Emitter
from cute.tile.emitting.products import Wgmma, first_sums, in_registers, values_of
from cute.tile.planning.graph import Node
from cute.tile.planning.overlap import Lag


class Turns:
    """Each warpgroup waits at a barrier of its own, at which the one before it arrives."""

    def __init__(self, emitter: Emitter) -> None:
        self._is_used = bool(emitter.plan.overlap.turns)
        if self._is_used:
            self._group = emitter.threads.warp // (WARPGROUP_SIZE // WARP_SIZE)
            self._is_last = self._group == emitter.plan.threads // WARPGROUP_SIZE - 1
            with only_if(self._is_last):
                self._pass_on()

    def _wait(self) -> None:
        arch.barrier(barrier_id=1 + self._group, number_of_threads=2 * WARPGROUP_SIZE)

    def _pass_on(self) -> None:
        following = select(self._is_last, 0, self._group + 1)
        arch.barrier_arrive(barrier_id=1 + following, number_of_threads=2 * WARPGROUP_SIZE)

    @contextmanager
    def own(self, *, is_taken: bool) -> Iterator[None]:
        """No barrier of the whole block may stand inside: the others could not reach it."""
        if is_taken:
            self._wait()
        yield
        if is_taken:
            self._pass_on()

    def finish(self) -> None:
        if self._is_used:
            with only_if(self._group == 0):
                self._wait()


class Leader:
    """The rule for a loop's first wgmma. `follower` starts another right behind it."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self.follower: Callable[[], None] = lambda: None

    def __call__(self, emitter: Emitter, gemm: Node) -> None:
        acc, adds = first_sums(emitter, gemm)
        wgmma = Wgmma(emitter, gemm)
        with self._turns.own(is_taken=gemm in emitter.plan.overlap.turns):
            wgmma.launch(acc, gemm.result, adds=adds)
            self.follower()


class Lagging:
    """Emits a loop as its first turn, its other turns, and the wgmma that the last one left."""

    def __init__(self, emitter: Emitter, loop: Node, lag: Lag, leader: Leader) -> None:
        self._emitter, self._loop, self._lag, self._leader = emitter, loop, lag, leader
        self._product = emitter.plan.products[lag.gemm]
        self._hooks = emitter.hooks.around.pop(lag.gemm)  # They move with it.
        emitter.hooks.rules |= {loop: self._emit, lag.leader: leader, lag.gemm: self._set_aside}

    def _emit(self, emitter: Emitter, loop: Node) -> None:
        builder, product, room = current(), self._product, emitter.threads.room
        channel, dtype = self._lag.channel, counter_type(loop)
        self._acc = in_registers(emitter.fetch(channel.given[0], product.c), *product.repeats[:2])
        self._a = self._room_for_a()
        operands, results = emitter.operands(loop), emitter.kept(loop.results)
        start, stop = (scalar(each, dtype) for each in operands[:2])
        types = list(map(emitter.type_of, results))
        room.settle_writes()
        branch = builder.operation("scf.if", types, [value_of(start < stop, Boolean)], regions=2)
        with builder.entering(builder.inner_scope(branch.regions[0].blocks.append())):
            with room.perhaps():
                carried = self._first_turn([operands[0], *operands[3:]])
                self._leader.follower = self._start
                emitter.copy(loop, [value_of(start + 1, dtype), *operands[1:3], *carried])
                self._start()
                emitter.flights.land()
            builder.operation("scf.yield", (), [emitter.carried(each) for each in results])
        with builder.entering(builder.inner_scope(branch.regions[1].blocks.append())):
            builder.operation("scf.yield", (), operands[3:])
        emitter.bind(results, builder.results_of(branch, types))
        emitter.views[channel.targets[0]] = self._sums()

    def _room_for_a(self) -> Tensor | None:
        gemm, (rows, _, depth) = self._lag.gemm, self._product.repeats
        if gemm.named.get("a_is_shared"):
            return None
        return make_rmem_tensor(
            (self._product.a.size // rows // depth, rows, depth), gemm["a"].dtype
        )

    def _sums(self) -> Fragment:
        return Fragment(values_of(self._acc, self._product.c.size), self._product.c)

    def _first_turn(self, arguments: list[Value]) -> list[Value]:
        emitter, body = self._emitter, self._loop.blocks[0]
        emitter.bind(emitter.kept(body.arguments), arguments)
        emitter.views[self._lag.channel.targets[1]] = self._sums()
        return emitter.turn(body)

    def _set_aside(self, emitter: Emitter, gemm: Node) -> None:
        emitter.flights.land()  # The one before may still be using these registers.
        self._acc.store(emitter.fetch(gemm["acc"], self._product.c))
        if self._a is not None:
            self._a.store(emitter.fetch(gemm["a"], self._product.a))

    def _start(self) -> None:
        emitter, gemm = self._emitter, self._lag.gemm
        with emitter.hooked(gemm, self._hooks):
            Wgmma(emitter, gemm, self._a).launch(self._acc, self._lag.channel.targets[1])


def overlap_loops(emitter: Emitter) -> Turns:
    """Call it after the rings have added their hooks."""
    turns, overlap = Turns(emitter), emitter.plan.overlap
    emitter.hooks.rules |= dict.fromkeys(overlap.turns, Leader(turns))
    for loop, lag in overlap.lags.items():
        Lagging(emitter, loop, lag, Leader(turns))
    return turns
