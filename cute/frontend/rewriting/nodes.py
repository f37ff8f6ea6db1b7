"""The pieces of syntax that rewritten code is made of."""

from __future__ import annotations

import ast
from typing import Any, TypeVar

from cute.frontend.rewriting.scopes import children

CONSTRUCTS = "_cute_"
"""The name under which rewritten code finds the module `constructs`."""

_Node = TypeVar("_Node", bound=ast.AST)


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def construct(name: str) -> ast.Attribute:
    return ast.Attribute(load(CONSTRUCTS), name, ast.Load())


def call(name: str, *arguments: ast.expr | None, **options: Any) -> ast.Call:
    """A call of the construct `name`."""
    given = [argument or ast.Constant(None) for argument in arguments]
    return ast.Call(
        construct(name), given, [ast.keyword(k, ast.Constant(v)) for k, v in options.items()]
    )


def thunk(value: ast.expr, *parameters: str) -> ast.Lambda:
    names = [ast.arg(name) for name in parameters]
    return ast.Lambda(ast.arguments([], names, None, [], [], None, []), value)


def assign(name: str, value: ast.expr | bool) -> ast.stmt:
    return ast.Assign(
        [ast.Name(name, ast.Store())], ast.Constant(value) if isinstance(value, bool) else value
    )


def located(node: _Node, like: Any) -> _Node:
    """Give each new node the source position of `like`, for tracebacks and locations."""
    pending: list[ast.AST] = [node]
    while pending:
        if not hasattr(part := pending.pop(), "lineno"):
            pending += children(ast.copy_location(part, like))
    return node


def fill_positions(root: ast.AST) -> None:
    """A quicker `ast.fix_missing_locations`: a node without a position gets its parent's."""
    pending: list[tuple[Any, Any]] = [(each, root) for each in children(root)]
    while pending:
        node, parent = pending.pop()
        if node._attributes:
            if not hasattr(node, "lineno"):
                ast.copy_location(node, parent)
            parent = node
        if type(node) not in (ast.Name, ast.Constant):
            pending += [(each, parent) for each in children(node)]
