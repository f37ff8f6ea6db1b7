"""Reading a function of an MLIR module into a graph, and writing a graph back as MLIR."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from cute.core.notation import parse
from cute.core.tuples import pretty_str
from cute.dialects.ir.builder import Function, Value, attribute_of, current, segment_sizes
from cute.dialects.ir.control import arguments_of
from cute.dialects.ir.definitions import OPS
from cute.dialects.ir.functions import function_body
from cute.dialects.lowering.driver import named_arguments, operations
from cute.tile.ir.graph import Block, Kernel, Node, Var
from cute.tile.ir.register_layout import RegisterLayout

_PREFIX = "tile."
"""On an op of another dialect, the names of the tile dialect's attributes start with this."""
_SEGMENTS, _RESULT_SEGMENTS = "operandSegmentSizes", "resultSegmentSizes"


def read(function: Any) -> Kernel:
    known: dict[Any, Var] = {}

    def declare(values: Iterable[Any], node: Node, block: Block) -> list[Var]:
        return [known.setdefault(each, Var(str(each.type), node, block, each)) for each in values]

    def visit(node: Node, op: Any) -> Node:
        node.op, node.regions = op, len(op.regions)
        node.operands = [known[operand] for operand in op.operands]
        if node.block:
            node.results = declare(op.results, node, node.block)
        if node.is_tile_op:
            _read_tile_op(node, op)
        else:
            node.attributes = attributes = op.attributes
            own = (name for name in attributes if name.startswith(_PREFIX))
            node.named = {
                x.removeprefix(_PREFIX): getattr(attributes[x], "value", True) for x in own
            }
        for source in (block for region in op.regions for block in region):
            node.blocks.append(block := Block(node))
            block.arguments = declare(source.arguments, node, block)
            block.nodes = [visit(Node(x.name, x.location, block), x) for x in operations(source)]
        return node

    visit(kernel := Kernel(function.name, function.location, None), function)
    kernel.reindex()
    return kernel


def _read_tile_op(node: Node, op: Any) -> None:
    groups = named_arguments(op, node.operands)
    for name in OPS[node.name].operands:
        group = groups[name]
        node.operand_names += [name] * (len(group) if isinstance(group, list) else bool(group))
    for name in (each for each in op.attributes if each not in (_SEGMENTS, _RESULT_SEGMENTS)):
        value, kind = op.attributes[name].value, node.definition.attribute_types.get(name)
        if kind is RegisterLayout:
            value = RegisterLayout.parse(parse(value), (node.get("x") or node.result).shape)
        node.named[name] = parse(value) if kind is tuple else value


def foreign_attributes(node: Node) -> dict[str, Any]:
    """Its attributes, without those of the tile dialect."""
    attributes = node.attributes
    return {name: attributes[name] for name in attributes if not name.startswith(_PREFIX)}


def _all_attributes(node: Node) -> dict[str, Any]:
    found = foreign_attributes(node)
    for name, value in node.named.items():
        text = pretty_str(value) if type(value) is tuple else value
        text = text if isinstance(text, int) else str(text)
        found[name if node.is_tile_op else _PREFIX + name] = attribute_of(text)
    if node.is_tile_op and (definition := OPS[node.name]).has_segments:
        groups: list[Any] = [[x for x in node.operand_names if x == y] for y in definition.operands]
        found[_SEGMENTS] = segment_sizes(groups)
        if "any?" in definition.results:
            found[_RESULT_SEGMENTS] = segment_sizes(
                definition.groups(node.results, definition.results)
            )
    return found


def emit_op(
    node: Node,
    operands: list[Value],
    attributes: dict[str, Any],
    type_of: Callable[[Var], str],
    emit_block: Callable[[Block, list[Value]], None],
) -> list[Value]:
    """Emit an op like `node`, and return its results. `emit_block` fills each of its blocks."""
    builder, types = current(), list(map(type_of, node.results))
    made = builder.operation(node.name, types, operands, attributes, regions=node.regions)
    for block, region in zip(node.blocks, made.regions if node.blocks else (), strict=False):
        inner = list(map(type_of, block.arguments))
        added = region.blocks.append(
            *map(builder.type, inner), arg_locs=[node.location] * len(inner)
        )
        with builder.entering(builder.inner_scope(added)) as scope:
            emit_block(block, arguments_of(scope, inner))
    return builder.results_of(made, types)


def write(kernel: Kernel) -> None:
    """Emit the kernel as it stands, with all the decisions that passes have made."""
    values: dict[Var, Value] = {}

    def emit_block(block: Block, arguments: list[Value]) -> None:
        values.update(zip(block.arguments, arguments, strict=True))
        for node in block.nodes:
            node.set_location()
            operands = [values[each] for each in node.operands]
            results = emit_op(node, operands, _all_attributes(node), lambda x: x.type, emit_block)
            values.update(zip(node.results, results, strict=True))

    kernel.set_location()
    made = current().operation(kernel.name, attributes=_all_attributes(kernel), regions=1)
    types = [each.type for each in kernel.body.arguments]
    with function_body(made, Function(is_kernel=True), types) as arguments:
        emit_block(kernel.body, arguments)
