"""Matchers for integer arithmetic, loops and conditions, which treat scalars and tiles alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from mlir import ir

from cute.dialects.ir.builder import current

INTEGERS = ("i32", "u32", "i64")
"""The element types that are followed. Only tiles say that they are unsigned; scalars' ops do."""
_SCALAR = {
    **{f"arith.{name}i": name for name in ("add", "sub", "mul", "and", "or", "xor")},
    **{f"arith.{name}{sign}i": name for name in ("min", "max") for sign in "su"},
    **{
        f"arith.{name}{sign}i": operator
        for name, operator in {"div": "floordiv", "rem": "mod", "shr": "rshift"}.items()
        for sign in "su"
    },
    "arith.shli": "lshift",
    "arith.select": "select",
    "arith.extsi": "same",
    "arith.trunci": "narrow",
    **{f"tile.{name}": "same" for name in ("full", "broadcast", "reshape", "transpose", "pin")},
    "tile.slice": "part",
    "tile.item": "same",
}
_GROWING = ("arith.addi", "arith.muli", "arith.shli")
_PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "lt", "le", "gt", "ge")
_NEGATED = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


class Definition(NamedTuple):
    """How a value is computed. `operator` is Python's name for it, or else the op's name."""

    operator: str
    operands: list[Any]


class Comparison(NamedTuple):
    """``left < right``, ``left <= right`` or ``left == right``."""

    operator: str
    left: Any
    right: Any


def element_of(value: Any) -> str:
    """The type of a scalar, or of a tile's elements."""
    text = current().type_text(value)
    return text.split('"')[1] if text.startswith("!tile.value") else text


def op_of(value: Any) -> Any:
    """The op that defines `value`; None for a block argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def is_unsigned(value: Any) -> bool:
    """Whether it is an unsigned tile, or an unsigned scalar that has been widened."""
    return element_of(value) == "u32" or getattr(op_of(value), "name", None) == "arith.extui"


def constant_of(value: Any) -> int | None:
    op = op_of(value)
    if op is not None and op.name == "tile.full":
        return constant_of(op.operands[0])
    is_constant = op is not None and op.name == "arith.constant"
    return int(op.attributes["value"].value) if is_constant else None


def _combines_elements(op: Any) -> bool:
    """Whether it gives sums or products of the elements of a tile, or of those of vectors."""
    if op.name == "vector.extract":
        return getattr(op_of(op.operands[0]), "name", None) in _GROWING
    if op.name == "tile.scan":
        return any(each.name in _GROWING for each in op.regions[0].blocks[0].operations)
    return bool(op.name == "tile.reduce" and op.attributes["function"].value == "add")


def definition_of(value: Any) -> Definition:
    if (op := op_of(value)) is None:
        return Definition("argument", [])
    name, operands = op.name, list(op.operands)
    if name == "arith.cmpi":
        return Definition(_PREDICATES[op.attributes["predicate"].value], operands)
    if name == "isa.shuffle":  # The words of a wider value are not positions themselves.
        is_word = getattr(op_of(operands[0]), "name", None) == "arith.trunci"
        return Definition(name, operands) if is_word else Definition("part", operands[:1])
    if name == "tile.reduce" and op.attributes["function"].value in ("max", "min"):
        return Definition("part", operands)
    if _combines_elements(op):
        return Definition("combine", [])
    if name != "tile.pointwise":
        return Definition(_SCALAR.get(name, name), operands)
    function = op.attributes["function"].value.removeprefix("math.")
    if function == "convert":
        source, target = element_of(operands[0]), element_of(value)
        if source in INTEGERS and target in INTEGERS:
            function = "narrow" if source == "i64" else "same"
    return Definition(function, operands)


def _stores_into(pointer: Any, offset: int | None) -> Iterator[tuple[int | None, Any]]:
    """The scalars that are stored through a pointer, each with its offset if that is constant."""
    for user in (use.owner for use in pointer.uses):
        if user.name == "cute.store":
            yield offset, user.operands[1]
        elif user.name == "cute.offset":
            step = constant_of(user.operands[1])
            moved = None if offset is None or step is None else offset + step
            yield from _stores_into(user.result, moved)


def values_in_register(load: Any, known: dict[Any, Any]) -> list[Any]:
    """The scalars that a `cute.load` may read back from a register tensor. `known` is a memo."""
    pointer, steps = load.operands[0], list[int | None]()
    if '"rmem"' not in str(pointer.type):
        return []
    while (op := op_of(pointer)) is not None and op.name == "cute.offset":
        pointer, steps = op.operands[0], [*steps, constant_of(op.operands[1])]
    if pointer not in known:
        known[pointer] = [*_stores_into(pointer, 0)]
    offset = None if None in steps else sum(filter(None, steps))
    return [x for at, x in known[pointer] if offset is None or at in (None, offset)]


def yielded(region: Any) -> list[Any]:
    operations = region.blocks[0].operations
    return list(operations[len(operations) - 1].operands)


def branch_values(result: Any) -> list[Any]:
    """What each side of an `scf.if` gives for one of its results."""
    number = ir.OpResult(result).result_number
    return [yielded(region)[number] for region in op_of(result).regions]


class LoopCarried(NamedTuple):
    """A loop-carried value: its initial value, its block argument, and its yielded value."""

    loop: Any
    initial: Any
    argument: Any
    next_value: Any

    def increment(self) -> Definition | None:
        """The operator and the amount, if each iteration adds to it or subtracts from it."""
        operator, operands = definition_of(self.next_value)
        if operator in ("add", "sub") and operands[0] == self.argument:
            return Definition(operator, operands[1:])
        is_swapped = operator == "add" and operands[1] == self.argument
        return Definition(operator, operands[:1]) if is_swapped else None


def loop_of_index(value: Any) -> Any:
    """The `scf.for` whose index `value` is, or None."""
    if op_of(value) is not None or ir.BlockArgument(value).arg_number:
        return None
    loop = value.owner.owner.operation
    return loop if loop.name == "scf.for" else None


def carried_by(value: Any) -> LoopCarried | None:
    """For a loop's result, or an argument of its body other than the index."""
    if (loop := op_of(value)) is None:
        loop = value.owner.owner.operation
        from_end = ir.BlockArgument(value).arg_number - len(value.owner.arguments)
    else:
        from_end = ir.OpResult(value).result_number - len(loop.results)
    if loop.name not in ("scf.for", "scf.while") or -from_end > len(loop.results):
        return None
    body = loop.regions[len(loop.regions) - 1]
    lists = list(loop.operands), list(body.blocks[0].arguments), yielded(body)
    if min(map(len, lists)) < -from_end:
        return None
    return LoopCarried(loop, *(each[from_end] for each in lists))


def is_counting_loop(op: Any) -> bool:
    """Whether `op` is a loop such as ``while i < n: i += step``, with no other exit."""
    if op.name != "scf.while" or str((next_value := yielded(op.regions[1]))[0].type) != "i1":
        return False
    operator, sides = definition_of(next_value[0])
    return operator in ("lt", "le") and sides[0] in next_value


def comparisons(condition: Any, holds: bool) -> Iterator[Comparison | None]:
    """The comparisons implied by ``condition == holds``, with None for any other term."""
    pending = [(condition, holds)]
    seen = set(pending)
    while pending:
        condition, holds = pending.pop()
        operator, operands = definition_of(condition)
        parts = []
        if operator in _NEGATED and element_of(operands[0]) in ("i32", "i64"):
            yield _ordered(operator if holds else _NEGATED[operator], *operands)
        elif operator in ("same", "and" if holds else "or"):
            parts = [(each, holds) for each in operands]
        elif operator == "invert" or (operator == "xor" and constant_of(operands[1])):
            parts = [(operands[0], not holds)]
        elif operator == "scf.if":
            parts = _through_branch(condition, holds)
            yield from [None] * (not parts)
        else:
            yield None
        pending += [each for each in parts if each not in seen]
        seen.update(parts)


def _ordered(operator: str, left: Any, right: Any) -> Comparison | None:
    if operator in ("gt", "ge"):
        return Comparison("lt" if operator == "gt" else "le", right, left)
    return None if operator == "ne" else Comparison(operator, left, right)


def _through_branch(flag: Any, holds: bool) -> list[tuple[Any, bool]]:
    """`and`, `or` and `return` become branches, of which one side gives a constant."""
    condition, sides = op_of(flag).operands[0], branch_values(flag)
    for is_then, side, other in ((True, *sides), (False, *sides[::-1])):
        if (ruled_out := constant_of(other)) is not None and bool(ruled_out) != holds:
            return [(condition, is_then), *[(side, holds)] * (constant_of(side) is None)]
    return []
