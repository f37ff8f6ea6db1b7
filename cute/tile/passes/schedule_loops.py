"""The schedule-loops pass.

A copy whose engine has a producer warp gets a `role` and the number of a `pipeline`. Any other copy
in a pipelined loop gets a negative `stage`: it is issued that many iterations early.
"""

from __future__ import annotations

from itertools import product
from math import prod

from cute.tile.analysis import views
from cute.tile.analysis.hoisting import Hoisting, require_disjoint, waits_of_every_role
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.analysis.roles import EVERY_ROLE, LOAD, crosses_roles, user_roles
from cute.tile.analysis.slices import backward_slice, ops_of, stages_of
from cute.tile.backend import CopyEngine, TileBackend
from cute.tile.ir.graph import LOOPS, CarriedValue, Kernel, Node, position_of

_PLENTY_OF_STAGES, _SMALL_RATIO = 3, 8


def schedule_loops(kernel: Kernel, backend: TileBackend) -> None:
    """Give each copy that can run ahead a warp role, or else a stage of its loop."""
    producers = {x.name: x for x in backend.copy_engines() if x.producer_threads}
    copies = [x for x in kernel.ops("tile.async_copy") if not x["dst"].node.get("mutable")]
    produced = [copy for copy in copies if copy["engine"] in producers]
    pipelines: dict[tuple[Node, Node, int], int] = {}
    for copy, live_range in _live_ranges(produced).items():
        number = pipelines.setdefault((*live_range, stages_of(copy)), len(pipelines))
        copy.named |= {"role": LOAD, "pipeline": number}
        if axes := _multicast_axes(copy, producers[copy["engine"]]):
            copy.named["multicast"] = axes
    for wait in waits_of_every_role(kernel) if produced or user_roles(kernel) else ():
        wait.named["role"] = EVERY_ROLE
    others = [copy for copy in copies if copy not in produced and stages_of(copy) > 1]
    others = [copy for copy in others if not crosses_roles(copy["dst"])]
    _prefetch(others, Hoisting(kernel)) if others else None


def _live_ranges(copies: list[Node]) -> dict[Node, tuple[Node, Node]]:
    """From which op to which each holds its stage. Copies with the same range share a pipeline.

    Where stages are plentiful, the copies that are all issued before any is used take one range.
    But an MMA whose result is only carried on may run into the next iteration, and then it must
    hold no more than its own operands, unless all of the loop's MMAs do so together. A small tile
    joins a large one that is held for longer.
    """
    ranges = {x: (views.first_use(x["dst"]), views.last_use(x["dst"])) for x in copies}
    for block in {copy["dst"].block for copy in copies if stages_of(copy) >= _PLENTY_OF_STAGES}:
        carried = [x.result.users == block.nodes[-1:] for x in block.nodes if x.name == "tile.mma"]
        if any(carried) and (len(carried) == 1 or not all(carried)):
            continue
        own = [
            copy for copy in copies if copy.block is block and stages_of(copy) >= _PLENTY_OF_STAGES
        ]
        first = min((ranges[copy][0] for copy in own), key=position_of)
        own = [copy for copy in own if copy.position < first.position]
        last = max((ranges[copy][1] for copy in own), key=position_of)
        ranges |= dict.fromkeys(own, (first, last))
    for small, large in product(copies, copies):
        (first, last), (start, end) = ranges[small], ranges[large]
        is_small = _SMALL_RATIO * small["dst"].kind.bytes <= large["dst"].kind.bytes
        is_inside = (
            small.position < start.position <= first.position <= last.position <= end.position
        )
        is_alike = small.block is large.block and stages_of(small) == stages_of(large)
        if is_small and is_inside and is_alike:
            ranges[small] = start, end
    return ranges


def _cluster_axes_read(kernel: Kernel, nodes: list[Node]) -> set[int]:
    """The axes of the cluster along which what `nodes` do depends on the block's position."""
    special = (x for x in ops_of(backward_slice(nodes, kernel)) if x.name == "isa.special_register")
    names = {node.attribute("register").removeprefix("cluster.") for node in special}
    wide = (axis for axis, extent in enumerate(kernel.cluster) if extent > 1)
    return {axis for axis in wide if names & {f"ctaid.{'xyz'[axis]}", "ctarank"}}


def _multicast_axes(copy: Node, engine: CopyEngine) -> tuple[int, ...]:
    """The axes of the cluster along which all blocks load the same tile, equally often."""
    kernel = copy.kernel
    if prod(kernel.cluster) == 1 or _cluster_axes_read(kernel, list(copy.ancestors())):
        return ()
    differing = _cluster_axes_read(kernel, [copy])
    axes = tuple(a for a, extent in enumerate(kernel.cluster) if extent > 1 and a not in differing)
    return (
        axes if engine.can_load(MemoryRegion(copy), prod(kernel.cluster[a] for a in axes)) else ()
    )


def _prefetch(copies: list[Node], hoisting: Hoisting) -> None:
    required = {}
    for copy in copies:
        loop = next(each for each in copy.ancestors() if each.name in LOOPS)
        if loop.name == "scf.for" and loop.get("stages", 1) > 1:
            part = backward_slice([copy], loop)
            carried = (x for x in part if isinstance(x, CarriedValue) and x.owner is loop)
            pairs = hoisting.to_run_early(copy, part, loop)
            if pairs is not None and all(each.targets[0].kind is None for each in carried):
                copy.named["stage"], required[copy] = 1 - loop["stages"], pairs
    for copy, pairs in required.items():
        require_disjoint(copy, pairs)
