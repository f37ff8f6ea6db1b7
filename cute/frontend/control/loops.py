"""Run-time loops.

What a loop carries is found by tracing its body, and tracing it again with whatever changed made
variable, until nothing more changes. A loop with constant bounds is run in Python instead if its
body iterations out to need constants, or to emit nothing.
"""

from __future__ import annotations

import builtins
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from cute.core import leaves, numeric
from cute.core.facts import Facts
from cute.core.numeric import Boolean, Int32, Int64, Integer, Uint32, Uint64, facts_of, select
from cute.core.numeric.python_ints import PythonInt, mark_of, marked
from cute.dialects.ir import packing
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import (
    Loop,
    Scope,
    Unroll,
    Value,
    count_step,
    current,
    is_building,
    loops_of,
)
from cute.dialects.ir.control import arguments_of, finish, finish_while, scratch_blocks, truth
from cute.dialects.ir.limits import (
    MAX_LOOP_NESTING,
    MAX_STATIC_ITERATIONS,
    MAX_UNROLLED_ITERATIONS,
    refuse_nesting,
)
from cute.dialects.ir.types import ScalarType, register_text
from cute.errors import ArgumentError, RunTimeCheckError, TraceError
from cute.frontend.control.carried import Body, Carried
from cute.frontend.control.unrolling import unroll
from cute.frontend.state.merging import Fixed, Varying, widen_constants
from cute.frontend.state.snapshot import Place, Undefined

MAX_TRACES = 16
"""The most traces of a loop's body, plus `TRACES_PER_VALUE` for each value that it carries."""
TRACES_PER_VALUE = 3
MAX_FAILURES = 8
"""After this many errors, a constant loop is unrolled without first trying a run-time loop. Each
enclosing loop retries after an error, so the work would otherwise double with each level."""


class Range:
    """A ``range`` for run-time loops, with options for unrolling.

    Args:
        *bounds: One to three integers, as for ``range``. They may be run-time values.
        unroll: How many copies of the body to make. 1 prevents unrolling, and 0 leaves it to the
            compiler.
        unroll_full: Run a loop that has constant bounds at compile time.

    Raises:
        ArgumentError: If a bound is not an integer, or `unroll` is out of range.
        RunTimeCheckError: If the step is zero.
    """

    def __init__(self, *bounds: Any, unroll: int = 0, unroll_full: bool = False) -> None:
        given: list[Any] = [leaves.as_leaf(bound) for bound in bounds]
        if not 1 <= len(given) <= 3 or any(bound is None for bound in given):
            raise ArgumentError(
                f"range takes one to three integers, not {bounds}",
                fix="write range(stop) or range(start, stop, step); divide with `//`.",
            )
        if type(unroll) is not int or not -1 <= unroll <= MAX_UNROLLED_ITERATIONS:
            raise ArgumentError(
                f"cannot unroll {unroll!r} times",
                fix=f"use an int up to {MAX_UNROLLED_ITERATIONS}.",
            )
        self.start, self.stop, self.step = [0, *given, 1] if len(given) == 1 else [*given, 1][:3]
        self.unroll, self.unroll_full = unroll, unroll_full
        self.is_reversed = False
        self.attributes: dict[str, str] = {}
        message, fix = "the step of a range is {}", "use a step other than zero."
        numeric.require(self.step != 0, RunTimeCheckError, message, self.step, fix=fix)

    @property
    def constant(self) -> builtins.range | None:
        """:meta private:"""
        bounds = (self.start, self.stop, self.step)
        return self._in_order(*bounds) if all(type(bound) is int for bound in bounds) else None

    def _in_order(self, *bounds: int) -> builtins.range:
        return range(*bounds)[:: -1 if self.is_reversed else 1]

    @property
    def is_narrow(self) -> bool:
        """:meta private:"""
        bounds = (self.start, self.stop, self.step)
        return all(facts_of(bound).within(Int32.limits) for bound in bounds)

    def __iter__(self) -> Iterator[int]:
        return iter(self._in_order(*map(operator.index, (self.start, self.stop, self.step))))

    def __reversed__(self) -> Any:
        if self.constant is not None and not (self.attributes or self.unroll):
            return reversed(self.constant)
        reverse = copy(self)
        reverse.is_reversed = not self.is_reversed
        return reverse


class LoopCounters:
    """A base for objects whose `Int32` attributes are counters that advance at different rates.

    A loop that changes one carries them all, which saves the traces that would find the rest.
    """


@dataclass
class _Counter:
    """A range as iterations 0, 1, 2, ..., which cannot overflow as ``index + step`` could."""

    start: Any
    step: Any
    iterations: Any
    facts: Facts
    is_reversed: bool
    mark: PythonInt | None

    @classmethod
    def of(cls, bounds: Range) -> _Counter:
        first, last, step = map(facts_of, (bounds.start, bounds.stop, bounds.step))
        signed, unsigned = (Int32, Uint32) if bounds.is_narrow else (Int64, Uint64)
        start, stop, stride = map(signed, (bounds.start, bounds.stop, bounds.step))
        low, high = select(stride > 0, start, stop), select(stride > 0, stop, start)
        size = unsigned(select(stride > 0, stride, -stride))
        iterations = select(
            low < high, (unsigned(high) - unsigned(low) - 1) // size + 1, unsigned(0)
        )
        lowest = first.low if step.low > 0 else min(first.low, last.low + 1)
        highest = first.high if step.high < 0 else max(first.high, last.high - 1)
        facts = Facts(lowest, highest, first.union(step).divisor)
        mark = None
        if current().is_tracing_host_code:
            limits = (bounds.start, bounds.stop, bounds.step)
            is_int32 = all(
                facts_of(x).within(Int32.limits) or mark_of(x) == PythonInt(Int32, True)
                for x in limits
            )
            mark = PythonInt(Int32 if is_int32 else Int64, is_exact=True)
        return cls(start, stride, iterations, facts, bounds.is_reversed, mark)

    def index(self, iteration: Any) -> Any:
        iteration = self.iterations - 1 - iteration if self.is_reversed else iteration
        return leaves.with_facts(self.start + type(self.start)(iteration) * self.step, self.facts)


class _LoopTracer:
    """Traces one loop's body until what it carries is known."""

    def __init__(self, bodies: Sequence[Any], *, can_unroll: bool) -> None:
        self.builder = builder = current()
        if len(builder.loops) == MAX_LOOP_NESTING:
            refuse_nesting("loops", MAX_LOOP_NESTING)
        self.carried = Carried(bodies, "run-time loop")
        self.loop = Loop(len(builder.loops), can_unroll)
        self.carried_types: dict[Any, Any] = {}
        if builder.loops:
            outer, site = builder.loops[-1], _site(bodies[0])
            outer.visits[site] += 1
            self.carried_types = outer.inner_carried_types.setdefault(
                (site, outer.visits[site]), {}
            )
            self.loop.inner_carried_types = self.carried_types.setdefault(None, {})
        for place, name in self._names().items() if len(self.carried_types) > 1 else ():
            kind = self.carried_types.get(name)
            if kind and isinstance(
                self.carried.snapshot.before(place), numeric.Numeric | int | float
            ):
                self.carried.cover(place, Varying(kind), self.carried.initial(place), in_loop=True)

    def _names(self) -> dict[Place, tuple[str, int]]:
        """A name for each place that is stable between traces. Two objects may both be `self`."""
        snapshot, numbers = self.carried.snapshot, defaultdict[str, Iterator[int]](count)
        labels = ((place, snapshot.label(place)) for place in snapshot.places())
        return {place: (label, next(numbers[label])) for place, label in labels}

    def trace(
        self, new_block: Callable[..., Any], leading: list[str], body: Callable[..., list[Value]]
    ) -> Scope:
        """Trace the body. `body` takes the `leading` arguments, and returns values to yield."""
        builder, carried = self.builder, self.carried
        if self.loop.can_unroll and carried.snapshot.may_consume_an_iterator():
            raise Unroll(self.loop)
        traces = 0
        while traces < MAX_TRACES + TRACES_PER_VALUE * len(carried.types):
            traces, before = traces + 1, dict(carried.templates)
            shared_bytes, checks = builder.scope.function.shared_bytes, len(builder.final_checks)
            types = leading + carried.types
            scope = builder.inner_scope(new_block(types))
            self.loop.output.clear()
            self.loop.visits.clear()
            builder.loops.append(self.loop)
            kept, escaped = False, builder.escaped
            try:
                with builder.entering(scope):
                    kept = self._attempt(arguments_of(scope, types), len(leading), body)
            except Exception:
                # With Python's own ints, the body may well work.
                if self.loop.can_unroll and not carried.snapshot.is_irreversible:
                    builder.escaped = escaped
                    raise Unroll(self.loop) from None
                kept = True  # What it printed helps to find the error.
                raise
            finally:
                builder.loops.pop()
                del builder.final_checks[checks:]
                if kept:
                    for output in self.loop.output:
                        show(output)
                else:
                    builder.scope.function.shared_bytes = shared_bytes
            if kept:
                return scope
            if traces >= MAX_TRACES:
                self._widen_sequences(before)
        raise TraceError(
            "the types of the values that this loop carries keep changing",
            fix="give each a type before the loop, as in `total = cute.Float32(0)`.",
        )

    def _attempt(
        self, arguments: list[Value], leading: int, body: Callable[..., list[Value]]
    ) -> bool:
        carried = self.carried
        yielded: list[Value] = []
        for argument in arguments:
            argument.loops = frozenset([self.loop])

        changes = carried.run(
            lambda: yielded.extend(body(*arguments[:leading])), starting_from=arguments[leading:]
        )
        before, undefined_before = dict(carried.templates), set(carried.undefined)
        carried.complete(changes, before)
        for place in before | changes:
            if place not in undefined_before:
                old = before.get(place) or carried.initial(place)
                carried.cover(place, old, changes[place], in_loop=True)
        if all(
            self._is_settled(place, before)
            for place in {*carried.templates, *carried.undefined} - undefined_before
        ):
            self.builder.operation("scf.yield", (), yielded + carried.flatten(changes))
            return True
        self._carry_counters_whole()
        for place, name in self._names().items():
            template = carried.templates.get(place)
            if isinstance(template, Varying) and isinstance(template.kind, ScalarType):
                self.carried_types[name] = template.kind
        return False

    def _widen_sequences(self, before: dict[Place, Any]) -> None:
        carried, snapshot = self.carried, self.carried.snapshot
        groups = defaultdict[object, dict[Place, Any]](dict)
        for place in snapshot.places():
            is_item = isinstance(snapshot.owner(place), list | deque)
            if place not in carried.undefined and (is_item or place in carried.templates):
                template = carried.templates.get(place) or carried.initial(place)
                groups[place.owner if is_item else place][place] = template
        for group in groups.values():
            old = {place: before.get(place) for place in group}
            widened = widen_constants(old, group).items()
            carried.templates |= {at: each for at, each in widened if each is not group[at]}

    def _carry_counters_whole(self) -> None:
        carried, snapshot = self.carried, self.carried.snapshot
        stepped = {
            at.owner for at in carried.templates if isinstance(snapshot.owner(at), LoopCounters)
        }
        anything = Varying(ScalarType(Int32, Int32.limits))
        for place in snapshot.places():
            is_counter = place.owner in stepped and type(snapshot.before(place)) is Int32
            if is_counter and place not in carried.undefined:
                seen = carried.templates.get(place)
                if not isinstance(seen, Varying) or getattr(seen.kind, "dtype", None) is Int32:
                    carried.templates[place] = anything

    def _is_settled(self, place: Place, before: dict[Place, Any]) -> bool:
        """Whether the body was traced with `place` as it really is when an iteration starts."""
        initial, snapshot = self.carried.initial(place), self.carried.snapshot
        if place in self.carried.undefined:
            if initial.value is None or isinstance(initial.value, tuple | list | str):
                self.unroll_if_possible()  # A sequence that grows, or state that starts as None.
            return isinstance(
                initial.value, Undefined
            ) or initial.value is snapshot.undefined_value(place, "")
        template = self.carried.templates[place]
        return template is before.get(place, initial) or isinstance(template, Fixed)

    def unroll_if_possible(self) -> None:
        if self.loop.can_unroll:
            raise Unroll(self.loop)

    @contextmanager
    def unrolling_if_nothing_emitted(self) -> Iterator[None]:
        """Unroll if an iteration emits no op, as the loop then computes compile-time values."""
        operations = self.builder.scope.block.operations
        emitted = len(operations)
        yield
        if len(operations) == emitted:
            self.unroll_if_possible()


def show(output: Callable[[], None]) -> None:
    """Print now, or once it is certain that the enclosing loop's trace is kept."""
    loops = current().loops
    loops[-1].output.append(output) if loops else output()


def _emit_for(tracing: _LoopTracer, bounds: Range, body: Callable[[Any], object]) -> None:
    counter, plain = _Counter.of(bounds), leaves.same(bounds.step, 1) and not bounds.is_reversed
    dtype: type[Integer] = type(counter.start if plain else counter.iterations)
    limits = (bounds.start, bounds.stop, 1) if plain else (0, counter.iterations, 1)
    operands = [value_of(limit, dtype) for limit in limits]
    depends = loops_of(
        [v for b in (bounds.start, bounds.stop, bounds.step) for v in packing.values_in(b)]
    )

    def iteration(position: Value) -> list[Value]:
        position.loops = None if depends is None else depends | {tracing.loop}
        index = (
            scalar(position, dtype, counter.facts)
            if plain
            else counter.index(scalar(position, dtype))
        )
        with tracing.unrolling_if_nothing_emitted():
            body(marked(index, counter.mark))
        return []

    attributes = bounds.attributes | ({} if plain else {"unsignedCmp": "unit"})
    if bounds.unroll > 0:
        setting = "disable = true" if bounds.unroll == 1 else f"count = {bounds.unroll} : i32"
        attributes["loop_annotation"] = f"#llvm.loop_annotation<unroll = <{setting}>>"
    with scratch_blocks() as new_block:
        scope, carried = (
            tracing.trace(new_block, [register_text(dtype)], iteration),
            tracing.carried,
        )
        results = finish(
            "scf.for", carried.types, operands + carried.flatten({}), [scope.block], **attributes
        )
    carried.assign(results)


def _emit_while(
    tracing: _LoopTracer, first: Any, body: Body, test: Body, **attributes: str
) -> None:
    """The condition is tested after each iteration and carried, so it too may change state."""
    carried = tracing.carried

    def iteration() -> list[Value]:
        with tracing.unrolling_if_nothing_emitted():
            body()
            again = Boolean(truth(test()))
        return [value_of(again, Boolean)]

    with scratch_blocks() as new_block:
        scope = tracing.trace(new_block, [], iteration)
        results = finish_while(
            new_block, value_of(first, Boolean), carried.flatten({}), scope, **attributes
        )
    carried.assign(results)


def _try_run_time_loop(
    bodies: Sequence[Any], emit: Callable[[_LoopTracer], None], can_unroll: bool
) -> bool:
    if can_unroll and current().failed_loops[_site(bodies[0])] >= MAX_FAILURES:
        return False
    tracing = _LoopTracer(bodies, can_unroll=can_unroll)
    try:
        emit(tracing)
    except Unroll as request:
        if request.loop is not tracing.loop:
            raise
        return False
    return True


def _site(body: Any) -> object:
    """A key that identifies one loop in the source."""
    return getattr(body, "__code__", None)


@contextmanager
def _counting_failures(body: Any) -> Iterator[None]:
    try:
        yield
    except Exception:
        if is_building():
            current().failed_loops[_site(body)] += 1
        raise


def while_loop(test: Body, body: Body) -> None:
    """``while test(): body()``."""
    with _counting_failures(body):
        for iteration in range(MAX_STATIC_ITERATIONS + 1):
            holds = truth(test())
            if holds is False:
                return
            if iteration == 0 or holds is not True:
                emit = partial(_emit_while, first=Boolean(holds), body=body, test=test)
                if _try_run_time_loop((body, test), emit, can_unroll=holds is True):
                    return
            count_step()
            body()
        raise TraceError(
            f"this loop has run over {MAX_STATIC_ITERATIONS:,} times at compile time",
            fix="make sure that it ends, or give its condition a run-time value.",
        )


def _emit_for_with_break(
    tracing: _LoopTracer,
    bounds: Range,
    body: Callable[[Any], object],
    stop: Body,
    iteration: list[Any],
) -> None:
    counter = _Counter.of(bounds)

    def step() -> None:
        body(marked(counter.index(iteration[0]), counter.mark))
        iteration[0] += 1

    def test() -> Any:
        return (iteration[0] < counter.iterations) & ~Boolean(truth(stop()))

    _emit_while(tracing, test(), step, test, **bounds.attributes)


def for_loop(
    items: Iterable[Any],
    body: Callable[[Any], object],
    stop: Body | None = None,
    private: Sequence[str] = (),
) -> None:
    """``for item in items: body(item)``, which ends early once `stop` gives true.

    `private` names the variables that are read only to make `items`.
    """
    if isinstance(items, Range):
        constant = items.constant
        is_short = constant is not None and not constant[MAX_UNROLLED_ITERATIONS:]
        if constant is None or (constant and not (items.unroll_full and is_short)):
            iteration = [Uint32(0) if items.is_narrow else Uint64(0)]
            emit = (
                partial(
                    _emit_for_with_break, bounds=items, body=body, stop=stop, iteration=iteration
                )
                if stop
                else partial(_emit_for, bounds=items, body=body)
            )
            if _try_run_time_loop((body, stop, iteration), emit, can_unroll=is_short):
                return
    with _counting_failures(body):
        unroll(items, body, stop, private)
