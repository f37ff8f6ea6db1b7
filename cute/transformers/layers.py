"""The replacements for linear layers, norms, MLPs and experts.

One that takes a `norm` applies that module to its input first, and one that takes a `residual` adds
it to its result. Only a decoder layer passes those.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from cute import kernels
from cute.kernels.layers.gated import gated_gradients, gated_gradients_and_result
from cute.kernels.layers.gated_linear import gated_projections
from cute.kernels.matmul.dense import bias_gradient
from cute.kernels.matmul.linear import as_rows, like_rows_of, weight_gradient
from cute.kernels.rows import norms
from cute.transformers.modules import can_fuse, is_decoding, is_plain, multiplies_halves, stock

ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
"""By the class of a module's `act_fn`."""
_GATES: dict[str, Any] = {
    "silu": kernels.swiglu,
    "gelu": kernels.geglu,
    "gelu_tanh": partial(kernels.geglu, approximate="tanh"),
}


def linear(module: Any, input: Any, residual: Any = None) -> Any:
    if not multiplies_halves(input, module.weight):
        y = stock(module, input)
        return y if residual is None else residual + y
    multiply: Any = kernels.gemv if is_decoding(input) else kernels.linear
    return multiply(input, module.weight, module.bias, residual=residual)


def norm_options(norm: Any) -> dict[str, Any]:
    """As `gemv` takes them. Gemma's norms, which have an `eps`, store their weight less 1."""
    if hasattr(norm, "variance_epsilon"):
        return {"norm_weight": norm.weight, "eps": norm.variance_epsilon}
    return {"norm_weight": 1 + norm.weight.float(), "eps": norm.eps}


def rmsnorm(module: Any, hidden_states: Any) -> Any:
    if not (is_plain(hidden_states) and is_plain(module.weight)):
        return stock(module, hidden_states)
    weight, eps = norm_options(module).values()
    return kernels.rmsnorm(hidden_states, weight, eps=eps)


class _NormAndResidual(torch.autograd.Function):  # type: ignore[misc]
    """Gives `x` back beside its norm, so that one kernel also adds up the two gradients of `x`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Any, weight: Any, eps: float) -> tuple[Any, Any]:
        return kernels.rmsnorm(x, weight, eps=eps), x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.eps = inputs[2]

    @staticmethod
    def backward(ctx: Any, dy: Any, dresidual: Any) -> tuple[Any, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad[1]
        dx, dweight, _ = norms.gradients(x, weight, None, dy, dresidual, ctx.eps, False, needs)
        return dx, dweight if needs else None, None


def normalized(norm: Any, x: Any, residual: Any) -> tuple[Any, Any]:
    """`x` after the norm, if there is one, and the residual to use in place of the given one."""
    if norm is None:
        return x, residual
    if residual is x and x.requires_grad and is_plain(x) and is_plain(norm.weight):
        both: tuple[Any, Any] = _NormAndResidual.apply(x, *norm_options(norm).values())
        return both
    return rmsnorm(norm, x), residual


class _DownProjection(torch.autograd.Function):  # type: ignore[misc]
    """A linear layer of `y`, which is the activation of `gate` and `up`, and is not kept.

    The kernel that differentiates the activation computes it again.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(
        gate: Any, up: Any, weight: Any, bias: Any, residual: Any, y: Any, activation: str
    ) -> Any:
        return kernels.linear(y, weight, bias, residual=residual)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:4])
        ctx.activation = inputs[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        (gate, up, weight, bias), needs = ctx.saved_tensors, ctx.needs_input_grad
        narrow, dweight = gradient.to(gate.dtype), None
        given = gate, up, ctx.activation, 1.0, math.inf, 0.0, kernels.linear(narrow, weight.mT)
        if needs[2]:
            dgate, dup, y = gated_gradients_and_result(*given)
            dweight = weight_gradient(narrow, y, weight)
        else:
            dgate, dup = gated_gradients(*given)
        dbias = bias_gradient(gradient, bias) if needs[3] else None
        return dgate, dup, dweight, dbias, gradient if needs[4] else None, None, None


def _trained_mlp(module: Any, x: Any, residual: Any, activation: str) -> Any:
    down, weights = module.down_proj, (module.gate_proj.weight, module.up_proj.weight)
    y, gate, up = gated_projections(as_rows("x", x, x), *weights, activation, True)
    given = gate, up, down.weight.to(y.dtype), down.bias, as_rows("residual", residual, x)
    return like_rows_of(x, _DownProjection.apply(*given, y.detach(), activation))


def mlp(module: Any, x: Any, *, norm: Any = None, residual: Any = None) -> Any:
    gate, up, down = module.gate_proj, module.up_proj, module.down_proj
    activation = ACTIVATIONS[type(module.act_fn).__name__]
    is_fused = can_fuse(x, gate, up) and gate.bias is None and up.bias is None
    if is_fused and is_decoding(x):
        options = {} if norm is None else norm_options(norm)
        y = kernels.gemv(x, gate.weight, up_weight=up.weight, activation=activation, **options)
        return project(down, y, residual)
    x, residual = normalized(norm, x, residual)
    if is_fused and x.requires_grad and torch.is_grad_enabled() and can_fuse(x, down):
        return _trained_mlp(module, x, residual, activation)
    if is_fused:
        y = kernels.gated_linear(x, gate.weight, up.weight, activation=activation)
    else:
        gates, ups = gate(x), up(x)
        can_gate = multiplies_halves(gates) and gates.dtype == ups.dtype
        y = _GATES[activation](gates, ups) if can_gate else module.act_fn(gates) * ups
    return project(down, y, residual)


def project(module: Any, x: Any, residual: Any) -> Any:
    """Call a linear layer, or whatever has since taken its place."""
    if can_fuse(x, module):
        return linear(module, x, residual)
    return module(x) if residual is None else residual + module(x)


def experts(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    given, matrices = (hidden_states, top_k_index, top_k_weights), ("gate_up_proj", "down_proj")
    gate_up, down = (getattr(module, name) for name in matrices)
    if not multiplies_halves(hidden_states, gate_up, down):
        return stock(module, *given)
    if hasattr(module, "act_fn"):
        options: dict[str, Any] = {"activation": _GATES[ACTIVATIONS[type(module.act_fn).__name__]]}
    else:  # gpt-oss
        gate_up, down = gate_up.mT, down.mT
        options = {
            "activation": partial(kernels.swiglu, alpha=module.alpha, limit=module.limit, offset=1),
            "gate_up_bias": module.gate_up_proj_bias,
            "down_bias": module.down_proj_bias,
            "interleaved": True,
        }
    y = kernels.moe(hidden_states, gate_up, down, top_k_index, top_k_weights, **options)
    return y.to(hidden_states.dtype)
