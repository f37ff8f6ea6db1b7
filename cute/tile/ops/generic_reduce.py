"""Reductions by a user's function, which need not be commutative."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from cute import arch
from cute.tile.analysis import axis_layouts
from cute.tile.backends.cpu.values import Array, spread, squeezed
from cute.tile.ir.definition import define
from cute.tile.ir.editing import arguments_of, erase, redefine, replace_uses
from cute.tile.ir.graph import Node
from cute.tile.ir.padding import Axis, AxisGroup, Padding, elementwise, tiles_of
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.ops import map as functions
from cute.tile.ops.map import OPERANDS, RESULTS, Element, WithFunction, with_same_function
from cute.tile.ops.scan import chosen, scanned_on_cpu


@define(
    "tile.generic_reduce",
    OPERANDS,
    RESULTS,
    {"axis": int},
    decisions={"layout": RegisterLayout},
    regions=1,
    pure=True,
)
class GenericReduce(WithFunction):
    """Combine the elements along `axis`, in order, by the region.

    Once it has a `layout`, it gives one total for each run of elements that one warp holds, and a
    second reduction combines those.
    """

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        along = [Axis(x, node["axis"]) for x in node.operands]
        return *elementwise(tiles_of(node), but=node["axis"]), along

    def apply_padding(self, node: Node, padding: Padding) -> None:
        """The function has no known identity, so the result is the last true element of a scan."""
        super().apply_padding(node, padding)
        x, axis = node["x"], node["axis"]
        if not padding.is_padded(x, axis):
            padding.hide_from(node, but=self.paddable_axes(node))
            return
        redefine(node, "tile.scan", **arguments_of(node), reverse=False)
        for result in node.results:
            padding.extend_result(result, x.shape, {axis: range(padding.true_shape(x)[axis])[-1:]})

    def forward(self, node: Node, layout: RegisterLayout) -> RegisterLayout:
        return layout.projected(node.result.shape)

    def backward(self, node: Node, layout: RegisterLayout) -> None:
        return None

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        axis, made = node["axis"], node.operands
        layout = axis_layouts.for_ordered_combining(layouts.current(node["x"]), axis)
        while layout.shape[axis] > 1:
            totals = axis_layouts.of_totals(layout, axis)
            made = with_same_function(node, node.name, made, totals, axis=axis, layout=layout)
            layout = axis_layouts.within_each_warp(totals, axis)
        for old, new in zip(node.results, made, strict=True):
            replace_uses(old, new)
        erase(node)

    def lower(self, node: Node, gpu: Any) -> Any:
        layout, axis, combine = node["layout"], node["axis"], partial(functions.call, node, gpu)
        elements, levels = (
            functions.elements_of(node, gpu, layout),
            axis_layouts.levels(layout, axis),
        )

        def with_lane(own: Element, distance: int) -> Element:
            other = tuple(arch.shuffle_sync_bfly(x, distance) for x in own)
            is_first = gpu.thread & distance == 0
            return combine(chosen(is_first, own, other), chosen(is_first, other, own))

        def total(values: list[int]) -> Element:
            parts = [elements[value] for value in values]
            for extent, step in levels:
                if step:
                    distances = [step << bit for bit in range(extent.bit_length() - 1)]
                    parts = [reduce(with_lane, distances, each) for each in parts]
                else:
                    starts = range(0, len(parts), extent)
                    parts = [reduce(combine, parts[first : first + extent]) for first in starts]
            return parts[0]

        return functions.as_results(list(map(total, axis_layouts.segments(layout, axis))))

    def lower_on_cpu(self, node: Node, cpu: Any) -> list[Array]:
        """The last elements of a scan."""
        shape, axis = node["x"].shape, node["axis"]

        def last(array: Array) -> Array:
            strides = spread(array.strides, shape)
            start = array.start + (shape[axis] - 1) * strides[axis]
            return replace(array, start=start, strides=squeezed(strides, node.result.shape))

        return list(map(last, scanned_on_cpu(node, cpu, reverse=False)))
