"""Python's operators as `arith` ops, on scalars and vectors alike.

Where MLIR leaves a result undefined, as for a long shift, this gives what NumPy gives.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from mlir import ir

from cute.core import numeric
from cute.core.facts import Facts
from cute.core.layout import Layout
from cute.core.numeric import (
    COMPARISONS,
    BFloat16,
    Boolean,
    DType,
    Float8E8M0FNU,
    Float16,
    Float32,
    Float64,
    Int64,
    Integer,
    Numeric,
    Uint8,
)
from cute.core.numeric.operations import PLAIN_INTEGERS
from cute.dialects.ir import builder as building
from cute.dialects.ir.types import register_text, run_time_leaves
from cute.errors import CuteError, RunTimeCheckError

if TYPE_CHECKING:
    from cute.dialects.ir.builder import Value

_SIGNED = {"eq": 0, "ne": 1, "lt": 2, "le": 3, "gt": 4, "ge": 5}
_UNSIGNED = {"eq": 0, "ne": 1, "lt": 6, "le": 7, "gt": 8, "ge": 9}
_FLOAT = {"eq": 1, "gt": 2, "ge": 3, "lt": 4, "le": 5, "ne": 13}  # Only `ne` holds for a NaN.
_WRAPPING = {"add": "addi", "sub": "subi", "mul": "muli", "and": "andi", "or": "ori", "xor": "xori"}
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "or": 0, "xor": 0}
_FUSED = ("fma", "fms", "fnma")
"""``a * b + c``, ``a * b - c`` and ``c - a * b``, each rounded once."""

CONTRACTIBLE = "#arith.fastmath<contract>"
"""Marks a multiply that `lowering/contraction.py` may fuse with an add."""


def constant(number: Any, dtype: DType) -> Value:
    builder, text = building.current(), register_text(dtype)
    if not dtype.has_arithmetic:
        exact = dtype.zero
        exact.value = number
        return builder.pure("arith.constant", text, value=f"{exact.bits} : {text}")
    if text[0] != "i":
        attribute = ir.FloatAttr.get(builder.type(text), number)
        return builder.pure("arith.constant", text, value=attribute)
    literal = str(bool(number)).lower() if dtype is Boolean else f"{int(number)} : {text}"
    return builder.pure("arith.constant", text, value=literal).with_facts(
        Facts.exactly(int(number))
    )


def value_of(x: Any, dtype: DType) -> Value:
    """Any scalar as an SSA value of `dtype`."""
    if type(x) is int and (limits := PLAIN_INTEGERS.get(dtype)) and limits.low <= x <= limits.high:
        return constant(x, dtype)
    value = x.value if type(x) is dtype else dtype(x).value
    return value if isinstance(value, building.Value) else constant(value, dtype)


def scalar(value: Value, dtype: DType, facts: Facts | None = None) -> Any:
    """The scalar of `dtype` that holds `value`, of which nothing but `facts` is known."""
    if dtype.storage:  # Its own constructor may take the bits for a number.
        made = object.__new__(dtype)
        Numeric.__init__(made, scalar(value, dtype.storage, facts).value)
        return made
    return dtype(value.with_facts(facts or dtype.limits) if issubclass(dtype, Integer) else value)


def broadcast(value: Value, lanes: int | None) -> Value:
    if lanes is None or value.lanes is not None:
        return value
    return building.current().pure("vector.broadcast", f"vector<{lanes}x{value.type}>", value)


class _Emitter:
    """Emits ops on operands of one element type and one vector length."""

    def __init__(self, dtype: DType, lanes: int | None) -> None:
        self.builder, self.dtype, self.lanes = building.current(), dtype, lanes
        self.type = register_text(dtype, lanes)

    def lift(self, x: Any) -> Value:
        value = x if isinstance(x, building.Value) else value_of(x, self.dtype)
        return value if self.lanes is None else broadcast(value, self.lanes)

    def op(self, name: str, *operands: Any, **attributes: str) -> Value:
        name = name if "." in name else f"arith.{name}"
        return self.builder.pure(name, self.type, *map(self.lift, operands), **attributes)

    def compare(self, operator: str, a: Any, b: Any) -> Value:
        if issubclass(self.dtype, Integer):
            name, code = "arith.cmpi", (_SIGNED if self.dtype.signed else _UNSIGNED)[operator]
        else:
            name, code = "arith.cmpf", _FLOAT[operator]
        result = register_text(Boolean, self.lanes)
        return self.builder.pure(name, result, self.lift(a), self.lift(b), predicate=str(code))

    def logic(self, name: str, a: Value, b: Value) -> Value:
        return self.builder.pure(f"arith.{name}", a.type, a, b)

    def signs_differ(self, remainder: Value, divisor: Any) -> Value:
        """Whether a truncated division must step down to reach the floor."""
        negative = self.compare("lt", remainder, 0), self.compare("lt", divisor, 0)
        return self.logic("andi", self.compare("ne", remainder, 0), self.logic("xori", *negative))


class _IntegerEmitter(_Emitter):
    dtype: type[Integer]

    def facts(self, x: Any) -> Facts:
        is_vector = isinstance(x, building.Value) and x.lanes is not None
        return self.dtype.limits if is_vector else numeric.facts_of(x)

    def apply(self, operator: str, a: Any, b: Any = None) -> Value:
        if operator in ("add", "mul") and type(a) is int:
            a, b = b, a
        if type(b) is int and _RIGHT_IDENTITY.get(operator) == b:
            return self.lift(a)
        if operator in _WRAPPING:
            return self.op(_WRAPPING[operator], a, b)
        signed = "s" if self.dtype.signed else "u"
        match operator:
            case "neg":
                return self.op("subi", 0, a)
            case "abs":
                return self.op("maxsi", a, self.op("subi", 0, a)) if self.dtype.signed else a
            case "invert":
                return self.op("xori", a, -1)
            case "min" | "max":
                return self.op(f"{operator}{signed}i", a, b)
            case "floordiv" | "mod":
                return self.divide(operator == "mod", a, b)
            case "lshift" | "rshift":
                return self.shift("shli" if operator == "lshift" else f"shr{signed}i", a, b)
        assert operator == "pow", operator
        return self.power(a, numeric.check_exponent(b))

    def power(self, base: Any, exponent: int) -> Value:
        if exponent < 2:
            return self.lift(base if exponent else 1)
        root = self.power(base, exponent // 2)
        square = self.op("muli", root, root)
        return self.op("muli", square, base) if exponent % 2 else square

    def shift(self, name: str, a: Any, count: Any) -> Value:
        longest = self.dtype.width - 1
        if self.facts(count).within(Facts(0, longest)):
            return self.op(name, a, count)
        limited = self.op("minui", count, longest)
        shifted = self.op(name, a, limited)
        if name == "shrsi":
            return shifted
        return self.op("select", self.compare("eq", limited, count), shifted, 0)

    def divide(self, modulo: bool, a: Any, b: Any) -> Value:
        if type(b) is int and b > 0 and b & (b - 1) == 0:
            # An arithmetic shift floors, and a mask is the floored remainder, for either sign.
            shift = "shrsi" if self.facts(a).low < 0 else "shrui"
            return self.op("andi", a, b - 1) if modulo else self.op(shift, a, b.bit_length() - 1)
        known = self.facts(b)
        if not known.low <= 0 <= known.high:
            return self.divide_by_nonzero(modulo, a, b, known)
        if not self.builder.scope.function.is_kernel and self.lanes is None:
            message = "division by zero\nFix: guard the division with an `if`."
            require(self.compare("ne", b, 0), RunTimeCheckError, message, ())
        is_zero = self.compare("eq", b, 0)
        result = self.divide_by_nonzero(modulo, a, self.op("select", is_zero, 1, b), known)
        return result if modulo else self.op("select", is_zero, 0, result)

    def divide_by_nonzero(self, modulo: bool, a: Any, b: Any, known: Facts) -> Value:
        if self.facts(a).low >= 0 and known.low >= 0:
            return self.op("remui" if modulo else "divui", a, b)
        if known.low <= -1 <= known.high:
            # The lowest integer divided by -1 traps on some processors.
            is_minus_one = self.compare("eq", b, -1)
            a = self.op("select", is_minus_one, self.op("subi", 0, a), a)
            b = self.op("select", is_minus_one, 1, b)
        remainder = self.op("remsi", a, b)
        truncated = remainder if modulo else self.op("divsi", a, b)
        floored = self.op("addi", truncated, b if modulo else -1)
        return self.op("select", self.signs_differ(remainder, b), floored, truncated)


class _FloatEmitter(_Emitter):
    def fuse(self, operator: str, a: Any, b: Any, c: Any) -> Value:
        a = self.op("negf", a) if operator == "fnma" else a
        return self.op("llvm.intr.fma", a, b, self.op("negf", c) if operator == "fms" else c)

    def apply(self, operator: str, a: Any, b: Any = None) -> Value:
        match operator:
            case "mul" if self.builder.is_tracing and self.builder.scope.function.is_kernel:
                return self.apply("contractible_mul", a, b)
            case "contractible_mul":
                return self.op("mulf", a, b, fastmath=CONTRACTIBLE)
            case "neg" | "abs":
                return self.op("negf" if operator == "neg" else "math.absf", a)
            case "floor" | "ceil" | "trunc" | "roundeven":
                return self.op(f"math.{operator}", a)
            case "min" | "max":
                # As Python's: the first operand, unless the second is strictly beyond it.
                beyond = self.compare("lt" if operator == "min" else "gt", b, a)
                return self.op("select", beyond, b, a)
            case "pow":
                return (
                    self.op("mulf", a, a)
                    if isinstance(b, float) and b == 2
                    else self.op("math.powf", a, b)
                )
            case "floordiv" | "mod":
                return self.divide(operator == "mod", a, b)
        return self.op("divf" if operator == "truediv" else f"{operator}f", a, b)

    def divide(self, modulo: bool, a: Any, b: Any) -> Value:
        if self.dtype.width == 16 and not modulo:  # Rounding at each step would miss by a few.
            wide = (convert(self.lift(x), self.dtype, Float32) for x in (a, b))
            return convert(apply("floordiv", Float32, *wide), Float32, self.dtype)
        remainder = self.op("remf", a, b)
        step_down = self.signs_differ(remainder, b)
        if modulo:
            floored = self.op("select", step_down, self.op("addf", remainder, b), remainder)
            return self.op("math.copysign", floored, b)
        quotient = self.op("math.roundeven", self.op("divf", self.op("subf", a, remainder), b))
        floored = self.op("select", step_down, self.op("subf", quotient, 1), quotient)
        plain = self.op("divf", a, b)
        signed = self.op("math.copysign", floored, plain)
        return self.op("select", self.compare("eq", b, 0), plain, signed)


def apply(operator: str, dtype: DType, *operands: Any) -> Value:
    """Emit `operator`. Constants and scalars are broadcast if another operand is a vector."""
    lanes, limits = None, dtype.limits if issubclass(dtype, Integer) else None
    for x in operands:
        if lanes is None and isinstance(x, building.Value):
            lanes = x.lanes
    emitter = (_IntegerEmitter if limits else _FloatEmitter)(dtype, lanes)
    if operator == "select":
        return emitter.op("select", *operands)
    if operator in _FUSED:
        return _FloatEmitter(dtype, lanes).fuse(operator, *operands)
    if operator in COMPARISONS:
        result = emitter.compare(operator, *operands)
        values = (x for x in operands if isinstance(x, building.Value))
        if operator == "eq" and [value.lane for value in values] == ["distinct"]:
            result.lane = "one"
        return result
    result = emitter.apply(operator, *operands)
    return result.with_facts(limits) if limits else result


def multiply_add(dtype: DType, a: Any, b: Any, c: Value) -> Value:
    """``a * b + c`` for code that lowering generates: one FMA, unless contraction is turned off."""
    if issubclass(dtype, Integer) or not building.current().contracts:
        return apply("add", dtype, apply("mul", dtype, a, b), c)
    return apply("fma", dtype, a, b, c)


def convert(value: Value, source: DType, target: DType) -> Value:
    builder, result = building.current(), register_text(target, value.lanes)
    if (source.storage or source) is (target.storage or target):
        return value
    is_packed = source.width == 4 or (source.width == 8 and source.has_arithmetic)
    is_packed |= source is Float8E8M0FNU and target is BFloat16
    to_halves = target in (Float16, BFloat16) and builder.scope.function.is_kernel
    if is_packed and to_halves and (value.lanes or 1) * source.width % 32 == 0:
        widened: Value = builder.emit("cute.widen", result, values=value, element=source.short_name)
        return widened
    if source is Float8E8M0FNU:  # Its range is wider than that of Float16.
        floats = register_text(Float32, value.lanes)
        scales = builder.emit("cute.decode_float", floats, values=value, element=source.short_name)
        return convert(scales, Float32, target)
    if not source.has_arithmetic:
        if source.width == 6:  # It is decoded from a byte, and encoded to one.
            value = builder.pure("arith.extui", register_text(Uint8, value.lanes), value)
        halves = register_text(Float16, value.lanes)
        exact = builder.emit("cute.decode_float", halves, values=value, element=source.short_name)
        return convert(exact, Float16, target)
    if not target.has_arithmetic:
        wide = value if issubclass(source, Float64) else convert(value, source, Float32)
        text = register_text(Uint8, value.lanes) if target.width == 6 else result
        bits: Value = builder.emit(
            "cute.encode_float", text, values=wide, element=target.short_name
        )
        return bits if text == result else builder.pure("arith.trunci", result, bits)
    if target is Boolean:
        return apply("ne", source, value, source(0).value).with_facts(Boolean.limits)
    if issubclass(source, Integer) and issubclass(target, Integer):
        known = value.facts.wrapped(target.limits)
        if source.width == target.width:
            return value.with_facts(known)
        widen = "extsi" if source.signed else "extui"
        name = "trunci" if target.width < source.width else widen
        return builder.pure(f"arith.{name}", result, value).with_facts(known)
    if issubclass(source, Integer):
        return builder.pure("arith.sitofp" if source.signed else "arith.uitofp", result, value)
    if issubclass(target, Integer):
        # `arith.fptosi` would be undefined out of range.
        wide = convert(value, source, Float32) if source.width < 32 else value
        name = "llvm.fptosi.sat" if target.signed else "llvm.fptoui.sat"
        attributes = building.call_attributes(name, [wide])
        return builder.pure("llvm.call_intrinsic", result, wide, **attributes).with_facts(
            target.limits
        )
    if result == value.type:
        return value
    if source.width == 16 and target.width != 32:
        return convert(convert(value, source, Float32), Float32, target)
    return builder.pure(
        "arith.extf" if target.width > source.width else "arith.truncf", result, value
    )


def reinterpret(value: Value, target: DType) -> Value:
    if (text := register_text(target, value.lanes)) != value.type:
        value = building.current().pure("llvm.bitcast", text, value)
    return value.with_facts(target.limits) if issubclass(target, Integer) else value


def require(
    condition: Value, error: type[CuteError], message: str, values: tuple[Any, ...]
) -> None:
    """Emit a check. Static values go into its message now; run-time integers stay ``{}``."""
    shown: list[Value] = []

    def text(x: Any) -> str:
        escaped = str(x).replace("{", "{{").replace("}", "}}")
        if isinstance(x, Layout):
            shown.extend(value_of(leaf, Int64) for leaf in run_time_leaves(x))
            return re.sub(r"\?(\{\{.*?\}\})?", "{}", escaped)
        if isinstance(x, Integer) and not x.is_constant:
            shown.append(value_of(x, Int64))
            return "{}"
        return escaped

    complete = message.format(*map(text, values))
    building.current().emit(
        "cute.require", condition=condition, values=shown, error=error.__name__, message=complete
    )
