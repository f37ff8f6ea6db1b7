"""The rules for tile ops that stay within the block."""

from __future__ import annotations

from typing import Any

from cute.core.layout import Layout
from cute.core.tensor import Tensor
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.control import only_if
from cute.dialects.ir.printing import print_elements, printf
from cute.dialects.ir.reductions import ReductionOp
from cute.dialects.ir.types import VectorType
from cute.dialects.ir.vectors import TensorSSA
from cute.tile.emitting.basics import Fragment
from cute.tile.emitting.emitter import Emitter, emits
from cute.tile.emitting.room import Access
from cute.tile.emitting.shared import Shared
from cute.tile.planning.arrangement import Arrangement
from cute.tile.planning.graph import Node
from cute.tile.planning.inference import pinned


@emits("tile.pointwise")
def _pointwise(emitter: Emitter, node: Node) -> Fragment | None:
    if node.result in emitter.plan.formulas:
        return None
    held = emitter.plan.held(node.result)
    return Fragment(emitter.compute(node, held), held)


@emits("tile.reduce")
def _reduce(emitter: Emitter, node: Node) -> Fragment:
    op, x = ReductionOp(node["function"]), node["x"]
    return emitter.threads.reduce(emitter.fragment(x), op, node["axis"], x)


@emits("tile.item")
def _item(emitter: Emitter, node: Node) -> Any:
    return value_of(emitter.fragment(node["x"]).values[0], node["x"].dtype)


@emits("tile.pin")
def _pin(emitter: Emitter, node: Node) -> Fragment:
    return emitter.fragment(node["x"], pinned(node))


@emits("tile.to_threads")
def _to_threads(emitter: Emitter, node: Node) -> Any:
    return emitter.fetch(node["x"], pinned(node)).value


@emits("tile.from_threads")
def _from_threads(emitter: Emitter, node: Node) -> Fragment:
    held = pinned(node)
    kind = VectorType(node.result.dtype, held.size)
    return Fragment(TensorSSA(emitter.views[node["values"]], kind), held)


@emits("tile.alloc_shared")
def _shared(emitter: Emitter, node: Node) -> Shared:
    return emitter.allocate_until_unused(node.result)


@emits("tile.stage")
def _stage(emitter: Emitter, node: Node) -> Shared:
    fragment, place = emitter.fragment(node["x"]), emitter.allocate_until_unused(node.result)
    emitter.threads.write(place, fragment)
    return place


@emits("tile.print")
def _print(emitter: Emitter, node: Node) -> None:
    x, threads = node["x"], emitter.threads
    plain = Arrangement.plain(x.shape, x.dtype.memory_bits // 8)
    heading = f"{node['label']}: " if node["label"] else ""
    with threads.spilled(emitter.fragment(x), plain, f"{x}, to print it") as place:
        threads.room.touch(Access(place.span, "read"))
        with only_if(threads.index == 0):
            start = place.pointer(0, plain.item)
            if not x.shape:
                return printf("{}{}", heading, start.read())
            printf("{}{}", heading, x.kind)
            shape = x.shape if len(x.shape) > 1 else (1, *x.shape)
            turned = Layout(shape[::-1])
            print_elements(Tensor(start, Layout(shape, turned.stride[::-1])))
