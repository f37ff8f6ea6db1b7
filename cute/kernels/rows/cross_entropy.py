"""`cross_entropy` of logits and class numbers."""

from __future__ import annotations

import math
from typing import Any

import cute
from cute import tile
from cute.kernels.arrays import ArrayLike, ArrayT, Result, check_shape, check_type
from cute.kernels.operators import Launch, Operator
from cute.kernels.options import integer, real
from cute.kernels.rows.blocks import Chunk, Rows, wide_type, widened
from cute.kernels.rows.config import RowConfig, TotalConfig, choose_total_config
from cute.kernels.rows.launching import INTEGERS, check_rows, launcher, row_launcher, spec_of
from cute.kernels.rows.softmax import Softmax, exponentials, max_and_sum, probabilities
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array
from cute.testing import assert_
from cute.tile import Tile

_REDUCTIONS = ("mean", "sum", "none")
_IN_PLACE_REGISTERS = 80
"""Enough for 64 exponentials in each thread, with which more of a row is in flight."""


class _Targets:
    """The class of each of a block's rows, and the loss and gradient that follow from it."""

    def __init__(
        self, rows: Rows, logits: cute.Tensor, target: cute.Tensor, ignored: Any, smoothing: Any
    ) -> None:
        self._rows, self._smoothing = rows, smoothing
        self.read = rows.reader(logits, fill=-math.inf)
        self.labels = rows.first.for_rows(target).to(cute.Int64)
        self._is_ignored = self.labels == ignored

    def write_losses(self, loss: cute.Tensor, chosen: Tile, row_max: Tile, total: Tile) -> None:
        """`chosen` has the logit of each row's class."""
        rows, labels, gap = self._rows, self.labels, row_max - widened(chosen)
        if self._smoothing is not None:
            (mean_gap,) = rows.means(
                lambda x: [tile.where(rows.in_bounds(x), row_max - widened(self.read(x)), 0)]
            )
            gap = (1 - self._smoothing) * gap + self._smoothing * mean_gap
        rows.write_per_row(loss, tile.where(self._is_ignored, 0, gap + cute.log(total)))
        is_valid = self._is_ignored | ((labels >= 0) & (labels < rows.length))
        assert_(
            is_valid.to(cute.Int32).min() == 1,
            "`target` has a value that is neither `ignore_index` nor a class of `logits`",
        )

    def write_gradients(self, dlogits: cute.Tensor, softmax: Softmax, dloss: Tile) -> None:
        rows, smoothing, classes = self._rows, self._smoothing, self.labels.to(cute.Int32)
        factor = tile.where(self._is_ignored, 0, dloss)

        def wanted(chunk: Chunk) -> Any:
            is_target = chunk.columns == classes
            if smoothing is None:
                return is_target
            return tile.where(is_target, 1 - smoothing, 0) + smoothing / rows.dtype(rows.length)

        rows.write(dlogits, lambda chunk: (softmax.read(chunk) - wanted(chunk)) * factor)


@cute.kernel
def cross_entropy_kernel(
    config: RowConfig,
    logits: cute.Tensor,
    target: cute.Tensor,
    ignored: cute.Int64,
    smoothing: Any,
    loss: cute.Tensor,
) -> None:
    rows = Rows(config, logits)
    targets = _Targets(rows, logits, target, ignored, smoothing)
    chosen = rows.first.for_rows(logits, targets.labels)
    row_max, total = max_and_sum(rows, lambda chunk: exponentials(targets.read(chunk)))
    targets.write_losses(loss, chosen, row_max, total)


@cute.kernel
def cross_entropy_backward_kernel(
    config: RowConfig,
    logits: cute.Tensor,
    target: cute.Tensor,
    ignored: cute.Int64,
    smoothing: Any,
    dloss: cute.Tensor,
    dlogits: cute.Tensor,
) -> None:
    rows = Rows(config, logits)
    targets, factor = _Targets(rows, logits, target, ignored, smoothing), rows.first.for_rows(dloss)
    targets.write_gradients(dlogits, probabilities(rows, targets.read), factor)


@cute.kernel
def cross_entropy_in_place_kernel(
    config: RowConfig,
    logits: cute.Tensor,
    target: cute.Tensor,
    ignored: cute.Int64,
    smoothing: Any,
    dloss: cute.Tensor,
    chosen: cute.Tensor,
    loss: cute.Tensor,
) -> None:
    """`chosen` is a copy of the targets' logits, which another block may overwrite at any time."""
    rows = Rows(config, logits)
    targets = _Targets(rows, logits, target, ignored, smoothing)
    factor, own = rows.first.for_rows(dloss), rows.first.for_rows(chosen)
    softmax = probabilities(rows, targets.read)
    targets.write_losses(loss, own, softmax.row_max, softmax.total)
    targets.write_gradients(logits, softmax, factor)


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


def _results(
    logits: Array, target: Array, ignore_index: int, smoothing: float, reduction: str
) -> list[Result]:
    check_rows("logits", logits)
    check_type("target", target, INTEGERS)
    fix = "give a class number for each row of `logits`, whose last axis has the classes."
    check_shape("target", target, logits.shape[:-1], fix=fix)
    if logits.shape[-1] == 0:
        raise cute.ArgumentError(f"`logits` of the shape {logits.shape} has no classes", fix=fix)
    return [Result(wide_type(logits.dtype), target.shape if reduction == "none" else ())]


def _smoothing_type(logits: Array, smoothing: float) -> type[cute.Numeric] | None:
    return wide_type(logits.dtype) if smoothing else None


def _plan(
    logits: Array, target: Array, ignore_index: int, smoothing: float, reduction: str, result: Array
) -> Launch | None:
    losses, labels = Result(result.dtype, target.shape), spec_of(target, kept=0)
    loss = spec_of(losses.described(logits.device), kept=0)
    specs = spec_of(logits), labels, cute.Int64, _smoothing_type(logits, smoothing), loss
    options: Any = {"keeps": 0, "may_peel": [logits], "may_tighten": not smoothing}
    each = row_launcher(logits, cross_entropy_kernel, *specs, **options)
    if reduction == "none":
        return each and (lambda *given: each(*given[:4], given[-1]))
    parameters = loss, labels, cute.Int64, reduction == "mean", spec_of(result, kept=0)
    machine = machine_of(logits.device)
    add_up = launcher(machine, total_loss_kernel, choose_total_config(machine), *parameters)

    def launch(
        logits: Any, target: Any, ignored: int, smoothing: float, reduction: str, result: Any
    ) -> None:
        loss = losses.scratch(logits)
        if each:
            each(logits, target, ignored, smoothing, loss)
        add_up(loss, target, ignored, reduction, result)

    return launch


def _plan_backward(
    logits: Array, target: Array, ignore_index: int, smoothing: float, dloss: Array, dlogits: Array
) -> Launch | None:
    specs = spec_of(logits), spec_of(target, kept=0), cute.Int64, _smoothing_type(logits, smoothing)
    gradients = spec_of(dloss, kept=0), spec_of(dlogits)
    return row_launcher(
        logits, cross_entropy_backward_kernel, *specs, *gradients, may_peel=(logits, dlogits)
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.ignored, ctx.smoothing, ctx.reduction = inputs[2:]


def _differentiate(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    logits, target = ctx.saved_tensors
    if ctx.reduction == "mean":
        gradient = gradient / (target.long() != ctx.ignored).sum()
    dloss = gradient.expand(target.shape)
    return logits_gradient(logits, target, ctx.ignored, ctx.smoothing, dloss), *[None] * 4


def _plan_in_place(
    logits: Array, target: Array, ignore_index: int, smoothing: float, *per_row: Array
) -> Launch | None:
    _results(logits, target, ignore_index, smoothing, "none")
    specs = spec_of(logits), spec_of(target, kept=0), cute.Int64, _smoothing_type(logits, smoothing)
    others = (spec_of(each, kept=0) for each in per_row)
    limits: Any = {} if smoothing else {"keeps": 0, "registers": _IN_PLACE_REGISTERS}
    kernel = cross_entropy_in_place_kernel
    return row_launcher(logits, kernel, *specs, *others, may_peel=[logits], **limits)


logits_gradient = Operator(
    "cross_entropy_backward",
    "(Tensor logits, Tensor target, SymInt ignore_index, float smoothing, Tensor dloss) -> Tensor",
    lambda logits, *_: [Result(logits.dtype, logits.shape)],
    _plan_backward,
)
cross_entropy_in_place = Operator(
    "cross_entropy_in_place",
    "(Tensor(a!) logits, Tensor target, SymInt ignore_index, float smoothing, Tensor dloss, "
    "Tensor chosen, Tensor(b!) loss) -> ()",
    lambda *_: [],
    _plan_in_place,
)
"""Writes each row's loss, and replaces the logits with their gradient, in one pass."""
_forward = Operator(
    "cross_entropy",
    "(Tensor logits, Tensor target, SymInt ignore_index, float smoothing, str reduction) -> Tensor",
    _results,
    _plan,
    backward=_differentiate,
    setup_context=_save,
)


def checked_options(ignore_index: Any, reduction: Any, smoothing: Any) -> tuple[int, float]:
    if reduction not in _REDUCTIONS:
        raise cute.ArgumentError(
            f"cannot take reduction={reduction!r:.80}", fix=f"pass one of {_REDUCTIONS}."
        )
    return integer("ignore_index", ignore_index), real("label_smoothing", smoothing, 0, 1)


def cross_entropy(
    logits: ArrayT,
    target: ArrayLike,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> ArrayT:
    """Compute the cross-entropy loss: ``-log(softmax(logits))`` at each row's target class.

    Args:
        logits: Floats of (..., classes).
        target: An integer class for each row. One that is neither a class nor `ignore_index` fails
            an assertion in the kernel.
        ignore_index: A row with this target has the loss 0, and does not count towards a mean.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of each target that is spread evenly over all the classes.

    Returns:
        The loss, in float32, or float64 if the logits are. It has no axes, or with "none" the shape
        of `target`.

    Raises:
        ArgumentError: If a shape, a type or an option is not valid.
    """
    options = checked_options(ignore_index, reduction, label_smoothing)
    return _forward(logits, target, *options, reduction)
