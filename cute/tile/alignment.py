"""Specializing a traced module for the alignment of one call's arguments.

What is known about the host function's arguments is propagated through its arithmetic and into each
kernel. A tile load or store that can then be wider gets operands whose types say so. The user's
Python does not run again, so both variants come from the same trace.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import gcd, lcm
from typing import Any

from cute.core import tuples
from cute.core.layout import unchecked_layout
from cute.core.leaves import SymInt
from cute.core.tensor import PointerType
from cute.dialects.ir.builder import Function, Scope, current
from cute.dialects.ir.context import print_module
from cute.dialects.ir.stage import compile_stage
from cute.dialects.ir.types import CoordType, LayoutType, TensorType, pattern_of, run_time_leaves
from cute.dialects.lowering.driver import find_ops, lowering, segments
from cute.isa.target import Target
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.compiler import tile_kernels
from cute.tile.ir import text as ir_text
from cute.tile.ir.editing import InsertionPoint, erase, update
from cute.tile.ir.graph import Kernel, Node, Var

Divisors = tuple[int, ...]
"""Powers of two that divide the parts of a value: an integer, the address of a pointer, the
run-time leaves of a layout or a coordinate, or a tensor's address and then its layout's leaves."""

_LARGEST = 1 << 10
_INTEGERS = ("i32", "i64")
_CASTS = ("arith.extsi", "arith.extui", "arith.trunci", "cute.cast_ptr")
_SUMS_AND_CHOICES = tuple(f"arith.{x}" for x in ("addi", "subi", "minsi", "maxsi", "select"))


def _open_leaves(kind: LayoutType | CoordType) -> list[SymInt]:
    return run_time_leaves(pattern_of(kind))


def _from_type(kind: Any) -> Divisors:
    if isinstance(kind, TensorType):
        return _from_type(kind.iterator) + _from_type(kind.layout)
    if isinstance(kind, LayoutType | CoordType):
        return tuple(gcd(leaf.divisibility, _LARGEST) for leaf in _open_leaves(kind))
    return (kind.alignment if isinstance(kind, PointerType) else 1,)


class _Divisibility:
    """The divisors of each value of a function, given those of its arguments."""

    def __init__(self, function: Kernel, arguments: Sequence[Divisors]) -> None:
        self._found = dict(zip(function.body.arguments, arguments, strict=True))
        for node in function.ops():
            if node.name == "scf.for":
                start, _, step = map(self.of, node.operands[:3])
                self._found[node.blocks[0].arguments[0]] = min(start, step)
            elif len(node.results) == 1 and not node.is_tile_op:
                self._found[node.result] = self._of_result(node)

    def of(self, var: Var) -> Divisors:
        stated, found = _from_type(var.kind), self._found.get(var)
        return tuple(map(max, stated, found)) if found else stated

    def _of_result(self, node: Node) -> Divisors:
        """An empty tuple if nothing is known. Powers of two still divide a result that wraps."""
        name, given = node.name, map(self.of, node.operands)
        if name == "arith.constant" and node.result.type in _INTEGERS:
            return (gcd(node.attribute("value"), _LARGEST),)
        if name in _CASTS:
            return next(given)
        if name in _SUMS_AND_CHOICES and node.result.type in _INTEGERS:
            return min(list(given)[-2:])
        if name == "arith.muli":
            return (min(next(given)[0] * next(given)[0], _LARGEST),)
        if name == "cute.offset" and _is_plain_pointer(kind := node.result.kind):
            return (min(next(given)[0], next(given)[0] * kind.element_bytes),)
        if name == "cute.leaf":
            return (next(given)[node.attribute("index")],)
        if name in ("cute.iterator_of", "cute.layout_of"):
            whole, count = next(given), len(_from_type(node.operands[0].kind.iterator))
            return whole[:count] if name == "cute.iterator_of" else whole[count:]
        if name == "cute.make_tensor":
            return next(given) + next(given)
        if name in ("cute.make_layout", "cute.make_coord"):
            narrow, wide = (iter([x for x in node.operands if x.type == y]) for y in _INTEGERS)
            widths = (leaf.width for leaf in _open_leaves(node.result.kind))
            return tuple(self.of(next(wide if each > 32 else narrow))[0] for each in widths)
        return ()


def _is_plain_pointer(kind: Any) -> bool:
    return isinstance(kind, PointerType) and not (kind.swizzle or kind.is_packed)


def _refined(tree: Any, divisors: Iterator[int], unit: int) -> Any:
    """`tree`, in which each open leaf is also a multiple of the next divisor, up to `unit`."""

    def refine(leaf: Any) -> Any:
        if not isinstance(leaf, SymInt):
            return leaf
        return SymInt(leaf.width, lcm(leaf.divisibility, gcd(next(divisors), unit)))

    return tuples.transform_leaf(refine, tree)


def _width(node: Node) -> tuple[int, int]:
    region = MemoryRegion(node)
    return region.vector_size, region.row_alignment


def _widen(node: Node, known: _Divisibility) -> bool:
    """Put what is known into the types of an access's operands, if that makes it wider."""
    region, memory, start = MemoryRegion(node), node["memory"], node["at"]
    is_packed_here = (memory.node.name, start.node.name) == ("cute.make_tensor", "cute.make_coord")
    if not (is_packed_here and region.is_global and region.pairs and region.mode is not None):
        return False
    (pointer, layout), vector_bytes = memory.node.operands, current().target.vector_bytes
    if layout.node.name != "cute.make_layout":
        return False
    at, before, unit = InsertionPoint.before(node), _width(node), vector_bytes // region.item

    def retyped(var: Var, kind: Any, *operands: Var) -> Var:
        made = at.foreign(var.node.name, [kind], *(operands or var.node.operands))
        made.attributes = var.node.attributes
        return made.result

    alignment = max(pointer.kind.alignment, min(known.of(pointer)[0], vector_bytes))
    pointer = at.foreign(
        "cute.cast_ptr", [replace(pointer.kind, alignment=alignment)], pointer
    ).result
    pattern = pattern_of(layout.kind)
    trees = _refined((pattern.shape, pattern.stride), iter(known.of(layout)), unit)
    layout = retyped(layout, LayoutType(str(unchecked_layout(*trees))))
    tensor = retyped(memory, TensorType(pointer.kind, layout.kind), pointer, layout)
    starts = _refined(region.starts, iter(known.of(start)), unit)
    coordinate = retyped(start, CoordType(tuples.pretty_str(starts)))
    update(node, memory=tensor, at=coordinate)
    if _width(node) > before:
        return True
    update(node, memory=memory, at=start)
    erase(*(each.node for each in (pointer, layout, tensor, coordinate)))
    return False


@compile_stage
def specialize(text: str, target: Target, arguments: Sequence[Divisors]) -> str | None:
    """The traced module `text`, for host arguments that have these divisors.

    None if no access gains from them.
    """
    with lowering(text, target) as (module, builder):
        host = ir_text.read(find_ops(module.operation, "func.func")[0])
        on_host, is_changed = _Divisibility(host, arguments), False
        launches = {node.op: node for node in host.ops("gpu.launch_func")}
        for function, launch in tile_kernels(module):
            passed = segments(launch, launches[launch].operands)[-2]
            kernel = ir_text.read(function)
            known = _Divisibility(kernel, list(map(on_host.of, passed)))
            if sum(
                _widen(node, known) for node in kernel.ops("tile.load", "tile.store", "tile.atomic")
            ):
                with builder.entering(Scope(Function(is_kernel=False), function)):
                    ir_text.write(kernel)
                function.erase()
                is_changed = True
        return print_module(module) if is_changed else None
