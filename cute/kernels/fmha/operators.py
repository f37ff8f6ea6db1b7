"""A variation's operators: the forward pass, the same into a given array, and the backward pass."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import cute
from cute.kernels.fmha import arguments, checks, planning
from cute.kernels.fmha.arguments import CAPTURED, Given
from cute.kernels.fmha.forward import LSE
from cute.kernels.fmha.variation import Variation
from cute.kernels.operators import Operator
from cute.runtime.optional_torch import torch

_OF_BACKWARD = "Tensor out, Tensor saved, Tensor dout, Tensor? dlse, bool needs_bias"
_GRADIENTS = "dq", "dk", "dv", "dbias", "dsinks"


def _names(parameters: str) -> list[str]:
    return re.findall(r"\S+ (\w+)(?:,|$)", parameters)


class Operators:
    def __init__(self, variation: Variation) -> None:
        arrays = (f"Tensor {name}" for name in variation.arrays)
        parameters = ", ".join([*arrays, variation.parameters, arguments.PARAMETERS])
        self._names, name = _names(parameters), variation.name
        self._lse = (LSE, *[0] * variation.query_axes.count(None))

        def by_name(function: Any, last: Sequence[str] = ("out", "saved")) -> Any:
            return lambda *given: function(variation, Given([*self._names, *last], given))

        self._forward = Operator(
            name,
            f"({parameters}) -> (Tensor, Tensor)",
            by_name(planning.forward_results),
            by_name(planning.plan_forward),
            backward=self._gradients if variation.has_backward else None,
            setup_context=self._save,
        )
        self._into = Operator(
            f"{name}_out",
            f"({parameters}, Tensor(a!) out) -> ()",
            by_name(planning.check_out),
            by_name(planning.plan_forward),
        )
        if variation.has_backward:
            backward_names = [*_names(_OF_BACKWARD), *_GRADIENTS]
            self._backward = Operator(
                f"{name}_backward",
                f"({parameters}, {_OF_BACKWARD}) -> ({', '.join(['Tensor'] * len(_GRADIENTS))})",
                by_name(planning.backward_results, backward_names),
                by_name(planning.plan_backward, backward_names),
            )

    def __call__(self, given: tuple[Any, ...], return_lse: Any, out: Any) -> Any:
        """What the public function returns."""
        return_lse = checks.flag("return_lse", return_lse)
        if out is None:
            out, saved = self._forward(*given)
            return (out, saved[self._lse]) if return_lse else out
        if return_lse:
            raise cute.ArgumentError(
                "`out` and `return_lse` are both given", fix="leave out one of them."
            )
        self._into(*given, out)
        return out

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
        is_tensor, given = torch.is_tensor, Given(self._names, inputs)
        if any(getattr(getattr(given, name), "requires_grad", False) for name in CAPTURED):
            raise cute.ArgumentError(
                "`score_mod` or `mask_mod` reads a tensor that requires a gradient",
                fix="read its `.detach()`; to train it, pass the values that it adds as `bias`.",
            )
        ctx.save_for_backward(*(x if is_tensor(x) else None for x in inputs), *output)
        ctx.options = [None if is_tensor(x) else x for x in inputs]
        ctx.set_materialize_grads(False)

    def _gradients(self, ctx: Any, dout: Any, dlse: Any) -> tuple[Any, ...]:
        *tensors, out, saved = ctx.saved_tensors
        inputs = [x if x is not None else y for x, y in zip(tensors, ctx.options, strict=True)]
        dout = torch.zeros_like(out) if dout is None else dout
        bias, sinks = self._names.index("bias"), self._names.index("sinks")
        needs_bias = inputs[bias] is not None and ctx.needs_input_grad[bias]
        made = self._backward(*inputs, out, saved, dout, dlse, needs_bias)
        gradients = [*made[:3], *[None] * (len(inputs) - 3)]
        if needs_bias:
            gradients[bias] = made[3].sum_to_size(inputs[bias].shape).to(inputs[bias].dtype)
        if inputs[sinks] is not None:
            gradients[sinks] = made[4].sum((0, 1, 3)).to(inputs[sinks].dtype)
        return tuple(gradients)
