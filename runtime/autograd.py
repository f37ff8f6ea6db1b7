"""Keeping PyTorch's autograd from silently giving a wrong derivative of a native function."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from cute.errors import ArgumentError
from cute.runtime.optional_torch import torch


def tensors_in(values: Iterable[Any]) -> list[Any]:
    """The torch tensors among `values`, and in any lists among them."""
    items = (x for each in values for x in (each if isinstance(each, list) else [each]))
    return [each for each in items if isinstance(each, torch.Tensor)]


def refuse_tangents(function: str, names: Sequence[str], arguments: Sequence[Any]) -> None:
    """Forward-mode differentiation would take a missing derivative to be zero."""
    forward = torch.autograd.forward_ad
    if forward._current_level < 0:
        return
    for name, argument in zip(names, arguments, strict=False):
        if any(forward.unpack_dual(each).tangent is not None for each in tensors_in([argument])):
            raise ArgumentError(
                f"`{name}` has a tangent, but {function} has no forward derivative",
                fix="differentiate backwards, or pass its primal.",
            )


def refuse_forward_mode(operator: Any) -> None:
    """Make an operator from `torch.library.custom_op`, which drops tangents, refuse them.

    A kernel registered for a device's autograd key takes precedence over the generic autograd
    kernel.
    """
    overload = operator._opoverload
    usual = torch._library.autograd.make_autograd_impl(overload, operator)
    name, names = overload.name(), [each.name for each in overload._schema.arguments]

    def kernel(keyset: Any, *arguments: Any) -> Any:
        refuse_tangents(name, names, arguments)
        return usual(keyset, *arguments)

    for key in ("AutogradCPU", "AutogradCUDA"):
        operator._lib.impl(operator._name, kernel, key, with_keyset=True)
