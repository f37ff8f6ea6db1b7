"""The call of a user's C function, from host code or from a kernel."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mlir import ir

from cute.dialects.ir.builder import Value, attribute_of, call_attributes, current
from cute.dialects.lowering.memory import bit_width, bitcast
from cute.dialects.lowering.views import POINTER
from cute.errors import ArgumentError


def _argument(word: Value, kind: str) -> Value:
    builder = current()
    if kind == "shared":
        shared = builder.pure("llvm.inttoptr", "!llvm.ptr<3>", word)
        return builder.pure("llvm.addrspacecast", POINTER, shared)
    if kind == "ptr":
        return builder.pure("llvm.inttoptr", POINTER, word)
    return bitcast(
        word if bit_width(kind) == 64 else builder.pure("arith.trunci", "i32", word), kind
    )


def call(symbol: str, types: str, words: list[Value], container: Any) -> Value:
    """`types` lists the result's and the parameters'. The function is declared in `container`."""
    builder, (result, *kinds) = current(), types.split()
    arguments = [_argument(word, kind) for word, kind in zip(words, kinds, strict=True)]
    if symbol not in ir.SymbolTable(container):
        signature = f"!llvm.func<{result} ({', '.join(each.type for each in arguments)})>"
        top = ir.InsertionPoint.at_block_begin(container.regions[0].blocks[0])
        attributes = {"sym_name": attribute_of(symbol), "function_type": signature}
        builder.operation("llvm.func", attributes=attributes, regions=1, at=top)
    if result != "void":
        return builder.value("llvm.call", result, *arguments, **call_attributes(symbol, arguments))
    builder.operation("llvm.call", (), arguments, call_attributes(symbol, arguments))
    return builder.value("llvm.mlir.zero", "i1")


def files_to_link(calls: list[Any], fix: str) -> list[str]:
    """The sources of a kernel's `isa.call` ops. `fix` is for one that does not exist."""
    declared: dict[str, tuple[str, str]] = {}
    for op in calls:
        current().location = op.location
        symbol, source, types = (
            op.attributes[name].value for name in ("symbol", "source", "types")
        )
        if source and not Path(source).is_file():
            raise ArgumentError(f"there is no file {source} to link", fix=fix)
        if declared.setdefault(symbol, mine := (source, types.replace("shared", "ptr"))) != mine:
            raise ArgumentError(
                f"the kernels call {symbol} from two sources, or with two signatures",
                fix="declare it once with cute.ffi; give another function another name.",
            )
    return sorted({each for each, _ in declared.values()} - {""})
