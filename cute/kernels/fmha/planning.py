"""The results and the plans of a variation's operators: from described arrays to a `Call`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import cute
from cute.kernels.array_specs import Argument, ArraySpec, direct_operand, mainloop_operand
from cute.kernels.arrays import Result, check_rank, check_shape, check_type, order_of
from cute.kernels.call_cache import Growth
from cute.kernels.fmha import checks, config, decoding, expressions
from cute.kernels.fmha.arguments import CAPTURED, Given
from cute.kernels.fmha.backward import COLUMNS, Gradients, launch_backward
from cute.kernels.fmha.config import Config
from cute.kernels.fmha.expressions import Expression, Index
from cute.kernels.fmha.forward import PLANES, STATISTICS_COLUMNS, Outputs, Splits, launch_forward
from cute.kernels.fmha.launching import Call
from cute.kernels.fmha.masks import MaskOptions
from cute.kernels.fmha.online_softmax import Scale
from cute.kernels.fmha.operands import Operands
from cute.kernels.fmha.rows import MAX_LENGTH
from cute.kernels.fmha.scoring import Dropout, Scoring
from cute.kernels.fmha.variation import Variation
from cute.kernels.realignment import Realignment
from cute.kernels.variants import Machine, access_of, machine_of

_MOST_PARTIALS = 64 << 20
"""The most elements of the partial results of split-KV, unless they are batch-invariant."""


def forward_results(variation: Variation, given: Given) -> list[Result]:
    """Check the arguments, and list the result and the softmax's statistics."""
    axes = variation.query_axes, variation.key_axes, variation.key_axes
    for name, each in zip(variation.arrays, axes, strict=True):
        check_rank(name, getattr(given, name), [4 - each.count(None)], variation.layout)
    q, k, v = variation.views(given)
    dtype = checks.result_type(dict(zip(variation.arrays, (q, k, v), strict=True)))
    variation.check(given)
    checks.check_scoring(given, variation.limits(given))
    out = Result(dtype, (*given.q.shape[:-1], v.shape[3]), order_of(given.q))
    return [out, Result(cute.Float32, (len(PLANES), *q.shape[:3]))]


def check_out(variation: Variation, given: Given) -> list[Result]:
    wanted = forward_results(variation, given)[0]
    check_type("out", given.out, [wanted.dtype])
    check_shape("out", given.out, wanted.shape, fix="give it the shape of the result.")
    return []


def backward_results(variation: Variation, given: Given) -> list[Result]:
    """The fields of `Gradients`. Those that are not needed are empty."""
    q, k, _ = variation.views(given)
    if k.dtype.width == 8:
        raise cute.ArgumentError(
            f"{variation.name} has no backward pass for {k.dtype}", fix="use bfloat16 or float16."
        )
    results = [Result(x.dtype, x.shape, order_of(x)) for x in given.values[:3]]
    bias = Result(cute.Float32, (*q.shape[:3], k.shape[2] if given.needs_bias else 0))
    sinks = Result(cute.Float32, (1 if given.sinks else 0, *q.shape[:3]))
    return [*results, bias, sinks]


def _scoring(given: Given) -> Any:
    names = [name for name in (*CAPTURED, "bias", "mask") if getattr(given, name)]

    def lookup(name: str) -> Expression | None:
        if not (array := getattr(given, name)):
            return None
        modes = zip(Index, array.shape, array.strides, strict=True)
        indices = [
            index if extent != 1 and stride != 0 else None for index, extent, stride in modes
        ]
        return expressions.lookup(names.index(name), indices)

    def number(x: float | None) -> Any:
        return None if x is None else cute.Float32(x)

    scale = checks.scale_for(given.q, given.scale)
    return Scoring(
        Scale(number(scale), checks.is_positive(scale)),
        number(given.softcap),
        expressions.parsed(given.score_mod),
        lookup("bias"),
        expressions.conjunction(lookup("mask"), expressions.parsed(given.mask_mod)),
        tuple(given.passed(name, direct_operand) for name in names),
        given.passed("sinks"),
        Dropout(given.passed("seed"), number(given.dropout)) if given.dropout else None,
        number(given.v_scale),
    )


def _converted(given: Given, passed: Any, machine: Machine, dtype: type[cute.Numeric]) -> Any:
    """If the array has another type, a copy with this one is passed in its place."""
    if (array := given.values[passed.position]).dtype is dtype:
        return passed
    copy = Realignment(machine.arch, array, len(array.shape) - 1, dtype)
    return replace(passed, argument=Argument(ArraySpec.of(copy.described, copy.access), copy))


def _operands(
    variation: Variation,
    given: Given,
    machine: Machine,
    scoring: Scoring,
    sequences: tuple[Any, Any],
    tiles: Config,
    *,
    has_lists: bool,
) -> Operands:
    of_queries, of_keys = (
        partial(mainloop_operand, machine=machine, along=-1, is_gathered=is_gathered)
        for is_gathered in (bool(tiles.grouping), sequences[1].is_gathered)
    )
    q = given.passed("q", of_queries, variation.query_axes)
    k, v = (given.passed(name, of_keys, variation.key_axes) for name in variation.arrays[1:])
    if variation.converts_fp8 and variation.views(given)[0].shape[2] > decoding.FEW_QUERIES:
        # Many blocks would convert each tile, and could not overlap that with their MMAs.
        half = given.q.dtype if given.q.dtype.width == 16 else cute.BFloat16
        k, v = (_converted(given, x, machine, to) for x, to in ((k, given.q.dtype), (v, half)))
    masking = MaskOptions(*map(cute.Int32, (given.before, given.after, int(given.aligns_ends))))
    counts_back = all(x.may_count_back for x in sequences) and not (has_lists or scoring.arrays)
    values = None if variation.values_are_keys else v
    return Operands(q, k, values, *sequences, masking, scoring, counts_back)


def _prepared(variation: Variation, given: Given) -> tuple[Machine, tuple[int, int], Scoring]:
    q, _, v = variation.views(given)
    checks.check_extents(**{name: getattr(given, name) for name in variation.arrays[:2]})
    variation.check_extents(given)
    return machine_of(q.device), config.padded(q.shape[3], v.shape[3]), _scoring(given)


def _splits(
    variation: Variation, given: Given, machine: Machine, tiles: Config, *, is_gathered: bool
) -> Splits | None:
    q, k, _ = variation.views(given)
    (batch, heads, queries, _), ragged = q.shape, variation.ragged_capacity(given)
    capacity = k.shape[2] if ragged is None else ragged
    if given.batch_invariant:
        most, least = decoding.invariant_splits(queries)
    elif machine.runs_loops or not all(isinstance(x, int) for x in (batch, capacity)):
        return None
    else:
        group = tiles.grouping.heads if tiles.grouping else 1
        blocks = batch * heads // group * cute.ceil_div(queries * group, tiles.rows)
        options = {"is_ragged": ragged is not None, "is_gathered": is_gathered}
        most, least = decoding.splits_for(machine, tiles, blocks, queries, capacity, **options)
        most = min(most, _MOST_PARTIALS // (batch * heads * queries * tiles.head_dims[1]))
    steps = max(least // tiles.width, 1)
    count = most if ragged is None else min(most, cute.ceil_div(ragged, steps * tiles.width))
    if most <= 1 or (count <= 1 and not given.batch_invariant):
        return None
    columns = tiles.head_dims[1] + STATISTICS_COLUMNS
    partials: Any = Result(cute.Float32, (max(count, 1), batch, heads, queries, columns))
    return Splits(partials, cute.Int32(most), cute.Int32(steps))


def _can_stage_bias(given: Given, machine: Machine, tiles: Config) -> bool:
    """Whether TMA can load tiles of the bias, and shared memory has room for them."""
    if not given.bias or given.score_mod or given.key_starts or given.query_starts:
        return False
    has_room = config.has_wgmma(machine) and max(tiles.head_dims) <= 128 and not tiles.grouping
    return (
        has_room
        and given.bias.dtype.width == 16
        and access_of(given.bias, whole_vectors=True) == (3, 8)
    )


def plan_forward(variation: Variation, given: Given) -> Call | None:
    q, k, _ = variation.views(given)
    if 0 in q.shape[:3]:
        return None
    machine, head_dims, scoring = _prepared(variation, given)
    tiles = variation.forward_tiles(given, machine, head_dims)
    lists = variation.lists(given, tiles, scoring.mask_mod, of_keys=False)
    if (
        scoring.is_plain
        and not (lists or tiles.grouping)
        and variation.has_backward
        and k.dtype.width == 16
    ):
        sees_all = min(given.before, given.after) >= MAX_LENGTH and variation.may_split
        is_known = (
            sees_all and all(isinstance(x, int) for x in q.shape) and not given.batch_invariant
        )
        sizes = (q.shape[0] * q.shape[1], q.shape[2]) if is_known else (0, 0)
        tiles = config.for_short_heads(machine, tiles, *sizes)
    tiles = tiles._replace(has_bias_stages=_can_stage_bias(given, machine, tiles))
    sequences = variation.sequences(given, tiles, None)
    operands = _operands(
        variation, given, machine, scoring, sequences, tiles, has_lists=bool(lists)
    )
    splits = None
    if variation.may_split and not lists:
        splits = _splits(variation, given, machine, tiles, is_gathered=sequences[1].is_gathered)
    if variation.may_split and not (lists or splits):
        tiles = config.persistent(machine, tiles)
    outputs = Outputs(
        given.passed("out", direct_operand, variation.query_axes), given.passed("saved")
    )
    call = Call(launch_forward, machine, tiles, operands, outputs, lists, splits)
    is_tied_to_length = scoring.arrays or call.copies_operands or q.shape[2] > decoding.FEW_QUERIES
    if variation.may_grow and not is_tied_to_length:
        call.growth = Growth((1, 2), 2, MAX_LENGTH)
    return call


def plan_backward(variation: Variation, given: Given) -> Call | None:
    q, k, _ = variation.views(given)
    if 0 in k.shape[:2]:
        return None
    machine, head_dims, scoring = _prepared(variation, given)
    dq_tiles, dkv_tiles = variation.backward_tiles(given, machine, head_dims)
    adds_dq = not (given.deterministic or given.key_starts or given.bias or given.dropout)
    if adds_dq := adds_dq and config.can_add_dq(machine, head_dims):
        dq_tiles, dkv_tiles = config.with_atomics(dkv_tiles)
    elif not (given.bias or given.dropout or scoring.has_gather):  # Those need more room.
        is_known = scoring.is_plain and variation.may_split and isinstance(q.shape[2], int)
        dq_tiles, dkv_tiles = config.for_head_dim_128(
            machine,
            (dq_tiles, dkv_tiles),
            has_score_mod=bool(scoring.score_mod),
            queries=q.shape[2] if is_known and given.before >= MAX_LENGTH else 0,
        )
    # With larger head dimensions a persistent launch gains nothing, as no next tile fits.
    if variation.may_split and not scoring.mask_mod and max(head_dims) <= 64:
        dq_tiles = dq_tiles if adds_dq else config.persistent(machine, dq_tiles)
        dkv_tiles = config.persistent(machine, dkv_tiles)
    tiles = dq_tiles._replace(sorts_tail=not adds_dq), dkv_tiles._replace(sorts_tail=True)
    lists = tuple(
        variation.lists(given, each, scoring.mask_mod, of_keys=of_keys) if each.width else None
        for each, of_keys in ((dq_tiles, False), (dkv_tiles, True))
    )
    sequences = variation.sequences(given, dq_tiles, dkv_tiles)
    operands = _operands(
        variation, given, machine, scoring, sequences, dkv_tiles, has_lists=any(lists)
    )
    like_q, like_k = (
        partial(given.passed, describe=direct_operand, axes=axes)
        for axes in (variation.query_axes, variation.key_axes)
    )
    streamed = partial(mainloop_operand, machine=machine, is_gathered=bool(dkv_tiles.grouping))
    dout = like_q("dout", describe=partial(streamed, along=-1))
    if adds_dq and (direct := like_q("dout")).argument.spec.access == dout.argument.spec.access:
        dout = dout if dout.argument.realign else direct  # Threads load it too, in whole vectors.
    length = (variation.tile_count(given, q, dkv_tiles.width) + 1) * dkv_tiles.width
    scratch = (
        Result(cute.Float32, (len(COLUMNS), *q.shape[:2], length)),
        Result(cute.Int32, (variation.sequence_count(given), q.shape[1])),
        Result(cute.Float32, (*q.shape[:2], length, head_dims[0])) if adds_dq else None,
    )
    gradients = Gradients(
        like_q("dq"),
        like_k("dk"),
        like_k("dv"),
        given.passed("dbias", direct_operand) if given.needs_bias else None,
        given.sinks and given.passed("dsinks"),
    )
    outputs = Outputs(like_q("out"), given.passed("saved"))
    upstream = Outputs(dout, given.passed("dlse"))
    return Call(
        launch_backward,
        machine,
        tiles,
        operands,
        outputs,
        upstream,
        scratch,
        gradients,
        lists,
    )
