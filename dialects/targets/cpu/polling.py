"""What a turn of a `while` loop changes, so that the executor can tell when it only waits."""

from __future__ import annotations

from typing import Any

from cute.dialects.lowering.driver import find_ops, operations
from cute.isa.instructions import INSTRUCTIONS

_MAX_STORES = 16
_WITHOUT_LASTING_EFFECT = (
    *("atomic", "atomic_load", "atomic_store", "mbarrier_test", "fence", "sleep"),
    *("barrier_sync", "cluster_arrive", "cluster_wait", "shared_array", "trap"),
    *("sync_warp", "shuffle", "vote", "reduce_warp", "elect"),
)
_POLLING_INSTRUCTIONS = frozenset(
    f"isa.{name}"
    for name, instruction in INSTRUCTIONS.items()
    if instruction.pure or name in _WITHOUT_LASTING_EFFECT
)


def effects_in(kernel: Any) -> tuple[set[Any], list[Any]]:
    """In `while` loops: the stores to watch, and an op of each block that is a change anyway.

    That is a block with an instruction that has an effect, or with too many stores to watch.
    """
    loops = find_ops(kernel, "scf.while")
    holders = dict.fromkeys(op for loop in loops for op in find_ops(loop, "scf."))
    watched, eventful = set(), []
    for block in (block for op in holders for region in op.regions for block in region):
        ops = list(operations(block))
        stores = [op for op in ops if op.name == "llvm.store"]
        names = {op.name for op in ops if op.name.startswith("isa.")}
        if len(stores) > _MAX_STORES or not names <= _POLLING_INSTRUCTIONS:
            eventful.append(ops[0])
        else:
            watched.update(stores)
    return watched, eventful


def _only_counts(argument: Any, position: int, end: Any) -> bool:
    """Whether a carried value is used only for its own next value, as a count of tries is."""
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


def deciding_state(loop: Any) -> list[tuple[Any, Any]]:
    """Each carried value that can affect a turn, as it is before the turn and after it."""
    body = loop.regions[1].blocks[0]
    end = body.operations[-1].operation  # It yields whether to go on, then what is carried.
    return [
        (argument, end.operands[position])
        for position, argument in enumerate(body.arguments, 1)
        if not _only_counts(argument, position, end)
    ]
