"""Lowering of wgmmas to PTX.

Their accumulators stay in memory until LLVM promotes them to registers.

Each inline assembly op loads and stores all the registers that it names, and those accesses are
most of the IR that LLVM processes. So adjacent wgmmas share one op, and all share the address
computations.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from mlir import ir

from cute.dialects.ir.builder import Value, current
from cute.dialects.lowering.driver import named_arguments, operands_of, operations
from cute.dialects.lowering.provenance import InRegisters, accumulators_of, origins_in
from cute.dialects.lowering.views import POINTER
from cute.dialects.targets.nvidia import ptx
from cute.dialects.targets.nvidia.pins import needed_pins

_PURE = ("arith.", "vector.", "llvm.bitcast", "llvm.getelementptr")
_MAX_REGISTERS = 256


class _Accumulator(NamedTuple):
    allocation: Any
    offset: int
    types: tuple[str, ...]

    def is_part_of(self, other: _Accumulator) -> bool:
        """Whether it is the start of a longer one, which can then be pinned for both."""
        return self[:2] == other[:2] and len(self.types) < len(other.types)

    def partly_overlaps(self, other: _Accumulator) -> bool:
        start = max(self.offset, other.offset)
        end = min(each.offset + 4 * len(each.types) for each in (self, other))
        return self.allocation == other.allocation and start < end and self != other


class Accumulators:
    """The wgmma accumulators of one kernel, all of whose ops are in `ops`."""

    def __init__(self, kernel: Any, ops: list[Any]) -> None:
        wgmmas = [op for op in ops if op.name == "isa.wgmma"]
        self._origins = origins = origins_in(kernel, ops) if wgmmas else {}
        self._of = {
            op: _Accumulator(at.allocation, at.offset or 0, ptx.accumulator_registers(record))
            for op, (at, record) in zip(wgmmas, accumulators_of(wgmmas, origins), strict=True)
        }
        named = dict.fromkeys(self._of.values())
        self._all = [each for each in named if not any(map(each.is_part_of, named))]
        allocations = {each.allocation for each in self._all}
        self._pins = needed_pins(kernel, origins, allocations) if wgmmas else set()
        blocks = dict.fromkeys(op.block for op in wgmmas)
        self._runs = {run[-1]: run for block in blocks for run in self._runs_in(block)}
        self._addresses: dict[tuple[Any, int], Any] = {}

    def _can_move_past(self, op: Any) -> bool:
        """Whether a wgmma before `op` can be moved after it."""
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
                is_full = sum(len(each.types) for each in named) > _MAX_REGISTERS
                if run and (is_full or any(map(self._of[op].partly_overlaps, named))):
                    yield run
                    run = []
                run.append(op)
            elif run and not self._can_move_past(op):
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
        """Emit assembly whose tied operands are loaded from the accumulators, and stored back to
        them.
        """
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
        """Emit empty assembly that no accumulator access can cross, as LLVM does not know that
        wgmma is asynchronous.
        """
        for each in self._all:
            if (at, each.allocation) in self._pins:
                self._update([each], "", {})

    def lower(self, op: Any) -> list[Any]:
        """If `op` ends a run of adjacent wgmmas, lower the whole run.

        Returns the ops that were lowered.
        """
        run = self._runs.get(op, [])
        named = list(dict.fromkeys(self._of[each] for each in run))
        lines, operands = [], {}
        for number, each in enumerate(run):
            given = named_arguments(each, operands_of(each))
            first = sum(len(other.types) for other in named[: named.index(self._of[each])])
            text, own = ptx.wgmma(first, str(number), given)
            lines.append(text)
            operands.update(own)
        if run:
            self._update(named, "\n\t".join(lines), operands)
        return run
