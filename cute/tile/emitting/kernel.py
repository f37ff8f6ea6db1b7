"""A whole kernel: its roles, what they share, and the program of each."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from cute import arch
from cute.core import leaves
from cute.core.facts import Facts
from cute.core.numeric import Int32
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import Function, current
from cute.dialects.ir.control import only_if
from cute.dialects.ir.functions import function_body
from cute.errors import ArchitectureError
from cute.isa.nvidia.targets import WARP_SIZE, WARPGROUP_SIZE
from cute.tile.emitting import products, rules, transfers  # noqa: F401  (they register their rules)
from cute.tile.emitting.basics import either
from cute.tile.emitting.boxes import Aliasing, Description, Parameters
from cute.tile.emitting.emitter import Emitter
from cute.tile.emitting.epilogue import Epilogue
from cute.tile.emitting.exchange import Move, Threads
from cute.tile.emitting.gathering import Gathers
from cute.tile.emitting.overlapping import overlap_loops
from cute.tile.emitting.prefetching import Prefetcher
from cute.tile.emitting.rings import Consumer, Producer, Stages, keep_streaming
from cute.tile.emitting.room import Room
from cute.tile.emitting.schedule import Schedule
from cute.tile.planning.graph import Node, slice_for
from cute.tile.planning.lookahead import from_arguments
from cute.tile.planning.plan import Plan

_PRODUCER_REGISTERS = 32
_MOST_REGISTERS = 248
_BESIDE_SUMS = 26
"""The registers that ptxas needs around a wgmma's own."""


def _even_share(plan: Plan, threads: int) -> int:
    """The registers that each thread starts with."""
    blocks: int = plan.root.attribute("cute.min_blocks") or 1
    return current().target.registers.per_multiprocessor // blocks // threads // 8 * 8


def _check_wgmmas(plan: Plan, threads: int) -> None:
    share, blocks = _even_share(plan, threads), plan.root.attribute("cute.min_blocks") or 1
    if blocks * threads > current().target.resident_warps * WARP_SIZE:
        return  # ptxas ignores a count of blocks that no multiprocessor holds.
    for gemm, product in plan.products.items():
        if product.record and product.is_wgmma:
            needed = product.record.n * gemm.result.dtype.width // 64 + _BESIDE_SUMS
            if needed > share:
                gemm.blame()
                raise ArchitectureError(
                    f"a wgmma for {gemm.result} needs {needed} registers in each thread, which "
                    f"starts with {share}\nThe block has {threads} threads, with any that load.",
                    fix="use fewer columns, a smaller block, or a lower `min_blocks_per_mp`.",
                )


def _registers_for_consumers(plan: Plan) -> int | None:
    """What they can have if a whole warpgroup of producers gives up its own; None if no more."""
    if plan.threads % WARPGROUP_SIZE or not any(each.is_wgmma for each in plan.products.values()):
        return None
    even = _even_share(plan, threads := plan.threads + WARPGROUP_SIZE)
    most = (even * threads - _PRODUCER_REGISTERS * WARPGROUP_SIZE) // plan.threads // 8 * 8
    return (
        min(most, _MOST_REGISTERS)
        if _PRODUCER_REGISTERS < even < min(most, _MOST_REGISTERS)
        else None
    )


class Kernel:
    """Emits the kernel that replaces `plan.root`. Producers come after its own threads."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.schedule, rings = plan, Schedule.of(plan.root), plan.ahead.rings
        self.registers = _registers_for_consumers(plan) if rings else None
        self.threads = plan.threads + (
            WARPGROUP_SIZE if self.registers else WARP_SIZE * bool(rings)
        )
        _check_wgmmas(plan, self.threads)
        self.room = Room(plan.root.attribute("cute.shared_bytes"), plan.threads if rings else None)
        self.moves: list[Move] = []

    def emit(self) -> None:
        builder, plan, old = current(), self.plan, self.plan.root.op
        plan.root.blame()
        attributes = {
            name: old.attributes[name] for name in old.attributes if not name.startswith("tile.")
        }
        attributes["cute.block"] = f"array<i32: {self.threads}, 1, 1>"
        made = builder.operation("gpu.func", attributes=attributes, regions=1)
        cluster = plan.cluster if prod(plan.cluster) > 1 else None
        function = Function(is_kernel=True, block=(self.threads, 1, 1), cluster=cluster)
        declared = plan.root.blocks[0].arguments
        with function_body(made, function, [each.type for each in declared]) as arguments:
            self.parameters = Parameters(builder.scope)
            self.room.outputs_alias = lambda: scalar(self.parameters.get(Aliasing()), Int32) != 0
            index = arch.thread_idx()[0]
            warp = arch.make_warp_uniform(index // WARP_SIZE)
            threads = Threads(index, warp, self.room, self.moves)
            self._run(Emitter(plan, threads, dict(zip(declared, arguments, strict=True))))
            builder.operation("gpu.return")
        types = ", ".join(str(each.type) for each in function.entry.arguments)
        made.attributes["function_type"] = builder.attribute(f"({types}) -> ()")
        made.attributes["cute.shared_bytes"] = builder.attribute(f"{self.room.peak} : i32")

    def _run(self, emitter: Emitter) -> None:
        self._check_arguments(emitter)
        self._stages = [Stages(emitter, ring) for ring in self.plan.ahead.rings]
        if not self._stages:
            return self._consume(emitter)
        for each in self._stages:
            each.add_barriers(emitter)
        with only_if(emitter.threads.index == 0):
            for each in self._stages:
                each.initialise()
            fence = current().operation("isa.mbarrier_init_fence")
        self.plan.root.blame()
        for each in self._stages:
            each.clear_unloaded(self.parameters, emitter.threads.index, self.threads)
        if any(each.ring.is_multicast for each in self._stages):
            arch.cluster_arrive_relaxed()  # A release would wait for all of the GPU's memory.
            arch.cluster_wait()
        else:
            arch.sync_threads()
        produces = emitter.threads.warp >= self.plan.threads // WARP_SIZE
        either(produces, partial(self._produce, emitter), partial(self._consume, emitter))
        return self._prefetch_descriptors(fence)

    def _prefetch_descriptors(self, before: Any) -> None:
        """They are known only now, but are to be fetched while the barriers are set up."""
        for what, value in self.parameters.added.items():
            if isinstance(what, Description):
                current().operation("isa.tma_prefetch_map", (), [value]).move_before(before)

    def _check_arguments(self, emitter: Emitter) -> None:
        """The host makes a check for the kernel only if every thread is sure to reach it."""
        root = self.plan.root
        checks = [
            node
            for node in root.blocks[0].nodes
            if node.name == "cute.require" and all(map(from_arguments, node.listed))
        ]
        emitter.for_slice(slice_for(checks, root), {}).body(root.blocks[0])
        emitter.hooks.rules |= dict.fromkeys(checks, lambda *_: None)

    def _produce(self, outer: Emitter) -> None:
        emitter = outer.for_slice(self.plan.ahead.producer, {})
        emitter.threads = replace(outer.threads, room=Room(0, None))
        if self.registers:
            arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
        with only_if(emitter.threads.warp == self.plan.threads // WARP_SIZE):
            producers = [Producer(each, emitter, self.parameters) for each in self._stages]
            with self.schedule.each_block(emitter, self.parameters):
                emitter.body(self.plan.root.blocks[0])
            for each in producers:
                each.finish()

    def _consume(self, emitter: Emitter) -> None:
        plan, threads, body = self.plan, emitter.threads, self.plan.root.blocks[0]
        threads.index = leaves.knowing(threads.index, Facts(0, plan.threads - 1))
        threads.warp = leaves.knowing(threads.warp, Facts(0, plan.threads // WARP_SIZE - 1))
        if self.registers:
            arch.setmaxregister_increase(self.registers)
        lingering = {ring for stream in plan.streams for ring in stream.rings}
        consumers = {
            each.ring: Consumer(each, emitter, lingers=each.ring in lingering)
            for each in self._stages
        }
        for stream in plan.streams:
            keep_streaming(emitter, stream, [consumers[ring] for ring in stream.rings])
        for loop, prefetch in plan.ahead.prefetches.items():
            Prefetcher(emitter, loop, prefetch)
        for each in self._stages if not self.schedule.multiprocessors else ():
            for place in each.places.values():
                emitter.free_after(each.ring.last.within(body) or plan.root, place.span)
        for node in plan.root.inner() if self._stages else ():
            if node.name == "isa.barrier_sync" and len(node.listed) == 1:
                emitter.hooks.rules[node] = self._barrier_of_consumers
        is_repeated = bool(self.schedule.multiprocessors)
        Gathers(emitter, is_repeated=is_repeated)
        epilogue = Epilogue(emitter, self.parameters, self.registers, is_repeated=is_repeated)
        turns = overlap_loops(emitter)
        with self.schedule.each_block(emitter, self.parameters):
            emitter.body(body)
        turns.finish()
        epilogue.finish()

    def _barrier_of_consumers(self, emitter: Emitter, node: Node) -> None:
        name = emitter.number(node.listed[0], Int32)
        arch.barrier(barrier_id=name, number_of_threads=self.plan.threads)
