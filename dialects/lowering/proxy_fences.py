"""The proxy fence that a pipeline needs between threads' reads of a stage and TMA's refill.

An mbarrier does not order the two, as they use different proxies. A stage that only wgmma reads
needs no fence, and its loop would be slower with one. So each release of a stage is traced as a
`cute.fence_stage`, and this pass decides, by analysing the whole kernel, which become fences.
"""

from __future__ import annotations

import re
import sys
from typing import Any

from cute.core.numeric import DTYPES
from cute.dialects.ir.builder import Function, Scope, current
from cute.dialects.lowering.driver import find_ops, named_arguments
from cute.dialects.lowering.provenance import InShared, origins_in

_FENCE = "cute.fence_stage"
_ANYWHERE = range(sys.maxsize)
_SHARED_POINTER = "!llvm.ptr<3>"
_READS_FIRST_OPERAND = (
    "llvm.load",
    "isa.ldmatrix",
    "isa.ldmatrix_bytes",
    "isa.atomic",
    "isa.atomic_load",
)
_MAY_ACCESS = ("isa.", "nvvm.", "llvm.load", "llvm.inline_asm", "llvm.addrspacecast", "llvm.atomic")
_ASSEMBLY = {"isa.inline_ptx": "text", "llvm.inline_asm": "asm_string"}
_PTX_READ = re.compile(
    r"\b(ld|ldmatrix|atom|wmma\.load)\.(?![\w.:]*\b(global|param|const|local)\b)"
)
_PTX_REFILL = re.compile(r"\bcp\.async\.bulk(\.tensor\.\dd)?\.shared")


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _assembly_of(op: Any) -> str:
    return op.attributes[_ASSEMBLY[op.name]].value if op.name in _ASSEMBLY else ""


class _SharedMemory:
    """Which bytes of a kernel's shared memory its ops may use."""

    def __init__(self, kernel: Any, ops: list[Any]) -> None:
        self._origins = origins_in(kernel, ops)
        self._arrays = []
        for op in (each for each in ops if each.name == "isa.shared_array"):
            start, count, element = (op.attributes[x].value for x in ("start", "count", "element"))
            end = start + count * DTYPES[element].width // 8
            # The last array extends over any extra shared memory that the launch requests.
            is_last = end >= kernel.attributes["cute.shared_bytes"].value
            self._arrays.append(range(start, sys.maxsize if is_last else end))

    def array_of(self, address: Any) -> range:
        origin = self._origins.get(address)
        return self._arrays[origin.number] if isinstance(origin, InShared) else _ANYWHERE

    def read_by_threads(self, op: Any) -> list[range]:
        if op.name in _READS_FIRST_OPERAND or op.name == "isa.map_shared":
            is_shared = current().type_text(address := op.operands[0]) in ("i32", _SHARED_POINTER)
            return [self.array_of(address)] if is_shared else []
        if op.name == "isa.call" or _PTX_READ.search(_assembly_of(op)):
            known = [x for x in map(self.array_of, op.operands) if x is not _ANYWHERE]
            return known or [_ANYWHERE]
        if op.name.startswith(("nvvm.ldmatrix", "llvm.addrspacecast", "llvm.atomicrmw")):
            return [self.array_of(x) for x in op.operands if str(x.type) == _SHARED_POINTER]
        return []

    def refilled_by(self, op: Any) -> tuple[range, range] | None:
        """Where a TMA load or a bulk copy writes, and where its mbarrier is."""
        if op.name in ("isa.tma_load", "isa.tma_load_pair", "isa.bulk_load"):
            operands = named_arguments(op, list(op.operands))
            return self.array_of(operands["dst"]), self.array_of(operands["barrier"])
        if op.name.startswith("nvvm.cp.async.bulk") or _PTX_REFILL.search(_assembly_of(op)):
            return _ANYWHERE, _ANYWHERE
        return None


def _last_op_before(fence: Any) -> Any:
    """The last op that can run before `fence`: the end of its outermost loop, or else the fence
    itself.
    """
    last, parent = fence, fence.parent
    while parent.name != "llvm.func":
        if parent.name in ("scf.for", "scf.while"):
            last = parent.regions[len(parent.regions) - 1].blocks[0].operations[-1].operation
        parent = parent.parent
    return last


def insert_proxy_fences(kernel: Any) -> None:
    """Keep each fence that can follow a thread's read of memory that its pipeline refills."""
    builder = current()
    ops = find_ops(kernel, "") if _FENCE in builder.built else []
    if not (fences := [op for op in ops if op.name == _FENCE]):
        return
    memory, positions = _SharedMemory(kernel, ops), dict(zip(ops, range(len(ops)), strict=True))
    accesses = [op for op in ops if op.name.startswith(_MAY_ACCESS)]
    refills = set(
        filter(None, (memory.refilled_by(op) for op in accesses if op.name != "llvm.load"))
    )
    first_reads: dict[range, int] = {}
    for op in accesses:
        for extent in memory.read_by_threads(op):
            first_reads.setdefault(extent, positions[op])
    function = Function(is_kernel=True, entry=kernel.regions[0].blocks[0])
    for fence in fences:
        barriers, end = memory.array_of(fence.operands[0]), positions[_last_op_before(fence)]
        stages = [target for target, barrier in refills if _overlap(barrier, barriers)]
        read = [extent for extent, position in first_reads.items() if position < end]
        if any(_overlap(stage, extent) for stage in stages for extent in read):
            builder.location = fence.location
            with builder.entering(Scope(function, fence)):
                builder.emit("isa.async_proxy_fence", space="shared::cta")
    for fence in fences:
        fence.erase()
