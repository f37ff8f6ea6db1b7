"""Which accumulators must be pinned at each wgmma fence and wait.

A pin is empty assembly that names all of an accumulator's registers, so that LLVM moves no access
across it. Pins are most of the IR of a Hopper kernel, so one that orders no access is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from cute.dialects.lowering.driver import operations
from cute.dialects.lowering.provenance import InRegisters

_FENCE, _WAIT, _WGMMA = "isa.wgmma_fence", "isa.wgmma_wait", "isa.wgmma"
_ADDRESS_OPERAND = {"llvm.load": 0, "llvm.store": 1, _WGMMA: 0, "llvm.getelementptr": 0}


@dataclass(eq=False)
class _Node:
    """A fence, a wait, or the code between two, in a graph of the kernel's control flow."""

    op: Any = None
    before: list[_Node] = field(default_factory=list)
    after: list[_Node] = field(default_factory=list)
    accessed: set[Any] = field(default_factory=set)
    """The allocations that it loads or stores."""
    accumulated: set[Any] = field(default_factory=set)
    """The allocations that its wgmmas accumulate into."""


class _Graph:
    def __init__(self, kernel: Any, origins: dict[Any, Any]) -> None:
        self._origins = origins
        self.nodes: list[_Node] = []
        self._add_block(kernel.regions[0].blocks[0], self._add([]))

    def _add(self, predecessors: Iterable[_Node], op: Any = None) -> _Node:
        self.nodes.append(node := _Node(op))
        for each in predecessors:
            self._link(each, node)
        return node

    @staticmethod
    def _link(first: _Node, second: _Node) -> None:
        first.after.append(second)
        second.before.append(first)

    def _add_block(self, block: Any, node: _Node) -> _Node:
        """Add the ops of `block`, which starts in `node`. Returns the node in which it ends."""
        for op in operations(block):
            name = op.name
            if name in ("llvm.load", "llvm.store", _WGMMA):
                origin = self._origins.get(op.operands[_ADDRESS_OPERAND[name]])
                if isinstance(origin, InRegisters):
                    (node.accumulated if name == _WGMMA else node.accessed).add(origin.allocation)
            elif name in (_FENCE, _WAIT):
                node = self._add([self._add([node], op)])
            elif name.startswith("scf.") and len(op.regions):
                # The regions of a loop may run any number of times, in any order.
                start = node if name == "scf.if" else self._add([node])
                blocks = [each for region in op.regions for each in region.blocks]
                ends = [self._add_block(each, self._add([start])) for each in blocks]
                for end in ends if name != "scf.if" else ():
                    self._link(end, start)
                node = self._add([start, *ends])
        return node


def _reached(
    starts: Iterable[_Node], step: Callable[[_Node], list[_Node]], stops: set[_Node]
) -> set[_Node]:
    """The nodes that paths from `starts` reach. A path ends at the first of `stops` on it."""
    found: set[_Node] = set()
    pending = list(starts)
    while pending:
        for node in step(pending.pop()):
            if node not in found:
                found.add(node)
                pending += [node] * (node not in stops)
    return found


def _escaping(origins: dict[Any, Any], allocations: set[Any]) -> set[Any]:
    """The allocations whose addresses are passed on, so that any op may access them."""
    found = set()
    for address, origin in origins.items():
        if isinstance(origin, InRegisters) and origin.allocation in allocations:
            for use in address.uses:
                if _ADDRESS_OPERAND.get(use.owner.operation.name) != use.operand_number:
                    found.add(origin.allocation)
    return found


def needed_pins(kernel: Any, origins: dict[Any, Any], allocations: set[Any]) -> set[Any]:
    """The pairs of a fence or a wait, and one of `allocations` that must be pinned there.

    A wait needs a pin if a wgmma may be in flight before it, and an access may come before the next
    wait. The first fence or wait after an access needs one too, if the allocation is used again.
    """
    nodes, escaping, needed = _Graph(kernel, origins).nodes, _escaping(origins, allocations), set()
    marks = {each for each in nodes if each.op}
    waits = {each for each in marks if each.op.name == _WAIT}
    before, after = attrgetter("before"), attrgetter("after")
    for allocation in allocations:
        accesses = [each for each in nodes if allocation in each.accessed]
        wgmmas = [each for each in nodes if allocation in each.accumulated]
        pinned = waits & _reached(accesses, before, waits)
        final = {each for each in pinned if each.op.attributes["pending"].value == 0}
        pinned &= _reached(wgmmas, after, final)
        live = _reached([*accesses, *wgmmas], before, set())
        pinned |= marks & live & _reached(accesses, after, marks)
        needed |= {(each.op, allocation) for each in (marks if allocation in escaping else pinned)}
    return needed
