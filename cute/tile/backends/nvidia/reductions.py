"""Atomic additions whose results are unused, as vector reductions."""

from __future__ import annotations

from typing import Any

from cute import arch
from cute.core.numeric import BFloat16, DType, Float16, Float32, Uint32
from cute.core.tensor import AddressSpace
from cute.dialects.ir.builder import current
from cute.dialects.ir.vectors import regrouped
from cute.isa.target import Feature
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.backend import Rules
from cute.tile.ir.graph import Node
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.global_memory import ThreadAccesses
from cute.tile.lowering.helpers import picker, when

_WORDS: dict[DType, str] = {Float32: "f32", Float16: "noftz.f16x2", BFloat16: "noftz.bf16x2"}


def _vector_size(node: Node) -> int:
    """The elements that each `red` can take. Before vectors, there were only pairs of halves."""
    region, dtype = MemoryRegion(node), node.result.dtype
    is_reduction = node.definition.write_kind(node, "memory") == "add" and dtype in _WORDS
    is_global = region.is_global and region.memory.kind.iterator.space is AddressSpace.gmem
    if not (is_reduction and is_global):
        return 1
    size = len(region.vectors(node["layout"], region.vector_size)[0])
    has_vectors = current().target.has(Feature.VECTOR_ATOMICS)
    return size if has_vectors else min(size, 2 if dtype is Float16 else 1)


def _atomic(node: Node, gpu: Emitter) -> Any:
    if (size := _vector_size(node)) == 1:
        return node.definition.lower(node, gpu)
    layout, dtype = node["layout"], node.result.dtype
    count = size * dtype.width // 32
    words = ", ".join(f"{{$r{at + 1}}}" for at in range(count))
    vector, words = (f".v{count}", f"{{ {words} }}") if count > 1 else ("", words)
    opcode = f"red.relaxed.{node['scope'] or 'gpu'}.global.add{vector}.{_WORDS[dtype]}"
    pick = picker(gpu.read(node["x"], layout))
    accesses = ThreadAccesses(gpu, MemoryRegion(node), layout, size)
    with when(layout.is_first(gpu.thread)):
        for values, target, predicate in accesses:
            with when(predicate):
                given = [target.iterator, *regrouped(pick(values), Uint32).scalars()]
                arch.inline_ptx(f"{opcode} [{{$r0}}], {words};", read_only_args=given)
    return None


RULES: Rules = {"tile.atomic": _atomic}
