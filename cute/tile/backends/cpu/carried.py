"""The tiles that loops and branches carry. Each has one buffer, written as an iteration ends."""

from __future__ import annotations

from cute.tile.analysis.slices import accumulator_chain
from cute.tile.backends.cpu import sweeps
from cute.tile.backends.cpu.sweeps import Workspace
from cute.tile.backends.cpu.values import Array, View, arrays_in, extents
from cute.tile.ir.graph import CarriedValue, Node, Var
from cute.tile.ir.register_layout import Shape


def _shape(carried: CarriedValue) -> Shape:
    return extents(carried.targets[0].shape)


def _passed_through_branch(var: Var) -> CarriedValue | None:
    """The result of an `if` that is `var` on one side, provided that only this `if` uses `var`."""
    users = {each.ancestor_in(var.block) for each in var.users}
    if len(users) != 1 or (branch := users.pop()) is None or branch.name != "scf.if":
        return None
    carried = (each.carried for each in branch.results)
    return next((each for each in carried if each and var in each.given), None)


class CarriedTiles:
    """The gemms that are `in_place` add to an accumulator that nothing else reads in their loop.

    Those in `results` write to the buffer of a branch that may pass their result on unchanged.
    """

    def __init__(self, space: Workspace, root: Node) -> None:
        self._space, self._buffers, self.in_place = space, dict[CarriedValue, Array](), set[Node]()
        for node in root.walk():
            for carried in node.carries.values():
                if (var := carried.targets[0]).is_tile and carried not in self._buffers:
                    self._buffers[carried] = space.array(var.dtype, _shape(carried))
        for node in root.walk():
            if node.name == "tile.gemm" and (chain := accumulator_chain(node)):
                self._buffers |= dict.fromkeys(chain, self._buffers[chain[-1]])
                self.in_place.add(node)
        self.results: dict[Node, Array] = {}
        for node in root.walk():
            passed = _passed_through_branch(node.result) if node.name == "tile.gemm" else None
            if passed and self._buffers[passed] not in self.results.values():
                self.results[node] = self._buffers[passed]

    def buffer_of(self, carried: CarriedValue) -> Array:
        return self._buffers[carried]

    def assign(self, given: dict[CarriedValue, View]) -> None:
        """A parallel assignment. A tile may be written while it is read only element by element."""
        changed = {carried: x for carried, x in given.items() if x is not self._buffers[carried]}
        written = {self._buffers[carried].buffer for carried in changed}
        for carried, view in changed.items():
            others = (x for x in arrays_in(view) if x is not self._buffers[carried])
            if any(each.buffer in written for each in others):
                changed[carried] = sweeps.stored(self._space, view, _shape(carried), None)
        for carried, view in changed.items():
            sweeps.assign(self._space, self._buffers[carried], view, _shape(carried))
