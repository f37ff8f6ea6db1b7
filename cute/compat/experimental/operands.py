"""Turning the arguments of primitives, and of NVVM's ops, into operands of `isa` ops."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from typing import Any

from cute.compat.experimental.arrays import Array, TmemPointer
from cute.core.numeric import Int32
from cute.core.tensor import AddressSpace
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.raw import Raw, to_value
from cute.errors import ArgumentError
from cute.tensor import check_pointer


def choice(given: Any, choices: Iterable[str], what: str) -> str:
    """Which of `choices` a string or a member of an enumeration names."""

    def plain(name: str) -> str:
        return name.lower().removeprefix("shape_").replace("::", "_")

    name = plain(given.name if isinstance(given, Enum) else str(given))
    if (found := next((each for each in choices if plain(each) == name), None)) is None:
        raise ArgumentError(
            f"{given!r} is not a valid {what}", fix=f"use one of {[*filter(None, choices)]}."
        )
    return found


def cta_group(group: Any) -> int:
    return 1 if group is None else int(choice(group, ("cta_1", "cta_2"), "CTA group")[-1])


def shared_pointer(x: Any) -> Pointer:
    given = x.pointer if isinstance(x, Array | Raw) else x
    return check_pointer(given, "this operand", AddressSpace.smem)


def tensor_address(x: Any) -> Value:
    """The address of any kind of pointer into tensor memory."""
    if isinstance(x, Raw) and (pointer := to_value(x)).type == "!llvm.ptr<6>":
        return current().pure("llvm.ptrtoint", "i32", pointer)
    if not isinstance(x, TmemPointer):
        x = check_pointer(x.pointer if isinstance(x, Raw) else x, "this operand", AddressSpace.tmem)
    return value_of(x.toint(), Int32)
