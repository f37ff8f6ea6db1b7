"""What each tile op becomes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cute.core.numeric import Float, Float32, Int32
from cute.dialects.ir.arithmetic import value_of
from cute.tile.cpu import passes, transfers
from cute.tile.cpu.fusion import changes_nothing
from cute.tile.cpu.passes import Reader, Workspace, best_axis
from cute.tile.cpu.products import add_product, converted
from cute.tile.cpu.reductions import reduced
from cute.tile.cpu.values import (
    Array,
    Formula,
    Ramp,
    Splat,
    View,
    dense_strides,
    extents,
    viewed,
)
from cute.tile.distribution import Shape
from cute.tile.planning.graph import Node
from cute.tile.planning.views import VIEWS

if TYPE_CHECKING:
    from cute.tile.cpu.kernel import Block


def settled(space: Workspace, view: View, shape: Shape) -> View:
    """A tile of one element, or of one value, is computed at once."""
    is_uniform = isinstance(view, Formula) and all(isinstance(x, Splat) for x in view.operands)
    if isinstance(view, Splat) or (shape and not is_uniform):
        return view
    return Splat(Reader(space, view, (), None)([], 1)[0])


def _in_memory(space: Workspace, view: View, shape: Shape) -> Array:
    return passes.stored(space, view, shape, best_axis(view, shape))


def _pointwise(block: Block, node: Node) -> View:
    var, operands = node.result, list(map(block.view, node.operands))
    shape = extents(var.shape)
    formula = Formula(node["function"], var.dtype, operands, var in block.fusion.kept)
    view = settled(block.space, formula, shape)
    is_stored = view is formula and var in block.fusion.stored
    return _in_memory(block.space, view, shape) if is_stored else view


def _is_row_major(view: View, shape: Shape) -> bool:
    if not isinstance(view, Ramp) or not all(type(step) is int for step in view.strides):
        return False
    return view.strides == dense_strides(shape, view.strides[-1])


def _view(block: Block, node: Node) -> View:
    x, shape = block.view(node["x"]), extents(node["x"].shape)
    if isinstance(x, Splat) or changes_nothing(node):
        return x  # type: ignore[no-any-return]
    x = getattr(x, "home", None) or x
    if node.name == "tile.reshape" and not _is_row_major(x, shape):
        x = passes.stored(block.space, x, shape, None)
    return viewed(node, x if isinstance(x, Ramp) else _in_memory(block.space, x, shape))


def _reduce(block: Block, node: Node) -> Any:
    x, shape, axis = block.view(node["x"]), node["x"].shape, node["axis"]
    if changes_nothing(node):
        return x
    if node not in block.reduced:
        nodes = [node, *filter(None, [block.fusion.partners.get(node)])]
        names, views = [each["function"] for each in nodes], [block.view(n["x"]) for n in nodes]
        made = reduced(block.space, names, views, extents(shape), len(extents(shape[:axis])))
        block.reduced.update(zip(nodes, made, strict=True))
    return block.reduced[node]


def _gemm(block: Block, node: Node) -> View:
    (a, b, acc), dtype = map(block.view, node.operands), node.result.dtype
    narrowest = Float32 if issubclass(dtype, Float) else Int32
    wide = narrowest if dtype.width < narrowest.width else dtype
    if not (node in block.carrying.in_place and isinstance(acc, Array) and wide is dtype):
        acc = passes.stored(block.space, converted(acc, wide), extents(node.result.shape), None)
    add_product(block.space, acc, a, b, (*node.result.shape, node["a"].shape[1]))
    return converted(acc, dtype)


RULES: dict[str, Callable[[Block, Node], Any]] = {
    "tile.full": lambda block, node: Splat(block.number(node["scalar"], node.result.dtype)),
    "tile.iota": lambda _, node: Ramp(Int32, 0, (1,) * len(extents(node.result.shape))),
    "tile.item": lambda block, node: value_of(block.view(node["x"]).value, node["x"].dtype),
    "tile.alloc_shared": lambda block, x: block.space.array(
        x.result.dtype, extents(x.result.shape)
    ),
    "tile.pointwise": _pointwise,
    **dict.fromkeys((*VIEWS, "tile.pin"), _view),
    "tile.reduce": _reduce,
    "tile.gemm": _gemm,
    "tile.load": transfers.load,
    "tile.store": transfers.store,
    "tile.atomic": transfers.atomic,
}
