"""Turning a host function's Python float argument into an f32, if it is only used as one.

The results are the same, as rounding commutes with choosing among values. But an export can then
describe its launches, for which the host must pass its arguments on without converting them.
"""

from __future__ import annotations

from typing import Any

from mlir import ir

from cute.core.numeric import Float32


def _choices(value: Any) -> list[tuple[Any, int]] | None:
    """The operands, as (op, position), among which `value` is chosen, if that is how it is made."""
    if isinstance(value.owner, ir.Block):
        return None
    if (op := value.owner.operation).name == "arith.select":
        return [(op, 1), (op, 2)]
    if op.name != "scf.if":
        return None
    at = list(op.results).index(value)
    return [(region.blocks[0].operations[-1].operation, at) for region in op.regions]


def _is_constant(value: Any) -> bool:
    return not isinstance(value.owner, ir.Block) and value.owner.operation.name == "arith.constant"


def narrow(argument: Any, weak: list[Any]) -> None:
    """Make `argument` an f32, with all that it is merged with, unless any is used as an f64.

    `weak` lists the arguments that may be narrowed.
    """
    single, values = ir.F32Type.get(), [argument]
    conversions, constants = [], []
    for value in values:
        linked = []
        if (choices := _choices(value)) is None and value not in weak:
            return
        for op, at in choices or ():
            if _is_constant(op.operands[at]):
                constants.append((op, at))
            else:
                linked.append(op.operands[at])
        for use in value.uses:
            if (op := use.owner.operation).name == "arith.truncf" and op.result.type == single:
                conversions.append(op)
            elif op.name == "arith.select":
                linked.append(op.result)
            elif op.name == "scf.yield" and op.parent.name == "scf.if":
                linked.append(op.parent.results[use.operand_number])
            else:
                return
        values += [each for each in dict.fromkeys(linked) if each not in values]

    for value in values:
        value.set_type(single)
    for op, at in constants:
        number = Float32(op.operands[at].owner.attributes["value"].value)
        attributes = {"value": ir.FloatAttr.get(single, float(number), loc=op.location)}
        op.operands[at] = ir.Operation.create(
            "arith.constant", [single], [], attributes, loc=op.location, ip=ir.InsertionPoint(op)
        ).result
    for op in conversions:
        op.result.replace_all_uses_with(op.operands[0])
        op.erase()
