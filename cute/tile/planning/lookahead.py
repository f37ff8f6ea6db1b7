"""Which loads run ahead of their place in the program, and by what means.

On Hopper a warp of its own makes them with TMA. Otherwise each turn of a loop starts those of a
later turn with cp.async. Either way a slice of the program, which finds the addresses and the
conditions, is run a second time. A load moves only if nothing that it passes can change it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from math import prod

from cute.dialects.ir.builder import current
from cute.dialects.ir.definitions import STAGES
from cute.isa.nvidia import tma
from cute.isa.nvidia.targets import BANK_ROW_BYTES, MAX_BLOCK_THREADS, WARPGROUP_SIZE
from cute.isa.target import Feature
from cute.tile.planning import views
from cute.tile.planning.arrangement import PATTERN_ROWS, Arrangement
from cute.tile.planning.graph import LOOPS, Channel, Node, Slice, Var, ops_of, slice_for
from cute.tile.planning.memory import Effect, Part, effects_of
from cute.tile.planning.placement import last_use, stages_of

_FOR_ALL_THREADS = (
    "isa.cluster_arrive",
    "isa.cluster_wait",
    "isa.set_max_registers",
    "tile.all_gather",
)
_PLENTY_OF_STAGES = 3
_PREREQUISITES = "isa.wait_for_prerequisites"
_WAITS = ("isa.atomic_load", "isa.cluster_wait", "isa.fence", "isa.mbarrier_wait", _PREREQUISITES)
_WAITING_PTX = re.compile(r"acquire|atom\.|barrier|fence|griddepcontrol|membar|relaxed|volatile")


@dataclass(eq=False)
class Ring:
    """TMA loads that share their barriers, as they are needed from `first` to `last` together.

    `sharers` gives, for each, the axes of the cluster along which blocks load the same.
    """

    first: Node
    last: Node
    stages: int
    sharers: dict[Node, list[int]] = field(default_factory=dict)

    @property
    def is_multicast(self) -> bool:
        return any(self.sharers.values())


@dataclass(eq=False)
class Prefetch:
    """The loads that one loop starts early with cp.async, and the slice of its body for them."""

    stages: int
    loads: list[Node]
    part: Slice


def from_arguments(var: Var) -> bool:
    """Whether host code can compute it too."""
    pending, found = [var], set[Node]()
    while pending:
        if (node := pending.pop().node).block and node not in found:
            if not node.is_pure or node.name.startswith(("isa.", "tile.")):
                return False
            found.add(node)
            pending += node.operands
    return True


def _may_wait(node: Node) -> bool:
    """Whether what other blocks or kernels write may be ready only after it."""
    if node.name == "isa.inline_ptx":
        return bool(_WAITING_PTX.search(node.attribute("text")))
    if node.name in ("isa.atomic", "tile.atomic"):
        return bool(node.result.users) and any(not x.is_shared for x in effects_of(node))
    return node.name in _WAITS


def _may_precede(other: Node, node: Node, inside: Node) -> bool:
    """Whether `other` may run in `inside` before some run of `node`."""
    if inside.block:
        return inside in other.outwards()
    loops = {each for each in node.outwards() if each.name in LOOPS}
    return other.position < node.position or not loops.isdisjoint(other.outwards())


def _arguments_of(crossed: Iterable[tuple[Effect, Effect]]) -> list[tuple[Var, Var]] | None:
    """Those that must be apart for reads and writes to change places; None if some cannot be."""
    pairs = []
    for read, write in ((a.argument, b.argument) for a, b in crossed):
        if read is None or write is None or read is write:
            return None
        pairs.append((read, write))
    return pairs


def _first_use(var: Var) -> Node:
    users = filter(None, (each.within(var.block) for each in views.readers(var)))
    return min(users, key=lambda node: node.position)


def _spans(loads: list[Node]) -> dict[Node, tuple[Node, Node]]:
    """From which op to which each holds its stage. Those with the same span share their barriers.

    Where stages are plentiful, loads that are all made before any is used take one span. But a
    product that is only carried on may run into the next turn, with no more than its own operands.
    """
    spans = {load: (_first_use(load.result), last_use(load.result)) for load in loads}
    for block in {load.result.block for load in loads if stages_of(load) >= _PLENTY_OF_STAGES}:
        if any(x.name == "tile.gemm" and x.result.users == block.nodes[-1:] for x in block.nodes):
            continue
        own = [load for load in loads if load.block is block]
        first = min((spans[load][0] for load in own), key=lambda node: node.position)
        own = [load for load in own if load.position < first.position]
        last = max((spans[load][1] for load in own), key=lambda node: node.position)
        spans |= dict.fromkeys(own, (first, last))
    return spans


def _feeds_pipeline(load: Node) -> bool:
    return stages_of(load) > 1 or _first_use(load.result).attribute(STAGES, 1) > 1


def _needs_one_warp(node: Node) -> bool:
    """Of tile ops, those that load a scalar need no more."""
    if node.name in ("tile.full", "tile.item", "tile.load"):
        return not any(x.is_tile and x.shape for x in (*node.operands, *node.results))
    return not node.is_tile_op


def box_rows(arrangement: Arrangement, sharers: int) -> int | None:
    """The rows of the boxes that fill a panel, if TMA can."""
    if len(arrangement.shape) == 1:
        return 1 if arrangement.row_bytes % BANK_ROW_BYTES == 0 and sharers == 1 else None
    share, spare = divmod(arrangement.rows, sharers)
    heights = (
        range(tma.MAX_BOX_EXTENT, 0, -PATTERN_ROWS) if arrangement.swizzle and not spare else ()
    )
    return next((rows for rows in heights if share % rows == 0), None)


class Lookahead:
    """`apart` has the pairs of arguments that must not overlap, as a read of one passes a write."""

    def __init__(
        self, root: Node, threads: int, cluster: tuple[int, ...], shared: dict[Var, Arrangement]
    ) -> None:
        self._root, self._cluster, self._shared = root, cluster, shared
        self._writes = [
            e for node in root.inner() for e in effects_of(node) if e.writes and not e.is_shared
        ]
        # The added warp can make these waits too.
        repeated = [node for node in root.blocks[0].nodes if node.name == _PREREQUISITES]
        self._waits = [node for node in root.inner() if _may_wait(node) and node not in repeated]
        self.apart: dict[tuple[Var, Var], Node] = {}
        self.rings: list[Ring] = []
        self.prefetches: dict[Node, Prefetch] = {}
        loads = [var.node for var in shared if var.node.name == "tile.load"]
        loads.sort(key=lambda node: node.position)
        has_room = threads + WARPGROUP_SIZE <= MAX_BLOCK_THREADS
        if (
            current().target.has(Feature.TMA)
            and has_room
            and not any(n.name in _FOR_ALL_THREADS for n in root.inner())
        ):
            self._plan_rings(loads)
        self.ring_of = {load: ring for ring in self.rings for load in ring.sharers}
        self.producer = slice_for([*self.ring_of, *repeated], root)
        self._plan_prefetches([load for load in loads if load not in self.ring_of])

    def is_early(self, load: Node) -> bool:
        return load in self.ring_of or any(load in each.loads for each in self.prefetches.values())

    def _passed(self, load: Node, inside: Node, part: Slice) -> list[tuple[Var, Var]] | None:
        """The pairs that it takes for `part` to run early in `inside`; None if it must not."""
        if not part.isdisjoint(load.result.users):
            return None  # Its next address depends on what it loads.
        crossed: list[tuple[Effect, Effect]] = []
        for node in ops_of(part):
            reads = effects_of(node)
            is_load = node.name in ("cute.load", "tile.load") and reads and not reads[0].is_shared
            if not (node.is_pure or node.blocks or is_load) or node.name in (
                "tile.gemm",
                "tile.stage",
            ):
                return None
            if node is not load and any(x in self._shared for x in node.results):
                return None
            if reads and any(_may_precede(each, node, inside) for each in self._waits):
                return None
            writes = (each for each in self._writes if _may_precede(each.node, node, inside))
            crossed += product(reads, writes) if reads else ()
        return _arguments_of(crossed)

    def _overtaking(self, load: Node, part: Slice) -> list[tuple[Var, Var]] | None:
        """As `_passed`, for later writes: the added warp may also fall behind the others.

        They wait for a tile where they first use it, and never for the scalars that it reads.
        """
        waited = _first_use(load.result).position
        return _arguments_of(
            (read, write)
            for node in ops_of(part)
            for read in effects_of(node)
            for write in self._writes
            if node is not load or load.position < write.node.position < waited
        )

    def _plan_rings(self, loads: list[Node]) -> None:
        chosen: dict[Node, list[tuple[Var, Var]]] = {}
        for load in loads:
            part, arrangement = slice_for([load], self._root), self._shared[load.result]
            if (
                Part(load).suits_tma
                and load["fill"] is None
                and box_rows(arrangement, 1)
                and from_arguments(load["memory"])
                and all(_needs_one_warp(node) for node in ops_of(part) if node is not load)
                and not any(isinstance(x, Channel) and x.targets[0].is_tile for x in part)
                and (pairs := self._passed(load, self._root, part)) is not None
                and (_feeds_pipeline(load) or not pairs)
                and (later := self._overtaking(load, part)) is not None
                and (not later or any(stages_of(each) > 1 for each in loads))
            ):
                chosen[load] = pairs + later
        if not any(each.name in LOOPS for load in chosen for each in load.outwards()):
            return
        rings: dict[tuple[Node, Node], Ring] = {}
        for load, (first, last) in _spans(list(chosen)).items():
            self.apart |= dict.fromkeys(chosen[load], load)
            ring = rings.setdefault((first, last), Ring(first, last, stages_of(load)))
            ring.sharers[load] = self._sharers(load)
        self.rings = list(rings.values())

    def _axes_read(self, nodes: list[Node]) -> set[int]:
        """The axes of the cluster whose position `nodes` depend on."""
        special = (
            n for n in ops_of(slice_for(nodes, self._root)) if n.name == "isa.special_register"
        )
        names = {node.attribute("register").removeprefix("cluster.") for node in special}
        return {
            axis
            for axis, extent in enumerate(self._cluster)
            if extent > 1 and names & {f"ctaid.{'xyz'[axis]}", "ctarank"}
        }

    def _sharers(self, load: Node) -> list[int]:
        if self._axes_read(list(load.outwards())):
            return []  # The blocks might not take the same turns.
        axes = [
            a
            for a, extent in enumerate(self._cluster)
            if extent > 1 and a not in self._axes_read([load])
        ]
        count = prod(self._cluster[axis] for axis in axes)
        return axes if box_rows(self._shared[load.result], count) else []

    def _plan_prefetches(self, loads: list[Node]) -> None:
        by_loop: dict[Node, list[Node]] = defaultdict(list)
        for load in loads:
            loop = next((each for each in load.outwards() if each.name in LOOPS), None)
            if loop and loop.name == "scf.for" and loop.attribute(STAGES, 1) > 1:
                part = slice_for([load], loop)
                carried = [x for x in part if isinstance(x, Channel) and x.owner is loop]
                pairs = self._passed(load, loop, part)
                if pairs is not None and all(each.targets[0].kind is None for each in carried):
                    self.apart |= dict.fromkeys(pairs, load)
                    by_loop[loop].append(load)
        for loop, early in by_loop.items():
            self.prefetches[loop] = Prefetch(loop.attribute(STAGES), early, slice_for(early, loop))
