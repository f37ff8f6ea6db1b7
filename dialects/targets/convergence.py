"""Keeping threads at one copy of each instruction that they must run together.

LLVM copies code into both sides of a branch unless a call in it is `convergent`, and MLIR cannot
say that of inline assembly. So such assembly gets a neighbour that is, and that leaves no code.
"""

from __future__ import annotations

import re
from typing import Any

from mlir import ir

from cute.dialects.ir.builder import Function, Scope, call_attributes, current
from cute.dialects.targets import ptx

OPS = ("isa.", "llvm.inline_asm", "scf.", "cf.")
"""Those that `keep_together` has to see."""

_MARK = "llvm.sideeffect"
_COLLECTIVE = tuple(
    f"isa.{name}"
    for name in ("ldmatrix", "stmatrix", "mma", "wgmma", "reduce_warp", "set_max_registers")
)
_TEXTS = {"isa.inline_ptx": "text", "llvm.inline_asm": "asm_string"}
_COLLECTIVE_WORDS = re.compile(r"\b(?:sync|aligned|bar|barrier|activemask)\b")


def _is_collective(op: Any) -> bool:
    if text := _TEXTS.get(op.name):
        return bool(_COLLECTIVE_WORDS.search(op.attributes[text].value))
    return op.name in _COLLECTIVE


def declare_mark() -> None:
    attributes = {"sym_name": f'"{_MARK}"', "function_type": "!llvm.func<void ()>"}
    current().operation("llvm.func", attributes=attributes, regions=1)


def _mark() -> None:
    attributes = call_attributes("", []) | {"callee": f"@{_MARK}", "convergent": "unit"}
    current().operation("llvm.call", attributes=attributes)
    # The call is gone when machine code is copied, but only blocks of two instructions are.
    ptx.assembly("", pure=True)


def keep_together(ops: list[Any]) -> None:
    """For a kernel's `OPS`, in order. One mark serves all of a basic block."""
    is_marked = False
    for op in ops:
        is_marked &= not op.name.startswith(("scf.", "cf."))
        if not _is_collective(op):
            continue
        if op.name == "llvm.inline_asm":
            op.attributes["has_side_effects"] = ir.UnitAttr.get()
        if not is_marked:
            with current().entering(Scope(Function(is_kernel=True), op)):
                _mark()
            is_marked = True
