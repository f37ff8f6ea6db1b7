"""Replacements for Python's builtins that accept run-time values."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

from cute.core import numeric
from cute.core.numeric import Numeric
from cute.frontend.control.branches import not_
from cute.frontend.control.loops import Range, for_loop, show


def _extreme(name: str, *arguments: Any, **options: Any) -> Any:
    items = list(arguments[0]) if len(arguments) == 1 else arguments
    if options or not any(isinstance(item, Numeric) for item in items):
        return getattr(builtins, name)(items, **options)
    return reduce(partial(_extreme_of_two, name), items)


def _extreme_of_two(name: str, a: Any, b: Any) -> Any:
    if isinstance(a, Numeric) or isinstance(b, Numeric):
        return numeric.operate(
            name,
            *(x if numeric.python_number(x) is not None else numeric.as_numeric(x) for x in (a, b)),
        )
    return getattr(builtins, name)(a, b)


class _Consumer:
    """What the loops of a generator expression hand their items to."""

    result: Any
    is_decided: Callable[[], Any] | None = None

    def take(self, item: Any) -> None:
        raise NotImplementedError

    def loop(self, items: Iterable[Any], body: Callable[[Any], object]) -> None:
        """Python runs a constant range, as it would in any other generator expression."""
        constant = items.constant if isinstance(items, Range) else None
        for_loop(items if constant is None else constant, body, self.is_decided)


class _Sum(_Consumer):
    def __init__(self, start: Any = 0) -> None:
        self.result = start

    def take(self, item: Any) -> None:
        self.result = self.result + item


class _Any(_Consumer):
    def __init__(self) -> None:
        self.result = False

    def take(self, item: Any) -> None:
        self.result = not_(not_(item))

    def is_decided(self) -> Any:
        return self.result


class _All(_Consumer):
    def __init__(self) -> None:
        self.result = True

    def take(self, item: Any) -> None:
        self.result = not_(not_(item))

    def is_decided(self) -> Any:
        return not_(self.result)


_CONSUMERS: dict[int, Callable[..., _Consumer]] = {id(sum): _Sum, id(any): _Any, id(all): _All}


def is_reduction(function: Any) -> bool:
    return id(function) in _CONSUMERS


def reduce_items(
    function: Any, feed: Callable[[_Consumer], None], *start: Any, **named: Any
) -> Any:
    """`sum`, `any` or `all` of a generator expression. Items that are not needed are not made."""
    consumer = _CONSUMERS[id(function)](*start, **named)
    feed(consumer)
    return consumer.result


def _any_or_all(stop_at: bool, items: Any) -> Any:
    found: Any = False
    for item in items:
        decides = not_(item) if not stop_at else not_(not_(item))
        if decides is True:
            return stop_at
        found = found | decides
    return found if stop_at else not_(found)


def _print(*values: Any, **options: Any) -> None:
    show(partial(print, *map(str, values), **options))


_OVERRIDES: dict[int, Any] = {
    id(min): partial(_extreme, "min"),
    id(max): partial(_extreme, "max"),
    id(any): partial(_any_or_all, True),
    id(all): partial(_any_or_all, False),
    id(bool): lambda x=False: not_(not_(x)),
    id(print): _print,
    id(range): Range,
}


def traced(function: Any) -> Any:
    """The replacement for a builtin. Any other function, as one that shadows it, is unchanged."""
    return _OVERRIDES.get(id(function), function)
