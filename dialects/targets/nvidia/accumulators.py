"""Spelling a kernel's wgmmas, whose accumulators are in memory until LLVM makes them registers.

Each piece of assembly loads and stores all the registers that it names, and those accesses are most
of what LLVM has to read. So neighbouring wgmmas share one piece, and all share the addresses.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from mlir import ir

from cute.dialects.ir.builder import Value, current
from cute.dialects.lowering.driver import named_arguments, operations
from cute.dialects.lowering.origins import InRegisters, accumulators_of, in_use_at, origins_in
from cute.dialects.lowering.views import POINTER
from cute.dialects.targets.nvidia import ptx

_PURE = ("arith.", "vector.", "llvm.bitcast", "llvm.getelementptr")
_MOST_REGISTERS = 256


class _Accumulator(NamedTuple):
    allocation: Any
    offset: int
    types: tuple[str, ...]

    def clashes(self, other: _Accumulator) -> bool:
        start = max(self.offset, other.offset)
        end = min(each.offset + 4 * len(each.types) for each in (self, other))
        return self.allocation == other.allocation and start < end and self != other


class Accumulators:
    """Those of one kernel, whose `isa` ops are `ops`."""

    def __init__(self, kernel: Any, ops: list[Any]) -> None:
        wgmmas = [op for op in ops if op.name == "isa.wgmma"]
        self._origins = origins = origins_in(kernel) if wgmmas else {}
        self._of = {
            op: _Accumulator(at.allocation, at.offset or 0, ptx.accumulator_registers(record))
            for op, (at, record) in zip(wgmmas, accumulators_of(wgmmas, origins), strict=True)
        }
        self._all = dict.fromkeys(self._of.values())
        marks = ("isa.wgmma_fence", "isa.wgmma_wait")
        self._in_use = in_use_at(kernel, origins, marks) if wgmmas else {}
        blocks = dict.fromkeys(op.block for op in wgmmas)
        self._runs = {run[-1]: run for block in blocks for run in self._runs_in(block)}
        self._addresses: dict[tuple[Any, int], Any] = {}

    def _may_be_passed(self, op: Any) -> bool:
        """Whether a wgmma before `op` can as well be issued after it."""
        if op.name != "llvm.load":
            return bool(op.name.startswith(_PURE))
        origin = self._origins.get(op.operands[0])
        return isinstance(origin, InRegisters) and all(
            origin.allocation != each.allocation for each in self._all
        )

    def _runs_in(self, block: Any) -> Iterator[list[Any]]:
        run: list[Any] = []
        for op in operations(block):
            if op.name == "isa.wgmma":
                named = {self._of[each] for each in (*run, op)}
                is_full = sum(len(each.types) for each in named) > _MOST_REGISTERS
                if run and (is_full or any(map(self._of[op].clashes, named))):
                    yield run
                    run = []
                run.append(op)
            elif run and not self._may_be_passed(op):
                yield run
                run = []
        if run:
            yield run

    def _address(self, allocation: Any, offset: int) -> Value:
        builder = current()
        if (allocation, offset) not in self._addresses:
            self._addresses[allocation, offset] = builder.operation(
                "llvm.getelementptr",
                [POINTER],
                [Value(allocation, POINTER, builder.scope)],
                {"rawConstantIndices": f"array<i32: {offset}>", "elem_type": "i8"},
                at=ir.InsertionPoint.after(allocation.owner),
            ).result
        return Value(self._addresses[allocation, offset], POINTER, builder.scope)

    def _update(self, named: list[_Accumulator], text: str, operands: dict[str, Any]) -> None:
        """Assembly whose results start from, and go back to, the registers in memory."""
        builder = current()
        # One load for each: LLVM is quadratic in the fields of a struct that it must put together.
        before = [
            builder.value("llvm.load", kind, self._address(allocation, offset + 4 * index))
            for allocation, offset, types in named
            for index, kind in enumerate(types)
        ]
        types = [each.type for each in before]
        after = ptx.assembly(text, types, tied=before, **operands)
        if len(named) == 1:
            stored = [(after, named[0].allocation, named[0].offset)]
        else:
            fields = iter(ptx.fields_of(after, types))
            stored = [
                (next(fields), each.allocation, each.offset + 4 * index)
                for each in named
                for index in range(len(each.types))
            ]
        for value, *place in stored:
            builder.operation("llvm.store", (), [value, self._address(*place)], {"alignment": "4"})

    def pin(self, at: Any) -> None:
        """LLVM sees a wgmma as finished at once. No access can cross this empty assembly."""
        for each in self._all:
            if each.allocation in self._in_use[at]:
                self._update([each], "", {})

    def spell(self, op: Any) -> list[Any]:
        """If the wgmma `op` ends a run, spell all of it. The result is the ops that are done."""
        run, scope = self._runs.get(op, []), current().scope
        named = list(dict.fromkeys(self._of[each] for each in run))
        lines, operands = [], {}
        for number, each in enumerate(run):
            given = named_arguments(each, [Value(x, str(x.type), scope) for x in each.operands])
            first = sum(len(other.types) for other in named[: named.index(self._of[each])])
            text, own = ptx.wgmma(first, str(number), given)
            lines.append(text)
            operands.update(own)
        if run:
            self._update(named, "\n\t".join(lines), operands)
        return run
