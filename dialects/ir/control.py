"""Building `scf` ops. The front end adds branches and loops that carry Python state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from cute.core.conventions import NATIVE, current_conventions
from cute.core.facts import Facts
from cute.core.numeric import Boolean, Int32, Int64, Numeric, facts_of
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Scope, Value, current
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.types import register_text
from cute.errors import TraceError

_Key = TypeVar("_Key")


def truth(condition: Any) -> bool | Value:
    """Python's truth value of `condition`, or the SSA value that holds it."""
    may_be_null = isinstance(condition, Pointer) and condition.memspace.name in ("gmem", "generic")
    if may_be_null and (current_conventions.get() or NATIVE) is NATIVE:
        raise TraceError(
            f"{condition} has no truth value",
            fix="write `pointer.toint() != 0`, or `pointer is not None`.",
        )
    value: bool | Value = (
        Boolean(condition).value if isinstance(condition, Numeric) else bool(condition)
    )
    return value


@contextmanager
def scratch_blocks() -> Iterator[Callable[..., Any]]:
    """Blocks for an op whose results are unknown until its bodies are traced.

    Those that are not moved into the real op by the end of the `with` are erased.
    """
    builder = current()
    holder = builder.operation("scf.execute_region", regions=1)

    def new_block(types: Sequence[str] = ()) -> Any:
        places = [builder.here()] * len(types)
        return holder.regions[0].blocks.append(*map(builder.type, types), arg_locs=places)

    try:
        yield new_block
    finally:
        holder.erase()


def arguments_of(scope: Scope, types: Sequence[str]) -> list[Value]:
    return [
        Value(each, text, scope) for each, text in zip(scope.block.arguments, types, strict=True)
    ]


def finish(
    name: str,
    results: Sequence[str],
    operands: Sequence[Value],
    blocks: Iterable[Any],
    **attributes: Any,
) -> list[Value]:
    """Create an op whose regions are `blocks`."""
    builder, bodies = current(), list(blocks)
    op = builder.operation(name, results, operands, attributes, regions=len(bodies))
    for region, block in zip(op.regions, bodies, strict=True):
        if block is not None:
            block.append_to(region)
    return builder.results_of(op, results)


@contextmanager
def only_if(condition: Any) -> Iterator[None]:
    """Run the ops of a `with` body where `condition` holds. Unlike `branch`, it carries nothing."""
    builder, holds = current(), value_of(condition, Boolean)
    with scratch_blocks() as new_block:
        scope = builder.inner_scope(new_block(), one_lane=holds.lane == "one")
        with builder.entering(scope):
            yield
            builder.operation("scf.yield")
        finish("scf.if", (), [holds], [scope.block, None])


def unless(condition: Any) -> AbstractContextManager[None]:
    return only_if(~Boolean(condition))


@contextmanager
def for_range(count: Any) -> Iterator[Any]:
    """Run the ops of a `with` body for each index below `count`. The loop carries nothing."""
    builder, facts = current(), facts_of(count)
    dtype = Int32 if facts.within(Int32.limits) else Int64
    bounds, types = [value_of(each, dtype) for each in (0, count, 1)], [register_text(dtype)]
    with scratch_blocks() as new_block:
        with builder.entering(builder.inner_scope(new_block(types))) as scope:
            yield scalar(arguments_of(scope, types)[0], dtype, Facts(0, max(facts.high - 1, 0)))
            builder.operation("scf.yield")
        finish("scf.for", (), bounds, [scope.block])


def _values_of(scalars: dict[_Key, Any], keys: Iterable[_Key]) -> list[Value]:
    return [value_of(scalars[key], type(scalars[key])) for key in keys]


def _assign(scalars: dict[_Key, Any], keys: Iterable[_Key], values: Iterable[Value]) -> None:
    for key, value in zip(keys, values, strict=True):
        scalars[key] = scalar(value, type(scalars[key]))


def if_carrying(
    condition: Any, body: Callable[[], None], scalars: dict[_Key, Any], keys: Iterable[_Key]
) -> None:
    """``if condition: body()``. It may replace the `scalars` at `keys`, keeping their types."""
    if not isinstance(holds := truth(condition), Value):
        return body() if holds else None
    builder, before = current(), {key: scalars[key] for key in keys}
    with scratch_blocks() as new_block:
        with builder.entering(builder.inner_scope(new_block())) as then:
            body()
            changed = [key for key, old in before.items() if scalars[key] is not old]
            builder.operation("scf.yield", (), yielded := _values_of(scalars, changed))
        with builder.entering(builder.inner_scope(new_block())) as otherwise:
            builder.operation("scf.yield", (), _values_of(before, changed))
        types = [each.type for each in yielded]
        results = finish("scf.if", types, [holds], [then.block, otherwise.block])
    return _assign(scalars, changed, results)


def while_carrying(
    test: Callable[[], Any], body: Callable[[], None], scalars: dict[_Key, Any]
) -> None:
    """``while test(): body()``. The body may replace any of `scalars`, keeping their types."""
    builder, keys = current(), list(scalars)
    first, initial = value_of(test(), Boolean), _values_of(scalars, keys)
    types = [each.type for each in initial]
    with scratch_blocks() as new_block:
        with builder.entering(builder.inner_scope(new_block(types))) as scope:
            _assign(scalars, keys, arguments_of(scope, types))
            body()
            again = value_of(test(), Boolean)
            builder.operation("scf.yield", (), [again, *_values_of(scalars, keys)])
        results = finish_while(new_block, first, initial, scope)
    _assign(scalars, keys, results)


def finish_while(
    new_block: Callable[..., Any],
    first: Value,
    initial: Sequence[Value],
    body: Scope,
    **attributes: Any,
) -> list[Value]:
    """Create an `scf.while` whose `body` yields the next condition, then the carried values."""
    builder, types = current(), [each.type for each in (first, *initial)]
    with builder.entering(builder.inner_scope(new_block(types))) as header:
        builder.operation("scf.condition", (), arguments_of(header, types))
    blocks = [header.block, body.block]
    return finish("scf.while", types[1:], [first, *initial], blocks, **attributes)
