"""Calls into ROCm's device libraries: OCML for math functions, and OCKL for printing."""

from __future__ import annotations

from hashlib import sha256
from typing import Any

from mlir import ir

from cute.core.numeric import DTYPES, Float32, Float64, Int32, Int64
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, attribute_of, call_attributes, current
from cute.dialects.ir.vectors import elements, from_elements
from cute.dialects.lowering.views import POINTER
from cute.dialects.targets.amd.instructions import lowers

_EXPANDED = ("absf", "ceil", "copysign", "floor", "fma", "roundeven", "rsqrt", "sqrt", "trunc")
_EXPANDED_UP_TO_32_BITS = ("exp", "exp2", "log", "log2", "log10")
"""The functions that LLVM expands accurately by itself. Its sine and cosine are approximate."""
_VALUES_PER_CALL = 7


def _module() -> Any:
    return current().scope.function.entry.owner.parent


def _declare(kind: str, name: str, **attributes: Any) -> None:
    if name not in ir.SymbolTable(_module()):
        top = ir.InsertionPoint.at_block_begin(_module().regions[0].blocks[0])
        attributes["sym_name"] = attribute_of(name)
        current().operation(kind, attributes=attributes, regions=1, at=top)


def _call(name: str, result: str, *operands: Value) -> Value:
    types = ", ".join(each.type for each in operands)
    _declare("llvm.func", name, function_type=f"!llvm.func<{result} ({types})>")
    return current().value("llvm.call", result, *operands, **call_attributes(name, operands))


def needs_library(op: Any) -> bool:
    """Whether a `math` op must become a call."""
    name = op.name.removeprefix("math.")
    is_double = "f64" in str(op.result.type)
    return name not in _EXPANDED and (is_double or name not in _EXPANDED_UP_TO_32_BITS)


def math_function(op_name: str, operands: list[Value]) -> Value:
    """Apply OCML's function to scalars or vectors. 16-bit floats are widened for it."""
    dtype = DTYPES[operands[0].element]
    wide = Float64 if dtype is Float64 else Float32
    name = f"__ocml_{op_name.removeprefix('math.').replace('powf', 'pow')}_{wide.short_name}"

    def apply(*row: Value) -> Value:
        made = _call(name, wide.short_name, *(value_of(scalar(x, dtype), wide) for x in row))
        return value_of(scalar(made, wide), dtype)

    if not operands[0].lanes:
        return apply(*operands)
    return from_elements([apply(*row) for row in zip(*map(elements, operands), strict=True)])


@lowers
def print(values: list[Value], format: str) -> None:
    """The message goes to the host in pieces: the format, and then seven values at a time."""
    name, size = f"format_{sha256(format.encode()).hexdigest()[:16]}", len(format.encode()) + 1
    _declare(
        "llvm.mlir.global",
        name,
        global_type=f"!llvm.array<{size} x i8>",
        linkage="#llvm.linkage<internal>",
        addr_space="4 : i32",
        constant="unit",
        value=attribute_of(format + "\0"),
    )
    builder, zero = current(), value_of(0, Int64)
    text = builder.pure("llvm.mlir.addressof", "!llvm.ptr<4>", global_name=f"@{name}")
    string = builder.pure("llvm.addrspacecast", POINTER, text), value_of(size, Int64)
    message = _call("__ockl_printf_begin", "i64", zero)
    is_last = value_of(not values, Int32)
    message = _call("__ockl_printf_append_string_n", "i64", message, *string, is_last)
    for first in range(0, len(values), _VALUES_PER_CALL):
        some = values[first : first + _VALUES_PER_CALL]
        count, padding = value_of(len(some), Int32), [zero] * (_VALUES_PER_CALL - len(some))
        is_last = value_of(first + _VALUES_PER_CALL >= len(values), Int32)
        message = _call(
            "__ockl_printf_append_args", "i64", message, count, *some, *padding, is_last
        )
