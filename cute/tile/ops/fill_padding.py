"""Making a tile's padding harmless to a reduction or a GEMM."""

from __future__ import annotations

from math import inf
from typing import Any

from cute.core.numeric import DType, Integer, select
from cute.dialects.ir.vectors import TensorSSA, from_scalars, full
from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.graph import Node
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.lowering.positions import by_position


def _identity(function: str, dtype: DType) -> float:
    if issubclass(dtype, Integer):
        return {"max": dtype.limits.low, "min": dtype.limits.high}.get(function, 0)
    return {"add": -0.0, "gemm": 0, "max": -inf, "min": inf}[function]


@define(
    "tile.fill_padding",
    {"x": "tile"},
    "tile",
    {"axis": int, "extent": int, "function": str},
    pure=True,
)
class FillPadding(TileOp):
    """`x`, with the identity of `function` from position `extent` on along `axis`.

    Only pad-extents makes it. The function is that of a `tile.reduce`, or "gemm" for zeros.
    """

    overlaps_mma = True

    def forward(self, node: Node, layout: RegisterLayout) -> RegisterLayout:
        return layout

    backward = forward

    def lower(self, node: Node, gpu: Any) -> TensorSSA:
        layout, dtype = node.result.layout, node.result.dtype
        is_true = by_position(layout, node["axis"], gpu.thread, lambda x: x < node["extent"])
        identities = full(layout.size, _identity(node["function"], dtype), dtype).scalars()
        values = gpu.read(node["x"], layout).scalars()
        return from_scalars(list(map(select, is_true, values, identities)), layout.size)
