"""AMD's dense MFMA instructions, with the operand layouts of section 7.1.4 of the CDNA3 ISA.

Float32 and Float64 inputs are accumulated by one FMA for each k. For narrower inputs the ISA does
not give the order of the sum: here the products are summed in f32, which is exact for integers,
and then added to C. XF32 reads the top ten bits of a mantissa.
"""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Float32, Float64, Int32
from cute.dialects.ir.vectors import full, multiply_add
from cute.dialects.targets import native as c
from cute.dialects.targets.cpu.abi import code
from cute.executor.language import Field, Floats, Registers, String, Struct, Word, native
from cute.executor.mma import bits_at, decode
from cute.executor.state import Thread
from cute.executor.warps import converge_full_warp
from cute.isa.amd.instructions import MFMA_OPCODES
from cute.isa.amd.targets import WAVE_SIZE
from cute.math import fma

_A, _B, _C, _D = range(4)
_GROUP_HEIGHT = 4
"""A lane holds this many consecutive rows of D, except for Float64."""
_MAX_INPUTS = WAVE_SIZE * max(each.inputs_per_lane for each in MFMA_OPCODES.values())


class Opcode(Struct):
    """What `abi.mfma_words` lists. N equals M."""

    a_type = Field()
    b_type = Field()
    c_type = Field()
    input_bytes = Field()
    m = Field()
    k = Field()
    blocks = Field()


def _inputs_per_lane(opcode: Opcode) -> Any:
    """The ISA's K_L."""
    return opcode.k // (WAVE_SIZE // (opcode.m * opcode.blocks))


def _input_position(opcode: Opcode, block: Any, k: Any) -> tuple[Any, Any]:
    """The lane and the item of A[block, 0, k] and B[block, k, 0]. Later lanes have the rest."""
    run = _inputs_per_lane(opcode)
    return opcode.m * (block + opcode.blocks * (k // run)), k % run


def _output_position(opcode: Opcode, block: Any, row: Any, height: int) -> tuple[Any, Any]:
    """The lane and the item of D[block, row, 0]. Later lanes have the other columns."""
    m = opcode.m
    blocks_per_item = -(-WAVE_SIZE // (m * m // height))
    rows_per_item = WAVE_SIZE // blocks_per_item // m
    groups = m // (height * rows_per_item)
    group = row // (height * rows_per_item) + groups * (block // blocks_per_item)
    row_slot, block_slot = row // height % rows_per_item, block % blocks_per_item
    # Only f64_4x4x4_4b has several rows and several blocks in one item. The ISA's formula puts its
    # rows first, but Composable Kernel's layout tests, which run on the hardware, its blocks.
    return m * (block_slot + blocks_per_item * row_slot), row % height + height * group


@native
def gather_mfma_input(
    lanes: Thread, opcode: Opcode, operand: Word, element: Word, into: Registers
) -> None:
    """Decode A or B to floats, indexed by block, then k, then A's row or B's column."""
    m, depth, size = opcode.m, opcode.k, opcode.input_bytes
    for block in range(opcode.blocks):
        for k in range(depth):
            first, item = _input_position(opcode, block, k)
            for index in range(m):
                address = lanes.at(first + index).operands[operand] + item * size
                into[(block * depth + k) * m + index] = bits_at(address)
    decode(into, opcode.blocks * depth * m, element)


@native
def multiply_mfma_blocks(lanes: Thread, opcode: Opcode) -> None:
    a, b = (Floats(c.stack(_MAX_INPUTS * Floats.size)) for _ in range(2))
    gather_mfma_input(lanes, opcode, _A, opcode.a_type, a)
    gather_mfma_input(lanes, opcode, _B, opcode.b_type, b)
    m, depth = opcode.m, opcode.k
    is_chained = opcode.a_type == code("element", "f32")
    is_integer = opcode.c_type == code("element", "i32")
    for block in range(opcode.blocks):
        for row in range(0, m, _GROUP_HEIGHT):
            first, item = _output_position(opcode, block, row, _GROUP_HEIGHT)
            for column in range(m):
                operands = lanes.at(first + column).operands
                old, new = operands[_C] + 4 * item, operands[_D] + 4 * item
                total = full(_GROUP_HEIGHT, -0.0, Float32)
                if is_chained:
                    total = c.load(old, Float32, _GROUP_HEIGHT)
                for start in range(block * depth * m, (block + 1) * depth * m, m):
                    rows = a.vector(start + row, _GROUP_HEIGHT)
                    total = multiply_add(rows, b[start + column], total)
                if is_integer:
                    c.store(new, total.to(Int32) + c.load(old, Int32, _GROUP_HEIGHT))
                elif is_chained:
                    c.store(new, total)
                else:
                    c.store(new, total + c.load(old, Float32, _GROUP_HEIGHT))


@native
def multiply_mfma_doubles(lanes: Thread, opcode: Opcode) -> None:
    for block in range(opcode.blocks):
        for row in range(opcode.m):
            first, item = _output_position(opcode, block, row, 1)
            for column in range(opcode.m):
                operands = lanes.at(first + column).operands
                total = c.load(operands[_C] + 8 * item, Float64)
                for k in range(opcode.k):
                    lane, _ = _input_position(opcode, block, k)
                    a = c.load(lanes.at(lane + row).operands[_A], Float64)
                    total = fma(a, c.load(lanes.at(lane + column).operands[_B], Float64), total)
                c.store(operands[_D] + 8 * item, total)


@native
def mfma(
    thread: Thread, site: String, a: Word, b: Word, addend: Word, result: Word, opcode: Opcode
) -> None:
    """The hardware ignores the execution mask, so a wave that has diverged is an error."""
    for index, operand in enumerate((a, b, addend, result)):
        thread.operands[index] = operand
    if converge_full_warp(thread, site):
        if opcode.a_type == code("element", "f64"):
            multiply_mfma_doubles(thread.warp.lanes, opcode)
        else:
            multiply_mfma_blocks(thread.warp.lanes, opcode)
