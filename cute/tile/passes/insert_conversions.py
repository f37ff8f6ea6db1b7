"""The insert-conversions pass.

It runs after scheduling, so that the ops which it adds do not split pipelines or move waits.
"""

from __future__ import annotations

from cute.dialects.ir.builder import current
from cute.tile.analysis import views
from cute.tile.analysis.conversions import scratch_layout, within_warps
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint, update
from cute.tile.ir.graph import Kernel, Node, Var
from cute.tile.ir.register_layout import RegisterLayout, identity
from cute.tile.ir.types import RegistersType, registers


def insert_conversions(kernel: Kernel, backend: TileBackend) -> None:
    """Convert each operand to the layout that its op needs, by the cheapest method."""
    for node in [each for each in kernel.ops() if each.is_tile_op]:
        if node.results and views.has_no_storage(node.result):
            continue
        node.set_location()
        if node.name == "tile.convert_layout":
            if _is_in_registers(node["x"]):
                _plan(node, node.get("method") or _method(node["x"], node.result.layout))
            continue
        for at, (name, var) in enumerate(zip(node.operand_names, node.operands, strict=True)):
            wanted = _is_in_registers(var) and node.definition.operand_layout(node, name)
            if wanted and (method := _method(var, wanted)):
                kind = registers(var.dtype, wanted)
                _plan(made := _before(node).add("tile.convert_layout", kind, x=var), method)
                node.operands[at] = made.result


def _is_in_registers(var: Var) -> bool:
    return var.is_tile and isinstance(views.root_of(var).kind, RegistersType)


def _before(node: Node) -> InsertionPoint:
    """Before the buffer that it fills is made, so that the two can share their bytes."""
    assert node.block
    nodes, target = node.block.nodes, node.get("dst")
    is_adjacent = target and nodes[nodes.index(node) - 1] is target.node
    return InsertionPoint.before(target.node if is_adjacent else node, node)


def _method(var: Var, wanted: RegisterLayout) -> str | None:
    """None if the tile has that layout, or if it is a view that only picks registers."""
    source, at = views.root_of(var).layout, views.map_to_root(var)
    if at is identity and source == wanted:
        return None
    plan = within_warps(source, wanted, at, current().target.warp_size)
    if plan is None:
        return "shared"
    if plan.is_permutation and at is not identity:
        return None
    return "shuffles" if plan.shuffles(var.dtype, source) else "registers"


def _plan(conversion: Node, method: str | None) -> None:
    x = conversion["x"]
    if method == "shared":
        root, at = views.root_of(x), InsertionPoint.before(conversion)
        layouts = root.layout, conversion.result.layout, views.map_to_root(x)
        shared = scratch_layout(x.dtype.memory_bits // 8, *layouts, current().target)
        scratch = at.to_buffer(root, shared, root.layout, use="conversion")
        # Within one op of the user's, bytes that it has just read would need one more barrier.
        if root.node.name in ("tile.load", "tile.reduce") and root.node.location == at.location:
            InsertionPoint.before(root.node).put(scratch.node)
        x = views.same_view_of(x, scratch, at)
    update(conversion, x=x, method=method)
