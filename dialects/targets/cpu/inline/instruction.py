"""What an instruction's model uses: its modifiers, its operands and the register file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from cute.core.numeric import DTYPES, Boolean, DType, Float, Float32, Float64, Numeric, Uint32
from cute.dialects.ir.arithmetic import constant, scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.types import register_text
from cute.dialects.targets.cpu.inline.syntax import (
    FloatBits,
    Negated,
    Register,
    Statement,
    require,
)
from cute.isa.instructions import CHOICES

_Model = TypeVar("_Model", bound=Callable[..., Any])
Registers = dict[Register, Any]
"""Each holds an unsigned integer of its width, or a `Boolean`."""


class Type(NamedTuple):
    """A PTX type. A packed type such as `f16x2` has several `lanes` in one register."""

    dtype: DType
    lanes: int = 1

    @property
    def is_float(self) -> bool:
        return issubclass(self.dtype, Float)

    @property
    def width(self) -> int:
        return self.dtype.width * self.lanes


_TYPES = {name.replace("i", "s"): Type(x) for name, x in DTYPES.items() if x.width >= 8}
_TYPES |= {f"b{width}": _TYPES[f"u{width}"] for width in (8, 16, 32, 64)}
_TYPES |= {f"{name}x2": Type(x.dtype, 2) for name, x in _TYPES.items() if x.width < 64}
_TYPES["pred"] = Type(Boolean)

_SPECIAL = {
    f"%{name.replace('.', '_', name.startswith('cluster.'))}": name for name in CHOICES["register"]
}
_LANE_MASKS: dict[str, Callable[[Any], Any]] = {
    "%lanemask_eq": lambda own: own,
    "%lanemask_lt": lambda own: own - 1,
    "%lanemask_le": lambda own: own | own - 1,
    "%lanemask_gt": lambda own: ~(own | own - 1),
    "%lanemask_ge": lambda own: ~(own - 1),
}

MODELS: dict[str, Callable[[Instruction], None]] = {}
INTEGER_MODELS: dict[str, Callable[[Instruction, Type], None]] = {}
FLOAT_MODELS: dict[str, Callable[[Instruction, Type], None]] = {}
"""Models by opcode. The instruction's type suffix selects between the last two tables."""


def models(table: dict[str, Any], opcodes: str) -> Callable[[_Model], _Model]:
    def register(model: _Model) -> _Model:
        table.update(dict.fromkeys(opcodes.split(), model))
        return model

    return register


def unsigned(width: int) -> Any:
    return Boolean if width == 1 else DTYPES[f"u{width}"]


def literal(bits: int, width: int) -> Any:
    """A constant that is not folded in Python, whose floats would change a NaN's payload."""
    dtype = unsigned(width)
    return scalar(constant(bits != 0 if width == 1 else bits % 2**width, dtype), dtype)


def packed(parts: Sequence[Any]) -> Any:
    """Concatenate the bits of `parts`, with the first in the lowest position."""
    if len(parts) == 1:
        return parts[0]
    require((width := sum(each.width for each in parts)) in (16, 32, 64))
    whole = unsigned(width)(0)
    for at, each in enumerate(parts):
        whole |= unsigned(width)(each.bitcast(unsigned(each.width))) << at * each.width
    return whole


def unpacked(whole: Any, dtype: DType) -> list[Any]:
    places = range(0, whole.width, dtype.width)
    return [unsigned(dtype.width)(whole >> at).bitcast(dtype) for at in places]


def operation(name: str, *operands: Any, **attributes: str) -> Any:
    """Emit an MLIR op directly.

    Python's operators would use floor division and allow FMA contraction.
    """
    dtype: DType = type(operands[0])
    values = (value_of(each, dtype) for each in operands)
    return scalar(current().pure(name, register_text(dtype), *values, **attributes), dtype)


def emit(name: str, result: DType | None = None, /, **arguments: Any) -> Any:
    """Emit an op of the `isa` dialect, whose operands may be scalars."""
    given = {key: as_value(x) if isinstance(x, Numeric) else x for key, x in arguments.items()}
    made = current().emit(f"isa.{name}", register_text(result) if result else None, **given)
    return result and scalar(made, result)


def as_value(x: Numeric) -> Value:
    return value_of(x, type(x))


def special(name: str) -> Any:
    if name in _LANE_MASKS:
        return _LANE_MASKS[name](Uint32(1) << special("%laneid"))
    require(name in _SPECIAL)
    return emit("special_register", Uint32, register=_SPECIAL[name])


def listed(operand: Any) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]


class Instruction:
    """One statement.

    Its model consumes each modifier that it supports; any left over is an error.
    """

    def __init__(self, statement: Statement, registers: Registers) -> None:
        self.opcode, self._operands = statement.opcode, statement.operands
        self._unconsumed, self._registers = list(statement.modifiers), registers

    def run(self) -> None:
        if self.opcode in MODELS:
            MODELS[self.opcode](self)
        else:
            kind = self.type()
            table = FLOAT_MODELS if kind.is_float else INTEGER_MODELS
            require(self.opcode in table and kind.dtype.has_arithmetic)
            table[self.opcode](self, kind)
        require(not self._unconsumed)

    def take(self, names: Iterable[str], default: str = "") -> str:
        """Consume and return the first modifier that is among `names`."""
        if found := next((each for each in self._unconsumed if each in names), ""):
            self._unconsumed.remove(found)
        return found or default

    def peek(self, names: Iterable[str]) -> list[str]:
        """The modifiers that are among `names`, in order. They are not consumed."""
        return [each for each in self._unconsumed if each in names]

    def need(self, names: Iterable[str]) -> str:
        require(found := self.take(names))
        return found

    def has(self, *names: str) -> bool:
        return bool(self.take(names))

    def skip(self, *names: str) -> None:
        """Consume modifiers that have no observable effect on the CPU."""
        self._unconsumed = [each for each in self._unconsumed if each not in names]

    def type(self) -> Type:
        return _TYPES[self.need(_TYPES)]

    def operands(self, count: int, optional: int = 0) -> list[Any]:
        """The operands, with None for each optional one that is omitted."""
        require(count <= len(self._operands) <= count + optional)
        return [*self._operands, *[None] * optional][: count + optional]

    @property
    def operand_count(self) -> int:
        return len(self._operands)

    def immediate(self, operand: Any) -> int:
        require(isinstance(operand, int))
        return int(operand)

    def read(self, operand: Any, dtype: Any = Uint32) -> Any:
        """A register that is wider than `dtype` gives its low bits."""
        if isinstance(operand, Negated):
            require(dtype is Boolean)
            return ~self.read(operand.predicate, Boolean)
        if isinstance(operand, float):
            operand = FloatBits(Float64(operand).bitcast(unsigned(64)).bits, 64)
        if isinstance(operand, FloatBits) and operand.width != dtype.width:
            require(dtype is Float32)  # ptxas does not widen a `0f` literal: it pads its bits.
            return literal(*operand).bitcast(Float64).to(dtype)
        return unsigned(dtype.width)(self._bits(operand, dtype)).bitcast(dtype)

    def _bits(self, operand: Any, dtype: DType) -> Any:
        if isinstance(operand, Register):
            require(operand.width >= dtype.width and (operand.width == 1) == (dtype is Boolean))
            return self._registers[operand]
        if isinstance(operand, FloatBits):
            return literal(*operand)
        if isinstance(operand, str):
            return special(operand)
        require(isinstance(operand, int) and not issubclass(dtype, Float))
        return literal(operand, dtype.width)

    def lanes(self, operand: Any, kind: Type) -> list[Any]:
        if kind.lanes == 1:
            return [self.read(operand, kind.dtype)]
        return unpacked(self.read(operand, unsigned(kind.width)), kind.dtype)

    def write(self, operand: Any, value: Any) -> None:
        """Write a register.

        An integer is sign- or zero-extended to a wider one, according to its type.
        """
        if operand == "_":
            return
        require(isinstance(operand, Register) and operand.width >= value.width)
        require((operand.width == 1) == isinstance(value, Boolean))
        bits = value.bitcast(unsigned(value.width)) if isinstance(value, Float) else value
        self._registers[operand] = unsigned(operand.width)(bits)

    def write_each(self, operand: Any, values: Sequence[Any]) -> None:
        require(len(listed(operand)) == len(values))
        for each, value in zip(listed(operand), values, strict=True):
            self.write(each, value)

    def compute(self, kind: Type, count: int, function: Callable[..., Any]) -> None:
        """The usual form: a result, from `count` operands of its type, lane by lane."""
        result, *sources = self.operands(count + 1)
        lanes = zip(*(self.lanes(each, kind) for each in sources), strict=True)
        self.write(result, packed([function(*each) for each in lanes]))
