"""Running the integer arithmetic of a lowered function, for all the threads of some blocks at once.

No memory is read except register tensors. A branch whose condition is unknown is taken both ways,
and only the first iterations of a loop are run.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from cute.dialects.lowering.provenance import allocated_bytes
from cute.explain import lanes, operations
from cute.explain.dependence import Dependence, moved_by
from cute.explain.lanes import Lanes, Reasons, exactly, unknown
from cute.explain.operations import Known, bits_of, by_element, elements, filled, location_of
from cute.tile.ir.graph import LOOPS, Block, Node, Var

MAX_ITERATIONS = 32
"""The maximum number of times that an op is run. Nested loops share this budget."""
LATER_ITERATIONS = "the later iterations of a loop"

_Cells = dict[tuple[Node, int], Lanes]


class Threads(NamedTuple):
    """The threads that run an op. Unless `is_certain`, some of a warp's `active` lanes may not."""

    active: Any
    is_certain: bool = True

    def where(self, condition: Lanes, wanted: bool) -> Threads:
        active = self.active & (condition.undecided | (condition.values == wanted))
        may_diverge = not condition.is_uniform and (self.active & condition.undecided).any()
        return Threads(active, self.is_certain and not may_diverge)


Observer = Callable[[Node, Threads, list[Any]], None]


class Sampler:
    """Calls `observe` at each op of `watched` that it reaches, with the operands listed there."""

    def __init__(self, root: Node, watched: dict[Node, list[Var]]) -> None:
        self._root, self._watched, self._needs = root, watched, Dependence(root, watched)
        self._heights: dict[Node, int] = {}
        for loop in (node for node in root.walk() if node.name in LOOPS):
            nest = [loop, *(each for each in loop.ancestors() if each.name in LOOPS)]
            for height, each in enumerate(nest if loop in self._needs.needed else (), 1):
                self._heights[each] = max(self._heights.get(each, 0), height)

    def run(
        self, arguments: list[Known], special: dict[str, Lanes], active: Any, observe: Observer
    ) -> None:
        """`special` has the special registers."""
        body = self._root.blocks[0]
        self._known: dict[Var, Any] = dict(zip(body.arguments, arguments, strict=True))
        self._cells: _Cells = {}
        self._special, self._observe = special, observe
        with np.errstate(all="ignore"):
            self._block(body, Threads(active), MAX_ITERATIONS)

    def _block(self, block: Block, threads: Threads, budget: int) -> list[Any]:
        """Run a block. Returns what it yields, with None for values that no address depends on."""
        known = self._known
        for node in block.nodes[:-1]:
            if node in self._watched:
                self._observe(node, threads, [known[each] for each in self._watched[node]])
            if node in self._needs.needed:
                known.update(zip(node.results, self._results(node, threads, budget), strict=True))
        return self._carried(block.nodes[-1])

    def _carried(self, node: Node) -> list[Any]:
        pairs = sorted(node.carries.items())
        needed = self._needs.needed
        return [self._known[node.operands[at]] if each in needed else None for at, each in pairs]

    def _results(self, node: Node, threads: Threads, budget: int) -> list[Any]:
        if node.name == "scf.if":
            return self._branch(node, threads, budget)
        if node.name in LOOPS:
            return self._loop(node, threads, budget)
        if node.name == "isa.special_register":
            return [self._special[node.attribute("register")]]
        if node.name == "isa.elect":
            return [exactly(threads.active & (threads.active.cumsum(1) == 1))]
        given = [self._known[each] for each in node.operands]
        if node in self._needs.registers:
            return self._access_registers(node, given, threads)
        return operations.evaluate(node, given)

    def _access_registers(self, node: Node, given: list[Any], threads: Threads) -> list[Known]:
        alloca, moved, offset = self._needs.registers[node], moved_by(node), given[-1]
        lost = unknown(offset.why or [f"what {location_of(node)} reads"], is_uniform=False)
        found, size = elements(filled(moved, lost)), bits_of(moved) // 8
        offsets, active = np.broadcast_arrays(offset.values, threads.active)
        starts = np.unique(offsets[active]).tolist() if offset.is_exact else []
        if not (starts or node.results):
            self._forget(alloca, lost)
        for start in starts:
            choose = partial(lanes.choose, exactly(len(starts) == 1 or offsets == start))
            cells = [(alloca, start + size * at) for at in range(len(found))]
            stored = [self._cells.get(cell, lost) for cell in cells]
            if node.results:
                found = list(map(choose, stored, found))
            else:
                self._cells.update(zip(cells, map(choose, elements(given[0]), stored), strict=True))
        return [found if operations.length_of(each) else found[0] for each in node.results]

    def _forget(self, alloca: Node, lost: Lanes) -> None:
        self._cells |= {(alloca, at): lost for at in range(allocated_bytes(alloca.op))}

    def _snapshot(self, node: Node) -> _Cells:
        return dict(self._cells) if node in self._needs.written else self._cells

    def _merge(
        self, condition: Lanes, values: list[Any], others: list[Any], other_cells: _Cells
    ) -> list[Any]:
        """Keep `values`, and the registers as they are, in the threads where `condition` holds."""
        choose = partial(lanes.choose, condition)
        for cell, other in other_cells.items() if other_cells is not self._cells else ():
            self._cells[cell] = choose(self._cells.get(cell, other), other)
        pairs = zip(values, others, strict=True)
        return [None if a is None else by_element(choose, a, b) for a, b in pairs]

    def _branch(self, node: Node, threads: Threads, budget: int) -> list[Any]:
        condition = self._known[node.operands[0]]
        taking, others = (threads.where(condition, wanted) for wanted in (True, False))

        def otherwise() -> list[Any]:
            return self._block(node.blocks[1], others, budget) if node.blocks[1:] else []

        if not taking.active.any():
            return otherwise()
        if not others.active.any():
            return self._block(node.blocks[0], taking, budget)
        before = self._snapshot(node)
        alternatives = otherwise()
        alternative_cells, self._cells = self._cells, before
        values = self._block(node.blocks[0], taking, budget)
        return self._merge(condition, values, alternatives, alternative_cells)

    def _loop_condition(self, loop: Node, first: Lanes) -> Lanes:
        """`first` is the index of a `for`, or the condition of a `while`."""
        if loop.name == "scf.while":
            return first
        end, is_signed = loop.operands[1], "unsignedCmp" not in loop.op.attributes
        return lanes.apply("lt", first, self._known[end], bits_of(end), is_signed=is_signed)

    def _iteration(self, loop: Node, state: list[Any], threads: Threads, budget: int) -> list[Any]:
        body = loop.blocks[-1]
        if loop.name == "scf.while":
            self._known.update(zip(body.arguments, state[1:], strict=True))
            return self._block(body, threads, budget)
        self._known.update(zip(body.arguments, state, strict=True))
        index = lanes.apply(
            "add", state[0], self._known[loop.operands[2]], bits_of(loop.operands[2])
        )
        return [index, *self._block(body, threads, budget)]

    def _loop(self, loop: Node, threads: Threads, budget: int) -> list[Any]:
        limit, running, reasons = (
            int(budget ** (1 / self._heights[loop])),
            threads,
            frozenset[str](),
        )
        state = [self._known[loop.operands[0]]] * (loop.name == "scf.for") + self._carried(loop)
        for iteration in count():
            continues = self._loop_condition(loop, state[0])
            running = running.where(continues, True)
            if not running.active.any():
                break
            reasons |= continues.why
            if iteration == limit:
                reasons = reasons or frozenset([LATER_ITERATIONS])
                break
            before, has_all = self._snapshot(loop), (running.active == threads.active).all()
            following = self._iteration(loop, state, running, budget // limit)
            state = self._merge(exactly(has_all or running.active), following, state, before)
        return self._after_unknown_trip_count(loop, state[1:], reasons) if reasons else state[1:]

    def _after_unknown_trip_count(self, loop: Node, last: list[Any], reasons: Reasons) -> list[Any]:
        for alloca in self._needs.written.get(loop, ()):
            self._forget(alloca, unknown(reasons, is_uniform=False))
        whys = (reasons | lanes.reasons_of(elements(each or [])) for each in last)
        return [
            filled(var, unknown(why, is_uniform=var not in self._needs.varying))
            for var, why in zip(loop.results, whys, strict=True)
        ]
