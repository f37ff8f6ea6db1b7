"""A `match` as a chain of `if`s, so that its subject and its guards may be run-time values."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from cute.frontend.rewriting.nodes import assign, call, load, located


def is_plain(node: ast.Match) -> bool:
    """Whether it only compares values and takes sequences apart. Python runs any other."""

    def binds(pattern: ast.AST) -> bool:
        return any(getattr(part, "name", None) for part in ast.walk(pattern))

    return not any(
        isinstance(part, ast.MatchClass | ast.MatchMapping | ast.MatchStar)
        or (isinstance(part, ast.MatchOr) and binds(part))
        for case in node.cases
        for part in ast.walk(case.pattern)
    )


def _item(sequence: ast.expr, index: int) -> ast.expr:
    return ast.Subscript(sequence, ast.Constant(index), ast.Load())


def _test(pattern: ast.pattern, subject: ast.expr) -> ast.expr:
    match pattern:
        case ast.MatchValue(value):
            return ast.Compare(subject, [ast.Eq()], [value])
        case ast.MatchSingleton(constant):
            return ast.Compare(subject, [ast.Is()], [ast.Constant(constant)])
        case ast.MatchOr(options):
            return ast.BoolOp(ast.Or(), [_test(option, subject) for option in options])
        case ast.MatchSequence(items):
            fits = call("is_sequence", subject, ast.Constant(len(items)))
            tests = [_test(item, _item(subject, index)) for index, item in enumerate(items)]
            return ast.BoolOp(ast.And(), [fits, *tests])
        case ast.MatchAs(ast.pattern() as inner):
            return _test(inner, subject)
    return ast.Constant(True)


def _captures(pattern: ast.pattern | None, subject: ast.expr) -> Iterator[ast.stmt]:
    if isinstance(pattern, ast.MatchAs):
        yield from _captures(pattern.pattern, subject)
        if pattern.name:
            yield assign(pattern.name, subject)
    elif isinstance(pattern, ast.MatchSequence):
        for index, item in enumerate(pattern.patterns):
            yield from _captures(item, _item(subject, index))


def as_branches(node: ast.Match, subject: str) -> list[ast.stmt]:
    """`subject` is a name that nothing else uses."""
    chain: list[ast.stmt] = []
    for case in reversed(node.cases):
        test, captures = (
            _test(case.pattern, load(subject)),
            [*_captures(case.pattern, load(subject))],
        )
        steps: list[ast.stmt] = []
        if case.guard:
            # The captures are made again below, where they are known to be set on every path.
            passed = f"{subject}_passed"
            judge = assign(passed, call("not_", call("not_", case.guard)))
            steps = [assign(passed, False), ast.If(test, [*captures, judge], [])]
            test = load(passed)
        steps.append(ast.If(test, [*captures, *case.body], chain))
        chain = [located(step, case.pattern) for step in steps]
    return [located(assign(subject, node.subject), node.subject), *chain]
