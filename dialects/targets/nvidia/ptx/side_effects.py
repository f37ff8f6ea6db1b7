"""Declares to LLVM the side effects of inline assembly, both ours and the user's.

LLVM duplicates code into both sides of a branch unless it has a `convergent` call, and MLIR cannot
mark inline assembly as convergent. So a convergent call that emits no code is placed next to it.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

from mlir import ir

from cute.dialects.ir.builder import call_attributes, current

_MARKER = "llvm.sideeffect"
_CALL = call_attributes("", []) | {"callee": f"@{_MARKER}", "convergent": "unit"}
_COLLECTIVE = re.compile(r"\b(?:sync|aligned|bar|barrier|activemask)\b")
_ORDERS_MEMORY = re.compile(r"\[|\b(?:bar|barrier|membar|fence|wait\w*|griddepcontrol)\b")
_CLOBBER = "~{memory}"


def declare_marker() -> None:
    attributes = {"sym_name": f'"{_MARKER}"', "function_type": "!llvm.func<void ()>"}
    current().operation("llvm.func", attributes=attributes, regions=1)


def _insert_marker(at: Any) -> None:
    builder = current()
    builder.operation("llvm.call", attributes=_CALL, at=at)
    # The call is gone by machine-level tail duplication, which only copies blocks of up to two
    # instructions.
    empty = {"asm_string": '""', "constraints": '""', "has_side_effects": "unit"}
    builder.operation("llvm.inline_asm", attributes=empty, at=at)


def declare_effects(op: Any) -> None:
    """Mark a user's assembly as having side effects, before MLIR can drop it.

    The CPU always runs it.
    """
    text = op.attributes["asm_string"].value
    if not op.results or _COLLECTIVE.search(text) or _ORDERS_MEMORY.search(text):
        op.attributes["has_side_effects"] = ir.UnitAttr.get()


@lru_cache(maxsize=256)
def _implied_by(text: str, constraints: str) -> tuple[str, bool]:
    """The complete constraints, and whether the assembly is convergent."""
    if text.count(";") > 1:  # A result must not take the register of an input read later.
        constraints = re.sub("=(?![&*])", "=&", constraints)
    if _CLOBBER not in constraints and _ORDERS_MEMORY.search(text):
        constraints = f"{constraints},{_CLOBBER}".lstrip(",")
    return constraints, bool(_COLLECTIVE.search(text))


def add_constraints(op: Any) -> None:
    """Add what the text of an `llvm.inline_asm` implies: early clobbers, memory, convergence."""
    attributes = op.attributes
    given = attributes["constraints"].value
    constraints, is_convergent = _implied_by(attributes["asm_string"].value, given)
    if constraints != given:
        attributes["constraints"] = ir.StringAttr.get(constraints)
    if is_convergent:
        # Each op needs its own marker, as LLVM can split a block, for example where it inlines a
        # function.
        _insert_marker(ir.InsertionPoint(op))
