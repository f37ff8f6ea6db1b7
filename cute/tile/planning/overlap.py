"""What may go on while a wgmma runs, and the loops that are reordered so that more does."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from cute.dialects.ir.definitions import ALTERNATE, OVERLAP
from cute.isa.nvidia.targets import WARPGROUP_SIZE
from cute.tile.planning import views
from cute.tile.planning.graph import Channel, Node, Var
from cute.tile.planning.lookahead import Lookahead
from cute.tile.planning.memory import effects_of

_IN_REGISTERS = ("tile.full", "tile.iota", "tile.item", "tile.pin", "tile.pointwise", "tile.reduce")
_MAY_NAME_BARRIERS = ("isa.barrier", "isa.inline_ptx")


class Lag(NamedTuple):
    """A loop's last wgmma, which starts only after the `leader` of the next turn has.

    Its accumulator stays in place, so `channel` carries nothing.
    """

    leader: Node
    gemm: Node
    channel: Channel


class Overlap:
    """`turns` has the wgmmas that the warpgroups start one after another."""

    def __init__(
        self,
        root: Node,
        threads: int,
        wgmmas: list[Node],
        ahead: Lookahead,
        shared: Collection[Var],
    ) -> None:
        self._wgmmas, self._ahead, self._shared = wgmmas, ahead, shared
        self.lags: dict[Node, Lag] = {}
        self.turns: set[Node] = set()
        can_alternate = (
            threads > WARPGROUP_SIZE
            and threads % WARPGROUP_SIZE == 0
            and not any(node.name.startswith(_MAY_NAME_BARRIERS) for node in root.inner())
        )
        for loop in (node for node in root.inner() if node.name == "scf.for"):
            own = [gemm for gemm in wgmmas if gemm.block is loop.blocks[0]]
            if len(own) < 2:
                continue
            if loop.attribute(OVERLAP) and (lag := self._lag(loop, own[0], own[-1])):
                self.lags[loop] = lag
            if loop.attribute(ALTERNATE) and can_alternate:
                self.turns.add(own[0])

    def lets_run(self, node: Node) -> bool:
        """Whether a wgmma whose result it does not read may run on while `node` does."""
        if node.name == "scf.if":
            return all(x.name != "tile.gemm" and self.lets_run(x) for x in node.inner())
        if node.name in ("cute.load", "tile.load"):
            takes_room = node.result in self._shared and not self._ahead.is_early(node)
            return not takes_room and not any(each.is_shared for each in effects_of(node))
        if node.is_tile_op:
            return node in self._wgmmas or node.name in (*_IN_REGISTERS, *views.VIEWS)
        return node.is_pure or node.name == "scf.yield"

    def _lag(self, loop: Node, leader: Node, gemm: Node) -> Lag | None:
        body = loop.blocks[0]
        end = body.nodes[-1]
        if gemm.result.users != [end] or loop in self._ahead.prefetches:
            return None
        channel = end.carries[end.listed.index(gemm.result)]
        streamed = ("a", "b") if gemm.named.get("a_is_shared") else ("b",)
        if any(views.root_of(gemm[x]) in self._shared for x in ("a", "acc") if x not in streamed):
            return None
        for role in streamed:
            ring = self._ahead.ring_of.get(views.root_of(gemm[role]).node)
            # With one stage, the next turn's loads could queue behind the one that it still holds.
            if not (ring and ring.first is gemm is ring.last and ring.stages > 1):
                return None
            if any(load.block is not body for load in ring.sharers):
                return None
        passed = (x for x in body.nodes if not leader.position <= x.position <= gemm.position)
        readers = (each.within(body) for each in views.readers(channel.targets[1]))
        is_free = all(each and each.position > leader.position for each in readers)
        return Lag(leader, gemm, channel) if is_free and all(map(self.lets_run, passed)) else None
