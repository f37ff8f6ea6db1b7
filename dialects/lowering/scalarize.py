"""Scalarizes ops on long vectors, as LLVM's compile time is cubic in a vector's length."""

from __future__ import annotations

from typing import Any

from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.vectors import elements, from_elements

_MAX_LANES = 128
_ELEMENTWISE = ("arith.", "math.", "llvm.call_intrinsic", "llvm.bitcast", "llvm.intr.fma")


def scalarize_op(op: Any, operands: list[Any], results: list[str]) -> Value | None:
    """The scalarized result of `op`, or None if it is left alone.

    The long vectors become dead code.
    """
    vectors = [each for each in operands if isinstance(each, Value) and each.lanes]
    if not vectors or len(results) != 1:
        return None
    builder, result = current(), Value(None, results[0], current().scope)
    if max(each.lanes or 0 for each in (*vectors, result)) <= _MAX_LANES:
        return None
    if op.name == "vector.extract":
        return elements(operands[0])[int(op.attributes["static_position"][0])]
    if op.name == "vector.shuffle":
        parts = [part for each in operands for part in elements(each)]
        return from_elements([parts[position] for position in op.attributes["mask"]])
    if not op.name.startswith(_ELEMENTWISE) or any(each.lanes != result.lanes for each in vectors):
        return None
    attributes = {name: op.attributes[name] for name in op.attributes}
    columns = [elements(x) if x.lanes else [x] * (result.lanes or 1) for x in operands]
    rows = zip(*columns, strict=True)
    return from_elements(
        [builder.value(op.name, result.element, *row, **attributes) for row in rows]
    )
