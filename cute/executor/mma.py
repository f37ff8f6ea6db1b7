"""mma.sync, and the warp-level matrix multiplication that wgmma shares with it.

The fragments' positions are those of the PTX ISA: lane ``4 * g + t`` holds parts of rows `g` and
``g + 8``. Products of up to 32 bits are summed in f32, which is exact for integers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cute.core.numeric import (
    BFloat16,
    Float8E4M3FN,
    Float8E4M3FNUZ,
    Float8E5M2,
    Float8E5M2FNUZ,
    Float16,
    Float32,
    Float64,
    Int8,
    Int32,
    Uint16,
    Uint32,
)
from cute.dialects.ir.vectors import full, multiply_add
from cute.dialects.lowering.floats import decode_float, decode_fnuz
from cute.dialects.targets import native as c
from cute.dialects.targets.cpu.abi import code
from cute.executor.language import Field, Floats, Registers, String, Struct, Word, native, pick
from cute.executor.state import MMA_ROWS, Cluster, Thread
from cute.executor.warps import converge_full_warp
from cute.isa.nvidia.targets import WARP_SIZE
from cute.math import fma

_LANES = 8
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "f16": lambda bits: bits.to(Uint16).bitcast(Float16),
    "bf16": lambda bits: (bits << BFloat16.width).bitcast(Float32),
    "tf32": lambda bits: (bits & 0xFFFFE000).bitcast(Float32),
    "i8": lambda bits: bits.to(Int8),
    "u8": lambda bits: bits & 0xFF,
    "e4m3": lambda bits: decode_float(bits & 0xFF, Float8E4M3FN),
    "e5m2": lambda bits: decode_float(bits & 0xFF, Float8E5M2),
    "e4m3fnuz": lambda bits: decode_fnuz(bits & 0xFF, Float8E4M3FNUZ),
    "e5m2fnuz": lambda bits: decode_fnuz(bits & 0xFF, Float8E5M2FNUZ),
}


class Atom(Struct):
    a_type = Field()
    b_type = Field()
    c_type = Field()
    m = Field()
    n = Field()
    k = Field()
    a_is_mn_major = Field()
    b_is_mn_major = Field()
    is_sparse = Field()


def bytes_of(element: Any) -> Any:
    sizes = {"f16": 2, "bf16": 2, "tf32": 4, "f32": 4, "i32": 4}
    return pick(element, {code("element", name): size for name, size in sizes.items()}, 1)


def bits_at(address: Any) -> Any:
    """An element in the low bits, and whatever follows it above them."""
    return c.load(address, Uint32)


@native
def decode(values: Registers, count: Word, element: Word) -> None:
    for name, decoder in _DECODERS.items():
        if element == code("element", name):
            for index in range(0, count, _LANES):
                Floats(values)[index] = decoder(values.vector(index, _LANES)).to(Float32)


@native
def gather_a(cluster: Cluster, atom: Atom, lane: Word, registers: Word) -> None:
    """One lane's part of A. Its registers go down eight rows, and then further along K."""
    size = bytes_of(atom.a_type)
    run = 4 // size
    for register in range(atom.k * size // 8 >> atom.is_sparse):
        row, first = lane // 4 + register % 2 * 8, (lane % 4 + register // 2 * 4) * run
        for part in range(run):
            cluster.mma_a[row * atom.k + first + part] = bits_at(
                registers + 4 * register + part * size
            )


@native
def expand_sparse_a(cluster: Cluster, atom: Atom, metadata: Registers) -> None:
    """Spread the stored half of each row of `mma_a`. `metadata` has a word for each lane.

    With the selector 0, lanes ``4 * g`` and ``4 * g + 1`` describe 16 columns each of row `g`, in
    the low half of their words, and of row ``g + 8`` in the high half.
    """
    for row in range(MMA_ROWS):
        values = cluster.mma_a.at(row * atom.k)
        for chunk in range(atom.k // 4 - 1, -1, -1):
            places = metadata[row % 8 * 4 + chunk // 4] >> row // 8 * 16 + chunk % 4 * 4
            first, second = values[2 * chunk], values[2 * chunk + 1]
            values[4 * chunk] = full(4, 0, Uint32)
            values[4 * chunk + (places & 3)] = first
            values[4 * chunk + (places >> 2 & 3)] = second


@native
def gather_b(cluster: Cluster, atom: Atom, lane: Word, registers: Word) -> None:
    size = bytes_of(atom.b_type)
    run = 4 // size
    for register in range(atom.k * size // 16):
        first = (lane % 4 + register * 4) * run
        for part in range(run):
            bits = bits_at(registers + 4 * register + part * size)
            cluster.mma_b[(first + part) * atom.n + lane // 4] = bits


@native
def multiply(cluster: Cluster, atom: Atom) -> None:
    """Multiply the cluster's `mma_a`, 16 by K, and `mma_b`, K by N, into `mma_result`.

    All are row-major.
    """
    columns, depth = atom.n, atom.k
    decode(cluster.mma_a, MMA_ROWS * depth, atom.a_type)
    decode(cluster.mma_b, depth * columns, atom.b_type)
    mma_a, mma_b = Floats(cluster.mma_a), Floats(cluster.mma_b)
    for column in range(0, columns, _LANES):
        for top in (0, 8):
            accumulators = [full(_LANES, 0, Float32)] * 8
            for k in range(depth):
                factors = mma_b.vector(k * columns + column, _LANES)
                accumulators = [
                    multiply_add(factors, mma_a[(top + r) * depth + k], s)
                    for r, s in enumerate(accumulators)
                ]
            for row, total in enumerate(accumulators, top):
                cluster.mma_result[row * columns + column] = total


@native
def accumulate(
    cluster: Cluster, atom: Atom, lane: Word, old: Word, new: Word, accumulates: Word
) -> None:
    """One lane's part of D: pairs of columns, down eight rows, and then further along N."""
    columns = atom.n
    corner = cluster.mma_result.at(lane // 4 * columns + lane % 4 * 2)
    for dtype in (Float32, Float16, Int32):
        if atom.c_type == code("element", dtype.short_name):
            wide, step = Int32 if dtype is Int32 else Float32, dtype.width // 4
            for pair in range(columns // 4):
                total = corner.vector(pair % 2 * 8 * columns + pair // 2 * 8, 2).to(wide)
                if accumulates:
                    total += c.load(old + pair * step, dtype, 2).to(wide)
                c.store(new + pair * step, total.to(dtype))


@native
def multiply_doubles(lanes: Thread) -> None:
    for lane in range(WARP_SIZE):
        for part in range(2):
            total = c.load(lanes.at(lane).operands[2] + 8 * part, Float64)
            for k in range(4):
                a = c.load(lanes.at(lane // 4 * 4 + k).operands[0], Float64)
                b = c.load(lanes.at((lane % 4 * 2 + part) * 4 + k).operands[1], Float64)
                total = fma(a, b, total)
            c.store(lanes.at(lane).operands[3] + 8 * part, total)


@native
def mma(
    thread: Thread,
    site: String,
    a: Word,
    a_count: Word,
    b: Word,
    b_count: Word,
    addend: Word,
    addend_count: Word,
    metadata: Word,
    atom: Atom,
    result: Word,
    result_count: Word,
) -> None:
    for index, operand in enumerate((a, b, addend, result, metadata)):
        thread.operands[index] = operand
    cluster, lanes = thread.cluster, thread.warp.lanes
    if not converge_full_warp(thread, site):
        return
    if atom.a_type == code("element", "f64"):
        multiply_doubles(lanes)
        return
    for lane in range(WARP_SIZE):
        gather_a(cluster, atom, lane, lanes.at(lane).operands[0])
        gather_b(cluster, atom, lane, lanes.at(lane).operands[1])
    if atom.is_sparse:
        words = Registers(c.stack(WARP_SIZE * Registers.size))
        for lane in range(WARP_SIZE):
            words[lane] = lanes.at(lane).operands[4]
        expand_sparse_a(cluster, atom, words)
    multiply(cluster, atom)
    for lane in range(WARP_SIZE):
        operands = lanes.at(lane).operands
        accumulate(cluster, atom, lane, operands[2], operands[3], True)
