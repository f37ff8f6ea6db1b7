"""Instructions on integers and bits, and those that move or choose values of any type."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from cute.core.numeric import DTYPES, Boolean, Int32, Int64, Uint32, Uint64, select
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import current
from cute.dialects.targets.cpu.inline.instruction import (
    INTEGER_MODELS,
    MODELS,
    Instruction,
    Type,
    as_value,
    emit,
    listed,
    models,
    operation,
    packed,
    unpacked,
    unsigned,
)
from cute.dialects.targets.cpu.inline.syntax import require

LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    **LOGIC,
    "min": lambda a, b: select(b < a, b, a),
    "max": lambda a, b: select(b > a, b, a),
}
_UNARY: dict[str, Callable[[Any], Any]] = {
    "not": operator.invert,
    "neg": operator.neg,
    "abs": abs,
    "cnot": lambda a: (a == 0).to(type(a)),
    "brev": lambda a: operation("llvm.intr.bitreverse", a),
    "popc": lambda a: Uint32(operation("llvm.intr.ctpop", a)),
    "clz": lambda a: Uint32(operation("llvm.intr.ctlz", a, is_zero_poison="false")),
}


def clamped(x: Any, dtype: Any) -> Any:
    """The integer of `dtype` that is nearest to one of any type."""
    low, high = max(dtype.limits.low, x.limits.low), min(dtype.limits.high, x.limits.high)
    return dtype(select(x < low, low, select(x > high, high, x)))


@models(MODELS, "mov")
def _move(inst: Instruction) -> None:
    if inst.has("b128"):  # A register of 128 bits is a vector of its halves.
        results, sources = map(listed, inst.operands(2))
        require(len(sources) == 2)
        return inst.write_each(results, [inst.read(each, unsigned(64)) for each in sources])
    count, kind = int(inst.take(("v2", "v4"), "v1")[1]), inst.type()
    (results, sources), dtype = map(listed, inst.operands(2)), unsigned(kind.width)
    if count > 1 or len(results) == len(sources) == 1:
        own = kind.dtype if kind.lanes == 1 else dtype
        return inst.write_each(results, [inst.read(each, own) for each in sources])
    parts = len(results) * len(sources)
    require(parts in (len(results), len(sources)) and kind.width / parts in (8, 16, 32))
    part = unsigned(kind.width // parts)
    if len(results) == 1:
        return inst.write(results[0], packed([inst.read(each, part) for each in sources]))
    return inst.write_each(results, unpacked(inst.read(sources[0], dtype), part))


@models(MODELS, "selp")
def _choose(inst: Instruction) -> None:
    dtype, (result, a, b, which) = inst.type().dtype, inst.operands(4)
    inst.write(result, select(inst.read(which, Boolean), inst.read(a, dtype), inst.read(b, dtype)))


@models(INTEGER_MODELS, " ".join(_BINARY))
def _binary(inst: Instruction, kind: Type) -> None:
    inst.compute(kind, 2, _BINARY[inst.opcode])


@models(INTEGER_MODELS, " ".join(_UNARY))
def _unary(inst: Instruction, kind: Type) -> None:
    inst.compute(kind, 1, _UNARY[inst.opcode])


@models(INTEGER_MODELS, "bfind")
def _find_bit(inst: Instruction, kind: Type) -> None:
    result, source = inst.operands(2)
    x = inst.read(source, kind.dtype)
    zeros = _UNARY["clz"](select(x < 0, ~x, x))
    found = zeros if inst.has("shiftamt") else kind.width - 1 - zeros
    inst.write(result, select(zeros == kind.width, ~Uint32(0), found))


@models(INTEGER_MODELS, "add sub")
def _add(inst: Instruction, kind: Type) -> None:
    combine = getattr(operator, inst.opcode)
    if kind.dtype is Int32 and inst.has("sat"):
        inst.compute(kind, 2, lambda a, b: clamped(combine(Int64(a), Int64(b)), Int32))
    else:
        inst.compute(kind, 2, combine)


def _product(part: str, a: Any, b: Any) -> Any:
    if part == "lo":
        return a * b
    if part == "wide":
        require(a.width < 64)
        wide = DTYPES[f"{a.short_name[0]}{2 * a.width}"]
        return wide(a) * wide(b)
    builder, types = current(), [f"i{a.width}"] * 2
    name = f"arith.mul{'s' if a.signed else 'u'}i_extended"
    op = builder.operation(name, types, [as_value(a), as_value(b)])
    return scalar(builder.results_of(op, types)[1], type(a))


@models(INTEGER_MODELS, "mul mad")
def _multiply(inst: Instruction, kind: Type) -> None:
    result, a, b, *addend = inst.operands(3 + (inst.opcode == "mad"))
    factors = (inst.read(each, kind.dtype) for each in (a, b))
    product = _product(inst.need(("lo", "hi", "wide")), *factors)
    inst.write(result, sum((inst.read(each, type(product)) for each in addend), product))


@models(INTEGER_MODELS, "div rem")
def _divide(inst: Instruction, kind: Type) -> None:
    """Division truncates. PTX leaves the result of a division by 0 unspecified."""

    def divide(a: Any, b: Any) -> Any:
        size_a, size_b = (unsigned(kind.width)(abs(each)) for each in (a, b))
        size = kind.dtype(size_a // size_b if inst.opcode == "div" else size_a % size_b)
        return select((a < 0) ^ (b < 0) if inst.opcode == "div" else a < 0, -size, size)

    inst.compute(kind, 2, divide)


def _shift_count(count: Any, like: Any) -> Any:
    return type(like)(select(count > like.width, like.width, count))


@models(INTEGER_MODELS, "shl shr")
def _shift(inst: Instruction, kind: Type) -> None:
    result, a, b = inst.operands(3)
    count = _shift_count(inst.read(b), x := inst.read(a, kind.dtype))
    inst.write(result, x << count if inst.opcode == "shl" else x >> count)


@models(INTEGER_MODELS, "shf")
def _funnel(inst: Instruction, kind: Type) -> None:
    is_left, wraps = inst.need(("l", "r")) == "l", inst.need(("wrap", "clamp")) == "wrap"

    def shift(low: Any, high: Any, count: Any) -> Any:
        both, count = packed([low, high]), Uint64(count & 31 if wraps else _shift_count(count, low))
        return Uint32(both << count >> 32 if is_left else both >> count)

    inst.compute(kind, 3, shift)


def _field(inst: Instruction, kind: Type, position: Any, length: Any) -> tuple[Any, Any]:
    """The start of a bit field, and its length clamped to the width of the type."""
    like = unsigned(kind.width)(0)
    start, count = (_shift_count(inst.read(each) & 0xFF, like) for each in (position, length))
    return start, _BINARY["min"](count, kind.width - start)


@models(INTEGER_MODELS, "bfe")
def _extract(inst: Instruction, kind: Type) -> None:
    result, a, position, length = inst.operands(4)
    (start, count), x = _field(inst, kind, position, length), inst.read(a, kind.dtype)
    above = kind.dtype(kind.width - start - count)
    field = x << above >> kind.dtype(start) + above
    inst.write(result, select(inst.read(length) & 0xFF == 0, 0, field))


@models(INTEGER_MODELS, "bfi")
def _insert(inst: Instruction, kind: Type) -> None:
    result, a, b, position, length = inst.operands(5)
    start, count = _field(inst, kind, position, length)
    mask = (unsigned(kind.width)(1) << count) - 1 << start
    inst.write(result, inst.read(a, type(mask)) << start & mask | inst.read(b, type(mask)) & ~mask)


@models(INTEGER_MODELS, "prmt")
def _permute(inst: Instruction, kind: Type) -> None:
    inst.compute(kind, 3, lambda a, b, c: emit("permute_bytes", Uint32, low=a, high=b, selector=c))


@models(INTEGER_MODELS, "lop3")
def _logic(inst: Instruction, kind: Type) -> None:
    result, *sources, table = inst.operands(5)
    given = dict(zip("abc", map(inst.read, sources), strict=True))
    inst.write(result, emit("logic", Uint32, table=inst.immediate(table) & 0xFF, **given))


@models(INTEGER_MODELS, "dp2a dp4a")
def _dot(inst: Instruction, kind: Type) -> None:
    (result, a, b, total), count = inst.operands(4), int(inst.opcode[2])
    left, right = (
        unpacked(inst.read(each), DTYPES[f"{own.dtype.short_name[0]}{width}"])
        for each, own, width in ((a, kind, 32 // count), (b, inst.type(), 8))
    )
    if count == 2:
        right = right[:2] if inst.need(("lo", "hi")) == "lo" else right[2:]
    products = (Int32(x) * Int32(y) for x, y in zip(left, right, strict=True))
    inst.write(result, sum(products, inst.read(total, Int32)))
