"""The view through which scans, sorts and concatenations read other positions along an axis."""

from __future__ import annotations

from dataclasses import dataclass

from cute.dialects.ir.types import TileType
from cute.tile.analysis.axis_layouts import with_extent
from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.editing import InsertionPoint
from cute.tile.ir.graph import Node, Var
from cute.tile.ir.register_layout import Coordinates

_STEPS = ("repeat", "skip", "shift", "flip")


@dataclass(frozen=True)
class _Reindexed:
    axis: int
    extent: int
    repeat: int
    skip: int
    shift: int
    flip: int

    def __call__(self, at: Coordinates) -> Coordinates:
        position = at[self.axis] // (self.repeat or 1)
        if self.skip:
            position = position + position // self.skip * self.skip
        position = ((position + self.shift % self.extent) ^ self.flip) % self.extent
        return [*at[: self.axis], position, *at[self.axis + 1 :]]


@define("tile.reindex", {"x": "tile"}, "tile", dict.fromkeys(("axis", *_STEPS), int), pure=True)
class Reindex(TileOp):
    """Other elements along `axis`. Only passes make this view.

    A position is divided by `repeat`, passes over every second run of `skip` elements, has `shift`
    added and the bits of `flip` inverted, and wraps around. A step that is 0 is left out.
    """

    overlaps_mma = True

    def view(self, node: Node) -> _Reindexed:
        axis = node["axis"]
        return _Reindexed(axis, node["x"].shape[axis], *(node[name] for name in _STEPS))


def reindexed(at: InsertionPoint, x: Var, axis: int, extent: int, **steps: int) -> Var:
    kind = TileType(x.dtype, with_extent(x.shape, axis, extent))
    return at.add("tile.reindex", kind, x=x, axis=axis, **dict.fromkeys(_STEPS, 0) | steps).result
