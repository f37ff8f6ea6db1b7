"""Following a position back through the integer arithmetic that computes it."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from cute.dialects.lowering.overflow import matchers
from cute.dialects.lowering.overflow.matchers import definition_of
from cute.dialects.lowering.overflow.ranges import HostView

_WRAPPING = ("add", "sub", "mul", "lshift", "narrow", "combine")


class Link(IntEnum):
    """How a value contributes to a position. A chain of steps counts as its weakest link."""

    UNSIGNED_REDUCED = -1
    """Through unsigned arithmetic, and also as for `REDUCED`."""
    UNSIGNED = 0
    """Through unsigned arithmetic, which wraps only at 2^32."""
    REDUCED = 1
    """Through a division, a remainder or a bitwise operator, as a hash does."""
    SELECTED = 2
    """Through a branch or a clamp, which may discard it."""
    DIRECT = 3
    """Through sums and products alone."""


def _chained(a: Link, b: Link) -> Link:
    return Link.UNSIGNED_REDUCED if {a, b} == {Link.UNSIGNED, Link.REDUCED} else min(a, b)


Sources = dict[Any, Link]


def _inputs(value: Any, host: HostView, *, are_sizes: bool) -> list[tuple[Any, Link]]:
    """The values that `value` is computed from, in one step."""
    operator, operands = definition_of(value)
    if value in host.passed:
        return [(host.passed[value], Link.DIRECT)]
    if operator in (*_WRAPPING, "same", "arith.extui"):
        return [(each, Link.DIRECT) for each in operands]
    if operator == "part" and matchers.op_of(value).name == "isa.shuffle":
        return [(operands[0], Link.DIRECT)]
    if operator in ("floordiv", "rshift"):
        return [(operands[0], Link.DIRECT if are_sizes else Link.REDUCED)]
    if operator in ("mod", "and", "or", "xor"):
        return [(each, Link.REDUCED) for each in operands]
    if operator in ("min", "max", "select", "part"):
        return [(each, Link.DIRECT if are_sizes else Link.SELECTED) for each in operands[-2:]]
    if host.knows(value):  # A check cannot use values from inside the host's branches and loops.
        return []
    if operator == "scf.if":
        return [(each, Link.SELECTED) for each in matchers.branch_values(value)]
    if operator == "cute.load":
        stored = matchers.values_in_register(matchers.op_of(value), host.register_stores)
        return [(each, Link.SELECTED) for each in stored]
    if loop := matchers.loop_of_index(value):
        return [(each, Link.DIRECT) for each in list(loop.operands)[:2]]
    if (carried := matchers.carried_by(value)) is None:
        return []
    if (increment := carried.increment()) is None:
        return [(carried.initial, Link.DIRECT), (carried.next_value, Link.SELECTED)]
    # A `while` loop tests the sum after its last iteration, but a `for` loop discards it.
    later = carried.next_value if carried.loop.name == "scf.while" else increment.operands[0]
    return [(carried.initial, Link.DIRECT), (later, Link.DIRECT)]


def sources_of(roots: list[Any], host: HostView, *, are_sizes: bool = False) -> Sources:
    """The integers that `roots` are computed from, each with its strongest link to one of them."""
    found: Sources = {}
    pending = [(each, Link.DIRECT) for each in roots]
    while pending:
        value, link = pending.pop()
        if matchers.element_of(value) not in matchers.INTEGERS:
            continue
        link = _chained(link, Link.UNSIGNED) if matchers.is_unsigned(value) else link
        if value not in found or found[value] < link:
            found[value] = link
            inputs = _inputs(value, host, are_sizes=are_sizes)
            pending += [(each, _chained(link, step)) for each, step in inputs]
    return found


def may_wrap(value: Any) -> bool:
    """Whether it is the 32-bit result of a step that can overflow."""
    if matchers.element_of(value) not in ("i32", "u32"):
        return False
    operator = definition_of(value).operator
    is_carried = operator in ("argument", "scf.for") and (carried := matchers.carried_by(value))
    return operator in _WRAPPING or bool(is_carried and carried and carried.increment())


def is_product(value: Any) -> bool:
    return may_wrap(value) and definition_of(value).operator in ("mul", "lshift")


def is_among(value: Any, sources: Sources) -> bool:
    """Whether it is one of `sources`, perhaps widened or broadcast."""
    while value not in sources and (step := definition_of(value)).operator == "same":
        value = step.operands[0]
    return value in sources


def is_offset_from(value: Any, sources: Sources) -> bool:
    """Whether it is one of `sources`, or one of them plus something."""
    while value not in sources and (step := definition_of(value)).operator in (
        "same",
        "add",
        "sub",
    ):
        if step.operands[-1] in sources and matchers.constant_of(step.operands[-1]) is None:
            return True
        value = step.operands[0]
    return value in sources and matchers.constant_of(value) is None
