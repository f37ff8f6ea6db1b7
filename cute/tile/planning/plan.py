"""All that is decided about a kernel before any of it is emitted."""

from __future__ import annotations

from typing import Any, NamedTuple

from cute.errors import ArchitectureError
from cute.tile.distribution import Distribution
from cute.tile.planning import graph, inference, placement, views
from cute.tile.planning.graph import LOOPS, Channel, Node, Var
from cute.tile.planning.lookahead import Lookahead, Ring
from cute.tile.planning.overlap import Overlap
from cute.tile.planning.products import Product, plan_product
from cute.tile.planning.uniformity import check_uniform, uniform_stores

MAX_REGISTERS = 256


class Stream(NamedTuple):
    """A loop's one wgmma, which may still be running when the next turn starts.

    Its accumulator stays in place, so `channels` carry nothing.
    """

    gemm: Node
    channels: list[Channel]
    rings: list[Ring]


class Plan:
    def __init__(self, kernel: Any) -> None:
        self.root = root = graph.read(kernel)
        self.threads: int = kernel.attributes["cute.block"][0]
        has_cluster = "cute.cluster" in kernel.attributes
        self.cluster = tuple(kernel.attributes["cute.cluster"]) if has_cluster else (1, 1, 1)
        self.uniform_stores = uniform_stores(root, check_uniform(root))
        placement.simplify(root)

        gemms = [node for node in root.inner() if node.name == "tile.gemm"]
        by_rows = len(gemms) > 1 or any(node.name == "tile.reduce" for node in root.inner())
        self.products: dict[Node, Product] = {}
        places = placement.Placement(root)
        for gemm in gemms:
            gemm.blame()
            self.products[gemm] = plan_product(gemm, self.threads, by_rows=by_rows)
            places.place_operands(gemm, self.products[gemm])
        graph.index(root)
        self.shared, self.direct = places.arrangements(), places.direct_loads(root)
        self.read_by_wgmma = {
            views.root_of(gemm[role])
            for gemm in gemms
            for role in "ab"
            if self.products[gemm].is_wgmma
        }

        self.formulas = inference.formulas(root)
        self._held = inference.infer(
            root, self.threads, self.products, {*self.shared, *self.formulas}
        )
        self._check_registers()
        self.ahead = Lookahead(root, self.threads, self.cluster, self.shared)
        wgmmas = [gemm for gemm in gemms if self.products[gemm].is_wgmma]
        self.streams = list(filter(None, map(self._stream, wgmmas)))
        self.overlap = Overlap(root, self.threads, wgmmas, self.ahead, self.shared)
        self.in_place = {channel for each in self.streams for channel in each.channels}
        self.in_place |= {lag.channel for lag in self.overlap.lags.values()}
        users = (
            node for node in root.inner() if any(x.is_tile for x in (*node.operands, *node.results))
        )
        self.with_tiles = {
            each for node in (*users, *self.uniform_stores) for each in (node, *node.outwards())
        }

    def held(self, var: Var) -> Distribution:
        """How a tile is distributed; or, if it is not in registers, a good way to read it."""
        var = var.channel.targets[0] if var.channel else var
        return self._held.get(var) or inference.default(var, self.threads)

    def is_read_by_threads(self, var: Var) -> bool:
        """Whether anything but wgmma reads a tile in shared memory."""
        for reader in views.readers(var):
            if reader not in self.products or not self.products[reader].is_wgmma:
                return True
            roles = ["acc"] if reader.named.get("a_is_shared") else ["a", "acc"]
            if any(views.root_of(reader[role]) is var for role in roles):
                return True
        return False

    def _check_registers(self) -> None:
        for var, held in sorted(self._held.items(), key=lambda pair: pair[0].node.position):
            if not views.is_view(var) and var not in self.direct:
                check_fits(var, held)

    def _stream(self, gemm: Node) -> Stream | None:
        channels = accumulation(gemm)
        if not channels or not gemm.named.get("a_is_shared"):
            return None
        loop, rings = channels[-1].owner, list[Ring]()
        if sum(node.name == "tile.gemm" for node in loop.inner()) > 1:
            return None
        for var in (views.root_of(gemm["a"]), views.root_of(gemm["b"])):
            if ring := self.ahead.ring_of.get(var.node) if loop in var.node.outwards() else None:
                if ring.last is not gemm or ring.stages == 1:
                    return None
                rings += [ring] * (ring not in rings)
            elif (
                var.node is loop
                or loop in var.node.outwards()
                or var.node.name == "tile.alloc_shared"
            ):
                return None
        return Stream(gemm, channels, rings)


def accumulation(gemm: Node) -> list[Channel]:
    """What carries a gemm's result, and nothing else, round to be its `acc` in the next turn."""
    channels, var, acc, readers = list[Channel](), gemm.result, gemm["acc"], [gemm]
    while var.users == [end := var.block.nodes[-1]] and end.carries:
        channels.append(channel := end.carries[end.listed.index(var)])
        if channel.owner.name in LOOPS:
            is_only_use = sorted(map(id, acc.users)) == sorted(map(id, readers))
            return (
                channels
                if acc.channel is channel
                and acc is not channel.targets[0]
                and channel.owner.name == "scf.for"
                and is_only_use
                else []
            )
        if set(channel.given) != {var, acc}:
            break
        readers += [source for source, _ in channel.sources if source is not end]
        var = channel.targets[0]
    return []


def check_fits(var: Var, held: Distribution) -> None:
    if (needed := held.size * max(var.dtype.width, 8) // 32) > MAX_REGISTERS:
        var.node.blame()
        raise ArchitectureError(
            f"{var} would take {needed} registers in each thread, which has {MAX_REGISTERS - 1}",
            fix="use a smaller tile or a larger block. Extents that are multiples of a large power "
            "of two spread best; a tile may reach past its tensor's edges.",
        )
