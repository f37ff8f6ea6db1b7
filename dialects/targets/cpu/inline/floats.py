"""Arithmetic on floats, conversions and comparisons. Narrow types are computed in float64."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from cute.core.numeric import (
    BFloat16,
    Boolean,
    Float32,
    Float64,
    Int32,
    TFloat32,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    select,
)
from cute.dialects.ir.builder import current
from cute.dialects.lowering.floats import (
    canonical_nan,
    decode_float,
    encode_float,
    extreme,
    odd_sum,
    to_odd_float32,
)
from cute.dialects.targets.cpu.inline import narrow_floats
from cute.dialects.targets.cpu.inline.instruction import (
    FLOAT_MODELS,
    MODELS,
    Instruction,
    Type,
    listed,
    models,
    operation,
    packed,
    unsigned,
)
from cute.dialects.targets.cpu.inline.integers import LOGIC, clamped
from cute.dialects.targets.cpu.inline.syntax import require
from cute.isa.target import Feature

_ROUNDINGS = ("rn", "rz", "rm", "rp")
_TO_INTEGERS = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_APPROXIMATE = {"ex2": "exp2", "lg2": "log2", "sin": "sin", "cos": "cos", "tanh": "tanh"}
_NATIVE = {"add": "arith.addf", "sub": "arith.subf", "mul": "arith.mulf"}
_ORDERS = ("eq", "ne", "lt", "le", "gt", "ge")
_OF_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_TF32_DROPPED = 13
_LARGEST_TF32 = math.ldexp(2 - 2.0**-10, 127)


def _flushed(x: Any) -> Any:
    bits = x.bitcast(dtype := unsigned(x.width))
    sign = bits & dtype(1) << x.width - 1
    return select((bits ^ sign) >> x.mantissa_width == 0, sign, bits).bitcast(type(x))


def _canonical(x: Any) -> Any:
    """A NaN becomes the one that a GPU computes. Only a `Float64` keeps its payload."""
    if x.width == 64:
        return x
    nan = canonical_nan(type(x))
    return select(x != x, nan, x.bitcast(type(nan))).bitcast(type(x))


def _largest(dtype: Any) -> float:
    if math.isfinite(dtype.largest):
        return float(dtype.largest)
    return math.ldexp(2 - 2.0**-dtype.mantissa_width, 2 ** (dtype.exponent_width - 1) - 1)


def _within(x: Any, largest: float) -> Any:
    return select(x > largest, largest, select(x < -largest, -largest, x))


def _narrowed(x: Any, dtype: Any, rounding: str) -> Any:
    """Round a `Float64` to `dtype`. It must be exact, or the result of round-to-odd."""
    nearest = (to_odd_float32(x) if dtype.width == 16 else x).to(dtype)
    if rounding == "rn":
        return nearest
    bits, back = unsigned(dtype.width), Float64(nearest)
    is_beyond, is_short = abs(back) > abs(x), abs(back) < abs(x)
    grows = Boolean({"rz": False, "rp": x > 0, "rm": x < 0}[rounding])
    return (nearest.bitcast(bits) - bits(is_beyond & ~grows) + bits(is_short & grows)).bitcast(
        dtype
    )


def _odd_sum(a: Any, b: Any, rounding: str) -> Any:
    """A round-to-odd sum, for `_narrowed`. When rounding down, an exact zero is negative."""
    return -odd_sum(-a, -b) if rounding == "rm" else odd_sum(a, b)


class _FloatModifiers:
    """The modifiers that say how operands are read, and how a result is rounded and limited."""

    def __init__(self, inst: Instruction, dtype: Any) -> None:
        self.dtype, self.rounding = dtype, inst.take(_ROUNDINGS, "rn")
        self.flushes = inst.has("ftz")
        self.limits = [each for each in ("satfinite", "sat", "relu") if inst.has(each)]

    def widened(self, x: Any) -> Any:
        return Float64(_flushed(x) if self.flushes else x)

    def limited(self, x: Any) -> Any:
        if "satfinite" in self.limits:
            x = _within(x, _largest(self.dtype))
        if "sat" in self.limits:
            x = select(x > 1, 1, select(x > 0, x, 0))
        return select(x <= 0, 0, x) if "relu" in self.limits else x

    def __call__(self, x: Any) -> Any:
        result = _narrowed(self.limited(x), self.dtype, self.rounding)
        return _flushed(result) if self.flushes else result


def _compute(inst: Instruction, kind: Type, count: int, function: Callable[..., Any]) -> None:
    """`function` gets the rounding, and then `Float64`s."""
    modifiers = _FloatModifiers(inst, kind.dtype)
    require(modifiers.rounding == "rn" or kind.dtype is not Float64)

    def apply(*operands: Any) -> Any:
        return _canonical(
            modifiers(function(modifiers.rounding, *map(modifiers.widened, operands)))
        )

    inst.compute(kind, count, apply)


@models(FLOAT_MODELS, "add sub mul")
def _basic(inst: Instruction, kind: Type) -> None:
    """A float64 has enough extra bits that double rounding to nearest is harmless."""

    def apply(rounding: str, a: Any, b: Any) -> Any:
        if rounding == "rn" or inst.opcode == "mul":
            return operation(_NATIVE[inst.opcode], a, b)
        return _odd_sum(a, -b if inst.opcode == "sub" else b, rounding)

    _compute(inst, kind, 2, apply)


@models(FLOAT_MODELS, "fma mad")
def _fused(inst: Instruction, kind: Type) -> None:
    def apply(rounding: str, a: Any, b: Any, c: Any) -> Any:
        if rounding == "rn" and kind.dtype.width > 16:
            return Float64(operation("math.fma", *map(kind.dtype, (a, b, c))))
        return _odd_sum(a * b, c, rounding)

    _compute(inst, kind, 3, apply)


@models(FLOAT_MODELS, "div")
def _divide(inst: Instruction, kind: Type) -> None:
    """`div.approx` multiplies by the reciprocal, which for a huge divisor is 0."""
    most = 2.0**126 if inst.take(("approx", "full")) == "approx" else math.inf
    _compute(inst, kind, 2, lambda _, a, b: a / select(abs(b) > most, b * math.inf, b))


@models(FLOAT_MODELS, f"rcp sqrt rsqrt {' '.join(_APPROXIMATE)}")
def _function(inst: Instruction, kind: Type) -> None:
    """An approximate instruction is modelled as correctly rounded."""

    def apply(_: str, x: Any) -> Any:
        if inst.opcode in _APPROXIMATE:
            return operation(f"math.{_APPROXIMATE[inst.opcode]}", x)
        x = x if inst.opcode == "rcp" else operation("math.sqrt", x)
        return x if inst.opcode == "sqrt" else 1 / x

    inst.skip("approx")
    _compute(inst, kind, 1, apply)


@models(FLOAT_MODELS, "neg abs")
def _sign(inst: Instruction, kind: Type) -> None:
    _compute(inst, kind, 1, lambda _, x: getattr(operator, inst.opcode)(x))


@models(FLOAT_MODELS, "copysign")
def _copy_sign(inst: Instruction, kind: Type) -> None:
    inst.compute(kind, 2, lambda sign, size: operation("math.copysign", size, sign))


@models(FLOAT_MODELS, "min max")
def _extreme(inst: Instruction, kind: Type) -> None:
    keeps_nan, by_magnitude = inst.has("NaN"), inst.has("xorsign") and inst.has("abs")
    if inst.operand_count == 4:
        require(kind == Type(Float32) and not by_magnitude)
        current().target.check(f"`{inst.opcode}` of three floats", Feature.PACKED_F32)
        size = abs if inst.has("abs") else operator.pos
        pair = partial(extreme, inst.opcode, nan_wins=keeps_nan)
        return _compute(inst, kind, 3, lambda _, *xs: reduce(pair, map(size, xs)))

    def choose(a: Any, b: Any) -> Any:
        return extreme(inst.opcode, a, b, nan_wins=keeps_nan)

    def apply(_: str, a: Any, b: Any) -> Any:
        if not by_magnitude:
            return choose(a, b)
        sign = (a.bitcast(Uint64) ^ b.bitcast(Uint64)).bitcast(Float64)
        return operation("math.copysign", choose(abs(a), abs(b)), sign)

    return _compute(inst, kind, 2, apply)


def _to_integer(inst: Instruction, source: Type, target: Any, x: Any) -> Any:
    if not source.is_float:
        return clamped(x, target) if inst.has("sat") else target(x)
    inst.skip("sat")
    x = Float64(_flushed(x) if inst.has("ftz") and source.dtype is Float32 else x)
    whole = target(operation(f"math.{_TO_INTEGERS[inst.need(_TO_INTEGERS)]}", x))
    is_wide = 64 in (source.width, target.width)
    return select(x != x, target(1) << target.width - 1, whole) if is_wide else whole


def _to_tf32(inst: Instruction, x: Any) -> Any:
    """ptxas expands `.rna` into integer arithmetic, which treats a NaN as it does an infinity."""
    half, is_limited = 1 << _TF32_DROPPED - 1, inst.has("satfinite")
    if is_limited:
        x = _within(x, _LARGEST_TF32)
    if inst.has("relu"):
        x = select(x <= 0, 0, x)
    bits, rounding = x.bitcast(Uint32), inst.need(("rna", "rn", "rz"))
    added = {"rna": half, "rn": half - 1 + (bits >> _TF32_DROPPED & 1), "rz": 0}[rounding]
    nan = bits - 2 * half * is_limited if rounding == "rna" else canonical_nan(Float32)
    return select(x != x, nan, bits + added) >> _TF32_DROPPED << _TF32_DROPPED


def _to_floats(inst: Instruction, source: Type, target: Any, values: list[Any]) -> list[Any]:
    to_integer, modifiers = inst.take(_TO_INTEGERS), _FloatModifiers(inst, target)
    flushes, modifiers.flushes = modifiers.flushes, modifiers.flushes and target is Float32

    # Without a modifier these are a shift and a move, so a NaN keeps its bits.
    is_move = target is Float32 and source.dtype in (BFloat16, Float32)
    is_move = is_move and not (to_integer or flushes or modifiers.limits)

    def convert(x: Any) -> Any:
        if is_move:
            return (Uint32(x.bitcast(unsigned(x.width))) << 32 - x.width).bitcast(Float32)
        if source.is_float:
            x = x if x.has_arithmetic else decode_float(x.bitcast(Uint8), type(x))
            x = _flushed(x) if flushes and source.dtype is Float32 else x
        elif source.width == 64:  # A `Float64` would round it once too often.
            require(modifiers.rounding == "rn")
            x = to_odd_float32(x) if target.width == 16 else x.to(target)
        x = operation(f"math.{_TO_INTEGERS[to_integer]}", Float64(x)) if to_integer else Float64(x)
        if target.has_arithmetic:
            keeps_payload = source.width == 64 and target is Float32
            return modifiers(x) if keeps_payload else _canonical(modifiers(x))
        require(modifiers.rounding == "rn")
        return encode_float(Float32(modifiers.limited(x)), target)

    return [convert(each) for each in values]


def _pack(inst: Instruction, target: Any) -> None:
    """`cvt.pack`.

    For 8-bit types, the upper half of the result is the low half of a third operand.
    """
    require(inst.has("sat") and inst.has("s32") and (target.width == 16 or inst.has("b32")))
    result, high, low, *rest = inst.operands(3 + (target.width == 8))
    pair = packed([clamped(inst.read(each, Int32), target) for each in (low, high)])
    inst.write(result, packed([pair, *(inst.read(each, Uint16) for each in rest)]))


@models(MODELS, "cvt")
def _convert(inst: Instruction) -> None:
    if inst.has("pack"):
        return _pack(inst, inst.type().dtype)
    if narrow_floats.is_narrow(inst):
        return narrow_floats.convert(inst)
    target, source = inst.type(), inst.type()
    result, *operands = inst.operands(1 + max(target.lanes // source.lanes, 1))
    values = [x for each in reversed(operands) for x in inst.lanes(each, source)]
    require(len(values) == target.lanes and source.dtype is not TFloat32)
    if target.dtype is TFloat32:
        converted = [_to_tf32(inst, *values)]
    elif target.is_float:
        converted = _to_floats(inst, source, target.dtype, values)
    else:
        converted = [_to_integer(inst, source, target.dtype, *values)]
    return inst.write(result, packed(converted))


def _comparison(inst: Instruction, kind: Type) -> Callable[[Any, Any], Any]:
    if not kind.is_float:
        name = inst.need((*_ORDERS, *_OF_UNSIGNED))
        return getattr(operator, _OF_UNSIGNED.get(name, name))  # type: ignore[no-any-return]
    name = inst.need((*_ORDERS, *(f"{each}u" for each in _ORDERS), "num", "nan"))
    widened = _FloatModifiers(inst, kind.dtype).widened

    def compare(a: Any, b: Any) -> Any:
        a, b = widened(a), widened(b)
        has_nan = (a != a) | (b != b)
        if name in ("num", "nan"):
            return has_nan if name == "nan" else ~has_nan
        condition = getattr(operator, name[:2])(a, b)
        return condition | has_nan if name[2:] else condition & ~has_nan

    return compare


def _compared(inst: Instruction, kind: Type) -> tuple[Any, list[Any]]:
    """The destination, and two predicates.

    The second is that of the upper lane, or the first's negation.
    """
    logic = inst.take(LOGIC)
    result, a, b, *other = inst.operands(4 if logic else 3)
    found = list(map(_comparison(inst, kind), inst.lanes(a, kind), inst.lanes(b, kind)))
    found = [*found, ~found[0]][:2]
    if logic:
        found = [LOGIC[logic](each, inst.read(other[0], Boolean)) for each in found]
    return result, found


@models(MODELS, "setp")
def _set_predicates(inst: Instruction) -> None:
    results, found = _compared(inst, inst.type())
    inst.write_each(results, found[: len(listed(results))])


@models(MODELS, "set")
def _set(inst: Instruction) -> None:
    """True is 1.0 in a float, and every bit in an integer."""
    target, source = inst.type(), inst.type()
    result, found = _compared(inst, source)
    dtype = target.dtype if target.is_float else unsigned(target.width // source.lanes)
    true = dtype(1) if target.is_float else ~dtype(0)
    inst.write(result, packed([select(each, true, dtype(0)) for each in found[: source.lanes]]))
