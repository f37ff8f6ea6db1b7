"""Which names some bytecode loads, and which of them it uses only for an array's shape or type."""

from __future__ import annotations

import dis
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_METADATA = frozenset(
    """data_ptr device dim dtype element_size is_contiguous is_cuda itemsize nbytes ndim numel
    requires_grad shape size stride strides""".split()  # noqa: SIM905
)
_MEASURING_FUNCTIONS = frozenset({"isinstance", "len", "ndim", "numel", "shape", "size", "type"})
_REFLECTION = frozenset({"__dict__", "asdict", "astuple", "attrgetter", "eval", "globals", "vars"})
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "IMPORT_FROM")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_IGNORED = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL")

_Instruction = tuple[str, object]


@dataclass
class NameUses:
    """The names of variables and attributes, and the strings that are used as keys."""

    loaded: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    """The names whose values may be read in full."""
    indexed: set[str] = field(default_factory=set)
    """The names of which one item is read, by a key that is itself among the names."""
    aliases: set[tuple[str, str]] = field(default_factory=set)
    """A name, and a variable that its value is assigned to."""
    attributes: set[str] = field(default_factory=set)
    globals: set[str] = field(default_factory=set)
    is_reflective: bool = False
    """Whether names are computed, so that anything may be read."""


def _instructions(code: CodeType) -> list[_Instruction]:
    """The instructions, normalized across Python versions, with fused ones split."""
    found: list[_Instruction] = []
    for each in dis.get_instructions(code):
        if "_FAST" in each.opname and isinstance(each.argval, tuple):
            kinds = [word for word in each.opname.split("_") if word in ("LOAD", "STORE")]
            found += [(f"{kind}_FAST", x) for kind, x in zip(kinds, each.argval, strict=True)]
        elif each.opname == "BINARY_OP" and each.argrepr == "[]":
            found.append(("BINARY_SUBSCR", None))
        elif each.opname not in _IGNORED:
            found.append((each.opname, each.argval))
    return [*found, ("END", None), ("END", None)]


def _path_at(instructions: list[_Instruction], at: int) -> tuple[list[tuple[str, bool]], int]:
    """The names in an expression like ``a.b["c"][0]``, whether each is a key, and where it ends."""
    path, at = [(str(instructions[at][1]), False)], at + 1
    while True:
        operation, argument = instructions[at]
        if operation in _ATTRIBUTE_LOADS:
            path, at = [*path, (str(argument), False)], at + 1
        elif operation in _CONSTANT_LOADS and instructions[at + 1][0] == "BINARY_SUBSCR":
            path, at = path + [(str(argument), True)] * isinstance(argument, str), at + 2
        else:
            return path, at


def _is_identity_test(instruction: _Instruction) -> bool:
    """In rewritten code, the name of a comparison follows its first operand."""
    operation, argument = instruction
    return operation.endswith("_NONE") or (
        operation == "LOAD_CONST" and argument in ("Is", "IsNot")
    )


@lru_cache(maxsize=1024)
def uses_in(code: CodeType) -> NameUses:
    """The name uses of the code itself, without the functions that it defines."""
    uses, instructions, at = NameUses(), _instructions(code), 0
    uses.attributes = {str(name) for op, name in instructions if op in _ATTRIBUTE_LOADS}
    uses.globals = {str(name) for op, name in instructions if op == "LOAD_GLOBAL"}
    uses.is_reflective = any(op == "MATCH_CLASS" and count for op, count in instructions)
    previous, previous_end = "", -1
    while at < len(instructions):
        if not instructions[at][0].startswith(_VARIABLE_LOADS + _ATTRIBUTE_LOADS):
            at += 1
            continue
        callee = previous if previous_end == at else ""
        path, at = _path_at(instructions, at)
        operation, argument = instructions[at]
        if callee == "getattr":
            is_constant = operation == "LOAD_CONST"
            uses.is_reflective |= not is_constant
            path += [(str(argument), False)] * is_constant
        names = [name for name, _ in path]
        previous, previous_end = names[-1], at
        uses.loaded.update(names)
        uses.is_reflective |= not _REFLECTION.isdisjoint(names)
        is_measured = callee in _MEASURING_FUNCTIONS and (
            operation == "CALL" or callee == "isinstance"
        )
        if is_measured or _is_identity_test(instructions[at]):
            continue
        for index, name in enumerate(names):
            later = path[index + 1 :]
            if any(each in _METADATA and not is_key for each, is_key in later):
                continue
            if later and later[0][1]:
                uses.indexed.add(name)
            elif not later and operation in ("STORE_FAST", "STORE_DEREF"):
                uses.aliases.add((name, str(argument)))
            else:
                uses.read.add(name)
    return uses


def uses_in_all(program: Iterable[CodeType], installed: Iterable[CodeType]) -> NameUses:
    """Installed code can reach the program's objects only as attributes of what it is given."""
    total = NameUses()
    for uses in map(uses_in, program):
        total.loaded |= uses.loaded
        total.read |= uses.read
        total.indexed |= uses.indexed
        total.aliases |= uses.aliases
        total.is_reflective |= uses.is_reflective
    for uses in map(uses_in, installed):
        total.loaded |= uses.attributes
        total.read |= uses.attributes & {*uses.read, *uses.indexed, *dict(uses.aliases)}
    used = total.read | total.indexed
    while more := {name for name, variable in total.aliases if variable in used} - total.read:
        total.read |= more
        used |= more
    return total


@lru_cache(maxsize=1024)
def computes_names(code: CodeType) -> bool:
    """Whether the code, or a function that it defines, may read a name that it does not mention."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    is_possible = not {"getattr", *_REFLECTION}.isdisjoint(code.co_names)
    return (is_possible and uses_in(code).is_reflective) or any(map(computes_names, inner))


def strings_in(code: CodeType) -> Iterator[str]:
    for each in code.co_consts:
        for part in each if type(each) is tuple else (each,):
            if isinstance(part, CodeType):
                yield from strings_in(part)
            elif isinstance(part, str):
                yield part
