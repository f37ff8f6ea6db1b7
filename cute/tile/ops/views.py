"""Views: ops that only say which element of another tile each element is. They emit nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod
from operator import mul
from typing import Any

from cute.dialects.ir.types import SharedTileType
from cute.tile.backends.cpu import sweeps
from cute.tile.backends.cpu.fusion import changes_nothing
from cute.tile.backends.cpu.values import Ramp, Splat, dense_strides, extents, spread, squeezed
from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.editing import InsertionPoint, update
from cute.tile.ir.graph import Node
from cute.tile.ir.padding import Axis, AxisGroup, Padding, elementwise, tiles_of
from cute.tile.ir.register_layout import Coordinates, RegisterLayout, Shape


@dataclass(frozen=True)
class _Strided:
    """Coordinate i of the source is ``starts[i] + steps[i] * at[axes[i]]``."""

    starts: Shape
    steps: Shape
    axes: Shape

    def __call__(self, at: Coordinates) -> Coordinates:
        parts = zip(self.starts, self.steps, self.axes, strict=True)
        return [start + step * at[axis] if step else start for start, step, axis in parts]


@dataclass(frozen=True)
class _Reshaped:
    source: Shape
    shape: Shape

    def __call__(self, at: Coordinates) -> Coordinates:
        if extents(self.source) == extents(self.shape):
            moving = iter(squeezed(at, self.shape))
            return [next(moving) if extent > 1 else 0 for extent in self.source]
        index = sum(map(mul, at, dense_strides(self.shape, 1)))
        steps = dense_strides(self.source, 1)
        return [index // step % extent for step, extent in zip(steps, self.source, strict=True)]


class View(TileOp):
    overlaps_mma = True

    def is_cheap(self, node: Node) -> bool:
        return True

    def lower_on_cpu(self, node: Node, cpu: Any) -> Any:
        x, source = cpu.view(node["x"]), node["x"].shape
        if isinstance(x, Splat) or changes_nothing(node):
            return x
        strided = self.as_strided(cpu, getattr(x, "storage", None) or x, extents(source))
        start, strides = self.on_strides(node, strided, spread(strided.strides, source))
        return replace(strided, start=start, strides=squeezed(strides, node.result.shape))

    def as_strided(self, cpu: Any, x: Any, shape: Shape) -> Ramp:
        return x if isinstance(x, Ramp) else sweeps.in_memory(cpu.space, x, shape)

    def on_strides(self, node: Node, x: Ramp, strides: list[Any]) -> tuple[Any, list[Any]]:
        """The view's start and strides, from those of `x`."""
        return x.start, strides


@define("tile.broadcast", {"x": "tile"}, "tile", pure=True)
class Broadcast(View):
    """Repeat the axes of extent 1."""

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        x, result = tiles_of(node)
        groups = zip(elementwise([result, x]), x.shape, result.shape, strict=True)
        return [group if before == after else group[:1] for group, before, after in groups]

    def apply_padding(self, node: Node, padding: Padding) -> None:
        x, true_shape = node["x"], padding.true_shape
        pairs = enumerate(zip(true_shape(x), true_shape(node.result), strict=True))
        repeated = [axis for axis, (before, after) in pairs if before != after]
        update(node, x=padding.cropped(InsertionPoint.before(node), x, repeated))

    def view(self, node: Node) -> _Strided:
        shape = node["x"].shape
        return _Strided((0,) * len(shape), (*(int(e > 1) for e in shape),), (*range(len(shape)),))

    def backward(self, node: Node, layout: RegisterLayout) -> RegisterLayout:
        return layout.projected(node["x"].shape)


def _matching_runs(a: Shape, b: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes, other than those of extent 1, that hold the same elements."""
    left, right = ([axis for axis, extent in enumerate(x) if extent > 1] for x in (a, b))
    while left:
        ours, theirs = [left.pop(0)], [right.pop(0)]
        while difference := prod(a[at] for at in ours) - prod(b[at] for at in theirs):
            run, rest = (ours, left) if difference < 0 else (theirs, right)
            run.append(rest.pop(0))
        yield ours, theirs


@define("tile.reshape", {"x": "tile"}, "tile", pure=True)
class Reshape(View):
    """The same elements under another shape."""

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        x, result = tiles_of(node)
        runs = _matching_runs(x.shape, result.shape)
        return [[Axis(x, a[0]), Axis(result, b[0])] for a, b in runs if len(a) == len(b) == 1]

    def apply_padding(self, node: Node, padding: Padding) -> None:
        """Padding stays where it comes last in a run of axes, and is as long on both sides."""
        tiles, kept = tiles_of(node), list[AxisGroup]()
        for runs in _matching_runs(*map(padding.true_shape, tiles)):
            sides = list(zip(tiles, runs, strict=True))
            sizes = {prod(var.shape[at] for at in run) for var, run in sides}
            if len(sizes) == 1 and not any(
                padding.is_padded(var, at) for var, run in sides for at in run[1:]
            ):
                kept.append([Axis(var, run[0]) for var, run in sides])
        padding.hide_from(node, but=kept)

    def view(self, node: Node) -> _Reshaped:
        return _Reshaped(node["x"].shape, node.result.shape)

    def forward(self, node: Node, layout: RegisterLayout) -> RegisterLayout | None:
        return layout.reshaped(node.result.shape)

    def backward(self, node: Node, layout: RegisterLayout) -> RegisterLayout | None:
        return layout.reshaped(node["x"].shape)

    def as_strided(self, cpu: Any, x: Any, shape: Shape) -> Ramp:
        is_static = isinstance(x, Ramp) and all(type(step) is int for step in x.strides)
        is_row_major = is_static and x.strides == dense_strides(shape, x.strides[-1])
        return x if is_row_major else sweeps.stored(cpu.space, x, shape, None)

    def on_strides(self, node: Node, x: Ramp, strides: list[Any]) -> tuple[Any, list[Any]]:
        return x.start, list(dense_strides(node.result.shape, x.strides[-1]))


def _inverse(order: Shape) -> Shape:
    return tuple(order.index(axis) for axis in range(len(order)))


@define("tile.transpose", {"x": "tile"}, "tile", {"order": tuple}, pure=True)
class Transpose(View):
    """The axes in another order."""

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        return [[Axis(node.result, at), Axis(node["x"], x)] for at, x in enumerate(node["order"])]

    def view(self, node: Node) -> _Strided:
        rank = len(node["order"])
        return _Strided((0,) * rank, (1,) * rank, _inverse(node["order"]))

    def forward(self, node: Node, layout: RegisterLayout) -> RegisterLayout:
        return layout.transposed(node["order"])

    def backward(self, node: Node, layout: RegisterLayout) -> RegisterLayout:
        return layout.transposed(_inverse(node["order"]))

    def on_strides(self, node: Node, x: Ramp, strides: list[Any]) -> tuple[Any, list[Any]]:
        return x.start, [strides[axis] for axis in node["order"]]


def _is_part(node: Node, shape: Shape) -> bool:
    """Whether it takes one of the contiguous blocks of `shape` that its operand divides into."""
    if node.name != "tile.slice" or node.result.shape != shape or set(node["steps"]) != {1}:
        return False
    axes = zip(node["starts"], node["x"].shape, shape, strict=True)
    return all(start % part == whole % part == 0 for start, whole, part in axes)


@define("tile.slice", {"x": "tile"}, "tile", {"starts": tuple, "steps": tuple}, pure=True)
class Slice(View):
    """Evenly spaced elements along each axis."""

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        """Those that it takes whole. A user's shared tile is memory, which is never padded."""
        x, result = tiles_of(node)
        is_value = not isinstance(x.kind, SharedTileType)
        groups = zip(elementwise([x, result]), x.shape, result.shape, node["steps"], strict=True)
        return [group for group, a, b, step in groups if is_value and (a, step) == (b, 1)]

    def apply_padding(self, node: Node, padding: Padding) -> None:
        """It is padded with the elements that follow it, if `x` has enough of them."""
        x, result = tiles_of(node)
        ends = zip(node["starts"], node["steps"], result.shape, x.shape, strict=True)
        fits = (0 <= start + step * (count - 1) < extent for start, step, count, extent in ends)
        inside = [[Axis(result, axis)] for axis, is_inside in enumerate(fits) if is_inside]
        padding.hide_from(
            node, but=[*elementwise([x]), *([] if isinstance(x.kind, SharedTileType) else inside)]
        )

    def view(self, node: Node) -> _Strided:
        return _Strided(node["starts"], node["steps"], (*range(len(node["steps"])),))

    def forward(self, node: Node, layout: RegisterLayout) -> RegisterLayout | None:
        return layout.cut(node.result.shape) if set(node["steps"]) <= {1, -1} else None

    def backward(self, node: Node, layout: RegisterLayout) -> RegisterLayout | None:
        """In one layout, a flip only exchanges values between the threads that share the axis.

        A tile that is only split into equal parts is held as those parts, side by side.
        """
        x, shape = node["x"], node.result.shape
        if x.shape == shape:
            return layout
        parts = {each["starts"] for each in x.users if _is_part(each, shape)}
        if len(parts) != len(x.users) or len(parts) * prod(shape) != prod(x.shape):
            return None
        for axis, extent in enumerate(x.shape):
            layout = layout.repeated(axis, extent // shape[axis])
        return layout

    def on_strides(self, node: Node, x: Ramp, strides: list[Any]) -> tuple[Any, list[Any]]:
        return x(squeezed(node["starts"], node["x"].shape)), list(map(mul, strides, node["steps"]))
