"""Rewriting a function's control flow into calls, so that it can take run-time values.

The body of an `if`, loop or `with` becomes an inner function that shares the variables.
`return`, `break` and `continue` set the flag `JUMPED`, and what follows them runs unless it is set.
The first two also set a flag of their own, which ends loops.
Everything else is left to Python.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable
from itertools import count
from typing import Any

from cute.errors import BODY_PREFIX
from cute.frontend.control.branches import JUMPED, RETURNED
from cute.frontend.rewriting import patterns
from cute.frontend.rewriting.exits import is_endless, names_read, set_on_every_exit
from cute.frontend.rewriting.expressions import Expressions, as_loop_items
from cute.frontend.rewriting.nodes import assign, call, construct, load, located, thunk
from cute.frontend.rewriting.scopes import bound_names, own_nodes

RESULT = "_cute_result"
_ITEM = "_cute_item"


def _any_of(flags: set[str]) -> ast.expr:
    return call("any_of", *map(load, sorted(flags)))


def _set(flags: Iterable[str], value: bool) -> list[ast.stmt]:
    return [assign(flag, value) for flag in sorted({*flags, JUMPED})]


def _jump_target(body: list[ast.stmt], *, of_returns: bool) -> list[ast.stmt]:
    """`body`, at whose end the paths that have jumped join the others."""
    return [ast.With([ast.withitem(call("jump_target", of_returns=of_returns))], body)]


def _is_unusual_exit(node: ast.stmt) -> bool:
    """Whether it is a `break`, or a loop that has an `else` or no end of its own."""
    if isinstance(node, ast.For | ast.While):
        return bool(node.orelse) or is_endless(node)
    return isinstance(node, ast.Break)


class _Function:
    """Rewrites the statements of one function. Methods give new statements, and the flags that
    those may leave set."""

    def __init__(self, node: ast.FunctionDef, own: list[ast.AST]) -> None:
        """`own` has the `own_nodes` of the function's body."""
        self.node = node
        statements = [each for each in own if isinstance(each, ast.stmt)]
        declared = [each for each in statements if isinstance(each, ast.Global | ast.Nonlocal)]
        self.globals = {n for each in declared if isinstance(each, ast.Global) for n in each.names}
        self.nonlocals = {n for each in declared for n in each.names} - self.globals
        parameters = [*node.args.posonlyargs, *node.args.args]
        self.expressions = Expressions(parameters[0].arg if parameters else None)
        self.expression = self.expressions.visit
        self.loops: list[str] = []
        """The flag that `break` sets, for each enclosing loop."""
        self.numbers = count()
        self.shared: set[str] = set()
        self.returns_early = any(type(x) is ast.Return and x not in node.body for x in statements)
        # Only a loop that is left early, or has an `else`, asks which variables are read or set.
        asks = self.returns_early or any(map(_is_unusual_exit, statements))
        self.reads = Counter(names_read(node.body) if asks else ())
        self.bound = [bound_names(node.body if asks else ()) - self.globals - self.nonlocals]
        """The variables that the function sets, and then those of each enclosing loop."""

    def rewrite(self) -> None:
        node, ending = self.node, self.node.body[-1]
        if self.returns_early:
            body, _ = self.block([*node.body, located(ast.Return(None), ending)])
            start = [*_set([RETURNED], False), assign(RESULT, construct("UNREAD"))]
            end = located(ast.Return(load(RESULT)), ending)
            body = [*start, *_jump_target(body, of_returns=True), end]
        else:
            body, _ = self.block(node.body)
        # A bare annotation makes a name local without binding it, so that bodies can share it.
        local = sorted((self.shared | self.expressions.bound) - self.globals - self.nonlocals)
        declared = [
            ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(0), None, 1) for name in local
        ]
        node.body = [*self._declare(self.globals, self.nonlocals), *declared, *body]

    @staticmethod
    def _declare(module_level: set[str], outer: set[str]) -> list[ast.stmt]:
        kinds = ((ast.Global, module_level), (ast.Nonlocal, outer))
        return [kind(sorted(names)) for kind, names in kinds if names]

    def define(
        self, body: list[ast.stmt], into: list[ast.stmt], *parameters: str
    ) -> ast.expr | None:
        """Add a function with `body` to `into`, and give its name."""
        if not body:
            return None
        names = {
            name for name in bound_names(body) if not name.startswith(BODY_PREFIX)
        } - self.globals
        self.shared |= names
        function: Any = ast.FunctionDef(
            f"{BODY_PREFIX}_{next(self.numbers)}",
            thunk(ast.Constant(None), *parameters).args,
            self._declare(self.globals, names) + body,
            [],
        )
        function.type_params = []
        into.append(function)
        return load(function.name)

    def block(self, statements: list[ast.stmt]) -> tuple[list[ast.stmt], set[str]]:
        result: list[ast.stmt] = []
        for index, statement in enumerate(statements, 1):
            rewritten, flags = self.statement(statement)
            if flags and statements[index:]:
                flags |= self.unless(flags, statements[index:], rewritten)
            result += [located(each, _header(statement)) for each in rewritten]
            if flags:
                return result, flags
        return result, set()

    def unless(self, flags: set[str], statements: list[ast.stmt], into: list[ast.stmt]) -> set[str]:
        """Add `statements` to `into`, to run unless one of `flags` was set; give their own flags.

        Each side sets the flags that it knows, so a jump on every path is a compile-time fact.
        """
        body, more = self.block(statements)
        left = self.define(_set(flags if len(flags) == 1 else (), True), into)
        rest = self.define([*_set(flags, False), *body], into)
        into.append(ast.Expr(call("branch", load(JUMPED), left, rest)))
        return more

    def statement(self, node: ast.stmt) -> tuple[list[ast.stmt], set[str]]:
        match node:
            case ast.If():
                return self.branch(node)
            case ast.For() | ast.While():
                return self.loop(node)
            case ast.With(items=[ast.withitem(manager, None)]):
                result: list[ast.stmt] = []
                body, flags = self.block(node.body)
                function = self.define(body, result)
                return [
                    *result,
                    ast.Expr(call("with_", self.expression(manager), function)),
                ], flags
            case ast.Return(value) if self.returns_early:
                returned = self.expression(value) if value else ast.Constant(None)
                return [assign(RESULT, returned), *_set([RETURNED], True)], {RETURNED}
            case ast.Break() | ast.Continue():
                flags = {self.loops[-1] if isinstance(node, ast.Break) else JUMPED}
                return _set(flags, True), flags
            case ast.Assert(test, message):
                source, explain = (
                    ast.Constant(ast.unparse(test)),
                    message and thunk(self.expression(message)),
                )
                return [ast.Expr(call("assert_", self.expression(test), source, explain))], set()
            case ast.AnnAssign(target, _, value):
                # A shared variable cannot be annotated.
                return [
                    ast.Assign([target], self.expression(value)) if value else ast.Pass()
                ], set()
            case ast.Global() | ast.Nonlocal():
                return [ast.Pass()], set()
            case ast.FunctionDef():
                rewrite_function(node)
                return [node], set()
            case ast.ClassDef() | ast.AsyncFunctionDef():
                return [node], set()
            case ast.Match() if patterns.is_plain(node):
                return self.block(patterns.as_branches(node, f"_cute_subject_{next(self.numbers)}"))
            case ast.Try() | ast.TryStar() | ast.With() | ast.Match():
                return [node], self.in_place(node)
        return [self.expression(node)], set()

    def in_place(self, node: Any) -> set[str]:
        """Rewrite the blocks of a statement that Python itself runs."""
        flags: set[str] = set()
        parts = (
            part for each in ("items", "handlers", "cases") for part in getattr(node, each, ())
        )
        for holder in [node, *parts]:
            for field in ("subject", "guard", "context_expr"):
                if value := getattr(holder, field, None):
                    setattr(holder, field, self.expression(value))
            if hasattr(holder, "body"):
                holder.body, more = self.block(holder.body)
                flags |= more
        if statements := getattr(node, "orelse", None):
            node.orelse = []
            if flags:
                flags |= self.unless(flags, statements, node.orelse)
            else:
                node.orelse, flags = self.block(statements)
        if statements := getattr(node, "finalbody", None):
            # A jump that is under way waits for these statements, unless they make their own.
            pending, number = sorted({*flags, JUMPED} if flags else ()), next(self.numbers)
            saved = [assign(f"{flag}_saved_{number}", load(flag)) for flag in pending]
            resumed = [assign(flag, load(f"{flag}_saved_{number}")) for flag in pending]
            cleared = [assign(flag, False) for flag in pending]
            steps = [located(each, node) for each in (*saved, *cleared, *statements, *resumed)]
            node.finalbody, more = self.block(steps)
            flags |= more
        return flags

    def branch(self, node: ast.If) -> tuple[list[ast.stmt], set[str]]:
        result: list[ast.stmt] = []
        (then, flags), (otherwise, more) = self.block(node.body), self.block(node.orelse)
        bodies = self.define(then, result), self.define(otherwise, result)
        return [
            *result,
            ast.Expr(call("branch", self.expression(node.test), *bodies)),
        ], flags | more

    def loop(self, node: ast.For | ast.While) -> tuple[list[ast.stmt], set[str]]:
        result: list[ast.stmt] = [
            ast.Expr(call("reserve", thunk(load(name)))) for name in self.results_of(node)
        ]
        self.loops.append(broke := f"_cute_broke_{next(self.numbers)}")
        self.bound.append(self.bound[0] and self.bound[0] & bound_names(node.body))
        body, flags = self.block(node.body)
        self.loops.pop()
        self.bound.pop()
        stops, escaping = flags - {JUMPED}, flags & {RETURNED}
        if flags:
            result += _set(flags - escaping, False)
            body = [
                *_set(flags, False),
                *_jump_target(body, of_returns=False),
                assign(JUMPED, False),
            ]
        result.append(self.repeat(node, body, stops, result))
        if stops == {RETURNED} and is_endless(node):
            return [*result, *_set(stops, True)], escaping
        if escaping:
            result.append(assign(JUMPED, load(RETURNED)))
        if broke in stops:
            otherwise, more = self.block(node.orelse)
            rest = self.define([*_set(stops, False), *otherwise] if otherwise else [], result)
            result += [ast.Expr(call("branch", _any_of(stops), None, rest))] if rest else []
            result.append(assign(broke, False))
        elif escaping and node.orelse:
            more = self.unless(escaping, node.orelse, result)
        else:
            otherwise, more = self.block(node.orelse)
            result += otherwise
        return result, escaping | more

    def results_of(self, loop: ast.For | ast.While) -> list[str]:
        """The variables that are read after `loop`, and need no value before it."""
        if not loop.orelse and not is_endless(loop):
            return []
        inside = Counter(names_read([loop]))
        names = sorted(name for name in set_on_every_exit(loop) if self.reads[name] > inside[name])
        return [name for name in names if name not in self.globals]

    def read_only_by(self, items: ast.expr) -> tuple[str, ...]:
        """The variables that get a new value for each evaluation of `items`, their only reader."""
        names = (name for name in names_read([items]) if self.reads[name] == 1)
        return tuple(name for name in names if name in self.bound[-1])

    def repeat(
        self, node: ast.For | ast.While, body: list[ast.stmt], stops: set[str], into: list[ast.stmt]
    ) -> ast.stmt:
        """The call that runs the loop until one of the flags `stops` is set."""
        if isinstance(node, ast.For):
            private: Any = self.read_only_by(node.iter) if stops else ()
            items = as_loop_items(self.expression(node.iter))
            function = self.define([ast.Assign([node.target], load(_ITEM)), *body], into, _ITEM)
            stop = thunk(_any_of(stops)) if stops else None
            return ast.Expr(call("for_loop", items, function, stop, ast.Constant(private)))
        condition = self.define([located(ast.Return(self.expression(node.test)), node.test)], into)
        if stops:
            condition = thunk(call("and_", call("not_", _any_of(stops)), condition))
        return ast.Expr(call("while_loop", condition, self.define(body, into)))


def _header(statement: ast.stmt) -> ast.AST:
    """The part of a statement that an error in it should point at."""
    items = getattr(statement, "items", None)
    part = (
        items[0].context_expr
        if items
        else getattr(statement, "test", getattr(statement, "iter", statement))
    )
    return part if hasattr(part, "lineno") else statement


def rewrite_function(node: ast.FunctionDef) -> None:
    """Rewrite in place. A generator is left alone: its bodies could not yield for it."""
    own = list(own_nodes(node.body))
    if {ast.Yield, ast.YieldFrom}.isdisjoint(map(type, own)):
        _Function(node, own).rewrite()
