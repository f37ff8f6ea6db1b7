"""Finds where a thread updates a scalar in shared memory, as in ``phase[stage] ^= 1``.

If all the lanes of a converged warp do that to one address, a GPU changes it once, since they all
read before any writes. Fibers would change it once each, so a thread yields between the two.
"""

from __future__ import annotations

from typing import Any

from mlir import ir

from cute.dialects.lowering.provenance import InShared


def shared_updates(accesses: list[Any], origins: dict[Any, Any]) -> list[Any]:
    """The stores whose value is one operation away from a load of the same shared array."""

    def is_update(store: Any) -> bool:
        value, array = store.operands[0], origins.get(store.operands[1])
        if not isinstance(array, InShared) or isinstance(value.type, ir.VectorType):
            return False
        operands = value.owner.operands if isinstance(value, ir.OpResult) else ()
        makers = (each.owner for each in operands if isinstance(each, ir.OpResult))
        return any(x.name == "llvm.load" and origins.get(x.operands[0]) == array for x in makers)

    return [each for each in accesses if each.name == "llvm.store" and is_update(each)]
