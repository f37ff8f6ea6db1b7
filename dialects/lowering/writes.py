"""Which arguments of a module's host function it may write, or read, through."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from cute.dialects.ir.context import new_context, parse_module
from cute.dialects.ir.definitions import OPS
from cute.dialects.lowering.driver import named_arguments, operations, segments
from cute.dialects.lowering.kernels import kernels_of


class _Uses(NamedTuple):
    """Ops with the role of an operand, and a pattern for the types of TMA atoms."""

    operands: set[tuple[str, str]]
    atoms: str


_NEITHER = {("cute.layout_of", "tensor"), ("isa.tma_prefetch_map", "map")}
_READS = _Uses(
    {
        *_NEITHER,
        *(("cute.load", "pointer"), ("cute.load_vector", "tensor"), ("isa.tma_prefetch", "map")),
        *(("cute.copy", "src"), ("cute.copy", "pred"), ("isa.atomic_load", "address")),
        *(("cute.gemm", role) for role in "abc"),
        *(("isa.tma_load", "map"), ("isa.cp_async", "src"), ("tile.load", "memory")),
    },
    '"tma_load ',
)
_WRITES = _Uses(
    {
        *_NEITHER,
        *(("cute.store", "pointer"), ("cute.store_vector", "tensor"), ("cute.copy", "dst")),
        ("tile.store", "memory"),
    },
    '"tma_store [^"]*operation=exch',
)


def _carried_to(op: Any, number: int) -> list[Any]:
    """A loop's or a branch's values that an operand of it, or of its terminator, may become."""
    holder = op if op.regions else op.parent
    from_end = number - len(op.operands)
    lists = [
        holder.results,
        *(region.blocks[0].arguments for region in holder.regions if region.blocks),
    ]
    return [values[len(values) + from_end] for values in lists if len(values) + from_end >= 0]


def _is_only_checked(number: Any) -> bool:
    pending, seen = [number], {number}
    while pending:
        for user in (use.owner.operation for use in pending.pop().uses):
            if user.name != "cute.require" and not user.name.startswith("arith."):
                return False
            pending += set(user.results) - seen
            seen.update(user.results)
    return True


def _followers(op: Any, number: int, kernels: dict[str, Any], known: _Uses) -> list[Any] | None:
    """The values that point where an operand does; None if the op's use of it is not `known`."""
    if op.name.startswith("scf."):
        return _carried_to(op, number)
    if op.name == "gpu.launch_func":
        parameters = kernels[op.attributes["kernel"].value[-1]].regions[0].blocks[0].arguments
        return [parameters[segments(op, list(range(len(op.operands))))[-2].index(number)]]
    if op.name == "cute.ptr_to_int" and _is_only_checked(op.result):
        return []
    if op.name in OPS:
        roles = named_arguments(op, list(range(len(op.operands))))
        role = next((name for name in OPS[op.name].operands if roles[name] == number), None)
        if (op.name, role) in known.operands or (
            role == "atom" and re.search(known.atoms, str(op.operands[0].type))
        ):
            return []
    is_view = op.results and all(str(kind).startswith("!cute.") for kind in op.results.types)
    return list(op.results) if is_view else None


def _has_other_uses(argument: Any, kernels: dict[str, Any], known: _Uses) -> bool:
    pending, seen = [argument], {argument}
    while pending:
        for use in pending.pop().uses:
            followers = _followers(use.owner.operation, use.operand_number, kernels, known)
            if followers is None:
                return True
            pending += [x for x in followers if x not in seen and str(x.type).startswith("!cute.")]
            seen.update(followers)
    return False


def written_arguments(text: str) -> list[int]:
    """It errs towards yes: an address that becomes an integer counts as written."""
    return _used_beyond(text, _READS)


def read_arguments(text: str) -> list[int]:
    """It errs towards yes, as `written_arguments` does."""
    return _used_beyond(text, _WRITES)


def _used_beyond(text: str, known: _Uses) -> list[int]:
    with new_context():
        module = parse_module(text)
        kernels = {op.attributes["sym_name"].value: op for op in kernels_of(module)}
        host = next(op for op in operations(module.body) if op.name == "func.func")
        return [
            position
            for position, argument in enumerate(host.regions[0].blocks[0].arguments)
            if str(argument.type).startswith(("!cute.tensor", "!cute.ptr"))
            and _has_other_uses(argument, kernels, known)
        ]
