"""Rewriting the expressions in which Python itself would need the truth of a value."""

from __future__ import annotations

import ast

from cute.frontend.rewriting.nodes import call, construct, load, located, thunk
from cute.frontend.rewriting.scopes import contains

_OVERRIDES = frozenset({"min", "max", "any", "all", "bool", "print"})
_REDUCTIONS = frozenset({"any", "all", "sum"})
_CONSUMER, _ITEM = "_cute_consumer", "_cute_item"


def _called_name(node: ast.expr) -> str | None:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def as_loop_items(node: ast.expr) -> ast.expr:
    """What a loop goes over. Only there may the bounds of a ``range`` be run-time values."""
    if isinstance(node, ast.Call) and _called_name(node) == "reversed":
        return located(ast.Call(node.func, [*map(as_loop_items, node.args)], node.keywords), node)
    if not isinstance(node, ast.Call) or _called_name(node) != "range":
        return node
    return located(ast.Call(call("traced", node.func), node.args, node.keywords), node)


class Expressions(ast.NodeTransformer):
    """Rewrites one function's expressions. An operand that may be skipped becomes a lambda."""

    def __init__(self, first_parameter: str | None) -> None:
        self.first_parameter = first_parameter
        self.bound: set[str] = set()
        """The variables that ``:=`` sets."""

    def visit_Name(self, node: ast.expr) -> ast.expr:
        return node  # The default, which looks for children, is slow.

    visit_Constant = visit_Name

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        if not contains([node.body, node.args], ast.NamedExpr):  # Its variables cannot be shared.
            self.generic_visit(node)
        return node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        self.bound.add(node.target.id)
        return located(call("bind", thunk(load(node.target.id)), self.visit(node.value)), node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        name = "and_" if isinstance(node.op, ast.And) else "or_"
        return located(call(name, node.values[0], *map(thunk, node.values[1:])), node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return located(call("choose", node.test, thunk(node.body), thunk(node.orelse)), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return located(call("not_", node.operand), node) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        first, *relations = (ast.Constant(type(op).__name__) for op in node.ops)
        links = (
            ast.Tuple([relation, thunk(operand)], ast.Load())
            for relation, operand in zip(relations, node.comparators[1:], strict=True)
        )
        return located(call("compare", node.left, first, node.comparators[0], *links), node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        name = _called_name(node)
        if name in _REDUCTIONS and node.args and isinstance(node.args[0], ast.GeneratorExp):
            return located(_reduction(node, node.args[0]), node)
        if name in _OVERRIDES:
            node.func = located(call("traced", node.func), node.func)
        elif name == "super" and not node.args and self.first_parameter:
            # Inside a body, the first argument is no longer the object.
            node.args = [located(load(each), node) for each in ("__class__", self.first_parameter)]
        return node


def _reduction(node: ast.Call, generator: ast.GeneratorExp) -> ast.expr:
    """``sum(f(i) for i in items if c)`` as loops and branches that feed a consumer."""

    def consumer(method: str, *arguments: ast.expr) -> ast.expr:
        return ast.Call(ast.Attribute(load(_CONSUMER), method, ast.Load()), list(arguments), [])

    body = consumer("take", generator.elt)
    for clause in reversed(generator.generators):
        for condition in reversed(clause.ifs):
            body = call("branch", condition, thunk(body))
        # A lambda cannot unpack its argument into a target, but a comprehension of one item can.
        once = ast.comprehension(clause.target, ast.Tuple([load(_ITEM)], ast.Load()), [], 0)
        iteration = thunk(ast.ListComp(body, [once]), _ITEM)
        body = consumer("loop", as_loop_items(clause.iter), iteration)
    arguments = [node.func, thunk(body, _CONSUMER), *node.args[1:]]
    fed = ast.Call(construct("reduce_items"), arguments, node.keywords)
    return ast.IfExp(call("is_reduction", node.func), fed, node)
