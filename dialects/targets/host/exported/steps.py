"""The integer arithmetic of a lowered host function, in the manifest's form: a list of steps."""

from __future__ import annotations

from typing import Any

from mlir import ir

from cute.core.numeric import DTYPES
from cute.dialects.lowering.memory import bit_width

Operand = int | str
"""A constant, a part of an argument such as "0.shape.1", or the step "%n"."""

_SIGNED = {
    **{f"arith.{name}i": name for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{f"arith.{name}si": name for name in ("div", "rem", "min", "max", "shr")},
}
_UNSIGNED = {f"arith.{name}ui": name for name in ("div", "rem", "min", "max", "shr")}
_COMPARISONS = ("eq", "ne", *("lt", "le", "gt", "ge") * 2)
_FIRST_UNSIGNED_COMPARISON = 6
_SAME_BITS = (
    "llvm.inttoptr",
    "llvm.ptrtoint",
    "llvm.addrspacecast",
    "llvm.bitcast",
    "arith.bitcast",
)


class NotDescribable(Exception):
    """The host function does something that a launch plan cannot express."""


def bits_of(value: Any) -> int:
    text = str(value.type)
    if text.startswith("vector"):
        raise NotDescribable("it computes with vectors")
    return 64 if "ptr" in text else 1 if text == "i1" else bit_width(text)


def _sources(value: Any) -> list[Any]:
    """The values that this one is computed from."""
    if isinstance(value.owner, ir.Block):
        raise NotDescribable("it computes in a loop")
    op = value.owner.operation
    if op.name != "scf.if":
        return list(op.operands)
    ends = (region.blocks[0].operations[-1] for region in op.regions)
    return [op.operands[0], *(end.operands[list(op.results).index(value)] for end in ends)]


class Steps:
    """`known` starts as the values that are read from arguments."""

    def __init__(self, known: dict[Any, Operand]) -> None:
        self.known: dict[Any, Operand] = dict(known)
        self._numbers: dict[tuple[Any, ...], int] = {}

    @property
    def listed(self) -> list[list[Any]]:
        return list(map(list, self._numbers))

    def step(self, name: str, bits: int, *operands: Operand) -> str:
        return f"%{self._numbers.setdefault((name, bits, *operands), len(self._numbers))}"

    def operand(self, value: Any) -> Operand:
        """The operand for `value`. Iterative, as def-use chains can be long."""
        pending = [value]
        while pending:
            if (top := pending[-1]) in self.known:
                pending.pop()
            elif unseen := [each for each in _sources(top) if each not in self.known]:
                pending += unseen
            else:
                self.known[top] = self._translate(top)
        return self.known[value]

    def _translate(self, value: Any) -> Operand:
        op, bits, sources = value.owner.operation, bits_of(value), _sources(value)
        name, given = op.name, [self.known[each] for each in sources]

        def unsigned() -> list[str]:
            return [self.step("unsigned", bits_of(each), self.known[each]) for each in sources]

        if name == "arith.constant" and isinstance(value.type, ir.IntegerType):
            number = int(op.attributes["value"].value)
            return number & 1 if bits == 1 else number
        if name == "arith.constant":
            return _bits_of_float(op.attributes["value"].value, str(value.type))
        if name in _SAME_BITS and bits_of(sources[0]) == bits:
            return given[0]
        if name in ("arith.select", "scf.if"):
            return self.step("select", bits, *given)
        if name == "arith.extsi":
            return self.step("sub", bits, 0, *given) if bits_of(sources[0]) == 1 else given[0]
        if name == "arith.extui":
            return unsigned()[0]
        if name == "arith.trunci":
            return self.step("add", bits, *given, 0)
        if name == "arith.truncf" and (bits_of(sources[0]), bits) == (64, 32):
            return _round_to_float32(self, given[0])
        if name == "arith.cmpi":
            predicate = op.attributes["predicate"].value
            compared = unsigned() if predicate >= _FIRST_UNSIGNED_COMPARISON else given
            return self.step(_COMPARISONS[predicate], 1, *compared)
        if name == "llvm.getelementptr":
            index = given[1] if given[1:] else op.attributes["rawConstantIndices"][0]
            size = op.attributes["elem_type"].value.width // 8
            return self.step("add", 64, given[0], self.step("mul", 64, index, size))
        if name in _SIGNED:
            return self.step(_SIGNED[name], bits, *given)
        if name in _UNSIGNED:
            return self.step(_UNSIGNED[name], bits, *unsigned())
        raise NotDescribable(f"it computes with {name}")


def _round_to_float32(steps: Steps, double: Operand) -> Operand:
    """Round the bits of a double to the bits of the nearest float32, with ties to even.

    Host code can compute a Python float as a double and pass it to a kernel as a float32. The
    manifest has no floating-point operations, so the conversion is written with integer ones.
    """

    def op(name: str, *operands: Operand) -> str:
        return steps.step(name, 64, *operands)

    magnitude = op("and", double, 2**63 - 1)
    # The biased float32 exponent, less the 1 that the significand's leading bit adds to it.
    exponent = op("sub", op("shr", magnitude, 52), 1023 - 127 + 1)
    significand = op("or", op("and", magnitude, 2**52 - 1), 2**52)
    # A normal result drops 29 bits. A subnormal one drops more, up to all of them.
    shift = op("min", op("sub", 29, op("min", exponent, 0)), 55)
    half, is_odd = op("shl", 1, op("sub", shift, 1)), op("and", op("shr", significand, shift), 1)
    rounded = op("shr", op("add", op("add", significand, is_odd), op("sub", half, 1)), shift)
    number = op("min", op("add", op("shl", op("max", exponent, 0), 23), rounded), 0x7F800000)
    quiet_nan = op("or", op("and", op("shr", magnitude, 29), 0x3FFFFF), 0x7FC00000)
    is_nan = steps.step("gt", 1, magnitude, 0x7FF << 52)
    sign = op("and", op("shr", double, 32), -(2**31))
    return steps.step("or", 32, sign, op("select", is_nan, quiet_nan, number))


def _bits_of_float(number: float, dtype: str) -> int:
    bits, width = int(DTYPES[dtype](number).bits), DTYPES[dtype].width
    return bits - (bits >> width - 1 << width)
