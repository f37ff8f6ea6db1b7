"""Finds where a kernel first computes with what `tcgen05.ld` has loaded.

A GPU waits for a load before it uses the registers, and programs rely on that in place of
`tcgen05.wait::ld`. So the checker is told of each such use.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cute.dialects.lowering.driver import operations
from cute.dialects.lowering.provenance import InRegisters

_LOAD = "isa.tcgen05_ld"
_MOVES = (
    *("llvm.bitcast", "arith.bitcast", "llvm.extract", "llvm.insert", "llvm.shufflevector"),
    *("vector.bitcast", "vector.extract", "vector.insert", "vector.shuffle"),
    *("vector.from_elements", "vector.to_elements"),
)


def first_uses(kernel: Any, instructions: list[Any], origins: dict[Any, Any]) -> list[Any]:
    """The ops that use loaded registers, but for those that another such op must precede."""
    pending = [op.result for op in instructions if op.name.startswith(_LOAD)]
    if not pending:
        return []
    users, allocations, seen = set(), set(), set()
    while pending:
        for use in pending.pop().uses:
            user = use.owner.operation
            origin = origins.get(user.operands[1]) if user.name == "llvm.store" else None
            if isinstance(origin, InRegisters):
                allocations.add(origin.allocation)
            elif not user.name.startswith(_MOVES):
                users.add(user)
            elif user not in seen:
                seen.add(user)
                pending += user.results

    def is_use(op: Any) -> bool:
        origin = origins.get(op.operands[0]) if op.name == "llvm.load" else None
        return op in users or (isinstance(origin, InRegisters) and origin.allocation in allocations)

    def search(block: Any) -> Iterator[Any]:
        may_be_loading = True
        for op in operations(block):
            if may_be_loading and is_use(op):
                may_be_loading = False
                yield op
            for region in op.regions:
                for inner in region:
                    yield from search(inner)
            may_be_loading |= bool(len(op.regions)) or op.name.startswith(_LOAD)

    return list(search(kernel.regions[0].blocks[0]))
