"""`attention`, and its backward pass."""

from __future__ import annotations

import sys
from typing import Any

import cute
from cute.kernels.array_specs import Argument, direct_operand, mainloop_operand
from cute.kernels.arrays import Result
from cute.kernels.fmha import checks, config
from cute.kernels.fmha.backward import COLUMNS, launch_backward
from cute.kernels.fmha.config import Config
from cute.kernels.fmha.forward import LSE, PLANES, Operands, launch_forward
from cute.kernels.fmha.launching import Call, elementwise_operand
from cute.kernels.fmha.masks import MAX_LENGTH, MaskOptions
from cute.kernels.fmha.online_softmax import Scale
from cute.kernels.operators import Operator
from cute.kernels.variants import Machine, machine_of
from cute.runtime.dlpack import Array

Tensor = cute.Tensor
_FEW_QUERIES = 64


@cute.jit
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    out: Tensor,
    saved: Tensor | None,
    before: cute.Int32,
    after: cute.Int32,
    aligns_ends: cute.Int32,
    scale: cute.Float32,
    is_positive: cute.Constexpr[bool],
    tiles: cute.Constexpr[Config],
) -> None:
    masking = MaskOptions(before, after, aligns_ends, query_lengths, key_lengths)
    launch_forward(tiles, Operands(q, k, v, Scale(scale, is_positive), masking), out, saved)


@cute.jit
def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    out: Tensor,
    saved: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    table: Tensor,
    has_large_peaks: Tensor,
    before: cute.Int32,
    after: cute.Int32,
    aligns_ends: cute.Int32,
    scale: cute.Float32,
    is_positive: cute.Constexpr[bool],
    tiles: cute.Constexpr[tuple[Config, Config]],
) -> None:
    masking = MaskOptions(before, after, aligns_ends, query_lengths, key_lengths)
    given = Operands(q, k, v, Scale(scale, is_positive), masking)
    launch_backward(
        tiles, given, (out, saved), (dout, dlse), (table, has_large_peaks), (dq, dk, dv)
    )


def _results(q: Array, k: Array, v: Array, *rest: Any) -> list[Result]:
    out = checks.result_of(q, k, v)
    for name, lengths in zip(("query_lengths", "key_lengths"), rest, strict=False):
        checks.check_lengths(name, lengths, q.shape[0])
    return [out, Result(cute.Float32, (len(PLANES), *q.shape[:3]))]


def _inputs(given: tuple[Any, ...]) -> tuple[Machine, dict[int, Argument | None], list[float]]:
    """Describe the leading arguments, which the forward and backward passes share."""
    q, k, v, query_lengths, key_lengths, before, after, aligns_ends, scale = given[:9]
    checks.check_extents(q=q, k=k)
    machine = machine_of(q.device)
    arrays = [mainloop_operand(each, machine, along=-1) for each in (q, k, v)]
    arguments = dict(
        enumerate([*arrays, elementwise_operand(query_lengths), elementwise_operand(key_lengths)])
    )
    return machine, arguments, [before, after, int(aligns_ends), checks.scale_for(q, scale)]


def _plan(*given: Any) -> Call | None:
    (q, _, v), (out, saved) = given[:3], given[9:]
    if 0 in saved.shape:
        return None
    machine, arguments, numbers = _inputs(given)
    rows = _FEW_QUERIES * (1 if q.shape[2] <= _FEW_QUERIES else 2)
    tiles = config.forward(machine, config.padded(q.shape[3], v.shape[3]), rows)
    if config.has_wgmma(machine) and not machine.runs_loops and tiles.rows > _FEW_QUERIES:
        tiles = tiles._replace(multiprocessors=machine.multiprocessors)
    arguments |= {9: direct_operand(out), 10: elementwise_operand(saved)}
    constants = checks.is_positive(numbers[-1]), tiles
    return Call(forward, machine, arguments, numbers=numbers, constants=constants)


def _plan_backward(*given: Any) -> Call | None:
    (q, k, v), (out, saved, dout, dlse, *targets) = given[:3], given[9:]
    if 0 in k.shape[:2]:
        return None
    machine, arguments, numbers = _inputs(given)
    head_dims = config.padded(q.shape[3], v.shape[3])
    tiles = config.backward_dq(machine, head_dims), config.backward_dkv(machine, head_dims)
    rest = (
        direct_operand(out),
        elementwise_operand(saved),
        mainloop_operand(dout, machine, along=-1),
        elementwise_operand(dlse),
    )
    arguments |= dict(enumerate([*rest, *map(direct_operand, targets)], start=9))
    length = cute.round_up(q.shape[2], tiles[1].width)
    table = Result(cute.Float32, (*q.shape[:2], len(COLUMNS), length))
    scratch = [table, Result(cute.Int32, q.shape[:2])]
    constants = checks.is_positive(numbers[-1]), tiles
    return Call(backward, machine, arguments, scratch=scratch, numbers=numbers, constants=constants)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.options = inputs[5:]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dout: Any, dlse: Any) -> tuple[Any, ...]:
    *inputs, out, saved = ctx.saved_tensors
    dout = sys.modules["torch"].zeros_like(out) if dout is None else dout
    return *_BACKWARD(*inputs, *ctx.options, out, saved, dout, dlse), *[None] * 6


_PARAMETERS = (
    "Tensor q, Tensor k, Tensor v, Tensor? query_lengths, Tensor? key_lengths, "
    "SymInt before, SymInt after, bool aligns_ends, float? scale"
)
_BACKWARD = Operator(
    "attention_backward",
    f"({_PARAMETERS}, Tensor out, Tensor saved, Tensor dout, Tensor? dlse) "
    "-> (Tensor, Tensor, Tensor)",
    lambda *given: [Result(each.dtype, each.shape) for each in given[:3]],
    _plan_backward,
)
_FORWARD = Operator(
    "attention",
    f"({_PARAMETERS}) -> (Tensor, Tensor)",
    _results,
    _plan,
    backward=_gradients,
    setup_context=_save,
)


def _window_bounds(window: Any) -> tuple[int, int]:
    """How many keys before and after its own position a query sees."""
    if window is None:
        return MAX_LENGTH, MAX_LENGTH
    if isinstance(window, tuple | list) and len(window) == 2:
        before, after = (
            MAX_LENGTH
            if x is None
            else checks.integer("window", x, 0, ", or None for all that side")
            for x in window
        )
        return before, after
    radius = checks.integer("window", window, 1, ", None, or a pair (before, after)") - 1
    return radius, radius


def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: int | tuple[int | None, int | None] | None = None,
    query_lengths: Any = None,
    key_lengths: Any = None,
    align_ends: bool = False,
    return_lse: bool = False,
) -> Any:
    """``softmax(scale * q @ k.mT) @ v``, as PyTorch's `scaled_dot_product_attention`.

    All are (batch, heads, length, head_dim), of bfloat16 or float16, with head dimensions up to
    256. `k` and `v` may have fewer heads, each shared by a group of consecutive heads of `q`
    (grouped-query attention). `scale` is by default ``head_dim ** -0.5``.

    Query i is aligned with key i; with `align_ends`, the last query is aligned with the last key.
    With `causal` it sees no key after that. An int `window` lets it see keys fewer than `window`
    positions away. A pair gives how many it sees before and after, with None for no limit. A query
    that sees no key gives zeros.

    `query_lengths` and `key_lengths` are arrays of one integer for each sequence in the batch.
    Padding past those lengths affects no result, and results there are zero.

    With `return_lse` it also returns the float32 log-sum-exp of each query's scaled scores, of
    (batch, heads, length). Both results can be differentiated.
    """
    before, after = _window_bounds(window)
    after = 0 if checks.flag("causal", causal) else after
    options = before, after, checks.flag("align_ends", align_ends), checks.number("scale", scale)
    out, saved = _FORWARD(q, k, v, query_lengths, key_lengths, *options)
    return (out, saved[LSE]) if checks.flag("return_lse", return_lse) else out
