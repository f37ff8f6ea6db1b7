"""The swizzles that a kernel's shared memory has already, read before lowering forgets them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from cute.core.swizzle import Swizzle, get_swizzle_portion
from cute.core.tensor import AddressSpace, PointerType
from cute.dialects.ir.types import TensorType, pattern_of
from cute.explain.operations import RESIZES
from cute.tile.ir.graph import Node, Var


def _shared_pointer(var: Var) -> PointerType | None:
    kind = var.kind.iterator if isinstance(var.kind, TensorType) else var.kind
    return kind if isinstance(kind, PointerType) and kind.space is AddressSpace.smem else None


def _with_constant(var: Var, *names: str) -> tuple[Var, int]:
    """The value and the constant that one of these ops makes `var` from; or else `var` and 0."""
    if var.node.name in names and (second := var.node.operands[1].node).name == "arith.constant":
        return var.node.operands[0], second.attribute("value")
    return var, 0


def _swizzle_from_arithmetic(offset: Var) -> Swizzle | None:
    """Indexing one element leaves ``x ^ (x >> shift & mask)``, and no swizzle in any type."""
    while offset.node.name in RESIZES:
        offset = offset.node.operands[0]
    if offset.node.name != "arith.xori":
        return None
    plain, moved = offset.node.operands
    masked, left = _with_constant(moved, "arith.shli")
    shifted, mask = _with_constant(masked, "arith.andi")
    source, right = _with_constant(shifted, "arith.shrsi", "arith.shrui")
    bits, base, shift = mask.bit_count(), (mask & -mask).bit_length() - 1, right - left
    is_swizzle = source is plain and 0 < bits <= abs(shift) and mask >> base == (1 << bits) - 1
    return Swizzle(bits, base, shift) if is_swizzle else None


def _swizzles_of(var: Var, pointer: PointerType) -> Iterator[Swizzle | None]:
    yield pointer.swizzle
    found, bits = None, pointer.dtype.memory_bits
    if isinstance(var.kind, TensorType):
        found = get_swizzle_portion(pattern_of(var.kind.layout))
    elif var.node.name == "cute.offset":
        found = _swizzle_from_arithmetic(var.node.operands[1])
    if found and bits << found.num_base >= 8:
        yield found.rescaled(8, bits)


def swizzles_in(kernel: Node) -> dict[int, set[Swizzle]]:
    """By the start of each allocation, and as they act on bytes."""
    found = defaultdict[int, set[Swizzle]](set)
    for array in (node for node in kernel.walk() if node.name == "cute.alloc_smem"):
        pending, seen = [array.result], set[Var]()
        while pending:
            if (var := pending.pop()) in seen or not (pointer := _shared_pointer(var)):
                continue
            seen.add(var)
            swizzles = _swizzles_of(var, pointer)
            found[array.attribute("start")] |= {x for x in swizzles if x and x.num_bits}
            for user in var.users:
                carried = (each for at, each in user.carries.items() if user.operands[at] is var)
                pending += (target for each in carried for target in each.targets)
                pending += () if user.blocks else user.results
    return found
