"""Branches and loops that are built by calls, in functions that are not rewritten."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

from cute.core.numeric import Boolean, DType, as_numeric, promote
from cute.dialects.ir import control, packing, raw
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Scope, Value, current
from cute.dialects.ir.packing import Handle
from cute.dialects.ir.types import ScalarType, text_of
from cute.errors import TraceError
from cute.frontend.control.branches import choose
from cute.frontend.control.carried import Body

__all__ = ["for_generate", "if_generate", "while_generate", "yield_out"]


def if_generate(
    cond: Any,
    then_body: Callable[..., Any],
    else_body: Callable[..., Any] | None = None,
    input_args: Sequence[Any] | None = None,
    return_types: Sequence[DType] | None = None,
) -> Any:
    def typed(body: Callable[..., Any] | None) -> Body:
        def run() -> list[Any]:
            given = body(*input_args or ()) if body else None
            results = given if isinstance(given, tuple | list) else [given]
            pairs = zip(return_types, results, strict=True) if return_types else ()
            return [dtype(result) for dtype, result in pairs]

        return run

    results = choose(cond, typed(then_body), typed(else_body))
    return results[0] if len(results) == 1 else results


class _Loop:
    """An `scf` loop that carries the values that it is given, and no Python state."""

    def __init__(self, carried: Sequence[Any], condition: Callable[..., Any] | None = None) -> None:
        self.starts = [x if isinstance(x, Handle) else as_numeric(x) for x in carried]
        self.kinds = [x.type if isinstance(x, Handle) else ScalarType(type(x)) for x in self.starts]
        self.types, self._condition = list(map(text_of, self.kinds)), condition

    def unpacked(self, values: Sequence[Value]) -> list[Any]:
        return list(map(packing.unpack, values, self.kinds))

    def packed(self, carried: Sequence[Any]) -> list[Value]:
        """As in a traced `while`, the condition is carried first."""
        values = list(map(packing.pack, carried, self.kinds))
        if self._condition is None:
            return values
        return [value_of(self._condition(*self.unpacked(values)), Boolean), *values]

    def create(self, name: str, bounds: list[Value], regions: int) -> None:
        builder = current()
        operands = bounds + self.packed(self.starts)
        self._op = builder.operation(name, self.types, operands, regions=regions)
        self.results = self.unpacked(builder.results_of(self._op, self.types))

    @contextmanager
    def region(self, index: int, leading: Sequence[str] = ()) -> Iterator[list[Value]]:
        builder, types = current(), [*leading, *self.types]
        locations = [builder.here()] * len(types)
        block = self._op.regions[index].blocks.append(*map(builder.type, types), arg_locs=locations)
        with builder.entering(builder.inner_scope(block)) as scope:
            yield control.arguments_of(scope, types)

    @contextmanager
    def body(self, index: int, leading: Sequence[str] = ()) -> Iterator[list[Value]]:
        with self.region(index, leading) as arguments:
            _OPEN_LOOPS[scope := current().scope] = self
            yield arguments
            if scope in _OPEN_LOOPS:
                yield_out()


_OPEN_LOOPS: WeakKeyDictionary[Scope, _Loop] = WeakKeyDictionary()


def yield_out(values: Any = ()) -> None:
    """End an iteration of `for_generate` or `while_generate` with the values for the next."""
    loop = _OPEN_LOOPS.pop(current().scope, None)
    given = values if isinstance(values, tuple | list) else [values]
    if loop is None or len(loop.kinds) != len(given):
        raise TraceError(
            f"no loop here takes {len(given)} values from yield_out",
            fix="call it last in for_generate or while_generate, with one for each carried value.",
        )
    current().operation("scf.yield", (), loop.packed(given))


class while_generate:
    """``with while_generate(inputs, condition) as carried:``, which ends in `yield_out`."""

    def __init__(
        self, inputs: Sequence[Any], condition: Callable[..., Any], **location_args: Any
    ) -> None:
        loop = self._loop = _Loop(inputs, condition)
        loop.create("scf.while", [], regions=2)
        with loop.region(0, ["i1"]) as arguments:
            current().operation("scf.condition", (), arguments)
        self.results, self._body = loop.results, loop.body(1)

    def __enter__(self) -> list[Any]:
        return self._loop.unpacked(self._body.__enter__())

    def __exit__(self, *raised: Any) -> None:
        self._body.__exit__(*raised)


def for_generate(
    start: Any, stop: Any = None, step: Any = 1, iter_args: Sequence[Any] = (), **hints: Any
) -> Iterator[Any]:
    """An ascending loop. It yields its index; with `iter_args`, also their values and results."""
    bounds = [as_numeric(x) for x in ((0, start, step) if stop is None else (start, stop, step))]
    operands = [value_of(x, reduce(promote, map(type, bounds))) for x in bounds]
    loop = _Loop(iter_args)
    loop.create("scf.for", operands, regions=1)
    with loop.body(0, [operands[0].type]) as (position, *rest):
        index, carried = raw.from_value(position), loop.unpacked(rest)
        if len(carried) == 1:
            yield index, carried[0], loop.results[0]
        else:
            yield (index, carried, loop.results) if carried else index
