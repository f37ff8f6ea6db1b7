"""Views: ops that only say which element of another tile each element is. They emit nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from operator import mul
from typing import Any

from cute.tile.backends.cpu import sweeps
from cute.tile.backends.cpu.fusion import changes_nothing
from cute.tile.backends.cpu.values import Ramp, Splat, dense_strides, extents, spread, squeezed
from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.graph import Node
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
        strided = self.as_strided(cpu, getattr(x, "home", None) or x, extents(source))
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

    def view(self, node: Node) -> _Strided:
        shape = node["x"].shape
        return _Strided((0,) * len(shape), (*(int(e > 1) for e in shape),), (*range(len(shape)),))

    def backward(self, node: Node, layout: RegisterLayout) -> RegisterLayout:
        return layout.projected(node["x"].shape)


@define("tile.reshape", {"x": "tile"}, "tile", pure=True)
class Reshape(View):
    """The same elements under another shape."""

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

    def view(self, node: Node) -> _Strided:
        rank = len(node["order"])
        return _Strided((0,) * rank, (1,) * rank, _inverse(node["order"]))

    def forward(self, node: Node, layout: RegisterLayout) -> RegisterLayout:
        return layout.transposed(node["order"])

    def backward(self, node: Node, layout: RegisterLayout) -> RegisterLayout:
        return layout.transposed(_inverse(node["order"]))

    def on_strides(self, node: Node, x: Ramp, strides: list[Any]) -> tuple[Any, list[Any]]:
        return x.start, [strides[axis] for axis in node["order"]]


@define("tile.slice", {"x": "tile"}, "tile", {"starts": tuple, "steps": tuple}, pure=True)
class Slice(View):
    """Evenly spaced elements along each axis."""

    def view(self, node: Node) -> _Strided:
        return _Strided(node["starts"], node["steps"], (*range(len(node["steps"])),))

    def forward(self, node: Node, layout: RegisterLayout) -> RegisterLayout | None:
        return layout.cut(node.result.shape) if set(node["steps"]) <= {1, -1} else None

    def backward(self, node: Node, layout: RegisterLayout) -> RegisterLayout | None:
        """In one layout, a flip only exchanges values between the threads that share the axis."""
        return layout if node["x"].shape == node.result.shape else None

    def on_strides(self, node: Node, x: Ramp, strides: list[Any]) -> tuple[Any, list[Any]]:
        return x(squeezed(node["starts"], node["x"].shape)), list(map(mul, strides, node["steps"]))
