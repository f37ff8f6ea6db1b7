"""The groups of tile axes that must have the same extent, and so can only be padded together."""

from __future__ import annotations

from cute.tile.ir.graph import Kernel, Var
from cute.tile.ir.padding import Axis, AxisGroup, elementwise, tiles_of
from cute.tile.ir.register_layout import Shape

Extents = dict[Axis, int]
"""The padded extents of some groups, by the axis that stands for each."""


class AxisGroups:
    """A union-find over the axes of a kernel's tiles.

    `fixed` has the groups that an op with no padding hook reads or makes.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._parents, unhooked = dict[Axis, Axis](), list[Var]()
        for node in kernel.ops():
            groups = node.definition.paddable_axes(node) if node.is_tile_op else ()
            if groups is None:
                unhooked += tiles_of(node)
            for group in groups or ():
                self._join(group)
            for carried in dict.fromkeys(node.carries.values()):
                if carried.targets[0].is_tile:
                    for group in elementwise([*carried.targets, *carried.given]):
                        self._join(group)
        self.fixed = {group for var in unhooked for group in self.of(var)}

    def _find(self, axis: Axis) -> Axis:
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis] = axis = self._parents.get(parent, parent)
        return axis

    def _join(self, group: AxisGroup) -> None:
        for axis in group[1:]:
            self._parents[self._find(axis)] = self._find(group[0])

    def of(self, var: Var) -> tuple[Axis, ...]:
        """For each axis of `var`, the axis that stands for its group."""
        return tuple(self._find(Axis(var, at)) for at in range(len(var.shape)))


def shape_with(groups: tuple[Axis, ...], extents: Extents) -> Shape:
    return tuple(extents.get(each, each.var.shape[each.number]) for each in groups)
