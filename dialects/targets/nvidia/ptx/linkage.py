"""What a kernel needs from outside its own code: symbols, printf, and users' PTX and C."""

from __future__ import annotations

import re
from hashlib import sha256
from typing import Any

from cute.dialects.ir.builder import Value, attribute_of, call_attributes, current
from cute.dialects.lowering.memory import allocate
from cute.dialects.lowering.views import POINTER, displaced
from cute.dialects.targets import foreign
from cute.dialects.targets.nvidia.ptx.assembly import (
    assembly,
    llvm_assembly,
    lowers,
)

_SHARED_MEMORY = "shared_memory"


def _format_symbol(format: str) -> str:
    return f"format_{sha256(format.encode()).hexdigest()[:16]}"


def declare_symbols(formats: set[str]) -> None:
    """Declare the symbols that the rules refer to: shared memory, and printf with its format
    strings.
    """
    builder = current()

    def declare(name: str, size: int, linkage: str, space: int, **rest: Any) -> None:
        attributes = {
            "sym_name": attribute_of(name),
            "global_type": f"!llvm.array<{size} x i8>",
            "linkage": f"#llvm.linkage<{linkage}>",
            "addr_space": f"{space} : i32",
        }
        builder.operation("llvm.mlir.global", attributes=attributes | rest, regions=1)

    declare(_SHARED_MEMORY, 0, "external", 3, alignment="1024")
    for format in sorted(formats):
        text = attribute_of(format + "\0")
        declare(_format_symbol(format), len(format.encode()) + 1, "internal", 0, value=text)
    if formats:
        vprintf = {"sym_name": '"vprintf"', "function_type": "!llvm.func<i32 (ptr, ptr)>"}
        builder.operation("llvm.func", attributes=vprintf, regions=1)


@lowers
def shared_array(result: str, start: int, count: int, element: str) -> Value:
    base = current().pure("llvm.mlir.addressof", "!llvm.ptr<3>", global_name=f"@{_SHARED_MEMORY}")
    return displaced(current().pure("llvm.ptrtoint", result, base), start)


@lowers
def trap(values: list[Value], error: str, message: str) -> None:
    assembly("trap;")


@lowers
def print(values: list[Value], format: str) -> None:
    builder, words = current(), allocate("i64", max(len(values), 1), 8)
    for index, value in enumerate(values):
        builder.operation("llvm.store", (), [value, displaced(words, index, step_bytes=8)])
    text = builder.pure("llvm.mlir.addressof", POINTER, global_name=f"@{_format_symbol(format)}")
    builder.operation(
        "llvm.call", ["i32"], [text, words], call_attributes("vprintf", [text, words])
    )


@lowers
def inline_ptx(result: str, text: str, **groups: list[Value]) -> Value:
    """`text` has LLVM's own placeholders: first the fields of `result`, then the operands."""
    builder, types = current(), re.findall(r"i\d+", result)
    made = llvm_assembly(text, types, [], [value for group in groups.values() for value in group])
    if len(types) > 1:
        return made
    struct = builder.value("llvm.mlir.poison", result)
    if not types:
        return struct
    return builder.value("llvm.insertvalue", result, struct, made, position="array<i64: 0>")


@lowers
def call(result: str, words: list[Value], symbol: str, source: str, types: str) -> Value:
    return foreign.call(symbol, types, words, current().scope.function.entry.owner.parent)
