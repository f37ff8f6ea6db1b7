"""Whether a copy into shared memory may run ahead of its place in the program.

To run early, the backward slice that finds its address and its condition is run a second time. A
read moves only if nothing that it passes can change what it reads. If it passes a write through
another argument, the host must check that the two arguments are disjoint.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import product

from cute.tile.analysis import views
from cute.tile.analysis.effects import Effect, buffer_effects, effects_of, global_writes
from cute.tile.analysis.slices import ops_of
from cute.tile.ir.editing import InsertionPoint, Slice
from cute.tile.ir.graph import LOOPS, Kernel, Node, Var

Disjoint = list[tuple[Var, Var]]
"""Pairs of arguments, one read and one written, that must not overlap."""

_PREREQUISITES = "isa.wait_for_prerequisites"
_WAITS = ("isa.atomic_load", "isa.cluster_wait", "isa.fence", "isa.mbarrier_wait", _PREREQUISITES)
_WAITING_PTX = re.compile(r"acquire|atom\.|barrier|fence|griddepcontrol|membar|relaxed|volatile")


def may_wait(node: Node) -> bool:
    """Whether what other blocks or kernels write may be ready only after it."""
    if node.name == "isa.inline_ptx":
        return bool(_WAITING_PTX.search(node.attribute("text")))
    if node.name in ("isa.atomic", "tile.atomic"):
        acquires = node.is_tile_op and node.get("sem") in ("acquire", "acq_rel")
        return bool(node.result.users or acquires) and any(
            not x.is_shared for x in effects_of(node)
        )
    return node.name in _WAITS


def is_scalar_op(node: Node) -> bool:
    """Whether any one warp can run it. Of tile ops, only those that load a scalar are such."""
    if node.name in ("tile.full", "tile.item", "tile.load"):
        return not any(x.is_tile and x.shape for x in (*node.operands, *node.results))
    return not node.is_tile_op


def waits_of_every_role(kernel: Kernel) -> list[Node]:
    """The waits for the kernel before, which a producer warp can make too."""
    return [node for node in kernel.ops(_PREREQUISITES) if node.block is kernel.body]


def _may_precede(other: Node, node: Node, inside: Node) -> bool:
    """Whether `other` may run in `inside` before some run of `node`."""
    if inside.block:
        return inside in other.ancestors()
    loops = {each for each in node.ancestors() if each.name in LOOPS}
    return other.position < node.position or not loops.isdisjoint(other.ancestors())


def _arguments_of(crossed: Iterable[tuple[Effect, Effect]]) -> Disjoint | None:
    """None if some read and write may go through the same argument."""
    pairs = []
    for read, write in ((a.argument, b.argument) for a, b in crossed):
        if read is None or write is None or read is write:
            return None
        pairs.append((read, write))
    return pairs


def _can_run_twice(node: Node, part: Slice) -> bool:
    """Whether an op of an address computation gives the same result earlier, and has no effect."""
    for buffer in (each.through.node for each in buffer_effects(node)):
        if buffer.get("mutable") or buffer in part:
            return False
    if node.name in ("cute.load", "tile.load"):
        return any(not each.is_shared for each in effects_of(node))
    return bool(node.is_pure or node.blocks) and node.name != "tile.mma"


class Hoisting:
    def __init__(self, kernel: Kernel) -> None:
        repeated = waits_of_every_role(kernel)
        self._writes = [each for node in kernel.ops() for each in global_writes(node)]
        self._waits = [node for node in kernel.ops() if may_wait(node) and node not in repeated]

    def to_run_early(self, copy: Node, part: Slice, inside: Node) -> Disjoint | None:
        """What it takes for the slice `part` of `copy` to run early in a loop or the kernel.

        None if it must stay in its place.
        """
        crossed: list[tuple[Effect, Effect]] = []
        own = (copy, copy["dst"].node) if copy.get("dst") else (copy,)
        for node in ops_of(part):
            if node not in own and not _can_run_twice(node, part):
                return None
            if reads := effects_of(node):
                if any(_may_precede(each, node, inside) for each in self._waits):
                    return None
                writes = (each for each in self._writes if _may_precede(each.node, node, inside))
                crossed += product(reads, writes)
        return _arguments_of(crossed)

    def to_run_late(self, copy: Node, part: Slice) -> Disjoint | None:
        """The same for later writes, since a producer warp may also fall behind the others.

        They wait for a tile where they first use it, and never for the scalars that it reads.
        """
        waited = views.first_use(copy["dst"]).position
        return _arguments_of(
            (read, write)
            for node in ops_of(part)
            for read in effects_of(node)
            for write in self._writes
            if node is not copy or copy.position < write.node.position < waited
        )


def require_disjoint(copy: Node, pairs: Disjoint) -> None:
    """Have the host check each pair, and report a failure at the line of `copy`."""
    kernel = copy.kernel
    checked = [(node["read"], node["written"]) for node in kernel.ops("tile.require_disjoint")]
    start = InsertionPoint.at_start(kernel.body, copy)
    for read, written in dict.fromkeys(pairs):
        if (read, written) not in checked:
            start.add("tile.require_disjoint", read=read, written=written)
