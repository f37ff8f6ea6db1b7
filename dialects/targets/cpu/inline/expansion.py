"""Replacing one piece of inline PTX with the ops that it stands for."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from cute.core.numeric import Boolean, Int32, Int64, Uint32, Uint64, select
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.control import if_carrying, while_carrying
from cute.dialects.ir.raw import made_by
from cute.dialects.lowering.memory import allocate, bit_width, bitcast
from cute.dialects.targets import native as c
from cute.dialects.targets.cpu import abi
from cute.dialects.targets.cpu.calls import Calls, as_integer
from cute.dialects.targets.cpu.inline import blackwell, floats, integers, memory, threads  # noqa: F401  (they register their models)
from cute.dialects.targets.cpu.inline.instruction import (
    Instruction,
    Registers,
    as_value,
    literal,
    unsigned,
)
from cute.dialects.targets.cpu.inline.syntax import (
    KERNEL_SCOPE,
    Program,
    Register,
    Statement,
    UnsupportedError,
    parse,
    unsupported,
)

OPS = ("isa.inline_ptx", "llvm.inline_asm")
_PLACEHOLDER = re.compile(r"\$(?:(\d+)|\{(\d+)(?::\w)?\}|\{:uid\}|(\$))")
_WIDTHS = {"b": 1, "c": 16, "h": 16, "r": 32, "f": 32, "l": 64, "d": 64}
"""Register widths, by constraint letter."""
_PEER_MASK = 0xFEFFFFFF
_NEXT_BLOCK = Register("the block to run next", 32)


class KernelRegisters:
    """The registers that a kernel's assembly declares outside all braces. They live in memory."""

    def __init__(self) -> None:
        self.declarations: dict[str, Any] = {}
        self._places: dict[Register, Any] = {}

    def _place(self, register: Register) -> Value:
        if register not in self._places:
            self._places[register] = allocate("i64", 1, 8).ir
        return Calls.here(self._places[register])

    def load(self, register: Register) -> Any:
        bits = current().value("llvm.load", "i64", self._place(register), alignment="8")
        return unsigned(register.width)(scalar(bits, Uint64))

    def store(self, register: Register, value: Any) -> None:
        operands = as_value(Uint64(value)), self._place(register)
        current().operation("llvm.store", (), operands, {"alignment": "8"})


def expand(op: Any, of_kernel: KernelRegisters) -> Value | None:
    """Emit what `op` does, and give its result."""
    inputs = [Calls.here(each) for each in op.operands]
    result = next(map(str, op.results.types), "")
    types = re.findall(r"vector<.*?>|!llvm.ptr(?:<\d>)?|b?[fi]\d+", result)
    text = op.attributes["text" if op.name == OPS[0] else "asm_string"].value
    if "shared::cluster" in text:
        inputs = [_with_peer_bit_cleared(each) for each in inputs]
    constraints = _constraints(op, len(types) + len(inputs))
    names, given = list[str](), dict[Register, Any]()
    for at, (constraint, kind) in enumerate(zip(constraints, [*types, *inputs], strict=True)):
        width = _WIDTHS.get(constraint, bit_width(kind.type if isinstance(kind, Value) else kind))
        register = Register(f"${at}", width)
        if constraint.isdigit():  # A tied operand: it initializes a result.
            register = list(given)[int(constraint)]
        if width not in (1, 8, 16, 32, 64):
            raise unsupported(text)
        given[register] = _bits(kind, register.width) if isinstance(kind, Value) else None
        names.append(_literal(kind, text) if constraint in ("n", "i") else register.name)

    def name(found: re.Match[str]) -> str:
        if (number := found[1] or found[2]) and int(number) >= len(names):
            raise unsupported(text)
        return names[int(number)] if number else found[3] or ""

    program = parse(_PLACEHOLDER.sub(name, text), list(given), of_kernel.declarations)
    used = [*given, *(each for block in program.blocks for each in _used_by(block))]
    registers = {each: literal(-1, each.width) for each in dict.fromkeys(used)}
    registers |= {each: value for each, value in given.items() if value is not None}
    kept = {each: of_kernel.load(each) for each in registers if each.scope == KERNEL_SCOPE}
    registers |= kept
    _run(program, registers)
    for each, before in kept.items():
        if registers[each] is not before:
            of_kernel.store(each, registers[each])
    return _result(result, [_as(registers[x], kind) for x, kind in zip(given, types, strict=False)])


def _with_peer_bit_cleared(value: Value) -> Value:
    """Give ``address & 0xFEFFFFFF`` its meaning: that address in the even block of the pair.

    A GPU keeps the block's rank from bit 24 of every shared address on, and the CPU does not.
    """
    masked = next(iter(made_by(value.ir, "arith.trunci")), value.ir)
    owners = (getattr(each.owner, "operation", None) for each in made_by(masked, "arith.andi"))
    masks = (op.attributes["value"].value for op in owners if op and op.name == "arith.constant")
    if value.type not in ("i32", "i64") or not any(each % 2**32 == _PEER_MASK for each in masks):
        return value
    dtype = unsigned(bit_width(value.type))
    address, rank = memory.in_cluster(Uint32(scalar(value, dtype)))
    return as_value(dtype(Uint32(abi.mapped(Int64(address), Int64(rank) & -2))))


def _constraints(op: Any, count: int) -> list[str]:
    if "constraints" not in op.attributes:
        return [""] * count
    written = op.attributes["constraints"].value
    if len(found := re.findall(r"(?:^|,)\s*[=&]*(\w+)", written)) != count:
        raise unsupported(written)
    return found


def _bits(value: Value, width: int) -> Any:
    bits = as_integer(value)
    return unsigned(width)(scalar(bits, unsigned(bit_width(bits.type))))


def _literal(value: Value, text: str) -> str:
    op = getattr(value.ir.owner, "operation", None)
    if op is None or op.name != "arith.constant":
        raise unsupported(text)
    return str(op.attributes["value"].value)


def _as(bits: Any, text: str) -> Value:
    if "ptr" in text:
        return c.as_pointer(bits, text)
    return bitcast(as_value(unsigned(bit_width(text))(bits)), text)


def _result(text: str, fields: list[Value]) -> Value | None:
    if not text.startswith("!llvm.struct"):
        return next(iter(fields), None)
    builder = current()
    struct = builder.value("llvm.mlir.poison", text)
    for at, field in enumerate(fields):
        struct = builder.value(
            "llvm.insertvalue", text, struct, field, position=f"array<i64: {at}>"
        )
    return struct


def _used_by(block: list[Statement]) -> list[Register]:
    return [each for statement in block for each in statement.registers]


def _run(program: Program, registers: Registers) -> None:
    """Each iteration goes through the blocks in order, and skips all but the next one to run."""
    registers[_NEXT_BLOCK] = Int32(0)

    def iteration() -> None:
        for number, block in enumerate(program.blocks):
            is_next, used = registers[_NEXT_BLOCK] == number, [_NEXT_BLOCK, *_used_by(block)]
            if_carrying(is_next, partial(_run_block, number, block, registers), registers, used)

    if program.has_loop:
        while_carrying(lambda: registers[_NEXT_BLOCK] < len(program.blocks), iteration, registers)
    else:
        iteration()


def _run_block(number: int, block: list[Statement], registers: Registers) -> None:
    registers[_NEXT_BLOCK] = Int32(number + 1)
    for statement in block:
        inst = Instruction(statement, registers)
        try:
            condition = True if statement.guard is None else inst.read(statement.guard, Boolean)
            if statement.opcode == "bra":
                target = inst.immediate(*inst.operands(1))
                registers[_NEXT_BLOCK] = select(condition, Int32(target), registers[_NEXT_BLOCK])
            else:
                if_carrying(
                    condition, Instruction(statement, registers).run, registers, statement.registers
                )
        except UnsupportedError:
            raise unsupported(statement.text) from None
