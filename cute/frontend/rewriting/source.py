"""Building the rewritten copy of a Python function from its source."""

from __future__ import annotations
import __future__

import ast
import inspect
import linecache
import os
import re
import tokenize
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from itertools import pairwise
from keyword import iskeyword
from types import CellType, CodeType, FunctionType, NoneType
from zipimport import zipimporter

from cute.errors import BODY_PREFIX, IMPORTED_AT, is_library_module, lines_of
from cute.frontend.rewriting import constructs
from cute.frontend.rewriting.bytecode import is_same_code
from cute.frontend.rewriting.nodes import CONSTRUCTS, fill_positions
from cute.frontend.rewriting.rewrite import rewrite_function

_CONSTRUCTS_CELL = CellType(constructs)


Sources = tuple[tuple[str, ...], ...]
"""The lines of a file, in each version that this process has seen, from the newest."""

_MAX_VERSIONS = 4
_versions: dict[str, Sources] = {}


def sources_of(function: FunctionType) -> Sources:
    """What the function may have been compiled from. Take it at once, before the file changes."""
    file = function.__code__.co_filename
    cached = tuple(lines_of(file, function.__globals__))
    linecache.checkcache(file)
    known = (tuple(lines_of(file, function.__globals__)), cached, *_versions.get(file, ()))
    sources = tuple(dict.fromkeys(filter(None, known)))[:_MAX_VERSIONS]
    if not file.startswith("<"):  # A notebook has a name for each cell that it has run.
        _versions[file] = sources
    return sources


def _needs_no_check(function: FunctionType) -> bool:
    """Whether the file has not changed, and is either ours or was loaded by an import hook.

    A hook, such as a type checker's, may have compiled something other than the text.
    """
    names = function.__globals__
    is_hooked = type(names.get("__loader__")) not in (SourceFileLoader, zipimporter, NoneType, type)
    try:
        is_unchanged = os.stat(function.__code__.co_filename).st_ctime < IMPORTED_AT
    except (OSError, ValueError):
        return False
    return is_unchanged and (is_hooked or is_library_module(names.get("__name__") or ""))


def rewritten(function: FunctionType, sources: Sources) -> FunctionType:
    """The function with traceable control flow.

    It is returned unchanged if it is already rewritten, or if none of `sources` has its text.
    """
    original = function.__code__
    if CONSTRUCTS in original.co_freevars:
        return function
    checks = not _needs_no_check(function)
    found = (_rewritten_code(original, original.co_filename, each, checks) for each in sources)
    code = next(filter(None, found), None)
    if code is None:
        return function
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells.get(name, _CONSTRUCTS_CELL) for name in code.co_freevars)
    clone = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, closure
    )
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


def _parse(code: CodeType, lines: tuple[str, ...]) -> ast.FunctionDef | None:
    first = code.co_firstlineno
    if code.co_name == "<lambda>" or first > len(lines):
        return None
    try:
        return _parse_block(code, "".join(lines[first - 1 : _likely_end(code, lines)]))
    except SyntaxError:  # Some line, as of a string, is not indented. Only tokenizing can tell.
        return _parse_block(code, "".join(inspect.getblock(list(lines[first - 1 :]))))


def _likely_end(code: CodeType, lines: tuple[str, ...]) -> int:
    """The number of the last line before one that is no more indented than the function's first."""

    def depth(line: str) -> int:
        return len(line) - len(line.lstrip())

    own = depth(lines[code.co_firstlineno - 1])
    end = max(line or code.co_firstlineno for *_, line in code.co_lines())
    while end < len(lines) and (depth(lines[end]) > own or lines[end].lstrip()[:1] in ("", "#")):
        end += 1
    return end


def _parse_block(code: CodeType, text: str) -> ast.FunctionDef | None:
    first = code.co_firstlineno
    is_indented = text[0].isspace()
    # Blank lines and a wrapper, not dedenting, so that lines and columns stay as in the file.
    node = ast.parse("\n" * (first - 1 - is_indented) + "if 1:\n" * is_indented + text).body[0]
    node = node.body[0] if isinstance(node, ast.If) else node
    return node if isinstance(node, ast.FunctionDef) and node.name == code.co_name else None


@lru_cache(maxsize=256)
def _rewritten_code(
    code: CodeType, file: str, lines: tuple[str, ...], checks: bool
) -> CodeType | None:
    try:
        if (node := _parse(code, lines)) is None:
            return None
        node.decorator_list = []
        # Python has evaluated these, and the type parameters that the body uses are in its closure.
        vars(node).update(type_params=[], returns=None)
        node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
        if checks and not is_same_code(code, _compiled(node, code, file, _imported(lines)), node):
            return None
    except (SyntaxError, ValueError, IndexError, tokenize.TokenError):  # The file was edited.
        return None
    rewrite_function(node)
    fill_positions(node)
    return _with_bodies_named(_compiled(node, code, file), node.name)


@lru_cache(maxsize=16)
def _imported(lines: tuple[str, ...]) -> str:
    """An import of about the names that the file imports, as Python calls their methods otherwise.

    It only lets `is_same_code` take its fast path.
    """
    statements = re.findall(r"^(?:from \S+ )?import (\([^)]*|.*)", "".join(lines), re.MULTILINE)
    names = {x for each in statements for x in re.findall(r"(?<![.\w])[A-Za-z]\w*", each, re.ASCII)}
    return f"import {', '.join(['_', *(x for x in names if not iskeyword(x))])}\n"


def _compiled(node: ast.FunctionDef, code: CodeType, file: str, imports: str = "") -> CodeType:
    """The code of `node`, in surroundings like those of `code`."""
    # An outer function stands in for the closure, and a class for the mangling of private names.
    owner = next((part for part in _classes_around(code)), "_")
    shell = ast.parse(
        f"{imports}class {owner}:\n def outer({', '.join([CONSTRUCTS, *code.co_freevars])}): 0"
    )
    outer = shell.body[-1].body[0]  # type: ignore[attr-defined]
    is_global = node.name not in code.co_freevars
    outer.body = [ast.copy_location(ast.Global([node.name]), outer)] * is_global + [node]
    flags = code.co_flags & __future__.annotations.compiler_flag
    found: CodeType = compile(shell, file, "exec", flags, dont_inherit=True)
    for name in (owner, "outer", node.name):
        found = _inner_code(found, name)
    return found


def _with_bodies_named(code: CodeType, function: str) -> CodeType:
    """A traceback then shows each body as the `function` that it was written in."""
    name = function if code.co_name.startswith(BODY_PREFIX) else code.co_name
    constants = [
        _with_bodies_named(each, name) if isinstance(each, CodeType) else each
        for each in code.co_consts
    ]
    return code.replace(co_name=name, co_consts=tuple(constants))


def _classes_around(code: CodeType) -> list[str]:
    """From the innermost outwards. In a qualified name, a function is followed by ``<locals>``."""
    parts = code.co_qualname.split(".")
    pairs = pairwise(parts)
    return [name for name, following in pairs if "<locals>" not in (name, following)][::-1]


def _inner_code(code: CodeType, name: str) -> CodeType:
    return next(
        each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name
    )
