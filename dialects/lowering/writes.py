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
    other_instructions: str
    """A pattern for the PTX instructions that may use an address in another way."""


_ASSEMBLY = {"isa.inline_ptx": "text", "llvm.inline_asm": "asm_string"}
_CONVERSIONS = (
    *("cute.ptr_to_int", "llvm.ptrtoint", "llvm.inttoptr", "llvm.addrspacecast"),
    *("llvm.getelementptr", "llvm.extractvalue"),
)
_NEITHER = {("cute.layout_of", "tensor"), ("isa.tma_prefetch_map", "map")}
_READS = _Uses(
    {
        *_NEITHER,
        *(("cute.load", "pointer"), ("cute.load_vector", "tensor"), ("isa.tma_prefetch", "map")),
        *(("cute.copy", "src"), ("cute.copy", "pred"), ("isa.atomic_load", "address")),
        *(("cute.gemm", role) for role in "abc"),
        *(("isa.tma_load", "map"), ("isa.cp_async", "src"), ("tile.load", "memory")),
        *(("isa.bulk_load", "src"), ("llvm.load", "")),
    },
    '"tma_load ',
    r"\b(?:st(?!\.shared)|red|atom|call|discard|tensormap|multimem|fabric|cp(?!\.async\.c[ag])"
    r"(?![\w.]*\.(?:shared::\w+\.global|prefetch)))\b|\bst\.shared\S*64\b",
)
_WRITES = _Uses(
    {
        *_NEITHER,
        *(("cute.store", "pointer"), ("cute.store_vector", "tensor"), ("cute.copy", "dst")),
        ("tile.store", "memory"),
    },
    '"tma_store [^"]*operation=exch',
    "",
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


def _may_hold_address(value: Any) -> bool:
    return bool(re.search(r"i64|ptr", str(value.type)))


def _followers(op: Any, number: int, kernels: dict[str, Any], known: _Uses) -> list[Any] | None:
    """The values that point where an operand does; None if the op's use of it is not `known`."""
    if op.name.startswith("scf."):
        return _carried_to(op, number)
    if op.name == "gpu.launch_func":
        parameters = kernels[op.attributes["kernel"].value[-1]].regions[0].blocks[0].arguments
        return [parameters[segments(op, list(range(len(op.operands))))[-2].index(number)]]
    if op.name in ("arith.cmpi", "cute.require", "cute.print", "isa.print"):
        return []
    if op.name.startswith("arith.") or op.name in _CONVERSIONS:
        return list(op.results)
    if op.name in _ASSEMBLY:
        text = op.attributes[_ASSEMBLY[op.name]].value
        if re.search(known.other_instructions, text):
            return None
        is_one_load = re.fullmatch(r"\s*ld\.[^;]*;\s*", text)  # Its results are no addresses.
        return [] if is_one_load else [x for x in op.results if _may_hold_address(x)]
    if (op.name, "") in known.operands:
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


def _is_alike(follower: Any, use: Any) -> bool:
    """A loop's counter and condition are among its followers, but cannot become a pointer."""
    op = use.owner.operation
    return not op.name.startswith("scf.") or follower.type == op.operands[use.operand_number].type


def _has_other_uses(argument: Any, kernels: dict[str, Any], known: _Uses) -> bool:
    pending, seen = [argument], {argument}
    while pending:
        for use in pending.pop().uses:
            followers = _followers(use.owner.operation, use.operand_number, kernels, known)
            if followers is None:
                return True
            pending += [x for x in followers if x not in seen and _is_alike(x, use)]
            seen.update(followers)
    return False


def written_arguments(text: str) -> list[int]:
    """It errs towards yes: an address that is stored, or given to a C function, is written."""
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
