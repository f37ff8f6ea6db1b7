"""What an op's padding hooks work with: tile axes, and the views between padded and true shapes.

A padded tile's first elements along each axis are the true ones. The others may hold anything.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cute.dialects.ir.types import TileType
from cute.tile.ir.editing import InsertionPoint, replace_operand
from cute.tile.ir.graph import Node, Var
from cute.tile.ir.register_layout import Shape


class Axis(NamedTuple):
    var: Var
    number: int


AxisGroup = list[Axis]
"""Axes that have one extent, before and after they are padded."""


def tiles_of(node: Node) -> list[Var]:
    return [var for var in (*node.operands, *node.results) if var.is_tile]


def elementwise(tiles: list[Var], *, but: int | None = None) -> Iterator[AxisGroup]:
    """For tiles of one rank: the group of their first axes, that of their second, and so on."""
    for number in range(len(tiles[0].shape)):
        if number != but:
            yield [Axis(var, number) for var in tiles]


class Padding:
    """The state of pad-extents once each tile's type has its padded shape."""

    def __init__(self, true_shapes: dict[Var, Shape]) -> None:
        self._true_shapes = true_shapes

    def true_shape(self, var: Var) -> Shape:
        return self._true_shapes.get(var, var.shape)

    def is_padded(self, var: Var, axis: int) -> bool:
        return self.true_shape(var)[axis] != var.shape[axis]

    def sliced(self, at: InsertionPoint, x: Var, parts: dict[int, range]) -> Var:
        """The view of `x` that has only these positions along some axes."""
        ranges = [parts.get(axis, range(extent)) for axis, extent in enumerate(x.shape)]
        view = {"starts": tuple(r.start for r in ranges), "steps": tuple(r.step for r in ranges)}
        made = at.add("tile.slice", TileType(x.dtype, tuple(map(len, ranges))), x=x, **view).result
        self._true_shapes[made] = tuple(map(min, made.shape, self.true_shape(x)))
        return made

    def cropped(self, at: InsertionPoint, x: Var, axes: Iterable[int]) -> Var:
        """The view of `x` without its padding along `axes`."""
        parts = {axis: range(self.true_shape(x)[axis]) for axis in axes if self.is_padded(x, axis)}
        return self.sliced(at, x, parts) if parts else x

    def extended(self, at: InsertionPoint, x: Var, like: Var) -> Var:
        """A view of `x` that is padded as `like` is, by repeating its elements."""
        return self._extended(at, x, like.shape, self.true_shape(like))

    def _extended(self, at: InsertionPoint, x: Var, shape: Shape, true_shape: Shape) -> Var:
        steps = dict.fromkeys(("repeat", "skip", "shift", "flip"), 0)
        for axis, extent in enumerate(shape):
            if x.shape[axis] != extent:
                kind = TileType(x.dtype, (*shape[: axis + 1], *x.shape[axis + 1 :]))
                x = at.add("tile.reindex", kind, x=x, axis=axis, **steps).result
        self._true_shapes[x] = true_shape
        return x

    def filled(self, at: InsertionPoint, x: Var, axis: int, function: str) -> Var:
        """`x`, with the identity of a reduction as its padding along `axis`."""
        if not self.is_padded(x, axis):
            return x
        where = {"axis": axis, "extent": self.true_shape(x)[axis]}
        return at.add("tile.fill_padding", x.kind, x=x, function=function, **where).result

    def extend_result(
        self, result: Var, shape: Shape, parts: dict[int, range] | None = None
    ) -> None:
        """Let an op make `result` with `shape`. Its users get a padded view of its `parts`."""
        users, padded_shape, true_shape = list(result.users), result.shape, self.true_shape(result)
        result.set_kind(TileType(result.dtype, shape))
        at = InsertionPoint.after(result.node)
        part = self.sliced(at, result, parts) if parts else result
        padded = self._extended(at, part, padded_shape, true_shape)
        for user in users:
            replace_operand(user, result, padded)

    def hide_from(self, node: Node, *, but: Iterable[AxisGroup] = ()) -> None:
        """Let `node` read and make tiles that have no padding, except along the axes in `but`."""
        kept = {axis for group in but for axis in group}
        for var in dict.fromkeys(tiles_of(node)):
            axes = [at for at in range(len(var.shape)) if Axis(var, at) not in kept]
            if not any(self.is_padded(var, axis) for axis in axes):
                continue
            if var in node.results:
                pairs = enumerate(zip(self.true_shape(var), var.shape, strict=True))
                self.extend_result(var, tuple(a if at in axes else b for at, (a, b) in pairs))
            else:
                replace_operand(node, var, self.cropped(InsertionPoint.before(node), var, axes))
