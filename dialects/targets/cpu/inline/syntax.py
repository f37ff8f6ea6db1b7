"""Reading the PTX that a user wrote inline."""

from __future__ import annotations

import ast
import operator
import re
from collections import ChainMap
from typing import Any, NamedTuple

from cute.errors import TraceError
from cute.isa.nvidia.targets import WARP_SIZE

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_NAME = r"[A-Za-z_%$][\w$]*"
_ITEM = re.compile(rf" ?(?:([{{}};])|({_NAME}) ?:(?!:)|([^;]+);)")
_DECLARATION = re.compile(r"\.reg ?(?:\.v([24]) ?)?\.(?:pred|b?[bsuf](\d+)(x2)?)(.+)")
_DECLARED = re.compile(rf" ?({_NAME}) ?(?:< ?(\d+) ?> ?)?")
_INSTRUCTION = re.compile(rf"(?:@ ?(!? ?{_NAME}) )?([a-z]\w*(?: ?\.[\w:]+)*) ?(.*)")
_OPERAND = re.compile(r" ?(\{[^{}]*\}|\[[^\[\]]*\]|[^,{}\[\]]+) ?(?:,|$)")
_EXPRESSION = re.compile(r"(?:[-+*/%<>&^|~() ]|\b\d\w*\b|\bWARP_SZ\b)+")
_DECIMAL = re.compile(r"-?(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?", re.IGNORECASE)
_FLOAT_BITS = re.compile(r"0(f[0-9a-f]{8}|d[0-9a-f]{16})", re.IGNORECASE)
_OPERATORS: dict[type, Any] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitXor: operator.xor,
    ast.BitOr: operator.or_,
}
KERNEL_SCOPE = -1
"""The scope of registers that keep their values from one piece of assembly to the next."""


class UnsupportedError(Exception):
    """The current statement has no CPU model."""


def require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


def unsupported(text: str) -> TraceError:
    return TraceError(
        f"the CPU has no model of `{' '.join(text.split()):.200}` in this inline PTX",
        fix="run this kernel on a GPU, or write the instruction with cute.arch or cute.math.",
    )


class Register(NamedTuple):
    """`scope` distinguishes registers of the same name. A predicate has the width 1."""

    name: str
    width: int
    scope: int = 0


class Negated(NamedTuple):
    predicate: Any


class FloatBits(NamedTuple):
    bits: int
    width: int


class Address(NamedTuple):
    base: Any
    offset: int


class Box(NamedTuple):
    """``[map, {coordinates}]``"""

    map: Any
    coordinates: list[Any]


class Statement(NamedTuple):
    """An operand is one of the above, a number, any other name, or a list: `{a, b}` or `a|b`."""

    text: str
    guard: Any
    opcode: str
    modifiers: list[str]
    operands: list[Any]
    registers: list[Register]


class Program(NamedTuple):
    """A block starts at a label, or after a branch. A branch's operand is a block's number."""

    blocks: list[list[Statement]]

    @property
    def has_loop(self) -> bool:
        jumps = (
            (at, x) for at, block in enumerate(self.blocks) for x in block if x.opcode == "bra"
        )
        return any(target in range(at + 1) for at, jump in jumps for target in jump.operands)


def parse(text: str, given: list[Register], of_kernel: dict[str, Any]) -> Program:
    """Parse `text`, in a scope in which the `given` registers are declared.

    `of_kernel` has what earlier assembly of the kernel declared outside all braces, and gains what
    `text` does.
    """
    return _Parser(given, of_kernel).program(" ".join(_COMMENT.sub(" ", text).split()))


def _constant(text: str) -> int:
    """Python's operators bind as PTX's do."""
    text = re.sub(r"(?<=\w)U\b", "", text.replace("WARP_SZ", str(WARP_SIZE)))
    try:
        return _evaluated(ast.parse(re.sub(r"\b0(?=\d)", "0o", text), mode="eval").body)
    except (SyntaxError, RecursionError, ZeroDivisionError):
        raise UnsupportedError from None


def _evaluated(node: Any) -> int:
    """Evaluate as a signed 64-bit integer.

    Expressions whose value depends on signedness are rejected.
    """
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        value = node.value
    else:
        require((kind := type(getattr(node, "op", None))) in _OPERATORS)
        parts = [node.operand] if isinstance(node, ast.UnaryOp) else [node.left, node.right]
        values = [_evaluated(each) for each in parts]
        require(kind not in (ast.Div, ast.Mod, ast.RShift) or min(values) >= 0)
        require(kind not in (ast.LShift, ast.RShift) or values[1] in range(64))
        value = _OPERATORS[kind](*values)
    return (value + 2**63) % 2**64 - 2**63


class _Declared(NamedTuple):
    """`lanes` is for a vector, and `length` for a series: `r<8>` is r0 to r7, kept as `r<`."""

    width: int
    scope: int = 0
    lanes: int = 0
    length: int = 0


class _Parser:
    def __init__(self, given: list[Register], of_kernel: dict[str, Any]) -> None:
        own = {x.name: _Declared(x.width) for x in given}
        self._names: ChainMap[str, Any] = ChainMap(own, of_kernel)
        self._of_kernel = of_kernel
        self._used: list[Register] = []
        self._blocks: list[list[Statement]] = [[]]
        self._branches: list[tuple[Statement, ChainMap[str, Any]]] = []

    def program(self, text: str) -> Program:
        position = 0
        while position < len(text):
            if not (item := _ITEM.match(text, position)):
                raise unsupported(text[position:])
            try:
                self._add(item)
            except UnsupportedError:
                raise unsupported(item[0]) from None
            position = item.end()
        for branch, names in self._branches:  # A label may come after its use.
            branch.operands[:] = [names.get(f"{each}:") for each in branch.operands]
        return Program(self._blocks)

    def _add(self, item: re.Match[str]) -> None:
        mark, label, text = item.groups()
        if mark in ("{", "}"):
            self._names = self._names.new_child() if mark == "{" else self._names.parents
        elif label:
            self._names[f"{label}:"] = len(self._blocks)
            self._blocks.append([])
        elif text and (declaration := _DECLARATION.fullmatch(text)):
            self._declare(declaration, item.end())
        elif text and not text.startswith(".pragma"):
            self._blocks[-1].append(statement := self._statement(text))
            if statement.opcode == "bra":
                self._branches.append((statement, self._names))
                self._blocks.append([])

    def _declare(self, declaration: re.Match[str], scope: int) -> None:
        lanes, bits, is_pair, names = declaration.groups()
        if bits == "128" and not lanes:  # It is kept as a vector of its halves.
            lanes, bits = "2", "64"
        require((width := int(bits or 1) * (2 if is_pair else 1)) in (1, 8, 16, 32, 64))
        is_outermost = len(self._names.maps) == 2
        table, scope = (self._of_kernel, KERNEL_SCOPE) if is_outermost else (self._names, scope)
        for each in names.split(","):
            if not (found := _DECLARED.fullmatch(each)):
                raise UnsupportedError
            declared = _Declared(width, scope, int(lanes or 0), int(found[2] or 0))
            table[f"{found[1]}<" if found[2] else found[1]] = declared

    def _statement(self, text: str) -> Statement:
        if not (found := _INSTRUCTION.fullmatch(text.strip())) or _OPERAND.sub("", found[3]):
            raise UnsupportedError
        opcode, *modifiers = found[2].replace(" ", "").split(".")
        self._used = []
        guard = found[1] and self._operand(found[1])
        operands = [self._operand(each) for each in _OPERAND.findall(found[3])]
        return Statement(text, guard, opcode, modifiers, operands, self._used)

    def _operand(self, text: str) -> Any:
        text = text.strip()
        if text.startswith("{"):
            return [self._operand(each) for each in text[1:-1].split(",")]
        if text.startswith("[") and "," in text:
            return Box(*map(self._operand, text[1:-1].split(",", 1)))
        if text.startswith("["):
            base, _, offset = text[1:-1].partition("+")
            require(isinstance(step := self._operand(offset or "0"), int))
            return Address(self._operand(base), step)
        if text.startswith("!"):
            return Negated(self._operand(text[1:]))
        if _FLOAT_BITS.fullmatch(text):
            return FloatBits(int(text[2:], 16), 4 * len(text[2:]))
        if _DECIMAL.fullmatch(text):
            return float(text)
        if _EXPRESSION.fullmatch(text):
            return _constant(text)
        if "|" in text:
            return [self._named(each.strip()) for each in text.split("|")]
        return self._named(text)

    def _named(self, text: str) -> Any:
        name, _, part = text.partition(".")
        if not (found := self._find(name)):
            return text
        name, (width, scope, lanes, _) = found
        parts = [Register(f"{name}.{x}", width, scope) for x in "xyzw"[:lanes]]
        self._used += parts or [Register(name, width, scope)]
        if not part:
            return parts or self._used[-1]
        by_name = dict(zip("xyzw", parts, strict=False)) | dict(zip("rgba", parts, strict=False))
        return by_name.get(part, text)

    def _find(self, name: str) -> tuple[str, _Declared] | None:
        """The innermost declaration, and the name without zeros before its number."""
        stem = name.rstrip("0123456789")
        for scope in self._names.maps:
            if name in scope:
                return name, scope[name]
            series = scope.get(f"{stem}<") if stem != name else None
            if series and (number := int(name.removeprefix(stem))) < series.length:
                return f"{stem}{number}", series
        return None
