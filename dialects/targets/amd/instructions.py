"""Lowering of each `isa` op to LLVM's AMDGPU intrinsics.

There is no inline assembly here, as llvmlite has no assembly parser for this target.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from operator import and_, xor
from typing import Any

from cute.core.numeric import (
    DTYPES,
    BFloat16,
    Boolean,
    DType,
    Float,
    Float32,
    Int16,
    Int32,
    Int64,
    TFloat32,
    Uint16,
    Uint32,
    select,
)
from cute.dialects.ir.arithmetic import constant, scalar, value_of
from cute.dialects.ir.builder import Value, attribute_of, call_attributes, current
from cute.dialects.ir.types import register_text
from cute.dialects.lowering.memory import bit_width, bitcast
from cute.dialects.targets import foreign
from cute.dialects.targets.cpu.abi import shuffle_sources
from cute.isa.amd.instructions import MFMA_OPCODES

RULES: dict[str, Callable[..., Value | None]] = {}

_CONSTANT_POINTER = "!llvm.ptr<4>"
_BLOCK_COUNTS, _BLOCK_SIZES = 0, 12
"""Offsets among the implicit arguments of code object version 5."""
_GROUP_SEGMENT_SIZE = 28
"""An offset in the dispatch packet."""
_RAW_BUFFER = 4 << 15 | 7 << 12
"""The last word of a buffer descriptor. Its data format, here 32-bit floats, must not be 0."""
_HW_ID_BIT = 4
"""The operand of `s_getreg_b32` for the lowest bit of the HW_ID register."""
_CYCLES_PER_SLEEP, _CYCLES_PER_NANOSECOND = 64, 2
_ORDERS = {"relaxed": "2", "acquire": "4", "release": "5", "acq_rel": "6"}
_SCOPES = {"warp": "wavefront", "cta": "workgroup", "gpu": "agent"}
_OPERATIONS = {"exch": 0, "add": 1, "and": 3, "or": 5, "xor": 6, "max": 7, "min": 8}
_OPERATIONS |= {"umax": 9, "umin": 10, "fadd": 11, "inc": 15, "dec": 16}
"""The values of MLIR's `AtomicBinOp`."""
_APPROXIMATIONS = {"ex2": "exp2", "lg2": "log", "rcp": "rcp", "rsqrt": "rsq", "sqrt": "sqrt"}
_FNUZ_NAMES = {"e4m3fnuz": "fp8", "e5m2fnuz": "bf8"}


def lowers(function: Callable[..., Value | None]) -> Callable[..., Value | None]:
    """Register the rule for the op with this function's name. Any result type is passed first."""
    RULES[function.__name__] = function
    return function


def _intrinsic(name: str, result: str | None, *operands: Any) -> Any:
    """Call `llvm.amdgcn.<name>`. Python ints are passed as i32."""
    values = [
        x if isinstance(x, Value) else value_of(x, Int32 if type(x) is int else type(x))
        for x in operands
    ]
    builder, attributes = current(), call_attributes(f"llvm.amdgcn.{name}", values)
    if result is None:
        return builder.operation("llvm.call_intrinsic", (), values, attributes)
    return builder.value("llvm.call_intrinsic", result, *values, **attributes)


def _known(value: Value) -> int | None:
    return value.facts.low if value.facts.low == value.facts.high else None


def _field(pointer: str, offset: int, dtype: DType) -> Any:
    """Read from the structure that the intrinsic `pointer` gives the address of."""
    builder, base = current(), _intrinsic(pointer, _CONSTANT_POINTER)
    step = {"elem_type": "i8", "rawConstantIndices": f"array<i32: {offset}>"}
    place = builder.value("llvm.getelementptr", _CONSTANT_POINTER, base, **step)
    return scalar(builder.value("llvm.load", register_text(dtype), place), dtype)


def _lane() -> Any:
    return scalar(_intrinsic("mbcnt.hi", "i32", -1, _intrinsic("mbcnt.lo", "i32", -1, 0)), Int32)


@lowers
def special_register(result: str, register: str) -> Value:
    name, _, axis = register.partition(".")
    match name:
        case "tid" | "ctaid":
            unit = "workitem" if name == "tid" else "workgroup"
            found = scalar(_intrinsic(f"{unit}.id.{axis}", result), Int32)
        case "ntid":
            found = _field("implicitarg.ptr", _BLOCK_SIZES + 2 * "xyz".index(axis), Uint16)
        case "nctaid":
            found = _field("implicitarg.ptr", _BLOCK_COUNTS + 4 * "xyz".index(axis), Int32)
        case "dynamic_smem_size":
            found = _field("dispatch.ptr", _GROUP_SEGMENT_SIZE, Int32)
        case _:
            assert name == "laneid", f"a target without clusters has no register {register}"
            found = _lane()
    return value_of(found, Int32)


@lowers
def shared_array(result: str, start: int, count: int, element: str) -> Value:
    """A block's LDS starts at address 0."""
    return constant(start, Int32)


@lowers
def trap(values: list[Value], error: str, message: str) -> None:
    current().operation("llvm.intr.trap")


@lowers
def call(result: str, words: list[Value], symbol: str, source: str, types: str) -> Value:
    return foreign.call(symbol, types, words, current().scope.function.entry.owner.parent)


@lowers
def approximate(result: str, x: Value, function: str) -> Value:
    def apply(name: str, operand: Any) -> Any:
        return scalar(_intrinsic(name, result, operand), Float32)

    given = scalar(x, Float32)
    if function in _APPROXIMATIONS:
        found = apply(_APPROXIMATIONS[function], given)
    elif function == "tanh":  # Near 0 the formula would cancel, so the series takes over.
        formula = 1 - 2 * apply("rcp", apply("exp2", given * (2 * math.log2(math.e))) + 1)
        found = select(abs(given) < 0.125, given * (1 - given * given * (1 / 3)), formula)
    else:  # The instructions take revolutions, not radians.
        found = apply(function, apply("fract", given * (1 / math.tau)))
    return value_of(found, Float32)


@lowers
def permute_bytes(result: str, low: Value, high: Value, selector: Value) -> Value:
    """`v_perm_b32` has a byte for each index, where `prmt` has a nibble with a sign flag."""
    nibbles, ones = scalar(selector, Uint32), 0x01010101
    spread = sum((nibbles >> 4 * byte & 15) << 8 * byte for byte in range(4))
    chosen = scalar(_intrinsic("perm", result, high, low, spread & 7 * ones), Uint32)
    signs, flagged = (chosen >> 7 & ones) * 0xFF, (spread >> 3 & ones) * 0xFF
    return value_of(chosen & ~flagged | signs & flagged, Uint32)


@lowers
def logic(result: str, a: Value, b: Value, c: Value, table: int) -> Value:
    """The function's algebraic normal form: an XOR of products of the operands."""
    inputs, found = [scalar(each, Int32) for each in (c, b, a)], Int32(0)
    for term in range(8):
        if reduce(xor, (table >> row & 1 for row in range(8) if row & term == row)):
            found ^= reduce(and_, (x for at, x in enumerate(inputs) if term >> at & 1), Int32(-1))
    return value_of(found, Int32)


@lowers
def hidden_zero(result: str) -> Value:
    """One bit of a hardware register, shifted out."""
    return value_of(scalar(_intrinsic("s.getreg", result, _HW_ID_BIT), Uint32) >> 1, Uint32)


@lowers
def pack_fnuz(result: str, low: Value, high: Value, element: str) -> Value:
    word = _intrinsic(f"cvt.pk.{_FNUZ_NAMES[element]}.f32", "i32", low, high, 0, Boolean(False))
    return current().pure("arith.trunci", result, word)


@lowers
def unpack_fnuz(result: str, word: Value, element: str) -> Value:
    value: Value = _intrinsic(f"cvt.f32.{_FNUZ_NAMES[element]}", result, word, 0)
    return value


def _pointer(address: Value) -> Value:
    is_shared = address.type == "i32"
    return current().pure("llvm.inttoptr", "!llvm.ptr<3>", address) if is_shared else address


def _scope(scope: str) -> dict[str, Any]:
    """LLVM's default scope is the whole system."""
    return {} if scope == "sys" else {"syncscope": attribute_of(_SCOPES[scope])}


def _ordered(element: str, order: str, scope: str) -> dict[str, Any]:
    size = DTYPES[element].width // 8
    return {"ordering": _ORDERS[order], "alignment": str(size), **_scope(scope)}


@lowers
def atomic(
    result: str,
    address: Value,
    value: Value,
    expected: Value | None,
    operation: str,
    element: str,
    order: str,
    scope: str,
) -> Value:
    builder, pointer, dtype = current(), _pointer(address), DTYPES[element]
    if expected is not None:
        bits = f"i{dtype.width}"
        pair = builder.value(
            "llvm.cmpxchg",
            f"!llvm.struct<({bits}, i1)>",
            pointer,
            bitcast(expected, bits),
            bitcast(value, bits),
            success_ordering=_ORDERS[order],
            failure_ordering=_ORDERS["acquire" if order.startswith("acq") else "relaxed"],
            **_scope(scope),
        )
        old = builder.value("llvm.extractvalue", bits, pair, position="array<i64: 0>")
        return bitcast(old, result)
    prefix = "f" if issubclass(dtype, Float) else "u" if element[0] == "u" else ""
    code = _OPERATIONS.get(prefix + operation, _OPERATIONS[operation])
    attributes = _ordered(element, order, scope)
    return builder.value("llvm.atomicrmw", result, pointer, value, bin_op=str(code), **attributes)


@lowers
def atomic_load(result: str, address: Value, element: str, order: str, scope: str) -> Value:
    attributes = _ordered(element, order, scope)
    bits = current().value("llvm.load", f"i{bit_width(result)}", _pointer(address), **attributes)
    return bitcast(bits, result)


@lowers
def atomic_store(address: Value, value: Value, element: str, order: str, scope: str) -> None:
    operands = [bitcast(value, f"i{bit_width(value.type)}"), _pointer(address)]
    current().operation("llvm.store", (), operands, _ordered(element, order, scope))


@lowers
def fence(scope: str, order: str = "acq_rel") -> None:
    current().operation("llvm.fence", attributes={"ordering": _ORDERS[order], **_scope(scope)})


def _synchronize(barrier: str, scope: str) -> None:
    fence(scope, "release")
    _intrinsic(barrier, None)
    fence(scope, "acquire")


@lowers
def sync_warp(mask: Value) -> None:
    """The lanes of a wave run in lockstep, so this only restrains the compiler."""
    _synchronize("wave.barrier", "warp")


@lowers
def barrier_sync(name: Value, threads: Value | None) -> None:
    _synchronize("s.barrier", "cta")


@lowers
def shuffle(result: str, value: Value, lane: Value, clamp: Value, mask: Value, mode: str) -> Value:
    size = current().target.warp_size
    is_whole_wave = _known(clamp) == size - 1
    if mode == "idx" and is_whole_wave and (fixed := _known(lane)) is not None:
        uniform: Value = _intrinsic("readlane", result, value, fixed % size)
        return uniform
    own = _lane()
    sources, bound = shuffle_sources(own, scalar(lane, Int32), scalar(clamp, Int32), size)
    source = sources[mode]
    if not (is_whole_wave and mode in ("idx", "bfly")):
        source = select(source >= bound if mode == "up" else source <= bound, source, own)
    moved: Value = _intrinsic("ds.bpermute", result, source * 4, value)
    return moved


@lowers
def vote(result: str, predicate: Value, mask: Value, question: str) -> Value:
    def ballot(condition: Any) -> Any:
        return scalar(_intrinsic("ballot", "i64", condition), Int64) & scalar(mask, Int64)

    holds = scalar(predicate, Boolean)
    match question:
        case "ballot":
            return value_of(ballot(holds), Int64)
        case "any":
            return value_of(ballot(holds) != 0, Boolean)
        case "all":
            return value_of(ballot(~holds) == 0, Boolean)
    return value_of((ballot(holds) == 0) | (ballot(~holds) == 0), Boolean)


@lowers
def sleep(nanoseconds: Value) -> None:
    """`s_sleep` takes a constant of 7 bits. A run-time duration gets the shortest sleep."""
    cycles = (_known(nanoseconds) or 0) * _CYCLES_PER_NANOSECOND
    _intrinsic("s.sleep", None, min(max(cycles // _CYCLES_PER_SLEEP, 1), 127))


@lowers
def mfma(result: str, a: Value, b: Value, c: Value, opcode: str) -> Value:
    """LLVM's names leave out the number of blocks, and join the shape to some of the types."""
    known = MFMA_OPCODES[opcode]
    output, shape, *inputs = (part for part in opcode.split("_") if part != f"{known.blocks}b")
    count, suffix = known.inputs_per_lane, ".".join(inputs)
    if known.a.width == 8:
        operand, is_joined = f"i{8 * count}", count == 4
    else:
        held_as = Int16 if known.a is BFloat16 else known.a
        operand = register_text(held_as, count if count > 1 else None)
        is_joined = known.a is not TFloat32
    name = f"mfma.{output}.{shape}{'' if is_joined else '.'}{suffix}{'.1k' * (known.a is BFloat16)}"
    sums = register_text(known.c, known.outputs_per_lane if known.outputs_per_lane > 1 else None)
    operands = bitcast(a, operand), bitcast(b, operand), bitcast(c, sums)
    return bitcast(_intrinsic(name, sums, *operands, 0, 0, 0), result)


def _descriptor(base: Value, size: Value) -> Value:
    records = Int64(scalar(size, Uint32))
    made: Value = _intrinsic(
        "make.buffer.rsrc", "!llvm.ptr<8>", base, Int16(0), records, _RAW_BUFFER
    )
    return made


def _words(text: str) -> str:
    bits = bit_width(text)
    return f"i{bits}" if bits <= 32 else f"vector<{bits // 32}xi32>"


@lowers
def buffer_load(result: str, base: Value, bytes: Value, offset: Value) -> Value:
    descriptor = _descriptor(base, bytes)
    return bitcast(
        _intrinsic("raw.ptr.buffer.load", _words(result), descriptor, offset, 0, 0), result
    )


@lowers
def buffer_store(base: Value, bytes: Value, offset: Value, value: Value) -> None:
    data = bitcast(value, _words(value.type))
    _intrinsic("raw.ptr.buffer.store", None, data, _descriptor(base, bytes), offset, 0, 0)
