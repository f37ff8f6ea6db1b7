"""Which variables a loop is certain to set, whichever way it is left."""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Iterable

from cute.frontend.rewriting.scopes import bound_names, children


def is_endless(loop: ast.For | ast.While) -> bool:
    test = getattr(loop, "test", None)
    return isinstance(test, ast.Constant) and bool(test.value)


def names_read(nodes: Iterable[ast.AST]) -> list[str]:
    """The names that `nodes` read, once for each read, including those in inner scopes."""
    names, pending = [], deque(nodes)
    while pending:
        if isinstance(node := pending.popleft(), ast.Name):
            names += [node.id] * (not isinstance(node.ctx, ast.Store))
            continue
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.append(node.target.id)
        pending += children(node)
    return names


def _assigned(targets: Iterable[ast.expr]) -> set[str]:
    parts = (getattr(target, "elts", [target]) for target in targets)
    return {each.id for part in parts for each in part if isinstance(each, ast.Name)}


def _may_leave(node: ast.AST, exits: tuple[type, ...]) -> bool:
    """Whether `node` contains one of `exits`. Those in an inner loop's body do not count."""
    parts = node.orelse if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node)
    return isinstance(node, exits) or any(_may_leave(part, exits) for part in parts)


class _Paths:
    """Definite assignment analysis. `unsure` collects the names that an exit or read may lack."""

    def __init__(self, candidates: set[str]) -> None:
        self.candidates, self.unsure = candidates, set[str]()

    def follow(self, block: list[ast.stmt], known: set[str], exits: tuple[type, ...]) -> set[str]:
        """What is set at the end of `block`: everything, if no path gets there."""
        for node in block:
            self.unsure |= {*names_read([node.test if isinstance(node, ast.If) else node])} - known
            if isinstance(node, ast.If):
                then = self.follow(node.body, known, exits)
                known = then & self.follow(node.orelse, known, exits)
                continue
            if _may_leave(node, exits):
                self.unsure |= self.candidates - known
            if isinstance(node, ast.Break | ast.Continue | ast.Return | ast.Raise):
                return self.candidates
            if isinstance(node, ast.Assign):
                known = known | _assigned(node.targets)
        return known


def set_on_every_exit(loop: ast.For | ast.While) -> set[str]:
    """The variables set on every exit, as `x` is in ``while True: x = ...; if x: break``, or by
    each `break` and an `else`.

    The loop itself never reads one of them before it has set it in the same iteration.
    """
    targets = [loop.target] if isinstance(loop, ast.For) else []
    paths = _Paths(bound_names([*targets, *loop.body]))
    paths.follow(loop.body, _assigned(targets), (ast.Break,))
    if is_endless(loop):
        return paths.candidates - paths.unsure
    paths.unsure |= {*names_read([loop.test] if isinstance(loop, ast.While) else [])}
    set_by_else = paths.follow(loop.orelse, set(), (ast.Break, ast.Continue))
    return paths.candidates & set_by_else - paths.unsure
