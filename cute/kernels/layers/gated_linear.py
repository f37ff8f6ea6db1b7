"""`gated_linear`: a gated MLP's first two projections in one GEMM, with SwiGLU as its epilogue."""

from __future__ import annotations

import math
from typing import Any

import cute
from cute import tile
from cute.kernels.array_specs import direct_operand
from cute.kernels.arrays import HALF_TYPES, ArrayLike, ArrayT, Result, check_shape, check_type
from cute.kernels.layers.gated import gated_gradients
from cute.kernels.matmul.activations import WITH_DERIVATIVES
from cute.kernels.matmul.config import Config
from cute.kernels.matmul.heuristics import GemmKind
from cute.kernels.matmul.launching import Launch
from cute.kernels.matmul.linear import (
    as_rows,
    check_weight,
    described,
    like_rows_of,
    linear,
    weight_gradient,
)
from cute.kernels.matmul.scheduler import TileScheduler
from cute.kernels.operators import Operator
from cute.kernels.pdl import overlap_launches
from cute.runtime.dlpack import Array
from cute.runtime.optional_torch import torch


@cute.kernel
def gated_gemm_kernel(
    x: cute.Tensor,
    weights: tuple[cute.Tensor, cute.Tensor],
    saved: tuple[cute.Tensor, ...],
    y: cute.Tensor,
    scheduler: TileScheduler,
    activation: str,
) -> None:
    """The scheduler's tiles have a column for the gate and one for the up projection."""
    overlap_launches()
    config, coord = scheduler.config, scheduler.work(lambda _: 0).coord
    (m, both, k), row, column = config.tile, coord.row, coord.column // 2
    n, streams = both // 2, "b" in config.evict_first
    gate = up = tile.zeros((n, m) if config.is_transposed else (m, n))
    for step in tile.pipelined(cute.ceil_div(x.shape[1], k), stages=config.stages):
        tokens = tile.load(x, (row, step * k), (m, k))
        parts = [tile.load(w, (column, step * k), (n, k), evict_first=streams) for w in weights]
        gate, up = [
            tile.gemm(w, tokens.T, acc) if config.is_transposed else tile.gemm(tokens, w.T, acc)
            for w, acc in zip(parts, (gate, up), strict=True)
        ]
    gate, up = (gate.T, up.T) if config.is_transposed else (gate, up)
    for target, values in zip(saved, (gate, up), strict=False):
        tile.store(target, values.to(target.element_type), (row, column))
    function, _ = WITH_DERIVATIVES[activation]
    tile.store(y, (function(gate) * up).to(y.element_type), (row, column))


@cute.jit
def gated_gemm(
    x: cute.Tensor,
    gate_weight: cute.Tensor,
    up_weight: cute.Tensor,
    gate: cute.Tensor | None,
    up: cute.Tensor | None,
    y: cute.Tensor,
    partials: None,
    config: cute.Constexpr[Config],
    activation: cute.Constexpr[str],
) -> None:
    scheduler = TileScheduler((y.shape[0], 2 * cute.Int64(y.shape[1])), partials, config)
    saved = () if gate is None else (gate, up)
    scheduler.launch(
        gated_gemm_kernel(x, (gate_weight, up_weight), saved, y, scheduler, activation)
    )


def checked_activation(activation: Any) -> str:
    if not isinstance(activation, str) or activation not in WITH_DERIVATIVES:
        raise cute.ArgumentError(
            f"there is no activation {activation!r:.80}",
            fix=f"pass one of {', '.join(WITH_DERIVATIVES)}.",
        )
    return activation


def _results(x: Array, gate_weight: Array, up_weight: Array, _: str, saves: bool) -> list[Result]:
    """The result, and the two projections. Unless it `saves` them, those have no rows."""
    check_type("x", x, HALF_TYPES)
    check_type("gate_weight", gate_weight, [x.dtype])
    check_type("up_weight", up_weight, [x.dtype])
    check_shape("up_weight", up_weight, gate_weight.shape, fix="give both weights one shape.")
    rows, columns = x.shape[0], gate_weight.shape[0]
    kept = rows if saves else 0
    return [Result(x.dtype, (count, columns)) for count in (rows, kept, kept)]


def _plan(
    x: Array, gate_weight: Array, up_weight: Array, activation: str, saves: bool, *made: Array
) -> Any:
    if 0 in made[0].shape:
        return None
    kind = GemmKind(x.dtype, is_gated=True)
    problem, machine, arguments = described(kind, x, gate_weight, up_weight)
    arguments += [*[direct_operand(made[0]) if saves else None] * 2, direct_operand(made[0])]
    launch = Launch(gated_gemm, problem, machine, arguments, activation)
    return lambda x, gate_weight, up_weight, _, __, y, gate, up: launch(
        x, gate_weight, up_weight, gate, up, y
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.activation, ctx.has_saved = inputs[3:]
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Any, *of_saved: Any) -> tuple[Any, ...]:
    (x, gate_weight, up_weight, gate, up), needs = ctx.saved_tensors, ctx.needs_input_grad
    dgate, dup = of_saved if ctx.has_saved else (None, None)
    if dy is not None:
        if not ctx.has_saved:
            gate, up = linear(x, gate_weight), linear(x, up_weight)
        found = gated_gradients(gate, up, ctx.activation, 1.0, math.inf, 0.0, dy)
        dgate, dup = (a if b is None else a + b for a, b in zip(found, (dgate, dup), strict=True))
    if dgate is None or dup is None:  # Callers use both projections, or neither.
        return (None,) * 5
    return (
        linear(dup, up_weight.mT, residual=linear(dgate, gate_weight.mT)) if needs[0] else None,
        weight_gradient(dgate, x, gate_weight) if needs[1] else None,
        weight_gradient(dup, x, up_weight) if needs[2] else None,
        None,
        None,
    )


gated_projections = Operator(
    "gated_linear",
    "(Tensor x, Tensor gate_weight, Tensor up_weight, str activation, bool saves)"
    " -> (Tensor, Tensor, Tensor)",
    _results,
    _plan,
    backward=_differentiate,
    setup_context=_save,
)


def gated_linear(
    x: ArrayT, gate_weight: ArrayLike, up_weight: ArrayLike, *, activation: str = "silu"
) -> ArrayT:
    """Compute ``activation(linear(x, gate_weight)) * linear(x, up_weight)`` in one kernel.

    The two projections go to memory only if a backward pass will need them.

    Args:
        x: An array of (..., in_features), in bfloat16 or float16.
        gate_weight: An array of (out_features, in_features).
        up_weight: An array of the same shape. The two need not be neighbours in memory.
        activation: "silu" for SwiGLU, "gelu" or "gelu_tanh" for GeGLU, or any that `gemm` knows.

    Returns:
        A new array of (..., out_features).

    Raises:
        ArgumentError: The shapes or types do not fit, or the activation is unknown.
    """
    check_weight("gate_weight", gate_weight, x)
    needs = any(getattr(each, "requires_grad", False) for each in (x, gate_weight, up_weight))
    options = checked_activation(activation), needs and torch.is_grad_enabled()
    y, *_ = gated_projections(as_rows("x", x, x), gate_weight, up_weight, *options)
    return like_rows_of(x, y)
