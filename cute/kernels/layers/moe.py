"""`moe`: the experts of a mixture-of-experts layer, as two grouped GEMMs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cute
from cute import tile
from cute.kernels.arrays import ArrayLike, ArrayT, Result, check_type
from cute.kernels.layers.gated import swiglu
from cute.kernels.layers.tiling import FLOATS, Tiling
from cute.kernels.matmul.grouped import grouped_gemm
from cute.kernels.operators import Launch, Operator, check_torch_tensors
from cute.kernels.rows.blocks import widened
from cute.kernels.rows.launching import launcher, spec_of
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array
from cute.runtime.optional_torch import torch
from cute.testing import assert_


@cute.kernel
def gather_sum_kernel(
    tiling: Tiling, y: cute.Tensor, x: cute.Tensor, rows: cute.Tensor, weights: cute.Tensor | None
) -> None:
    """``y[i] = sum(weights[i, j] * x[rows[i, j]] for j in ...)``. It needs no atomics.

    A negative row stands for an invalid expert, reported here so that the host need not wait.
    """
    chunk = tiling.chunk(y)
    total = tile.zeros(chunk.shape)
    for j in range(rows.shape[1]):
        chosen = chunk.for_rows(rows, j)
        assert_(chosen.min() >= 0, "`experts` has a value below -1, or above the number of experts")
        values = widened(tile.load(x, (chosen, chunk.column), chunk.shape))
        total += values if weights is None else values * widened(chunk.for_rows(weights, j))
    chunk.store(y, total)


def _results(x: Array, rows: Array, weights: Array | None, uses: Array | None) -> list[Result]:
    check_type("x", x, FLOATS)
    return [Result(x.dtype, (rows.shape[0], x.shape[1]))]


def _plan(x: Array, rows: Array, weights: Array | None, _: Any, y: Array) -> Launch | None:
    if 0 in y.shape:
        return None
    specs = map(spec_of, (y, x, rows, weights))
    launch = launcher(machine_of(x.device), gather_sum_kernel, Tiling.of(y.shape[1]), *specs)
    return lambda x, rows, weights, _, y: launch(y, x, rows, weights)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, rows, weights, uses = inputs
    ctx.save_for_backward(None if weights is None else x, rows, weights, uses)


def _differentiate(ctx: Any, dy: Any) -> tuple[Any, ...]:
    x, rows, weights, uses = ctx.saved_tensors
    dx = dweights = None
    if ctx.needs_input_grad[0]:
        used = None if weights is None else weights.flatten()[uses]
        dx = _gather_sum(dy, uses // rows.shape[1], used, None)
    if ctx.needs_input_grad[2]:
        dweights = (x[rows] @ dy[:, :, None])[:, :, 0].to(weights.dtype)
    return dx, None, dweights, None


_gather_sum: Operator = Operator(
    "gather_sum",
    "(Tensor x, Tensor rows, Tensor? weights, Tensor? uses) -> Tensor",
    _results,
    _plan,
    backward=_differentiate,
    setup_context=_save,
)
"""For the backward pass, ``uses[i]`` lists where the flattened `rows` names row i of `x`."""


def _check_shapes(**given: Any) -> None:
    check_torch_tensors("moe", **given)
    x, down, experts = given["x"], given["down"], given["experts"]
    if x.ndim < 1 or down.ndim != 3 or experts.ndim < 1 or experts.is_floating_point():
        raise cute.ArgumentError(
            f"cannot take `x` of {tuple(x.shape)}, `down` of {tuple(down.shape)}, "
            f"and `experts` of {tuple(experts.shape)} and {experts.dtype}",
            fix="pass (..., hidden), (experts, hidden, intermediate), and integers of (..., k).",
        )
    (count, _, intermediate), hidden = down.shape, x.shape[-1]
    wanted = {
        "gate_up": (count, 2 * intermediate, hidden),
        "down": (count, hidden, intermediate),
        "experts": (*x.shape[:-1], experts.shape[-1]),
        "weights": tuple(experts.shape),
        "gate_up_bias": (count, 2 * intermediate),
        "down_bias": (count, hidden),
    }
    for name, shape in wanted.items():
        if given[name] is not None and tuple(given[name].shape) != shape:
            raise cute.ArgumentError(
                f"`{name}` needs {shape}, not {tuple(given[name].shape)}",
                fix="store each expert's matrices as `torch.nn.Linear` does, or pass `.mT`.",
            )


def moe(
    x: ArrayT,
    gate_up: ArrayLike,
    down: ArrayLike,
    experts: ArrayT,
    weights: ArrayT,
    *,
    gate_up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    activation: Callable[[Any, Any], Any] = swiglu,
    interleaved: bool = False,
) -> ArrayT:
    """Apply each token's chosen experts, which are gated MLPs, and add up their weighted results.

    No token is dropped, the sum is deterministic, and the host never waits for the device. All the
    arrays are torch tensors, and those of floats can be differentiated.

    Args:
        x: The tokens, of (..., hidden), in bfloat16 or float16.
        gate_up: The gate's and then the up projection's rows, (experts, 2 * intermediate, hidden).
        down: The down projections, of (experts, hidden, intermediate).
        experts: Each token's k experts, of (..., k). -1 and the number of experts mean none, and
            add nothing. Any other value that is no expert's fails an assertion in the kernel.
        weights: The weight of each of those, of (..., k).
        gate_up_bias: An optional bias of (experts, 2 * intermediate).
        down_bias: An optional bias of (experts, hidden).
        activation: A function of the gate and the up projection, such as `geglu`.
        interleaved: The rows of `gate_up` alternate between the gate and the up projection.

    Returns:
        A tensor with the shape of `x`.

    Raises:
        ArgumentError: The shapes or types do not fit.
    """
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    _check_shapes(x=x, gate_up=gate_up, down=down, experts=experts, weights=weights, **biases)
    count, k = down.shape[0], experts.shape[-1]
    tokens, chosen = x.shape[:-1].numel(), experts.flatten().long()
    is_expert = (chosen >= 0) & (chosen < count)
    owners, order = torch.where(is_expert, chosen, count).sort(stable=True)
    sizes = torch.searchsorted(owners, torch.arange(count + 1, device=x.device)).diff()
    numbers = torch.arange(tokens * k, device=x.device)
    slots, order = order.scatter(0, order, numbers).view(tokens, k), order[:, None]

    def project(rows: Any, matrices: Any, bias: Any) -> Any:
        y = grouped_gemm(rows, matrices.mT, sizes)
        return y if bias is None else y + bias.float()[owners.clamp(max=count - 1)].to(y.dtype)

    rows = _gather_sum(x.reshape(tokens, x.shape[-1]), order // max(k, 1), None, slots)
    both = project(rows, gate_up, gate_up_bias)
    gate, up = both.unflatten(1, (-1, 2)).unbind(2) if interleaved else both.chunk(2, 1)
    results = project(activation(gate, up), down, down_bias)
    weights = torch.where(is_expert, weights.flatten(), 0).view(tokens, k)
    slots = torch.where(chosen.clamp(-1, count) == chosen, slots.flatten(), -1).view(tokens, k)
    return _gather_sum(results, slots, weights, order).view(x.shape)
