"""A bitcast between element types of different widths."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cute.dialects.ir.vectors import TensorSSA, regrouped
from cute.tile.analysis.axis_layouts import with_extent
from cute.tile.backends.cpu import sweeps
from cute.tile.backends.cpu.values import Array, extents, spread, squeezed
from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.graph import Node
from cute.tile.ir.register_layout import Digit, RegisterLayout, count, digits
from cute.tile.ir.types import registers


def _resized(layout: RegisterLayout, axis: int, extent: int) -> RegisterLayout | None:
    """The layout in which each thread holds the same bytes, as `extent` elements along `axis`."""
    old, shape = layout.shape[axis], with_extent(layout.shape, axis, extent)

    def change(digit: Digit) -> Digit | None:
        if digit.axis != axis:
            return digit
        stride, rest = divmod(digit.stride * extent, old)
        return None if rest else digit._replace(stride=stride)

    made = layout.changed(shape, change)
    if extent > old:
        return replace(made, values=digits(extent // old, axis, 1) + made.values)
    return made if count(made.values) * old == layout.size * extent else None


@define("tile.regroup", {"x": "tile"}, "tile", {"axis": int}, pure=True)
class Regroup(TileOp):
    """The bytes of `x` along `axis`, low ones first, as wider or narrower elements."""

    overlaps_mma = True

    def forward(self, node: Node, layout: RegisterLayout) -> RegisterLayout | None:
        return _resized(layout, node["axis"], node.result.shape[node["axis"]])

    def backward(self, node: Node, layout: RegisterLayout) -> RegisterLayout | None:
        return _resized(layout, node["axis"], node["x"].shape[node["axis"]])

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        if not self.backward(node, node.result.layout):  # It would split an element among threads.
            layout = self.forward(node, layouts.current(node["x"]))
            assert layout
            node.result.set_kind(registers(node.result.dtype, layout))

    def operand_layout(self, node: Node, name: str) -> RegisterLayout | None:
        return self.backward(node, node.result.layout)

    def lower(self, node: Node, gpu: Any) -> TensorSSA:
        wanted, source = node.result.layout, self.backward(node, node.result.layout)
        assert source
        layout = self.forward(node, source)
        assert layout
        if layout.size < source.size:  # The parts of each result must be consecutive values.
            source = self.backward(node, layout)
        values = regrouped(gpu.read(node["x"], source), node.result.dtype)
        order = [layout.owner(wanted.of_value(value), 0)[1] for value in range(wanted.size)]
        return values.gathered(order, wanted.size)

    def lower_on_cpu(self, node: Node, cpu: Any) -> Array:
        x, axis = node["x"], node["axis"]
        narrow, wide = sorted((x, node.result), key=lambda each: each.dtype.width)
        dense = len(extents(narrow.shape[:axis]))
        array = cpu.space.array(narrow.dtype, extents(narrow.shape), dense)
        strides = spread(array.strides, narrow.shape)
        strides[axis] = wide.dtype.width // 8
        arrays = {
            narrow: array,
            wide: replace(array, dtype=wide.dtype, strides=squeezed(strides, wide.shape)),
        }
        if extents(x.shape):
            sweeps.assign(cpu.space, arrays[x], cpu.view(x), extents(x.shape))
        else:
            sweeps.write(array.start, cpu.view(x).value)
        made: Array = arrays[node.result]
        return made
