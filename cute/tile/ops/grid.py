"""A scheduled grid: its clusters are numbered, and launched in a row or by persistent blocks."""

from __future__ import annotations

from typing import Any

from cute import arch
from cute.core import leaves
from cute.core.facts import Facts
from cute.core.numeric import Int32, operate
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value
from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.graph import Kernel, Node
from cute.tile.lowering.launch import MAX_CLUSTERS

_POSITIVE = Facts(1, MAX_CLUSTERS)


def _clusters(gpu: Any, axis: int) -> Any:
    """The extent of the user's grid, in clusters."""
    parameter = gpu.parameters.get(
        ("grid", axis), "i32", lambda x: value_of(x.clusters[axis], Int32)
    )
    return scalar(parameter, Int32, _POSITIVE)


def _divided(a: Any, b: Any) -> tuple[Any, Any]:
    a, b = leaves.natural(a), leaves.with_facts(b, _POSITIVE)
    return (quotient := a // b), a - quotient * b


def _position(kernel: Kernel, number: Any, wide: Any, high: Any) -> tuple[Any, Any, Any]:
    """That of a cluster in the grid. A swizzle takes a band of x at a time, through every y."""
    if (axes := kernel.get("grid_axes", 3)) == 1:
        return leaves.natural(number), Int32(0), Int32(0)
    z, number = _divided(number, wide * high) if axes == 3 else (Int32(0), number)
    if not kernel.get("swizzle"):
        y, x = _divided(number, wide)
        return x, y, z
    width = operate("min", wide, max(kernel["swizzle"] // kernel.cluster[0], 1))
    bands, number = _divided(number, high * width)
    y, x = _divided(number, operate("min", wide - bands * width, width))
    return bands * width + x, y, z


@define("tile.grid_range", result=("i32", "i32", "i32"), pure=True)
class GridRange(TileOp):
    """The start, stop and step of the numbers of the clusters that this one stands for."""

    def lower(self, node: Node, gpu: Any) -> list[Value]:
        width, (x, y, z) = node.kernel.cluster[0], (_clusters(gpu, axis) for axis in range(3))
        bounds = arch.block_idx()[0] // width, x * y * z, arch.grid_dim()[0] // width
        return [value_of(each, Int32) for each in bounds]


@define("tile.grid_register", {"number": "i32"}, "i32", {"register": str}, pure=True)
class GridRegister(TileOp):
    """What a special register, such as "ctaid.x", would be in the cluster with that `number`."""

    def lower(self, node: Node, gpu: Any) -> Value:
        name, _, letter = node["register"].partition(".")
        axis, kernel, counts = (
            "xyz".index(letter),
            node.kernel,
            [_clusters(gpu, x) for x in range(3)],
        )
        if name.startswith("n"):
            found, inside = counts[axis], Int32(0)
        else:
            found = _position(kernel, gpu.number(node["number"], Int32), *counts[:2])[axis]
            inside = arch.block_in_cluster_idx()[axis]
        return value_of(found * kernel.cluster[axis] + inside if "cta" in name else found, Int32)
