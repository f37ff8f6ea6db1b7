"""Telling LLVM what it cannot see in inline assembly, whoever wrote that.

LLVM copies code into both sides of a branch unless a call in it is `convergent`, and MLIR cannot
say that of inline assembly. So such assembly gets a neighbour that is, and that leaves no code.
"""

from __future__ import annotations

import re
from typing import Any

from mlir import ir

from cute.dialects.ir.builder import call_attributes, current

_MARK = "llvm.sideeffect"
_COLLECTIVE = re.compile(r"\b(?:sync|aligned|bar|barrier|activemask)\b")
_ORDERS_MEMORY = re.compile(r"\[|\b(?:bar|barrier|membar|fence|wait\w*|griddepcontrol)\b")
_CLOBBER = "~{memory}"


def declare_mark() -> None:
    attributes = {"sym_name": f'"{_MARK}"', "function_type": "!llvm.func<void ()>"}
    current().operation("llvm.func", attributes=attributes, regions=1)


def _mark(at: Any) -> None:
    builder, call = current(), {"callee": f"@{_MARK}", "convergent": "unit"}
    builder.operation("llvm.call", attributes=call_attributes("", []) | call, at=at)
    # The call is gone when machine code is copied, but only blocks of two instructions are.
    empty = {"asm_string": '""', "constraints": '""', "has_side_effects": "unit"}
    builder.operation("llvm.inline_asm", attributes=empty, at=at)


def declare_effects(op: Any) -> None:
    """For a user's assembly, before MLIR drops what declares none. The CPU runs all of it."""
    text = op.attributes["asm_string"].value
    if not op.results or _COLLECTIVE.search(text) or _ORDERS_MEMORY.search(text):
        op.attributes["has_side_effects"] = ir.UnitAttr.get()


def guard(op: Any) -> None:
    """Add what the text of an `llvm.inline_asm` implies: early clobbers, memory, convergence."""
    text, constraints = (op.attributes[name].value for name in ("asm_string", "constraints"))
    if text.count(";") > 1:  # A result must not take the register of an input read later.
        constraints = re.sub("=(?![&*])", "=&", constraints)
    if _CLOBBER not in constraints and _ORDERS_MEMORY.search(text):
        constraints = f"{constraints},{_CLOBBER}".lstrip(",")
    op.attributes["constraints"] = ir.StringAttr.get(constraints)
    if _COLLECTIVE.search(text):
        # Each has its own mark: LLVM splits a block where it inlines a function, for example.
        _mark(ir.InsertionPoint(op))
