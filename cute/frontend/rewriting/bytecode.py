"""Checking that a function's source is the text that its code was compiled from."""

from __future__ import annotations

import ast
import dis
from bisect import bisect_left
from collections.abc import Hashable
from operator import attrgetter
from types import CodeType
from typing import Any

_BOOKKEEPING = ("COPY_FREE_VARS", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL")
_FIELDS = attrgetter(
    *"co_code co_names co_varnames co_cellvars co_freevars co_argcount co_kwonlyargcount".split()  # noqa: SIM905
)
_JUMPS = frozenset(dis.hasjrel)
_WITH_OPERANDS = ("BINARY_OP", "COMPARE_OP", "LOAD_", "STORE_")


def _operand(instruction: dis.Instruction, code: CodeType, skipped: set[int]) -> Hashable:
    is_constant = instruction.opcode in dis.hasconst
    value = code.co_consts[instruction.arg or 0] if is_constant else instruction.argval
    if isinstance(value, CodeType):
        return _outline(value, skipped)
    return frozenset(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """The instructions, except those that depend on enclosing code, such as a class's full name."""
    found: list[dis.Instruction] = []
    for each in dis.get_instructions(code):
        if (each.opname, each.argval) == ("STORE_NAME", "__qualname__"):
            found.pop()
        elif each.opname not in _BOOKKEEPING:
            found.append(each)
    return found


def _outline(code: CodeType, skipped: set[int]) -> Hashable:
    """What the code does, but for the lines in `skipped`.

    Other code on those lines changes the order of blocks, so the rest is then compared as a set.
    """
    instructions = _instructions(code)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], code.co_argcount
    if skipped:
        ignored = {*skipped, code.co_firstlineno, None}
        return parameters, frozenset(
            (_operand(each, code, skipped), line)
            for each in instructions
            if (line := each.positions and each.positions.lineno) not in ignored
            if each.opname.startswith(_WITH_OPERANDS) and each.argval is not None
        )
    offsets = [each.offset for each in instructions]
    # The call of `a.b` loads a method, unless the module imports `a`.
    return parameters, tuple(
        (each.opname, bisect_left(offsets, each.argval))
        if each.opcode in _JUMPS
        else (each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), _operand(each, code, skipped))
        for each in instructions
    )


def _is_identical(a: Any, b: Any) -> bool:
    """Whether two constants, such as code, are the same. It is much quicker than `_outline`."""
    if not (isinstance(a, CodeType) and isinstance(b, CodeType)):
        return repr(a) == repr(b)
    return (
        _FIELDS(a) == _FIELDS(b)
        and len(a.co_consts) == len(b.co_consts)
        and all(map(_is_identical, a.co_consts, b.co_consts))
    )


def is_same_code(original: CodeType, compiled: CodeType, node: ast.FunctionDef) -> bool:
    """Whether `compiled`, which was just made from `node`, does what `original` does."""
    if _is_identical(original, compiled):
        return True
    skipped: set[int] = set()
    if _has_pytest_assertions(original):
        for each in ast.walk(node):
            if isinstance(each, ast.Assert):
                skipped.update(range(each.lineno, (each.end_lineno or each.lineno) + 1))
    return _outline(original, skipped) == _outline(compiled, skipped)


def _has_pytest_assertions(code: CodeType) -> bool:
    """pytest compiles each `assert` of a test file into code of its own."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return "@pytest_ar" in code.co_names or any(map(_has_pytest_assertions, inner))
