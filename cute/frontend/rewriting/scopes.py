"""Which names a piece of Python binds in its own scope."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from functools import partial

_NEW_SCOPE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_HAS_NO_OWN_CHILDREN = (ast.Name, ast.Constant, *_NEW_SCOPE)
_is_node = partial(type.__instancecheck__, ast.AST)


def children(node: ast.AST) -> list[ast.AST]:
    """As `ast.iter_child_nodes`, in a third of the time, and without contexts such as `Load`."""
    found: list[ast.AST] = []
    for name in node._fields:
        if type(value := getattr(node, name, None)) is list:
            found += filter(_is_node, value)
        elif name != "ctx" and isinstance(value, ast.AST):
            found.append(value)
    return found


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All the nodes under `nodes`, but for those in inner scopes and comprehensions' targets."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, _HAS_NO_OWN_CHILDREN):
            pending += children(node)


def bound_names(statements: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in own_nodes(statements):
        match node:
            case ast.Name(name, ast.Store() | ast.Del()):
                names.add(name)
            case ast.expr():
                pass
            case ast.alias(name, renamed):
                names.add(renamed or name.partition(".")[0])
            case ast.MatchMapping(rest=str(name)):
                names.add(name)
            case _ if isinstance(defined := getattr(node, "name", None), str):
                names.add(defined)
    return names


def contains(nodes: Iterable[ast.AST], *kinds: type[ast.AST]) -> bool:
    return any(isinstance(node, kinds) for node in own_nodes(nodes))
