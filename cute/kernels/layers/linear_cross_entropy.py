"""`linear_cross_entropy`: a language model's head and loss, a chunk of tokens at a time."""

from __future__ import annotations

from typing import Any

import cute
from cute.kernels.arrays import ArrayT, Result, check_rank, check_shape, check_type
from cute.kernels.layers.scaling import scaled
from cute.kernels.layers.tiling import FLOATS
from cute.kernels.matmul.dense import gemm
from cute.kernels.operators import Launch, Operator, check_torch_tensors
from cute.kernels.rows.cross_entropy import checked_options, cross_entropy, cross_entropy_in_place
from cute.kernels.rows.launching import INTEGERS
from cute.runtime.dlpack import Array
from cute.runtime.optional_torch import torch

_CHUNK_LOGITS, _CHUNK_UNIT = 1 << 29, 128
_MAX_ROUNDINGS = 2
"""With more chunks than this, the weight's gradient is summed in float32."""


def _results(x: Array, weight: Array, target: Array, *options: Any) -> list[Result]:
    """Each token's loss or their sum, and the gradients. One that is not wanted is empty.

    In the gradients and in the sum, each token's loss is multiplied by `dloss`.
    """
    check_type("x", x, FLOATS)
    check_type("weight", weight, [x.dtype])
    check_type("target", target, INTEGERS)
    check_rank("weight", weight, [2], "(classes, features)")
    fix = "give it a column for each feature of `x`."
    check_shape("weight", weight, (weight.shape[0], x.shape[1]), fix=fix)
    if weight.shape[0] == 0:
        raise cute.ArgumentError("`weight` has no rows", fix="give it a row for each class.")
    *_, is_summed, for_x, for_weight = options
    return [
        Result(cute.Float32, () if is_summed else target.shape),
        Result(x.dtype, x.shape if for_x else (0,)),
        Result(weight.dtype, weight.shape if for_weight else (0,)),
    ]


def _launch(
    x: Any,
    weight: Any,
    target: Any,
    dloss: Any,
    ignore_index: int,
    smoothing: float,
    is_summed: bool,
    for_x: bool,
    for_weight: bool,
    loss: Any,
    dx: Any,
    dweight: Any,
) -> None:
    x, weight, tokens = x.detach(), weight.detach(), len(x)
    step = _chunk_tokens(tokens, len(weight))
    starts, chunk = range(0, max(tokens, 1), step), x.new_empty(min(step, tokens), len(weight))
    is_wide = for_weight and len(starts) > _MAX_ROUNDINGS and dweight.dtype != loss.dtype
    total = loss.new_empty(weight.shape) if is_wide else dweight
    losses = loss.new_empty(tokens) if is_summed else loss
    dloss = loss.new_ones(()).expand(tokens) if dloss is None else dloss.detach()
    options: Any = {"ignore_index": ignore_index, "label_smoothing": smoothing, "reduction": "none"}
    for start in starts:
        rows = slice(start, start + step)
        logits, labels = gemm(x[rows], weight.mT, chunk[: tokens - start]), target[rows]
        if not (for_x or for_weight):
            losses[rows] = cross_entropy(logits, labels, **options)
            continue
        chosen = logits.gather(1, labels.long().clamp(0, len(weight) - 1)[:, None])[:, 0]
        given = labels, ignore_index, smoothing, dloss[rows], chosen, losses[rows]
        cross_entropy_in_place(logits, *given)
        if for_x:
            gemm(logits, weight, dx[rows])
        if for_weight:
            gemm(logits.mT, x[rows], total, accumulate=start > 0)
    if is_wide:
        dweight.copy_(total)
    if is_summed:
        loss.copy_((losses * dloss).sum())


def _chunk_tokens(tokens: int, classes: int) -> int:
    """The fewest chunks that are small enough, all of about one size."""
    units, most = -(-tokens // _CHUNK_UNIT), max(_CHUNK_LOGITS // classes // _CHUNK_UNIT, 1)
    return -(-units // -(-units // most)) * _CHUNK_UNIT if units else _CHUNK_UNIT


def _plan(*_: Any) -> Launch:
    return _launch


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.options, ctx.has_gradients = inputs[4:6], inputs[7:]
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dloss: Any, *of_gradients: Any) -> tuple[Any, ...]:
    if any(each is not None for each in of_gradients):
        raise cute.ArgumentError(
            "linear_cross_entropy has no second derivative",
            fix="use PyTorch's `linear` and `cross_entropy` for that.",
        )
    if dloss is None:
        return (None,) * 9
    (x, weight, target, scale, dx, dweight), needs = ctx.saved_tensors, ctx.needs_input_grad[:2]
    if all(has or not is_needed for has, is_needed in zip(ctx.has_gradients, needs, strict=True)):
        dx, dweight = scaled(dx, dloss), scaled(dweight, dloss)
    else:
        dloss = dloss.expand(target.shape) if scale is None else dloss * scale
        _, dx, dweight = _head(x, weight, target, dloss, *ctx.options, False, *needs)
    return dx if needs[0] else None, dweight.to(weight.dtype) if needs[1] else None, *[None] * 7


_head: Operator = Operator(
    "linear_cross_entropy",
    "(Tensor x, Tensor weight, Tensor target, Tensor? dloss, SymInt ignore_index, "
    "float smoothing, bool is_summed, bool for_x, bool for_weight) -> (Tensor, Tensor, Tensor)",
    _results,
    _plan,
    backward=_differentiate,
    setup_context=_save,
)


def linear_cross_entropy(
    x: ArrayT,
    weight: ArrayT,
    target: ArrayT,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> ArrayT:
    """Compute ``cross_entropy(linear(x, weight), target)`` without holding all the logits.

    It takes chunks of tokens with at most 2**29 logits each. For a sum or a mean, each chunk's
    gradients are computed along with its loss, so that no GEMM is repeated. For "none", and for
    float16, whose gradients need the loss scale first, the backward pass recomputes the logits.

    Args:
        x: A torch tensor of (..., features), in bfloat16, float16 or float32.
        weight: A tensor of (classes, features). With more than two chunks, its gradient is summed
            in float32.
        target: The class of each row of `x`.
        ignore_index: A row with this target has no loss, and does not count towards a mean.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of each target that is spread evenly over all the classes.

    Returns:
        The loss, in float32.

    Raises:
        ArgumentError: The shapes or types do not fit, or an option is out of range.
    """
    check_torch_tensors("linear_cross_entropy", x=x, weight=weight, target=target)
    ignore_index, smoothing = checked_options(ignore_index, reduction, label_smoothing)
    if x.ndim < 1 or target.shape != x.shape[:-1]:
        raise cute.ArgumentError(
            f"`target` of {tuple(target.shape)} does not fit `x` of {tuple(x.shape)}",
            fix="give a class number for each row of `x`.",
        )
    is_summed, kind = reduction != "none", x.device.type
    is_cast = kind != "meta" and torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if is_cast else x.dtype
    is_early = is_summed and torch.is_grad_enabled() and dtype != torch.float16
    wanted = is_early and x.requires_grad, is_early and weight.requires_grad
    rows, labels = x.reshape(target.numel(), x.shape[-1]), target.flatten()
    scale = None
    if reduction == "mean":  # The gradients are scaled before they are rounded.
        scale = (labels.long() != ignore_index).sum().float().reciprocal().expand(labels.shape)
    loss = _head(rows, weight, labels, scale, ignore_index, smoothing, is_summed, *wanted)[0]
    return loss if is_summed else loss.view(target.shape)
