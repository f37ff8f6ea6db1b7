"""`swiglu` and `geglu`: the activations of a gated MLP."""

from __future__ import annotations

import math
from typing import Any

import cute
from cute import tile
from cute.kernels.arrays import ArrayLike, ArrayT, Result, check_shape, check_type
from cute.kernels.layers.tiling import FLOATS, Tiling
from cute.kernels.matmul.activations import WITH_DERIVATIVES
from cute.kernels.operators import Launch, Operator
from cute.kernels.options import real
from cute.kernels.rows.blocks import widened
from cute.kernels.rows.launching import check_rows, launcher, spec_of
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array
from cute.tile import Tile


def _clamped(gate: Tile, up: Tile, limit: Any) -> tuple[Any, Any]:
    return tile.minimum(gate, limit), tile.maximum(tile.minimum(up, limit), -limit)


@cute.kernel
def gated_kernel(
    tiling: Tiling,
    gate: cute.Tensor,
    up: cute.Tensor,
    activation: str,
    alpha: cute.Float32,
    limit: cute.Float32,
    offset: cute.Float32,
    y: cute.Tensor,
) -> None:
    chunk, (function, _) = tiling.chunk(gate), WITH_DERIVATIVES[activation]
    gates, ups = _clamped(widened(chunk.load(gate)), widened(chunk.load(up)), limit)
    chunk.store(y, function(gates * alpha) * (1 / alpha) * (ups + offset))


@cute.kernel
def gated_backward_kernel(
    tiling: Tiling,
    gate: cute.Tensor,
    up: cute.Tensor,
    activation: str,
    alpha: cute.Float32,
    limit: cute.Float32,
    offset: cute.Float32,
    dy: cute.Tensor,
    dgate: cute.Tensor,
    dup: cute.Tensor,
    y: cute.Tensor | None = None,
) -> None:
    chunk, (function, derivative) = tiling.chunk(gate), WITH_DERIVATIVES[activation]
    raw_gates, raw_ups, gradient = [widened(chunk.load(each)) for each in (gate, up, dy)]
    gates, ups = _clamped(raw_gates, raw_ups, limit)
    for_gate = gradient * (ups + offset) * derivative(gates * alpha)
    activated = function(gates * alpha) * (1 / alpha)
    chunk.store(dgate, tile.where(raw_gates > limit, 0, for_gate))
    chunk.store(dup, tile.where(abs(raw_ups) > limit, 0, gradient * activated))
    if y is not None:
        chunk.store(y, activated * (ups + offset))


def _results(gate: Array, up: Array, *_: Any) -> list[Result]:
    check_rows("gate", gate, FLOATS)
    check_type("up", up, [gate.dtype])
    check_shape("up", up, gate.shape, fix="give it the shape of `gate`.")
    return [Result(gate.dtype, gate.shape)]


def _planner(kernel: Any) -> Any:
    def plan(gate: Array, up: Array, activation: str, *rest: Any) -> Launch | None:
        if 0 in gate.shape:
            return None
        specs = spec_of(gate), spec_of(up), activation, *[cute.Float32] * 3, *map(spec_of, rest[3:])
        return launcher(machine_of(gate.device), kernel, Tiling.of(gate.shape[-1]), *specs)

    return plan


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


_PARAMETERS = "Tensor gate, Tensor up, str activation, float alpha, float limit, float offset"
gated_gradients = Operator(
    "gated_backward",
    f"({_PARAMETERS}, Tensor dy) -> (Tensor, Tensor)",
    lambda *given: _results(*given) * 2,
    _planner(gated_backward_kernel),
)
gated_gradients_and_result = Operator(
    "gated_backward_and_forward",
    f"({_PARAMETERS}, Tensor dy) -> (Tensor, Tensor, Tensor)",
    lambda *given: _results(*given) * 3,
    _planner(gated_backward_kernel),
)
"""For a caller that has not kept the forward pass's result."""
_forward = Operator(
    "gated",
    f"({_PARAMETERS}) -> Tensor",
    _results,
    _planner(gated_kernel),
    backward=lambda ctx, dy: (*gated_gradients(*ctx.saved_tensors, *ctx.options, dy), *[None] * 4),
    setup_context=_save,
)


def swiglu(
    gate: ArrayT, up: ArrayLike, *, alpha: float = 1.0, limit: float = math.inf, offset: float = 0.0
) -> ArrayT:
    """Compute ``silu(gate) * up`` in float32, and round it once.

    With the options it is ``gate * sigmoid(alpha * gate) * (up + offset)``, as in gpt-oss.

    Args:
        gate: An array of bfloat16, float16 or float32, with any strides.
        up: An array of the same shape and type.
        alpha: A positive factor inside the sigmoid.
        limit: `gate` is first clamped from above to this, and `up` on both sides.
        offset: It is added to `up`, after the clamp.

    Returns:
        A new array with the shape and type of `gate`.

    Raises:
        ArgumentError: The arrays differ in shape or type, or an option is out of range.
    """
    options = real("alpha", alpha, 1e-6, 1e6), real("limit", limit, 0), real("offset", offset)
    return _forward(gate, up, "silu", *options)


def geglu(gate: ArrayT, up: ArrayLike, *, approximate: str = "none") -> ArrayT:
    """Compute ``gelu(gate) * up`` in float32, and round it once.

    Args:
        gate: An array of bfloat16, float16 or float32, with any strides.
        up: An array of the same shape and type.
        approximate: "none" or "tanh", as for PyTorch's `gelu`.

    Returns:
        A new array with the shape and type of `gate`.

    Raises:
        ArgumentError: The arrays differ in shape or type, or `approximate` is unknown.
    """
    if approximate not in ("none", "tanh"):
        raise cute.ArgumentError(
            f"`approximate` cannot be {approximate!r:.80}", fix='pass "none" or "tanh".'
        )
    return _forward(gate, up, "gelu" if approximate == "none" else "gelu_tanh", 1.0, math.inf, 0.0)
