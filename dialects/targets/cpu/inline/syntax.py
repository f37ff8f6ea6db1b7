"""Reading the PTX that a user wrote inline."""

from __future__ import annotations

import re
from collections import ChainMap
from typing import Any, NamedTuple

from cute.errors import TraceError

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_NAME = r"[A-Za-z_%$@][\w$]*"
_ITEM = re.compile(rf"\s*(?:([{{}};])|((?!@){_NAME})\s*:(?!:)|([^;]+);)")
_DECLARATION = re.compile(r"\.reg\s*(?:\.v([24])\s*)?\.(pred|b?[bsuf](\d+)(x2)?)\s*(.+)", re.DOTALL)
_INSTRUCTION = re.compile(rf"(?:@\s*(!?\s*{_NAME})\s+)?([a-z][\w.:]*)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\s*(\{[^{}]*\}|\[[^\[\]]*\]|[^,{}\[\]]+)\s*(?:,|$)")
_INTEGER = re.compile(r"(-?)\s*(0x[0-9a-f]+|0b[01]+|0[0-7]*|[1-9]\d*)u?", re.IGNORECASE)
_DECIMAL = re.compile(r"-?(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?", re.IGNORECASE)
_FLOAT_BITS = re.compile(r"0(f[0-9a-f]{8}|d[0-9a-f]{16})", re.IGNORECASE)


class UnmodelledError(Exception):
    """The statement at hand has no model."""


def refusal(text: str) -> TraceError:
    return TraceError(
        f"the CPU has no model of `{' '.join(text.split()):.200}` in this inline PTX",
        fix="run this kernel on a GPU, or write the instruction with cute.arch or cute.math.",
    )


class Register(NamedTuple):
    """`scope` tells apart those of one name. A predicate has the width 1."""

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


class Statement(NamedTuple):
    """An operand is one of the above, a number, any other name, or a list: `{a, b}` or `a|b`."""

    text: str
    guard: Any
    opcode: str
    modifiers: list[str]
    operands: list[Any]


class Program(NamedTuple):
    """A block starts at a label, or after a branch. A branch's operand is a block's number."""

    blocks: list[list[Statement]]
    registers: list[Register]

    @property
    def has_loop(self) -> bool:
        jumps = (
            (at, x) for at, block in enumerate(self.blocks) for x in block if x.opcode == "bra"
        )
        return any(target in range(at + 1) for at, jump in jumps for target in jump.operands)


def parse(text: str, given: list[Register]) -> Program:
    """`given` are declared around the text."""
    return _Parser(given).program(_COMMENT.sub(" ", text).rstrip())


class _Parser:
    def __init__(self, given: list[Register]) -> None:
        self._names: ChainMap[str, Any] = ChainMap({each.name: each for each in given})
        self._used = dict.fromkeys(given)
        self._blocks: list[list[Statement]] = [[]]
        self._branches: list[tuple[Statement, ChainMap[str, Any]]] = []

    def program(self, text: str) -> Program:
        position = 0
        while position < len(text):
            if not (item := _ITEM.match(text, position)):
                raise refusal(text[position:])
            try:
                self._add(item)
            except UnmodelledError:
                raise refusal(item[0]) from None
            position = item.end()
        for branch, names in self._branches:  # A label may come after its use.
            branch.operands[:] = [names.get(f"{each}:") for each in branch.operands]
        return Program(self._blocks, list(self._used))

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
        count, _, bits, is_pair, names = declaration.groups()
        if (width := int(bits or 1) * (2 if is_pair else 1)) not in (1, 8, 16, 32, 64):
            raise UnmodelledError
        for name in map(str.strip, names.split(",")):
            if count:
                parts = [Register(f"{name}.{x}", width, scope) for x in "xyzw"[: int(count)]]
                self._names.update({name: parts} | {each.name: each for each in parts})
            else:  # `r<8>` declares r0 to r7, and is kept as `r<`.
                self._names[re.sub(r"\s*<.*", "<", name)] = Register(name, width, scope)

    def _statement(self, text: str) -> Statement:
        if not (found := _INSTRUCTION.fullmatch(text)) or _OPERAND.sub("", found[3]):
            raise UnmodelledError
        opcode, *modifiers = found[2].split(".")
        operands = [self._operand(each) for each in _OPERAND.findall(found[3])]
        return Statement(text, found[1] and self._operand(found[1]), opcode, modifiers, operands)

    def _operand(self, text: str) -> Any:
        text = text.strip()
        if text.startswith("{"):
            return [self._operand(each) for each in text[1:-1].split(",")]
        if text.startswith("["):
            base, _, offset = text[1:-1].partition("+")
            if not isinstance(step := self._operand(offset or "0"), int):
                raise UnmodelledError
            return Address(self._operand(base), step)
        if "|" in text:
            return [self._operand(each) for each in text.split("|")]
        if text.startswith("!"):
            return Negated(self._operand(text[1:]))
        if integer := _INTEGER.fullmatch(text):
            return int(integer[1] + re.sub(r"^0(?=\d)", "0o", integer[2]), 0)
        if _FLOAT_BITS.fullmatch(text):
            return FloatBits(int(text[2:], 16), 4 * len(text[2:]))
        return float(text) if _DECIMAL.fullmatch(text) else self._named(text)

    def _named(self, name: str) -> Any:
        series = f"{name.rstrip('0123456789')}<"
        for scope in self._names.maps:
            if name in scope or series in scope:
                found = scope.get(name) or scope[series]._replace(name=name)
                self._used |= dict.fromkeys(found if isinstance(found, list) else [found])
                return found
        return name
