"""Ops that only say which element of another tile each element is. They emit nothing."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from cute.tile.distribution import Coordinates, Distribution, Shape
from cute.tile.planning.graph import Node, Var

VIEWS = ("tile.broadcast", "tile.reshape", "tile.slice", "tile.transpose")
_ALIGNED_START = 32


def is_view(var: Var) -> bool:
    return var.node.name in VIEWS


def root_of(var: Var) -> Var:
    while is_view(var):
        var = var.node["x"]
    return var


def readers(var: Var) -> Iterator[Node]:
    """The ops that use a tile, or a view of it."""
    pending = [var]
    while pending:
        for user in pending.pop().users:
            if user.name in VIEWS:
                pending.append(user.result)
            else:
                yield user


def _row_major(shape: Shape) -> list[int]:
    return list(accumulate(shape[:0:-1], mul, initial=1))[::-1][: len(shape)]


def _inverse(order: Shape) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def source_of(view: Node, at: Coordinates) -> Coordinates:
    source, shape = view["x"].shape, view.result.shape
    if view.name == "tile.transpose":
        return [at[axis] for axis in _inverse(view["order"])]
    if view.name == "tile.slice":
        return [a + b * x for a, b, x in zip(view["starts"], view["steps"], at, strict=True)]
    if view.name == "tile.broadcast":
        return [x if extent > 1 else 0 for x, extent in zip(at, source, strict=True)]
    if [e for e in source if e > 1] == [e for e in shape if e > 1]:
        moving = (x for x, extent in zip(at, shape, strict=True) if extent > 1)
        return [next(moving) if extent > 1 else 0 for extent in source]
    index = sum(map(mul, at, _row_major(shape)))
    return [index // step % extent for step, extent in zip(_row_major(source), source, strict=True)]


def forwards(view: Node, held: Distribution) -> Distribution | None:
    """The distribution in which the view costs nothing, if its source has `held`."""
    if view.name == "tile.transpose":
        return held.transposed(view["order"])
    if view.name == "tile.slice":
        return held.cut(view.result.shape) if set(view["steps"]) == {1} else None
    return held.reshaped(view.result.shape) if view.name == "tile.reshape" else None


def backwards(view: Node, wanted: Distribution) -> Distribution | None:
    if view.name == "tile.transpose":
        return wanted.transposed(_inverse(view["order"]))
    if view.name == "tile.broadcast":
        return wanted.projected(view["x"].shape)
    return wanted.reshaped(view["x"].shape) if view.name == "tile.reshape" else None


def varies(var: Var, axis: int) -> bool:
    """False if the tile is certain to be the same all along `axis`."""
    pending, seen = [var], {var}
    while pending:
        node = (top := pending.pop()).node
        if top.shape[axis] > 1 and node.name != "tile.full":
            if node.name not in ("tile.broadcast", "tile.pointwise"):
                return True
            pending += set(node.operands) - seen
            seen.update(node.operands)
    return False


class Window(NamedTuple):
    """A matrix as a part of the matrix `root`. Its axis i is `axes[i]` there, from `starts` on."""

    root: Var
    axes: Shape
    starts: Shape

    def source_of(self, at: Coordinates) -> Coordinates:
        return [start + at[axis] for start, axis in zip(self.starts, self.axes, strict=True)]


def window_of(var: Var) -> Window | None:
    """None unless the tensor cores' descriptors can follow the views."""
    if len(var.shape) != 2:
        return None
    if not is_view(var):
        return Window(var, (0, 1), (0, 0))
    view = var.node
    if (inner := window_of(view["x"])) is None or view.name == "tile.broadcast":
        return None
    if view.name == "tile.transpose":
        return inner._replace(axes=inner.axes[::-1])
    if view.name == "tile.reshape":
        return inner if view["x"].shape == var.shape else None
    if view["steps"] != (1, 1) or any(start % _ALIGNED_START for start in view["starts"]):
        return None
    return inner._replace(starts=tuple(inner.source_of(list(view["starts"]))))
