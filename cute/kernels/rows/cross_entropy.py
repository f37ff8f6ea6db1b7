"""`cross_entropy` of logits and class numbers."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any

import cute
from cute import tile
from cute.kernels.arrays import Result, check_shape, check_type
from cute.kernels.operators import Launch, Operator
from cute.kernels.rows.blocks import Chunk, Rows, wide_type, widened
from cute.kernels.rows.config import RowConfig, TotalConfig, choose_total_config
from cute.kernels.rows.launching import INTEGERS, check_rows, launcher, row_launcher, spec_of
from cute.kernels.rows.softmax import exponentials, max_and_sum, probabilities
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array
from cute.testing import assert_

_REDUCTIONS = ("mean", "sum", "none")


@cute.kernel
def cross_entropy_kernel(
    config: RowConfig,
    logits: cute.Tensor,
    target: cute.Tensor,
    ignored: cute.Int64,
    loss: cute.Tensor,
) -> None:
    rows = Rows(config, logits)
    read = rows.reader(logits, fill=-math.inf)
    labels = rows.first.for_rows(target).to(cute.Int64)
    chosen = rows.first.for_rows(logits, labels)
    row_max, total = max_and_sum(rows, lambda chunk: exponentials(read(chunk)))
    losses = (row_max - widened(chosen)) + cute.log(total)
    rows.write_per_row(loss, tile.where(labels == ignored, 0, losses))
    is_valid = (labels == ignored) | ((labels >= 0) & (labels < rows.length))
    assert_(
        is_valid.to(cute.Int32).min() == 1,
        "`target` has a value that is neither `ignore_index` nor a class of `logits`",
    )


@cute.kernel
def cross_entropy_backward_kernel(
    config: RowConfig,
    logits: cute.Tensor,
    target: cute.Tensor,
    ignored: cute.Int64,
    dloss: cute.Tensor,
    dlogits: cute.Tensor,
) -> None:
    rows = Rows(config, logits)
    read = rows.reader(logits, fill=-math.inf)
    labels, factor = rows.first.for_rows(target).to(cute.Int64), rows.first.for_rows(dloss)
    factor = tile.where(labels == ignored, 0, factor)
    predicted, classes = probabilities(rows, read), labels.to(cute.Int32)
    rows.write(dlogits, lambda chunk: (predicted(chunk) - (chunk.columns == classes)) * factor)


@cute.kernel
def total_loss_kernel(
    config: TotalConfig,
    loss: cute.Tensor,
    target: cute.Tensor,
    ignored: cute.Int64,
    is_mean: bool,
    result: cute.Tensor,
) -> None:
    block, shape, length = cute.arch.block_idx()[0], (config.rows, 1), cute.size(loss)
    sums, counts = tile.zeros(shape, cute.Float64), tile.zeros(shape, cute.Int64)
    for row in range(cute.Int64(block) * config.rows, length, config.cluster * config.rows):
        chunk, is_inside = Chunk(row, 0, shape), row + tile.iota(config.rows)[:, None] < length
        sums += chunk.load(loss)
        counts += (is_inside & (chunk.load(target) != ignored)).to(cute.Int64)
    total, count = (
        (tile.all_gather(each.sum(0)) if config.cluster > 1 else each).sum()
        for each in (sums, counts)
    )
    if block == 0:
        tile.store(result, total / count if is_mean else total, (0, 0))


def _results(logits: Array, target: Array, ignore_index: int, reduction: str) -> list[Result]:
    check_rows("logits", logits)
    check_type("target", target, INTEGERS)
    fix = "give a class number for each row of `logits`, whose last axis has the classes."
    check_shape("target", target, logits.shape[:-1], fix=fix)
    if logits.shape[-1] == 0:
        raise cute.ArgumentError(f"`logits` of the shape {logits.shape} has no classes", fix=fix)
    return [Result(wide_type(logits.dtype), target.shape if reduction == "none" else ())]


def _plan(
    logits: Array, target: Array, ignore_index: int, reduction: str, result: Array
) -> Launch | None:
    losses, labels = Result(result.dtype, target.shape), spec_of(target, kept=0)
    loss = spec_of(losses.described(logits.device), kept=0)
    specs = spec_of(logits), labels, cute.Int64, loss
    each = row_launcher(logits, cross_entropy_kernel, *specs, keeps=0)
    if reduction == "none":
        return each and (lambda x, target, ignored, _, loss: each(x, target, ignored, loss))
    parameters = loss, labels, cute.Int64, reduction == "mean", spec_of(result, kept=0)
    machine = machine_of(logits.device)
    add_up = launcher(machine, total_loss_kernel, choose_total_config(machine), *parameters)

    def launch(logits: Any, target: Any, ignored: int, reduction: str, result: Any) -> None:
        loss = losses.scratch(logits)
        if each:
            each(logits, target, ignored, loss)
        add_up(loss, target, ignored, reduction, result)

    return launch


def _plan_backward(
    logits: Array, target: Array, ignore_index: int, dloss: Array, dlogits: Array
) -> Launch | None:
    specs = spec_of(logits), spec_of(target, kept=0), cute.Int64, spec_of(dloss, kept=0)
    return row_launcher(logits, cross_entropy_backward_kernel, *specs, spec_of(dlogits))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.ignored, ctx.reduction = inputs[2:]


def _differentiate(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    logits, target = ctx.saved_tensors
    if ctx.reduction == "mean":
        gradient = gradient / (target.long() != ctx.ignored).sum()
    return _backward(logits, target, ctx.ignored, gradient.expand(target.shape)), None, None, None


_backward = Operator(
    "cross_entropy_backward",
    "(Tensor logits, Tensor target, SymInt ignore_index, Tensor dloss) -> Tensor",
    lambda logits, *_: [Result(logits.dtype, logits.shape)],
    _plan_backward,
)
_forward = Operator(
    "cross_entropy",
    "(Tensor logits, Tensor target, SymInt ignore_index, str reduction) -> Tensor",
    _results,
    _plan,
    backward=_differentiate,
    setup_context=_save,
)


def cross_entropy(
    logits: Any, target: Any, *, ignore_index: int = -100, reduction: str = "mean"
) -> Any:
    """``-log(softmax(logits))`` at the class that `target` gives for each row.

    The classes lie along the last axis. A row whose target is `ignore_index` has the loss 0 and
    does not count towards a mean. Any other target that is not a class fails an assertion in the
    kernel. `reduction` is "mean", "sum" or "none". The result is float32, or float64 if the logits
    are.
    """
    is_index = isinstance(ignore_index, (int, Integral)) and -(2**63) <= ignore_index < 2**63
    if reduction not in _REDUCTIONS or not is_index:
        raise cute.ArgumentError(
            f"cannot take reduction={reduction!r:.80} with ignore_index={ignore_index!r:.80}",
            fix=f"pass one of {_REDUCTIONS}, and an int of 64 bits.",
        )
    return _forward(logits, target, int(ignore_index), reduction)
