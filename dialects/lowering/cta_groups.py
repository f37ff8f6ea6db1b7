"""The rule that all tcgen05 instructions of a kernel have the same `cta_group`."""

from __future__ import annotations

import re
from typing import Any

from cute.dialects.ir.builder import current
from cute.dialects.ir.context import line_of
from cute.dialects.lowering.driver import find_built
from cute.errors import ArgumentError

_IN_PTX = re.compile(r"\btcgen05\.\S*cta_group::([12])")


def _cta_groups(op: Any) -> list[int]:
    if "cta_group" in op.attributes:
        return [op.attributes["cta_group"].value]
    texts = (op.attributes[name].value for name in ("text", "asm_string") if name in op.attributes)
    return [int(group) for text in texts for group in _IN_PTX.findall(text)]


def check_cta_groups(kernel: Any) -> None:
    """Refuse a kernel that mixes them, in its own ops or in inline PTX."""
    first: dict[int, Any] = {}
    for op in find_built(kernel, ("isa.tcgen05", "isa.inline_ptx", "llvm.inline_asm")):
        for group in _cta_groups(op):
            first.setdefault(group, op)
            if other := first.get(3 - group):
                current().location = op.location
                raise ArgumentError(
                    f"this tcgen05 instruction has cta_group::{group}, but the one at "
                    f"{line_of(other.location)} has cta_group::{3 - group}",
                    fix="give every allocation, MMA, copy and commit of a kernel one CTA group.",
                    where=line_of(op.location),
                )
