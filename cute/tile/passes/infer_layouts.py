"""The infer-layouts pass.

Some ops have a reason to want a register layout: a pin, the tensor cores, coalescing. In that
order, each such anchor is propagated as far as it goes without moving data. Where two layouts meet,
the tile is converted.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from math import prod

from cute.dialects.ir.builder import current
from cute.errors import ArchitectureError
from cute.tile.analysis import views
from cute.tile.analysis.regions import default_layout
from cute.tile.analysis.slices import rematerializable
from cute.tile.backend import TileBackend
from cute.tile.ir.definition import Anchor, Priority
from cute.tile.ir.editing import InsertionPoint
from cute.tile.ir.graph import Kernel, Node, Var
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.ir.types import RegistersType, registers

_Proposal = tuple[Var, RegisterLayout | None]


def infer_layouts(kernel: Kernel, backend: TileBackend) -> None:
    """Give each tile in registers a layout, in its type."""
    nodes = list(kernel.ops())
    layouts = LayoutAssignment(nodes)
    for node in nodes:
        node.set_location()
        for var in (*(x for block in node.blocks for x in block.arguments), *node.results):
            if layouts.takes_registers(var):
                var.set_kind(registers(var.dtype, layouts.wanted(var)))
                _check_fits(var)
        node.definition.assign_layouts(node, layouts)
    for node in list(kernel.ops()):
        for at, carried in node.carries.items():
            given, kind = node.operands[at], carried.targets[0].kind
            if given.is_tile and given.kind != kind:
                at_end = InsertionPoint(node, node.location, given.origin.role)
                copy = at_end.add("tile.convert_layout", kind, x=given)
                node.operands[at] = copy.result


def _check_fits(var: Var) -> None:
    available = current().target.registers.per_thread
    if (needed := var.layout.size * max(var.dtype.width, 8) // 32) > available + 1:
        raise ArchitectureError(
            f"{var} would take {needed} registers in each thread, which has {available}",
            fix="use a smaller tile or a larger block.",
        )


def _neighbours(var: Var, layout: RegisterLayout) -> Iterator[_Proposal]:
    """The layouts in which the tiles next to `var` need no conversion from or to it."""
    if var.carried:
        yield from ((each, layout) for each in (*var.carried.targets, *var.carried.given))
    elif found := var.node.definition.backward(var.node, layout):
        yield from ((each, found) for each in var.node.operands)
    for user in var.users:
        if found := user.definition.forward(user, layout):
            yield from ((each, found) for each in user.results)
        for at, carried in user.carries.items():
            if user.operands[at] is var:
                yield carried.targets[0], layout


class LayoutAssignment:
    """The result of propagating the anchors of `nodes`."""

    def __init__(self, nodes: list[Node]) -> None:
        self._rematerialized, self._found = rematerializable(nodes), dict[Var, RegisterLayout]()
        anchors = [each for node in nodes for each in node.definition.anchors(node)]
        made = (var for node in nodes for var in node.results if self.takes_registers(var))
        anchors += [Anchor(Priority.DEFAULT, var, default_layout(var)) for var in made]
        fixed = {x.var: x.layout for x in anchors if x.priority is Priority.ACCUMULATOR}
        self._found |= fixed
        for priority in (each for each in Priority if each < Priority.COALESCED):
            if priority is Priority.ACCUMULATOR:
                self._propagate(x for pair in fixed.items() for x in _neighbours(*pair))
            self._propagate((x.var, x.layout) for x in anchors if x.priority is priority)
        weak = (each for each in anchors if each.priority >= Priority.COALESCED)
        for each in sorted(weak, key=lambda x: (-(x.elements or prod(x.var.shape)), x.priority)):
            self._propagate([(each.var, each.layout)])

    def _is_in_registers(self, var: Var) -> bool:
        root = views.root_of(var)
        return not (root in self._rematerialized or views.is_in_shared_memory(root))

    def takes_registers(self, var: Var) -> bool:
        return var.is_tile and not views.is_view(var.node) and self._is_in_registers(var)

    def _propagate(self, proposals: Iterable[_Proposal]) -> None:
        pending = deque(proposals)
        while pending:
            var, layout = pending.popleft()
            if layout and var not in self._found and self._is_in_registers(var):
                self._found[var] = layout
                pending += _neighbours(var, layout)

    def wanted(self, var: Var) -> RegisterLayout:
        """The layout that was inferred for a tile; or, if there is none, a good way to read it."""
        var = var.carried.targets[0] if var.carried else var
        return self._found.get(var) or default_layout(var)

    def current(self, var: Var) -> RegisterLayout:
        """As `wanted`, but the op that makes the tile may have given it another layout."""
        return var.kind.layout if isinstance(var.kind, RegistersType) else self.wanted(var)
