"""The rule for `cute.gemm`: one instruction for each (M, N, K) of the fragments."""

from __future__ import annotations

from itertools import product

from cute.core import modes, tuples
from cute.core.numeric import Boolean
from cute.core.tensor import Tensor
from cute.dialects.ir import arithmetic
from cute.dialects.ir.arithmetic import constant
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.operands import check_gemm
from cute.dialects.ir.types import MmaType, register_text
from cute.dialects.ir.vectors import elements, from_elements
from cute.dialects.lowering import memory
from cute.dialects.lowering.blackwell import descriptor, narrow_mma, tcgen05_mma
from cute.dialects.lowering.driver import lowers
from cute.dialects.lowering.views import Atom
from cute.isa.amd.mma import Mfma
from cute.isa.mma import Fma, MmaRecord
from cute.isa.nvidia.mma import NarrowWarpMma, WarpgroupMma
from cute.isa.nvidia.tcgen05 import Tcgen05Mma


@lowers("cute.make_mma_atom")
def _make_mma_atom(kind: MmaType, accumulate: Value, fields: list[Value]) -> Atom:
    return Atom(kind, {"accumulate": accumulate, "fields": fields})


@lowers("cute.gemm")
def _gemm(atom: Atom, d: Tensor, a: Tensor, b: Tensor, c: Tensor) -> None:
    record, accumulate = atom.type.record, atom.state["accumulate"]
    check_gemm(record, d, a, b, c)
    (_, rows, depth), columns = tuples.product_each(a.shape), modes.size(b, 1)
    fields = atom.state["fields"]
    if isinstance(record, WarpgroupMma | Tcgen05Mma):
        if c is not d and isinstance(record, WarpgroupMma):
            memory.write(d, memory.read(c))
        for k, m, n in product(range(depth), range(rows), range(columns)):
            adds = accumulate if k == 0 else constant(True, Boolean)
            operands = d[None, m, n], a[None, m, k], b[None, n, k], adds
            if isinstance(record, Tcgen05Mma):
                tcgen05_mma(record, *operands, fields)
            else:
                _wgmma(record, *operands, fields)
        return
    # Every operand is read before any result is written, so `d` may overlap them.
    read = memory.read if isinstance(record, Fma | Mfma) else _read_registers
    a_fragments = {(m, k): read(a[None, m, k]) for m, k in product(range(rows), range(depth))}
    b_fragments = {(n, k): read(b[None, n, k]) for n, k in product(range(columns), range(depth))}
    accumulators = {
        (m, n): memory.read(c[None, m, n]) for m, n in product(range(rows), range(columns))
    }
    if accumulate.facts.low != accumulate.facts.high or not accumulate.facts.low:
        accumulators = {
            at: arithmetic.apply("select", record.c, accumulate, v, 0)
            for at, v in accumulators.items()
        }
    for k, n in product(range(depth), range(columns)):
        # Serpentine order, so that consecutive instructions share an operand.
        for m in reversed(range(rows)) if n % 2 else range(rows):
            accumulators[m, n] = _multiply_add(
                record, a_fragments[m, k], b_fragments[n, k], accumulators[m, n], fields
            )
    for (m, n), values in accumulators.items():
        memory.write(d[None, m, n], values)


def _read_registers(fragment: Tensor) -> Value:
    is_wide = fragment.element_type.width == 64
    return memory.read(fragment) if is_wide else memory.read_words(fragment)


def _multiply_add(record: MmaRecord, a: Value, b: Value, c: Value, fields: list[Value]) -> Value:
    if isinstance(record, Fma):
        return arithmetic.multiply_add(record.c, a, b, c)
    if isinstance(record, Mfma):
        return _mfma(record, a, b, c)
    addend = c if record.c.width >= 32 else memory.as_words(c, record.c)
    if isinstance(record, NarrowWarpMma):
        return memory.bitcast(narrow_mma(record, a, b, addend, fields), c.type)
    result = current().emit(
        "isa.mma",
        addend.type,
        a=a,
        b=b,
        c=addend,
        metadata=fields[0] if record.is_sparse else None,
        atom=str(record),
    )
    return memory.bitcast(result, register_text(record.c, c.lanes))


def _mfma(record: Mfma, a: Value, b: Value, c: Value) -> Value:
    """One instruction for each of the record's `repeats`."""
    (rows, columns, steps), opcode = record.repeats, record.opcode

    def pieces(values: Value, count: int) -> list[Value]:
        parts = elements(values)
        size = len(parts) // count
        return [from_elements(parts[at : at + size]) for at in range(0, len(parts), size)]

    of_a, of_b, sums = (
        pieces(a, rows * steps),
        pieces(b, columns * steps),
        pieces(c, rows * columns),
    )
    for k, n, m in product(range(steps), range(columns), range(rows)):
        inputs = of_a[m * steps + k], of_b[n * steps + k]
        first, second = inputs[::-1] if record.transposed else inputs
        addend = sums[at := n * rows + m]
        given = {"a": first, "b": second, "c": addend}
        sums[at] = current().emit("isa.mfma", addend.type, **given, opcode=opcode.name)
    return from_elements([each for piece in sums for each in elements(piece)])


def _wgmma(
    record: WarpgroupMma, d: Tensor, a: Tensor, b: Tensor, accumulate: Value, fields: list[Value]
) -> None:
    in_registers = record.a_in_registers
    current().emit(
        "isa.wgmma",
        accumulator=d.iterator.value,
        a=_read_registers(a) if in_registers else descriptor(a.iterator),
        b=descriptor(b.iterator),
        accumulate=accumulate,
        metadata=fields[0] if record.is_sparse else None,
        atom=str(record),
    )
