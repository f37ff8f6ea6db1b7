"""Keeping PyTorch's autograd from silently giving a wrong derivative of a native function."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from cute.errors import ArgumentError


def refuse_tangents(function: str, names: Sequence[str], arguments: Sequence[Any]) -> None:
    """Forward-mode differentiation would take a missing derivative to be zero."""
    torch = sys.modules["torch"]
    forward = torch.autograd.forward_ad
    if forward._current_level < 0:
        return
    for name, argument in zip(names, arguments, strict=False):
        if isinstance(argument, torch.Tensor) and forward.unpack_dual(argument).tangent is not None:
            raise ArgumentError(
                f"`{name}` has a tangent, but {function} has no forward derivative",
                fix="differentiate backwards, or pass its primal.",
            )


def refuse_forward_mode(operator: Any) -> None:
    """Make an operator from `torch.library.custom_op`, which drops tangents, refuse them.

    A kernel registered for a device's autograd key takes precedence over the generic autograd
    kernel.
    """
    torch, overload = sys.modules["torch"], operator._opoverload
    usual = torch._library.autograd.make_autograd_impl(overload, operator)
    name, names = overload.name(), [each.name for each in overload._schema.arguments]

    def kernel(keyset: Any, *arguments: Any) -> Any:
        refuse_tangents(name, names, arguments)
        return usual(keyset, *arguments)

    for key in ("AutogradCPU", "AutogradCUDA"):
        operator._lib.impl(operator._name, kernel, key, with_keyset=True)
