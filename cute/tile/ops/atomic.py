"""Atomics on a region of a tensor or of a user's shared tile."""

from __future__ import annotations

from functools import partial
from typing import Any

from cute import arch
from cute.arch.atomics import check_atomic
from cute.core.numeric import DTYPES, Float16
from cute.core.tensor import Tensor
from cute.dialects.ir.vectors import TensorSSA, full
from cute.errors import CuteError
from cute.tensor import make_rmem_tensor, recast_ptr
from cute.tile.analysis.regions import ATTRIBUTES, OPERANDS, PADDING, MemoryRegion
from cute.tile.backends.cpu import memory as cpu_memory
from cute.tile.ir.definition import define
from cute.tile.ir.graph import Node
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.ir.types import registers
from cute.tile.lowering.global_memory import ThreadAccesses, both, predicated
from cute.tile.lowering.helpers import assembled, do_while
from cute.tile.lowering.pointwise import atomically_combined
from cute.tile.ops.memory import RegionAccess, follow_by_conversion


@define(
    "tile.atomic",
    {**OPERANDS, "x": "tile", "expected": "any?"},
    "tile",
    {**ATTRIBUTES, "function": str, "sem": str, "scope": str},
    decisions={**PADDING, "layout": RegisterLayout},
)
class Atomic(RegionAccess):
    """Combine a tile with memory, and give what was there.

    `sem` is empty if it is relaxed, and `scope` if that is the GPU. With a `sem`, it gets barriers
    on both sides, so that the order holds for the whole block.
    """

    writes = ("memory",)

    def write_kind(self, node: Node, name: str) -> str:
        commutes = node["function"] not in ("cas", "exch")
        is_reduction = commutes and not (node.result.users or node.get("sem"))
        return str(node["function"]) if is_reduction else "fetch"

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        super().assign_layouts(node, layouts)
        layout = layouts.current(node["x"])
        if node.result.users:
            layout = MemoryRegion(node).layout_to_access(layout)
        node.result.set_kind(registers(node.result.dtype, layout))
        node.named["layout"] = layout
        if layout.is_replicated and node.result.users:  # Only an element's first thread has it.
            follow_by_conversion(node, layout, "shared")

    def lower(self, node: Node, gpu: Any) -> TensorSSA:
        layout, dtype = node["layout"], node.result.dtype
        operands = [gpu.read(x, layout).scalars() for x in (node["x"], node["expected"]) if x]
        accesses = ThreadAccesses(gpu, MemoryRegion(node), layout, 1)
        is_first = layout.is_first(gpu.thread)

        def fetch(value: int, target: Tensor) -> Any:
            return full(1, _update(node, target.iterator, *(x[value] for x in operands)), dtype)

        pieces = (
            (at, predicated(both(is_first, on), full(1, 0, dtype), partial(fetch, at[0], target)))
            for at, target, on in accesses
        )
        return assembled(pieces, range(layout.size))

    def lower_on_cpu(self, node: Node, cpu: Any) -> Any:
        return cpu_memory.atomic(cpu, node)


def _update(node: Node, pointer: Any, x: Any, expected: Any = None) -> Any:
    function, options = node["function"], {x: node[x] or None for x in ("sem", "scope")}
    try:
        check_atomic(function, x.dtype)
    except CuteError:
        return _by_compare_and_swap(function, pointer, x, expected, **options)
    if function == "cas":
        return arch.atomic_cas(pointer, cmp=expected, val=x, **options)
    return getattr(arch, f"atomic_{function}")(pointer, x, **options)


def _by_compare_and_swap(
    function: str, pointer: Any, x: Any, expected: Any, sem: str | None, scope: str | None
) -> Any:
    """A loop, for an update that the target has no instruction for."""
    bits = DTYPES[f"u{x.width}"]
    word = Float16 if x.width == 16 else bits  # The only 16-bit atomics are those of floats.
    pointer, old = recast_ptr(pointer, dtype=word), make_rmem_tensor(1, bits)
    old[0] = arch.load(pointer, word, scope=scope).bitcast(bits)

    def attempt() -> Any:
        seen = old[0]
        new = atomically_combined(function, seen, x, expected)

        def swap() -> TensorSSA:
            given = {"cmp": seen.bitcast(word), "val": new.bitcast(word)}
            return full(1, arch.atomic_cas(pointer, **given, sem=sem, scope=scope), word)

        # Most updates of a maximum change nothing, and need no write unless they order others.
        found = predicated(bool(sem) or new != seen, full(1, seen.bitcast(word), word), swap)
        old[0] = found[0].bitcast(bits)
        return old[0] != seen

    do_while(attempt)
    return old[0].bitcast(x.dtype)
