"""sm_120's mma.sync of narrow and block-scaled floats, and the ldmatrix and stmatrix of bytes.

Lane ``4 * g + t`` holds parts of rows `g` and ``g + 8``, as in every mma.sync.
"""

from __future__ import annotations

from cute.core.numeric import Float16, Float32, Int64, Uint16, select
from cute.dialects.targets.cpu.abi import Use, code
from cute.errors import MemoryAccessError
from cute.executor.blackwell.formats import decode_elements, field_at, padding_below, scale_factor
from cute.executor.language import (
    Bytes,
    Embedded,
    Field,
    Floats,
    Registers,
    String,
    Struct,
    Word,
    Words,
    native,
    pick,
)
from cute.executor.matrices import Halves
from cute.executor.reports import fault
from cute.executor.shared_memory import access_shared
from cute.executor.state import Thread
from cute.executor.warps import converge_full_warp
from cute.isa.nvidia.targets import WARP_SIZE

_ROW_BYTES = 16
_M, _N = 16, 8


class Operands(Struct):
    """One lane's. Index 0 is of A, and 1 of B. `selectors` has a byte and a thread for each."""

    registers = Embedded(Words, 2)
    scales = Embedded(Words, 2)
    selectors = Embedded(Words, 4)
    addend = Field()
    result = Field()


def _operands(thread: Thread, lane: Word) -> Operands:
    return Operands(thread.warp.lanes.at(lane).operands[0])


@native
def gather_fragments(
    thread: Thread, is_b: Word, format: Word, depth: Word, into: Registers
) -> None:
    """Decode A, or the transpose of B, into rows of `depth` floats."""
    bits = 256 // depth
    run, padding = 32 // bits, padding_below(format, bits)
    for lane in range(WARP_SIZE):
        start = _operands(thread, lane).registers[is_b]
        for register in range(4 >> is_b):
            row = lane // 4 + select(is_b, 0, register % 2 * 8)
            first = (lane % 4 + select(is_b, register, register // 2) * 4) * run
            for index in range(run):
                bit = 32 * register + index * bits + padding
                into[row * depth + first + index] = field_at(start, bit)
    decode_elements(into, (_M >> is_b) * depth, format)


@native
def scale_fragments(
    thread: Thread, site: String, is_b: Word, is_ue8m0: Word, block: Word, depth: Word, rows: Floats
) -> None:
    """Two lanes of each four give the factors of A's rows `g` and ``g + 8``, and one those of B."""
    selectors, count = _operands(thread, thread.lane).selectors.at(2 * is_b), depth // block
    byte, member = selectors[0], selectors[1]
    if byte % count or byte > 3 or member > 1 + 2 * is_b:
        text = "selects scale factors with the byte ID {} and the thread ID {}"
        fix = "use a byte below 4 that the count of factors divides, and a thread of the quad."
        fault(thread, site, MemoryAccessError, text, byte, member, fix=fix)
    for row in range(_M >> is_b):
        lane = row % 8 * 4 + select(is_b, member, 2 * member + row // 8)
        factors = Bytes(_operands(thread, lane).scales.at(is_b)).at(byte)
        for k in range(depth):
            rows[row * depth + k] *= scale_factor(factors[k // block], is_ue8m0)


@native
def mma_narrow(
    thread: Thread,
    site: String,
    a: Word,
    a_count: Word,
    b: Word,
    b_count: Word,
    addend: Word,
    addend_count: Word,
    scale_a: Word,
    scale_b: Word,
    selectors: Halves,
    selector_count: Word,
    kind: Word,
    a_format: Word,
    b_format: Word,
    scale_format: Word,
    scale_block: Word,
    result: Word,
    result_count: Word,
) -> None:
    thread.operands[0] = own = Operands.on_stack()
    own.registers[0], own.registers[1], own.scales[0], own.scales[1] = a, b, scale_a, scale_b
    own.addend, own.result = addend, result
    for index in range(selector_count):
        own.selectors[index] = selectors[index]
    if not converge_full_warp(thread, site):
        return
    depth = select((kind == code("kind", "mxf4")) | (kind == code("kind", "mxf4nvf4")), 64, 32)
    rows = Floats(thread.cluster.mma_b)
    for is_b in range(2):
        operand = rows.at(is_b * _M * depth)
        gather_fragments(thread, is_b, select(is_b, b_format, a_format), depth, operand)
        if scale_format:
            is_ue8m0 = scale_format == code("scale_format", "ue8m0")
            scale_fragments(thread, site, is_b, is_ue8m0, scale_block, depth, operand)
    for position in range(_M * _N):
        lane, index = position // 4, position % 4
        row, column = lane // 4 + index // 2 * 8, lane % 4 * 2 + index % 2
        total, theirs = Float32(0), _operands(thread, lane)
        for k in range(depth):
            total += rows[row * depth + k] * rows[(_M + column) * depth + k]
        if result_count == 4:
            Floats(theirs.result)[index] = total + Floats(theirs.addend)[index]
        else:
            total += Float32(Halves(theirs.addend)[index].bitcast(Float16))
            Halves(theirs.result)[index] = Float16(total).bitcast(Uint16)


@native
def ldmatrix_bytes(
    thread: Thread,
    site: String,
    source: Word,
    shape: Word,
    packing: Word,
    result: Word,
    count: Word,
) -> None:
    """Four lanes get a row, four bytes each. An unpacked element is in its byte's low bits."""
    thread.operands[0], thread.operands[1] = source, result
    if not converge_full_warp(thread, site):
        return
    lanes, is_square = thread.warp.lanes, shape == code("matrix_shape", "m16n16")
    bits = pick(packing, {code("packing", "b6x16_p32"): 6, code("packing", "b4x16_p64"): 4}, 8)
    for number in range(8 * count):
        owner = lanes.at(number)
        start = access_shared(owner, site, owner.operands[0], _ROW_BYTES, Use.READS)
        for index in range(_ROW_BYTES):
            # The rows of all the matrices are numbered through, and a register has eight.
            row = select(is_square, number // 16 * 16 + index, number)
            column = select(is_square, number % 16, index)
            registers = Bytes(lanes.at(row % 8 * 4 + column // 4).operands[1])
            element = Int64(field_at(start, index * bits)) & (1 << bits) - 1
            registers[row // 8 * 4 + column % 4] = element


@native
def stmatrix_bytes(thread: Thread, site: String, target: Word, words: Word, count: Word) -> None:
    """A register is a fragment of a 16 by 8 accumulator, which is stored transposed."""
    thread.operands[0], thread.operands[1] = target, words
    if not converge_full_warp(thread, site):
        return
    lanes = thread.warp.lanes
    for number in range(8 * count):
        owner, column = lanes.at(number), number % 8
        stored = Bytes(access_shared(owner, site, owner.operands[0], _ROW_BYTES, Use.WRITES))
        for row in range(_ROW_BYTES):
            registers = Bytes(lanes.at(row % 8 * 4 + column // 2).operands[1])
            stored[row] = registers[number // 8 * 4 + row // 8 * 2 + column % 2]
