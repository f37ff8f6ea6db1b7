"""The annotations of a class that is being defined: their values, and their lines.

Under ``from __future__ import annotations`` they are text, and Python captures none of the
variables that they name. So those are looked for in the functions that are running.
"""

from __future__ import annotations

import ast
import inspect
import symtable
import sys
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from cute.errors import BODY_PREFIX, SourceLine, TraceError, lines_of


class Annotation(NamedTuple):
    name: str
    value: Any
    line: SourceLine | None


class _Definition(NamedTuple):
    """`functions` has the name and variables of each function around the class, innermost first."""

    lines: dict[str, SourceLine]
    functions: list[tuple[str, tuple[str, ...]]]


def _scopes_around(node: ast.AST, line: int) -> Iterator[Any]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            first = min(each.lineno for each in (child, *child.decorator_list))
            if not first <= line <= (child.end_lineno or first):
                continue
            yield child
        if not isinstance(child, ast.expr):
            yield from _scopes_around(child, line)


@lru_cache(maxsize=64)
def _definition_at(file: str, source: str, line: int) -> _Definition:
    found = _Definition({}, [])
    try:
        tree, table = ast.parse(source), symtable.symtable(source, file, "exec")
    except SyntaxError:  # The file has been edited, or is a notebook cell with commands in it.
        return found
    scopes = list(_scopes_around(tree, line))
    for scope in scopes:
        place = (scope.name, scope.lineno)
        inner = (t for t in table.get_children() if (t.get_name(), t.get_lineno()) == place)
        table = next(inner, table)
        if isinstance(table, symtable.Function):
            found.functions.insert(0, (scope.name, table.get_locals()))
    for field in scopes[-1].body if scopes and isinstance(scopes[-1], ast.ClassDef) else ():
        if isinstance(field, ast.AnnAssign) and isinstance(name := field.target, ast.Name):
            found.lines[name.id] = SourceLine(
                file, name.lineno, name.col_offset, name.end_col_offset
            )
    return found


def _only_decorated_class(lines: list[str], line: int) -> list[str]:
    """The file with blank lines before the class that is decorated on `line`, and none after it.

    It is far quicker to parse. Without such a class, this gives the whole file.
    """
    if line < 2 or not (first := "".join(lines[line - 1 : line])).lstrip().startswith("@"):
        return lines
    with suppress(SyntaxError, tokenize.TokenError):  # The file has been edited.
        header = "if 1:\n" if first[0].isspace() else "\n"
        return ["\n" * (line - 2), header, *inspect.getblock(lines[line - 1 :])]
    return lines


def _running_locals(function: str, innermost: FrameType) -> dict[str, Any]:
    """The variables of the latest call of a function from the same file, if it has not returned."""
    frame: FrameType | None = innermost
    while frame is not None:
        code = frame.f_code
        is_block = code.co_qualname.rpartition(".")[2].startswith(BODY_PREFIX)
        if (code.co_filename, code.co_name, is_block) == (
            innermost.f_code.co_filename,
            function,
            False,
        ):
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def _evaluate(text: str, kind: type, frame: FrameType, definition: _Definition, at: Any) -> Any:
    def refuse(problem: str) -> TraceError:
        return TraceError(
            f"the annotation `{text}` of {kind.__name__} {problem}",
            fix="set a variable to it in the function that defines the class; or remove "
            "`from __future__ import annotations`.",
            where=at,
        )

    in_own_module = frame.f_globals.get("__name__") == kind.__module__
    module_globals = (
        frame.f_globals
        if in_own_module
        else getattr(sys.modules.get(kind.__module__), "__dict__", {})
    )
    known = {**frame.f_locals, **vars(kind)} if in_own_module else dict(vars(kind))
    names = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
    for function, variables in definition.functions if in_own_module else ():
        known = _running_locals(function, frame) | known
        # A global of the same name must not stand in for it.
        if missing := names.intersection(variables).difference(known):
            raise refuse(f"names `{min(missing)}` of {function}, whose value is out of reach")
    try:
        return eval(text, module_globals | known)
    except NameError as error:
        raise refuse(f"names `{error.name}`, which is not defined") from None


def annotations_of(kind: type, frame: FrameType) -> Iterator[Annotation]:
    """`frame` is the one that runs the class statement and its decorators."""
    file, annotations = frame.f_code.co_filename, inspect.get_annotations(kind)
    lines = lines_of(file, frame.f_globals)
    if not any(isinstance(each, str) for each in annotations.values()):
        lines = _only_decorated_class(lines, frame.f_lineno)
    definition = _definition_at(file, "".join(lines), frame.f_lineno)
    for name, value in annotations.items():
        line = definition.lines.get(name)
        if isinstance(value, str):
            value = _evaluate(value, kind, frame, definition, line)
        yield Annotation(name, value, line)
