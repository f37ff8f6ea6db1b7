"""Finds what an iteration of a `while` loop changes, so that the executor can detect spin-waits."""

from __future__ import annotations

from typing import Any

from cute.dialects.lowering.driver import find_ops, operations
from cute.isa.instructions import INSTRUCTIONS

_MAX_STORES = 16
_WITHOUT_LASTING_EFFECT = (
    *("atomic", "atomic_load", "atomic_store", "mbarrier_test", "fence", "sleep"),
    *("barrier_sync", "cluster_arrive", "cluster_wait", "shared_array", "trap"),
    *("sync_warp", "shuffle", "vote", "reduce_warp", "elect", "query_cancel", "tcgen05_fence"),
)
_POLLING_INSTRUCTIONS = frozenset(
    f"isa.{name}"
    for name, instruction in INSTRUCTIONS.items()
    if instruction.pure or name in _WITHOUT_LASTING_EFFECT
)


def effects_in(kernel: Any) -> tuple[set[Any], list[Any]]:
    """For `while` loops: the stores to watch, and the first op of each block that always makes
    progress.

    A block always makes progress if it has an instruction with a side effect, or too many stores to
    watch.
    """
    loops = find_ops(kernel, "scf.while")
    parents = dict.fromkeys(op for loop in loops for op in find_ops(loop, "scf."))
    watched, effectful = set(), []
    for block in (block for op in parents for region in op.regions for block in region):
        ops = list(operations(block))
        stores = [op for op in ops if op.name == "llvm.store"]
        names = {op.name for op in ops if op.name.startswith("isa.")}
        if len(stores) > _MAX_STORES or not names <= _POLLING_INSTRUCTIONS:
            effectful.append(ops[0])
        else:
            watched.update(stores)
    return watched, effectful


def _is_only_a_counter(argument: Any, position: int, end: Any) -> bool:
    """Whether a loop-carried value only feeds its own next value, as a retry counter does."""
    pending, seen = [argument], set()
    while pending:
        for use in pending.pop().uses:
            user = use.owner.operation
            if user == end and use.operand_number == position:
                continue
            if not user.name.startswith("arith."):
                return False
            pending += [result for result in user.results if result not in seen]
            seen.update(user.results)
    return True


def loop_state(loop: Any) -> list[tuple[Any, Any]]:
    """Each loop-carried value that can affect an iteration, as a pair of its old and new values."""
    body = loop.regions[1].blocks[0]
    end = body.operations[-1].operation  # It yields the loop condition, then the carried values.
    return [
        (argument, end.operands[position])
        for position, argument in enumerate(body.arguments, 1)
        if not _is_only_a_counter(argument, position, end)
    ]
