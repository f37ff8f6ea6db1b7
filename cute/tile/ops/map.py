"""A user's function of each element, and what all ops that have such a function share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.vectors import from_scalars
from cute.tile.backends.cpu import sweeps
from cute.tile.backends.cpu.loops import sweep
from cute.tile.backends.cpu.values import Array, extents
from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.editing import InsertionPoint, redefine, replace_operand
from cute.tile.ir.graph import Node, Var
from cute.tile.ir.padding import AxisGroup, Padding, elementwise, tiles_of
from cute.tile.ir.register_layout import Coordinates, RegisterLayout
from cute.tile.ir.types import registers

MAX_RESULTS = 8
OPERANDS = {f"x{at or ''}": "any?" for at in range(2 * MAX_RESULTS)}
RESULTS = ("any?",) * MAX_RESULTS
"""IRDL gives all the values of a list one type, so each tile has a place of its own."""

Element = tuple[Any, ...]
"""One scalar from each of several tiles."""


class WithFunction(TileOp):
    """An op over tiles of one shape, whose region is a function of scalars."""

    overlaps_mma = True

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        return elementwise(tiles_of(node))

    def apply_padding(self, node: Node, padding: Padding) -> None:
        """A function that loops or checks its arguments is given only true elements."""
        if all(x.is_pure or x.name in ("scf.if", "scf.yield", "gpu.yield") for x in node.walk()):
            return
        at = InsertionPoint.before(node)
        for x in dict.fromkeys(node.operands):
            true = padding.cropped(at, x, range(len(x.shape)))
            replace_operand(node, x, padding.extended(at, true, like=x))

    def forward(self, node: Node, layout: RegisterLayout) -> RegisterLayout | None:
        return layout

    def backward(self, node: Node, layout: RegisterLayout) -> RegisterLayout | None:
        return layout


def call(node: Node, emitter: Any, *arguments: Element) -> Element:
    """Emit a copy of the op's function, with the GPU's emitter or the CPU's."""
    given = [value_of(x, x.dtype) for each in arguments for x in each]
    made = emitter.inline(node.blocks[0], given)
    return tuple(scalar(x, var.dtype) for x, var in zip(made, node.results, strict=True))


def elements_of(node: Node, gpu: Any, layout: RegisterLayout) -> list[Element]:
    return list(zip(*(gpu.read(x, layout).scalars() for x in node.operands), strict=True))


def as_results(elements: Sequence[Element]) -> Any:
    """What `lower` returns for this thread's elements of the results."""
    tiles = [from_scalars(list(each), len(elements)) for each in zip(*elements, strict=True)]
    return tiles if tiles[1:] else tiles[0]


def with_same_function(
    node: Node, name: str, operands: Sequence[Var], result: RegisterLayout, /, **attributes: Any
) -> list[Var]:
    """Add an op before `node` that has a copy of its function, and results in a layout."""
    copies: dict[Var, Var] = {}
    InsertionPoint.before(node).clone([node], copies)
    copy = copies[node.result].node
    redefine(copy, name, **dict(zip(OPERANDS, operands, strict=False)), **attributes)
    for var in copy.results:
        var.set_kind(registers(var.dtype, result))
    return copy.results


def stored_operands(node: Node, cpu: Any) -> list[Array]:
    """Copies, which the op may change."""
    return [sweeps.stored(cpu.space, cpu.view(x), extents(x.shape), None) for x in node.operands]


def read_element(arrays: Sequence[Array], at: Coordinates) -> Element:
    return tuple(sweeps.read(each(at), each.dtype) for each in arrays)


def write_element(arrays: Sequence[Array], at: Coordinates, element: Element) -> None:
    for array, x in zip(arrays, element, strict=True):
        sweeps.write(array(at), x)


@define("tile.map", OPERANDS, RESULTS, regions=1, pure=True)
class Map(WithFunction):
    """Apply the region to each element of the operands."""

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        for var in node.results[1:]:
            var.set_kind(registers(var.dtype, node.result.layout))

    def lower(self, node: Node, gpu: Any) -> Any:
        return as_results([call(node, gpu, x) for x in elements_of(node, gpu, node.result.layout)])

    def lower_on_cpu(self, node: Node, cpu: Any) -> list[Array]:
        shape, given = extents(node.result.shape), stored_operands(node, cpu)
        made = [cpu.space.array(var.dtype, shape) for var in node.results]

        def one(at: Coordinates, _: int) -> None:
            write_element(made, at, call(node, cpu, read_element(given, at)))

        sweep(shape, None, 1, one)
        return made
