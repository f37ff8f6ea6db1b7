"""Finds the arguments of a host function whose memory it may write or read."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from cute.dialects.ir.context import new_context, parse_module
from cute.dialects.ir.definitions import OPS
from cute.dialects.lowering.driver import named_arguments, operations, segments
from cute.dialects.lowering.kernels import kernels_of


class _Uses(NamedTuple):
    """Uses to ignore: (op, operand name) pairs, and a pattern for the types of TMA atoms."""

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
        ("isa.tma_load_pair", "map"),
        *(("isa.tma_load", "map"), ("isa.cp_async", "src"), ("tile.load", "memory")),
        *(("isa.bulk_load", "src"), ("isa.buffer_load", "base"), ("llvm.load", "")),
    },
    '"tma_load ',
    r"\b(?:st(?!\.shared)|red|atom|call|discard|tensormap|multimem|fabric|cp(?!\.async\.c[ag])"
    r"(?![\w.]*\.(?:shared::\w+\.global|prefetch)))\b|\bst\.shared\S*64\b",
)
_WRITES = _Uses(
    {
        *_NEITHER,
        *(("cute.store", "pointer"), ("cute.store_vector", "tensor"), ("cute.copy", "dst")),
        *(("tile.store", "memory"), ("isa.buffer_store", "base")),
    },
    '"tma_store [^"]*operation=exch',
    "",
)


def _flows_to(op: Any, number: int) -> list[Any]:
    """The values to which an operand of a loop, a branch or a terminator flows."""
    parent = op if op.regions else op.parent
    from_end = number - len(op.operands)
    lists = [
        parent.results,
        *(region.blocks[0].arguments for region in parent.regions if region.blocks),
    ]
    return [values[len(values) + from_end] for values in lists if len(values) + from_end >= 0]


def _may_hold_address(value: Any) -> bool:
    return bool(re.search(r"i64|ptr", str(value.type)))


def _aliases(op: Any, number: int, kernels: dict[str, Any], known: _Uses) -> list[Any] | None:
    """The values that alias an operand; None if the op's use of it is not `known`."""
    if op.name.startswith("scf."):
        return _flows_to(op, number)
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
        is_one_load = re.fullmatch(r"\s*ld\.[^;]*;\s*", text)  # Its results are not addresses.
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


def _has_same_type(alias: Any, use: Any) -> bool:
    """A loop's counter and condition may be listed as aliases, but cannot become a pointer."""
    op = use.owner.operation
    return not op.name.startswith("scf.") or alias.type == op.operands[use.operand_number].type


def _has_other_uses(argument: Any, kernels: dict[str, Any], known: _Uses) -> bool:
    pending, seen = [argument], {argument}
    while pending:
        for use in pending.pop().uses:
            aliases = _aliases(use.owner.operation, use.operand_number, kernels, known)
            if aliases is None:
                return True
            pending += [x for x in aliases if x not in seen and _has_same_type(x, use)]
            seen.update(aliases)
    return False


def written_arguments(text: str) -> list[int]:
    """The arguments that may be written.

    An address that is stored, or passed to C, counts as written.
    """
    return _arguments_with_other_uses(text, _READS)


def read_arguments(text: str) -> list[int]:
    """The arguments that may be read. It is conservative, as `written_arguments` is."""
    return _arguments_with_other_uses(text, _WRITES)


def _arguments_with_other_uses(text: str, known: _Uses) -> list[int]:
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
