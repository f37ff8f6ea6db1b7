"""`add_rmsnorm`: a residual connection and the norm after it, in one pass."""

from __future__ import annotations

from typing import Any

import cute
from cute.kernels.arrays import ArrayLike, ArrayT, Result, check_shape
from cute.kernels.operators import Launch, Operator
from cute.kernels.options import real
from cute.kernels.rows import norms
from cute.kernels.rows.blocks import Chunk, Rows, wide_type
from cute.kernels.rows.config import RowConfig
from cute.kernels.rows.launching import check_rows, row_launcher, spec_of
from cute.runtime.dlpack import Array


@cute.kernel
def add_rmsnorm_kernel(
    config: RowConfig,
    x: cute.Tensor,
    residual: cute.Tensor,
    weight: cute.Tensor | None,
    eps: Any,
    y: cute.Tensor,
    total: cute.Tensor,
) -> None:
    rows = Rows(config, total)

    def add(chunk: Chunk) -> Any:
        wide = chunk.load(x).to(rows.dtype) + chunk.load(residual).to(rows.dtype)
        return wide.to(total.element_type)

    read, gain = rows.cached(add), norms.parameter(rows, weight, 1)
    rows.write(total, read)
    normalized = norms.by_root_mean_square(rows, read, eps)
    rows.write(y, lambda chunk: normalized.read(chunk) * gain(chunk))


def _results(x: Array, residual: Array, weight: Array | None, eps: float) -> list[Result]:
    check_rows("x", x)
    check_rows("residual", residual)
    check_shape("residual", residual, x.shape, fix="give it the shape of `x`.")
    return norms.results(residual, weight, None) * 2


def _plan(
    x: Array, residual: Array, weight: Array | None, eps: float, y: Array, total: Array
) -> Launch | None:
    specs = *map(spec_of, (x, residual, weight)), wide_type(y.dtype), spec_of(y), spec_of(total)
    return row_launcher(residual, add_rmsnorm_kernel, *specs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    ctx.save_for_backward(output[1], inputs[2])
    ctx.dtype, ctx.eps = inputs[0].dtype, inputs[3]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Any, dtotal: Any) -> tuple[Any, ...]:
    (total, weight), dweight = ctx.saved_tensors, None
    if dy is not None:
        needs = ctx.needs_input_grad[2]
        dtotal, found, _ = norms.gradients(total, weight, None, dy, dtotal, ctx.eps, False, needs)
        dweight = found if needs else None
    return None if dtotal is None else dtotal.to(ctx.dtype), dtotal, dweight, None


_forward = Operator(
    "add_rmsnorm",
    "(Tensor x, Tensor residual, Tensor? weight, float eps) -> (Tensor, Tensor)",
    _results,
    _plan,
    backward=_differentiate,
    setup_context=_save,
)


def add_rmsnorm(
    x: ArrayT, residual: ArrayLike, weight: ArrayLike | None = None, *, eps: float = 1e-6
) -> tuple[ArrayT, ArrayT]:
    """Add `x` to a residual stream, and normalize the sum as `rmsnorm` does.

    Args:
        x: An array of floats.
        residual: An array of the same shape. Its type may differ, and is that of both results.
        weight: A factor for each column.
        eps: It is added to the mean square.

    Returns:
        ``rmsnorm(x + residual, weight)``, and ``x + residual``. Both can be differentiated.

    Raises:
        ArgumentError: The shapes do not fit, or `eps` is negative.
    """
    results: tuple[Any, Any] = _forward(x, residual, weight, real("eps", eps, 0))
    return results
