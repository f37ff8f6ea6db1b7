"""Warp specialization: groups of warps that each run a program of their own."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from cute import arch
from cute.core import leaves
from cute.core.facts import Facts
from cute.dialects.ir.builder import current
from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.graph import Node
from cute.tile.lowering.helpers import either, when


@define("tile.warp_specialize", attributes={"sync_cluster": bool}, regions=1)
class WarpSpecialize(TileOp):
    """All warps synchronize, in the block or its cluster, and then each runs one of the roles.

    Its region holds any number of `tile.role` ops, from the highest warps to the lowest.
    """

    has_other_effects = True

    def lower(self, node: Node, gpu: Any) -> None:
        if node["sync_cluster"]:
            arch.cluster_arrive_relaxed()  # A release would wait for all of the GPU's memory.
            arch.cluster_wait()
        else:
            arch.sync_threads()

        def branch(role: Node, *rest: Node) -> None:
            if rest:
                is_own = gpu.warp >= role["first_warp"]
                either(is_own, partial(gpu.lower, role), partial(branch, *rest))
            else:
                gpu.lower(role)

        branch(*node.blocks[0].nodes[:-1])


@define(
    "tile.role",
    attributes={"name": str, "first_warp": int, "warps": int},
    decisions={"registers": int, "barrier": int},
    regions=1,
)
class Role(TileOp):
    """The program of `warps` warps from `first_warp` on, whose threads each have `registers`.

    They synchronize at the named `barrier`, or else at the first.
    """

    has_other_effects = True

    def lower(self, node: Node, gpu: Any) -> None:
        first, warps, size = node["first_warp"], node["warps"], current().target.warp_size
        with when(gpu.warp < first + warps if first else True):  # Idle warps may follow it.
            thread = leaves.with_facts(gpu.thread - first * size, Facts(0, warps * size - 1))
            warp = leaves.with_facts(gpu.warp - first, Facts(0, warps - 1))
            own = replace(gpu, thread=thread, warp=warp, barrier_threads=warps * size)
            own.barrier_id = node.get("barrier", 0)
            own.emit_ops(node.blocks[0])
