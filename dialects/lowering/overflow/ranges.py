"""Interval arithmetic on a kernel's integers, emitted as host code before its launch.

The bounds are run-time values, which follow from the grid and the arguments of the call.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from cute.core import leaves
from cute.core.numeric import Boolean, Int32, Int64, facts_of, operate
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.types import from_text
from cute.dialects.lowering.checks import ArgumentValues
from cute.dialects.lowering.driver import segments
from cute.dialects.lowering.overflow import matchers
from cute.dialects.lowering.overflow.matchers import (
    Comparison,
    LoopCarried,
    constant_of,
    definition_of,
    op_of,
)

_MAX_DEPTH = 48
"""A longer chain of unvisited ops is treated as unknown, to bound the recursion depth."""
_INTEGERS: dict[str, Any] = {"i32": Int32, "i64": Int64}


class Interval(NamedTuple):
    """`Int64` bounds. If `is_tight`, some thread reaches each bound, or comes close to it."""

    low: Any
    high: Any
    is_tight: bool = True

    @property
    def is_point(self) -> bool:
        return self.low is self.high


def point(x: Any) -> Interval:
    wide = Int64(x)
    return Interval(wide, wide)


def least(*values: Any) -> Any:
    def lesser(a: Any, b: Any) -> Any:
        if facts_of(a).high <= facts_of(b).low:
            return a
        return b if facts_of(b).high <= facts_of(a).low else operate("min", a, b)

    return reduce(lesser, values)


def greatest(*values: Any) -> Any:
    def greater(a: Any, b: Any) -> Any:
        if facts_of(a).low >= facts_of(b).high:
            return a
        return b if facts_of(b).low >= facts_of(a).high else operate("max", a, b)

    return reduce(greater, values)


def _at_corners(operator: str, a: Interval, b: Interval) -> Interval:
    """For an operator that is monotonic in each operand."""
    if facts_of(a.low).low >= 0 and facts_of(b.low).low >= 0 and operator == "mul":
        return Interval(a.low * b.low, a.high * b.high)
    corners = [operate(operator, x, y) for x in a[: 2 - a.is_point] for y in b[: 2 - b.is_point]]
    return Interval(least(*corners), greatest(*corners))


def _union(a: Interval, b: Interval) -> Interval:
    return a if a is b else Interval(least(a.low, b.low), greatest(a.high, b.high), False)


def _binary(operator: str, a: Interval, b: Interval) -> Interval | None:
    match operator:
        case "add":
            return point(a.low + b.low) if a.is_point and b.is_point else _sum(a, b)
        case "sub":
            return Interval(a.low - b.high, a.high - b.low, a.is_point or b.is_point)
        case "mul":
            return _at_corners("mul", a, b)
        case "lshift" | "rshift" if b.is_point:
            return _at_corners(operator, a, b)
        case "floordiv" if b.is_point:
            return _at_corners(operator, a, point(leaves.at_least_one(b.low)))
        case "min" | "max":
            choose = least if operator == "min" else greatest
            return Interval(choose(a.low, b.low), choose(a.high, b.high))
        case "and" | "or" | "xor":
            lows, highs = (least(x.low, Int64(0)) for x in (a, b)), (a.high, b.high)
            return Interval(sum(lows), sum(greatest(x, Int64(0)) for x in highs), False)
        case "select":
            return _union(a, b)
    return None


def _sum(a: Interval, b: Interval) -> Interval:
    return Interval(a.low + b.low, a.high + b.high)


def apply(operator: str, operands: Sequence[Interval | None]) -> Interval | None:
    """The result of `operator` on integers that do not wrap. None stands for an unknown one."""
    a, b = operands[0], operands[-1]
    if operator in ("same", "narrow", "part"):
        return a and (a._replace(is_tight=a.is_point) if operator == "part" else a)
    if operator == "and" and b and facts_of(b.low).low >= 0:
        return Interval(Int64(0), b.high, False)
    if operator == "mod" and b and b.is_point:
        if a is None or facts_of(a.low).low < 0:
            return Interval(Int64(0), b.high - 1, False)
        return Interval(Int64(0), least(a.high, b.high - 1), False)
    if a is None or b is None or (result := _binary(operator, a, b)) is None:
        return None
    return result._replace(is_tight=result.is_tight and a.is_tight and b.is_tight)


class HostView:
    """The values that the host knows at a launch. With no launch, those at a point in host code."""

    def __init__(self, launch: Any = None, kernel: Any = None) -> None:
        self.passed: dict[Any, Any] = {}
        """The host's value for each of the kernel's arguments."""
        self.sizes: list[Any] = []
        """The extents of the grid, and then those of the block."""
        self.register_stores: dict[Any, Any] = {}
        """A memo for `matchers.values_in_register`."""
        self._kernel, self._copies = kernel, dict[Any, Value]()
        self._arguments = kernel and ArgumentValues(kernel)
        self._in_kernel: dict[Any, bool] = {}
        if kernel:
            _, *sizes, _, arguments, _ = segments(launch, list(launch.operands))
            self.sizes = [size for (size,) in sizes[:6]]
            parameters = kernel.regions[0].blocks[0].arguments
            self.passed = dict(zip(parameters, arguments, strict=True))

    def _is_in_kernel(self, value: Any) -> bool:
        if not self._kernel:
            return False
        if (found := self._in_kernel.get(value)) is None:
            parent = op_of(value) or value.owner.owner.operation
            while parent.name not in ("gpu.func", "func.func"):
                parent = parent.parent
            found = self._in_kernel[value] = parent.name == "gpu.func"
        return found

    def knows(self, value: Any) -> bool:
        return not self._is_in_kernel(value) or self._arguments.is_known(value)

    def value(self, value: Any) -> Value:
        """The host's copy of a value that it `knows`. The kernel ops that compute it are cloned."""
        builder, pending = current(), [value]
        while pending:
            if (top := pending[-1]) in self._copies:
                pending.pop()
            elif top in self.passed or not self._is_in_kernel(top):
                self._copies[top] = Value(self.passed.get(top, top), str(top.type), builder.scope)
            elif missing := [x for x in op_of(top).operands if x not in self._copies]:
                pending += missing
            else:
                op, types = op_of(top), [str(each.type) for each in op_of(top).results]
                operands = [self._copies[each] for each in op.operands]
                attributes = {name: op.attributes[name] for name in op.attributes}
                copy = builder.operation(op.name, types, operands, attributes)
                self._copies.update(zip(op.results, builder.results_of(copy, types), strict=True))
        return self._copies[value]

    def integer(self, value: Any) -> Any:
        if (constant := constant_of(self.passed.get(value, value))) is not None:
            return Int64(constant)
        return Int64(scalar(self.value(value), _INTEGERS[str(value.type)]))

    def register(self, name: str) -> Interval | None:
        """The range of a special register."""
        kind, _, axis = name.partition(".")
        if kind == "laneid":
            return Interval(Int64(0), Int64(current().target.warp_size - 1))
        if kind not in ("ctaid", "nctaid", "clusterid", "nclusterid", "tid", "ntid"):
            return Interval(Int64(0), Int64(15), False) if kind == "cluster" else None
        index = "xyz".index(axis)
        extent = self.integer(self.sizes[index + 3 * (kind in ("tid", "ntid"))])
        extent = leaves.with_facts(
            extent, Int32.limits._replace(low=0)
        )  # Or the launch is refused.
        if "cluster" in kind:
            extent //= self._kernel.attributes["cute.cluster"][index]
        return (
            point(extent) if kind[0] == "n" else Interval(Int64(0), greatest(extent - 1, Int64(0)))
        )


class Guard(NamedTuple):
    """The two sides of a comparison that must hold, and the ranges that apply before it does."""

    sides: tuple[Any, Any]
    before: Ranges


class Ranges:
    """The intervals of values at a program point that is guarded by some conditions.

    `is_reached` is false if the conditions cannot all hold. `compared` lists those that are
    comparisons, and `has_other_guards` says whether there are others.
    """

    def __init__(self, host: HostView, outer: Ranges | None = None) -> None:
        self.host = host
        self.is_reached: Any = outer.is_reached if outer else Boolean(True)
        self.compared: list[Guard] = list(outer.compared) if outer else []
        self.has_other_guards: bool = bool(outer and outer.has_other_guards)
        self._narrowed: dict[Any, Interval] = dict(outer._narrowed) if outer else {}
        self._found: dict[Any, Interval | None] = dict(self._narrowed)
        self._computed: dict[Any, Any] = outer._computed if outer else {}
        self._depth = 0

    def given(self, condition: Any, holds: bool) -> Ranges:
        """The ranges under the additional guard ``condition == holds``."""
        inner = Ranges(self.host, self)
        if self.host.knows(condition):
            inner.is_reached &= scalar(self.host.value(condition), Boolean) == holds
            return inner
        for comparison in matchers.comparisons(condition, holds):
            if comparison is None:
                inner.has_other_guards = True
            else:
                inner.compared.append(Guard((comparison.left, comparison.right), self))
                inner._narrow(comparison, self.of(comparison.left), self.of(comparison.right))
        return inner

    def inside(self, loop: Any) -> Ranges:
        """The ranges inside the body of an `scf.for`."""
        inner, (start, stop) = Ranges(self.host, self), map(self.of, list(loop.operands)[:2])
        if start and stop:
            inner.is_reached &= start.low < stop.high
        else:
            inner.has_other_guards = True
        return inner

    def _narrow(
        self, comparison: Comparison, left: Interval | None, right: Interval | None
    ) -> None:
        if left is None or right is None:
            self.has_other_guards = True
            return
        gap = int(comparison.operator == "lt")
        sides = [(comparison.left, left, comparison.right, right)]
        if comparison.operator == "eq":
            sides.append((comparison.right, right, comparison.left, left))
        for lesser, below, greater, above in sides:
            self.is_reached &= below.low + gap <= above.high
            self._limit(lesser, below, high=above.high - gap)
            self._limit(greater, above, low=below.low + gap)

    def _limit(self, value: Any, known: Interval, low: Any = None, high: Any = None) -> None:
        if known.is_point:
            return
        while (step := definition_of(value)).operator == "same":
            value = step.operands[0]
        known = self._narrowed.get(value, known)
        if low is None:
            known = known._replace(high=least(known.high, high))
        else:
            known = known._replace(low=greatest(known.low, low))
        self._found[value] = self._narrowed[value] = known

    def of(self, value: Any) -> Interval | None:
        """The interval of `value`, or None if it depends on loaded data or on an op that is not
        modelled.
        """
        if value not in self._found and self._depth < _MAX_DEPTH:
            self._found[value] = None  # It may depend on itself, through a loop.
            self._depth += 1
            self._found[value] = self._of(value)
            self._depth -= 1
        return self._found.get(value)

    def _of(self, value: Any) -> Interval | None:
        if matchers.element_of(value) not in matchers.INTEGERS:
            return None
        if not self.host.knows(value):
            return self.unwrapped(value)
        if value not in self._computed:
            self._computed[value] = point(self.host.integer(value))
        known: Interval = self._computed[value]
        return known

    def _apply(self, operator: str, *operands: Interval | None) -> Interval | None:
        """`apply`, memoized, as many program points have the same operands."""
        key = operator, *map(id, operands)
        if key not in self._computed:
            self._computed[key] = apply(operator, operands), operands
        result: Interval | None = self._computed[key][0]
        return result

    def unwrapped(self, value: Any) -> Interval | None:
        """The interval of `value` if its defining op did not wrap, and no guard applied to the
        result.
        """
        operator, operands = definition_of(value)
        if operator in ("isa.special_register", "tile.iota"):
            if value not in self._computed:
                self._computed[value] = self._of_source(value)
            source: Interval | None = self._computed[value]
            return source
        if operator == "scf.if":
            return self._apply("select", *map(self.of, matchers.branch_values(value)))
        if loop := matchers.loop_of_index(value):
            start, stop = map(self.of, list(loop.operands)[:2])
            is_tight = bool(start and stop and start.is_tight and stop.is_tight)
            return start and stop and Interval(start.low, stop.high - 1, is_tight)
        if carried := matchers.carried_by(value):
            return self._of_carried(carried, is_result=operator != "argument")
        if operator == "arith.extui" and str(operands[0].type) == "i1":
            return Interval(Int64(0), Int64(1), False)
        if "." in operator or not operands:
            return None
        return self._apply(operator, *map(self.of, operands[-2:]))

    def _of_source(self, value: Any) -> Interval | None:
        if op_of(value).name == "tile.iota":
            return Interval(Int64(0), Int64(from_text(str(value.type)).shape[0] - 1))
        return self.host.register(op_of(value).attributes["register"].value)

    def _of_carried(self, carried: LoopCarried, *, is_result: bool) -> Interval | None:
        """The interval of an induction variable, in a loop whose trip count is known."""
        if (increment := carried.increment()) is None:
            return None
        initial, amount = self.of(carried.initial), self.of(increment.operands[0])
        if initial is None or amount is None:
            return None
        if carried.loop.name == "scf.while":
            is_rising = increment.operator == "add" and not is_result
            return self._until_limit(carried, initial) if is_rising else None
        start, stop = map(self.of, list(carried.loop.operands)[:2])
        if (count := stop and start and self._apply("sub", stop, start)) is None:
            return None
        done = Interval(
            Int64(0), greatest(count.high - int(not is_result), Int64(0)), count.is_tight
        )
        return apply(increment.operator, [initial, apply("mul", [done, amount])])

    def _until_limit(self, carried: LoopCarried, initial: Interval) -> Interval | None:
        """For a loop such as ``while i < n: i += step``."""
        again = matchers.yielded(carried.loop.regions[1])[0]
        for each in matchers.comparisons(again, True) if str(again.type) == "i1" else ():
            if each and each.left == carried.next_value and (limit := self.of(each.right)):
                return Interval(
                    initial.low, limit.high - int(each.operator == "lt"), limit.is_tight
                )
        return None
