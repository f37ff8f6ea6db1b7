"""Computing an offset from a raw pointer in 64 bits, where the host cannot bound it.

A raw pointer has no size that says whether ``pointer + rows[i] * stride`` fits in an `Int32`.
"""

from __future__ import annotations

from typing import Any

from mlir import ir

from cute.dialects.lowering.overflow.matchers import op_of

_ARITHMETIC = ("arith.addi", "arith.subi", "arith.muli", "arith.shli")
_HASHING = ("arith.div", "arith.rem", "arith.shr", "arith.and", "arith.xor")


def _inputs(value: Any) -> list[Any]:
    """The operands to compute it again from. A value that may be a hash has none: it must wrap."""
    op = op_of(value)
    if op is None or op.name not in (*_ARITHMETIC, "arith.extsi"):
        return []
    is_hashed = any(use.owner.name.startswith(_HASHING) for use in value.uses)
    is_followed = all(str(each.type) in ("i32", "i64") for each in op.operands)
    return list(op.operands) if is_followed and not is_hashed else []


def widen_offset(op: Any) -> None:
    """Redo, in 64 bits, the sums and products that give the last operand of `op`."""
    i64, last = ir.IntegerType.get_signless(64), len(op.operands) - 1
    wide: dict[Any, Any] = {}
    pending = [offset := op.operands[last]]
    with ir.InsertionPoint(op), op.location:
        while pending:  # Iterative, as chains can be long.
            inputs = _inputs(value := pending[-1])
            if missing := [each for each in inputs if each not in wide]:
                pending.append(missing[0])
                continue
            operands = [wide[each] for each in inputs]
            if len(operands) == 1:
                wide[value] = operands[0]
            elif value.type == i64 and operands == inputs:
                wide[value] = value
            else:
                name = op_of(value).name if operands else "arith.extsi"
                wide[value] = ir.Operation.create(name, [i64], operands or [value]).result
            pending.pop()
    op.operands[last] = wide[offset]
