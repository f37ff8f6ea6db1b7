"""Pointer provenance: the allocation or parameter from which each address of a kernel derives."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from cute.dialects.ir.builder import current
from cute.dialects.lowering.driver import find_ops
from cute.errors import TraceError
from cute.isa.nvidia.mma import WarpgroupMma
from cute.isa.record import parse_record

_MOVES = ("llvm.inttoptr", "llvm.ptrtoint", "arith.addi", "arith.subi", "arith.andi", "arith.xori")
_AMBIGUOUS = object()


class InRegisters(NamedTuple):
    """`offset` and `size` are in bytes. An offset that is a run-time value is None."""

    allocation: Any
    size: int
    offset: int | None


class InShared(NamedTuple):
    """`number` counts the kernel's `isa.shared_array` ops."""

    number: int


class InParameter(NamedTuple):
    number: int


def _displaced(origin: Any, op: Any) -> Any:
    if not isinstance(origin, InRegisters) or origin.offset is None:
        return origin
    steps, step = (
        op.attributes["rawConstantIndices"][0],
        op.attributes["elem_type"].value.width // 8,
    )
    offset = origin.offset + steps * step if len(op.operands) == 1 else None
    return InRegisters(origin.allocation, origin.size, offset)


def origins_in(kernel: Any, ops: list[Any] | None = None) -> dict[Any, Any]:
    """Map each address to its origin. `ops` lists the kernel's ops, if the caller has them.

    One that is loaded, or chosen by control flow, has no entry.
    """
    parameters = enumerate(kernel.regions[0].blocks[0].arguments)
    found: dict[Any, Any] = {p: InParameter(n) for n, p in parameters if "ptr" in str(p.type)}
    arrays = 0
    for op in find_ops(kernel, "") if ops is None else ops:
        if (name := op.name) == "llvm.alloca":
            found[op.result] = InRegisters(op.result, allocated_bytes(op), 0)
        elif name == "isa.shared_array":
            found[op.result], arrays = InShared(arrays), arrays + 1
        elif name == "llvm.getelementptr":
            if (base := found.get(op.operands[0])) is not None:
                found[op.result] = _displaced(base, op)
        elif name in _MOVES and (sources := [found[x] for x in op.operands if x in found]):
            is_plain = len(sources) == 1 and not isinstance(sources[0], InRegisters)
            found[op.result] = sources[0] if is_plain else _AMBIGUOUS
    return {value: origin for value, origin in found.items() if origin is not _AMBIGUOUS}


def allocated_bytes(alloca: Any) -> int:
    count, _, element = str(alloca.attributes["elem_type"].value)[12:-1].partition(" x ")
    return int(count) * int(element.lstrip("bfi")) // 8


def accumulators_of(
    ops: list[Any], origins: dict[Any, Any]
) -> Iterator[tuple[InRegisters, WarpgroupMma]]:
    """Where each wgmma among `ops` accumulates."""
    for op in ops:
        if op.name == "isa.wgmma":
            current().location, origin = op.location, origins.get(op.operands[0])
            if not isinstance(origin, InRegisters) or origin.offset is None:
                raise TraceError(
                    "which registers this wgmma accumulates into is not known at compile time",
                    fix="slice the accumulator with constants, and do not choose it in a run-time "
                    "branch.",
                )
            yield origin, parse_record(op.attributes["atom"].value)
