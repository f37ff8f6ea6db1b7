"""Which ops of a lowered kernel use memory or tensor cores, and what the target calls them."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from cute.dialects.ir.builder import Function, Scope, Value, current
from cute.dialects.lowering.driver import named_arguments
from cute.dialects.lowering.memory import EVICTION, bit_width
from cute.dialects.targets.nvidia import ptx
from cute.dialects.targets.nvidia.ptx import mmas
from cute.explain.dependence import moved_by
from cute.explain.operations import length_of
from cute.isa.nvidia.shared_tiles import UNIT
from cute.isa.target import Feature
from cute.tile.ir.graph import Node, Var

_SPACES = {"i32": "shared", "!llvm.ptr<3>": "shared", "!llvm.ptr<1>": "global"}
_AMDGCN_SPACES = {"shared": "ds", "global": "global", "generic": "flat"}
_MATRIX_ROWS = 8
_OPCODE = re.compile(r"\b(?:cp|ld|st|ldmatrix|stmatrix|atom|mma|wgmma|tcgen05)\.\S+")
ENGINE_COPIES = (
    "isa.tma_load",
    "isa.tma_load_pair",
    "isa.tma_store",
    "isa.bulk_load",
    "isa.bulk_store",
)
DESCRIBED_OPERANDS = {"isa.wgmma": "ab", "isa.tcgen05_mma": "ab", "isa.tcgen05_cp": ["source"]}
"""The operands through which each op may read shared memory by a descriptor."""
TMEM_COPIES = ("isa.tcgen05_ld", "isa.tcgen05_ld_reduce", "isa.tcgen05_st", "isa.tcgen05_cp")


class MemoryOperand(NamedTuple):
    """One address of an instruction. All lanes, or the first `lanes`, each move `width` bytes."""

    address: Var
    width: int
    lanes: int | None = None
    guard: Var | None = None
    buffer: tuple[Var, Var] | None = None
    """For a buffer instruction: the offset from `address`, and the size that it must be within."""

    @property
    def inputs(self) -> list[Var]:
        return [self.address, *filter(None, [self.guard]), *(self.buffer or ())]

    @property
    def space(self) -> str:
        return _SPACES.get(self.address.type, "generic")


def operands_of(node: Node) -> dict[str, Any]:
    return named_arguments(node.op, node.operands)


def _is_in_registers(pointer: Var) -> bool:
    while pointer.node.name == "llvm.getelementptr":
        pointer = pointer.node.operands[0]
    return pointer.node.name == "llvm.alloca"


def memory_operands(node: Node) -> list[MemoryOperand]:
    """The per-lane memory operands of an op. Empty if it has none."""
    match node.name:
        case "llvm.load" | "llvm.store" if not _is_in_registers(node.operands[-1]):
            return [MemoryOperand(node.operands[-1], bit_width(moved_by(node).type) // 8)]
        case "isa.atomic" | "isa.atomic_load" | "isa.atomic_store":
            moved = node.result if node.results else node.operands[1]
            return [MemoryOperand(node.operands[0], bit_width(moved.type) // 8)]
        case "isa.ldmatrix" | "isa.stmatrix" | "isa.ldmatrix_bytes" | "isa.stmatrix_bytes":
            words = node.result if node.results else node.operands[1]
            return [MemoryOperand(node.operands[0], UNIT, _MATRIX_ROWS * (length_of(words) or 1))]
        case "isa.store_async":
            return [MemoryOperand(node.operands[0], 4)]
        case "isa.buffer_load" | "isa.buffer_store":
            given = operands_of(node)
            width = bit_width((given.get("value") or node.result).type) // 8
            return [MemoryOperand(given["base"], width, buffer=(given["offset"], given["bytes"]))]
        case "isa.cp_async":
            given = operands_of(node)
            source = MemoryOperand(given["src"], given["bytes"], guard=given["read"])
            return [source, MemoryOperand(given["dst"], given["bytes"])]
    return []


class OpcodeFinder:
    """Finds an op's PTX opcode by lowering it, once for each kind.

    That leaves the module invalid.
    """

    def __init__(self) -> None:
        self._names: dict[tuple[str, ...], str] = {}

    def __call__(self, node: Node) -> str:
        if not current().target.has(Feature.PTX):
            return _amdgcn_of(node)
        if node.name in ("llvm.load", "llvm.store"):
            (operand,), hint = memory_operands(node), node.attribute(EVICTION)
            parts = ["ld" if node.results else "st", operand.space, hint and f"L1::{hint}"]
            return ".".join(each for each in parts if each and each != "generic")
        attributes = (str(node.op.attributes[name]) for name in node.op.attributes)
        key = (node.name, *attributes, *(each.type for each in (*node.operands, *node.results)))
        if key not in self._names:
            self._names[key] = _OPCODE.findall(_ptx_of(node))[0]
        return self._names[key]


def _amdgcn_of(node: Node) -> str:
    """The mnemonic, without the width that the report gives beside it."""
    if node.name == "isa.mfma":
        return f"v_mfma_{node.attribute('opcode')}"
    if node.name.startswith("isa.buffer_"):
        return node.name.removeprefix("isa.")
    space = memory_operands(node)[0].space
    verbs = ("write", "read") if space == "shared" else ("store", "load")
    verb = "atomic" if node.name == "isa.atomic" else verbs[bool(node.results)]
    return f"{_AMDGCN_SPACES[space]}_{verb}"


def _ptx_of(node: Node) -> str:
    builder = current()
    holder = builder.operation("scf.execute_region", regions=1).regions[0].blocks.append()
    with builder.entering(Scope(Function(is_kernel=True), holder)) as scope:
        given = named_arguments(node.op, [Value(x, str(x.type), scope) for x in node.op.operands])
        if node.name == "isa.wgmma":
            return mmas.wgmma(0, "", given)[0]
        ptx.lower(node.name.removeprefix("isa."), [each.type for each in node.results], given)
    texts = (op.attributes["asm_string"].value for op in holder if "asm_string" in op.attributes)
    return " ".join(texts)
