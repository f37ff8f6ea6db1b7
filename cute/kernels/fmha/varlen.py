"""`attention_varlen`, on sequences that are packed end to end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cute
from cute.kernels.arrays import ArrayLike, ArrayT, Result, check_rank, check_shape, check_type
from cute.kernels.fmha import arguments, checks, config
from cute.kernels.fmha.arguments import Given
from cute.kernels.fmha.config import Config
from cute.kernels.fmha.dense import Window
from cute.kernels.fmha.expressions import Index
from cute.kernels.fmha.operators import Operators
from cute.kernels.fmha.rows import MAX_LENGTH
from cute.kernels.fmha.sequences import Packed
from cute.kernels.fmha.variation import Variation
from cute.kernels.variants import Machine
from cute.runtime.dlpack import Array

_OFFSETS = "cu_seqlens_q", "cu_seqlens_k"
_MOST_SEQUENCES = MAX_LENGTH // 256


class Varlen(Variation):
    name, layout, may_split = "attention_varlen", "(tokens, heads, head_dim)", False
    parameters = ", ".join(f"Tensor {name}" for name in _OFFSETS)
    query_axes = key_axes = (None, 1, 0, 2)

    def check(self, given: Given) -> None:
        q, k, v = given.values[:3]
        check_shape("k", k, (*k.shape[:2], q.shape[2]), fix="give it the head dimension of `q`.")
        check_shape("v", v, (*k.shape[:2], v.shape[2]), fix="give it the tokens and heads of `k`.")
        checks.check_heads(q, k, v, 1, f"pass {self.layout}")
        fix = "give both an offset for each sequence, and then the end of the last."
        for name in _OFFSETS:
            check_rank(name, offsets := getattr(given, name), [1], "(sequences + 1,)")
            check_type(name, offsets, checks.INDICES)
            check_shape(name, offsets, (given.cu_seqlens_q.shape[0] or 1,), fix=fix)

    def check_extents(self, given: Given) -> None:
        if given.cu_seqlens_q.shape[0] > _MOST_SEQUENCES:
            raise cute.ArgumentError(
                f"`cu_seqlens_q` has the shape {given.cu_seqlens_q.shape}",
                fix=f"pass at most {_MOST_SEQUENCES:,} sequences at a time.",
            )

    def limits(self, given: Given) -> dict[Index, Any]:
        return {Index.BATCH: given.cu_seqlens_q.shape[0] - 1, Index.HEAD: given.q.shape[1]}

    def sequence_count(self, given: Given) -> int:
        count: int = given.cu_seqlens_q.shape[0]
        return count

    def tile_count(self, given: Given, x: Array, size: int) -> int:
        return x.shape[2] // size + self.sequence_count(given)

    def sequences(self, given: Given, tiles: Config, key_tiles: Config | None) -> tuple[Any, Any]:
        def side(name: str, x: Array, own: Config | None) -> Packed:
            owners: Any = own and Result(cute.Int32, (self.tile_count(given, x, own.rows),))
            return Packed(name, given.passed(name), owners)

        q, k, _ = self.views(given)
        return side(_OFFSETS[0], q, tiles), side(_OFFSETS[1], k, key_tiles)

    def forward_tiles(self, given: Given, machine: Machine, head_dims: tuple[int, int]) -> Config:
        return config.forward(machine, head_dims)


_OPERATORS = Operators(Varlen())


def attention_varlen(
    q: ArrayT,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: Window = None,
    align_ends: bool = True,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    deterministic: bool = True,
    return_lse: bool = False,
    out: ArrayT | None = None,
) -> ArrayT | Any:
    """Compute `attention` within each of several sequences that are packed end to end.

    Only the device reads the offsets, so a CUDA graph can be replayed with new ones. Tokens past
    the last offset are padding: they affect nothing, and their results and gradients are zero.

    Args:
        q: The queries, (tokens, heads, head_dim).
        k: The keys, (tokens, key heads, head_dim), with a number of tokens of their own.
        v: The values, as `k`, but with a head dimension of their own.
        cu_seqlens_q: Integers from 0 on. Sequence s has the queries from ``cu_seqlens_q[s]`` to
            ``cu_seqlens_q[s + 1]``.
        cu_seqlens_k: The same for the keys and values.
        causal: Hide the keys after a query's position.
        scale: It multiplies the scores; by default, ``head_dim ** -0.5``.
        window: As for `attention`.
        align_ends: The position of a sequence's last query is its last key, as in FlashAttention.
            If it is false, the position of its first query is its first key.
        softcap: As for `attention`.
        sinks: As for `attention`.
        score_mod: As for `attention`. It gets a sequence's number, and indices within that
            sequence.
        mask_mod: As for `attention`, with the same indices as `score_mod`.
        dropout: As for `attention`.
        seed: As for `attention`.
        q_scale: As for `attention`.
        k_scale: As for `attention`.
        v_scale: As for `attention`.
        deterministic: As for `attention`.
        return_lse: Also return the log-sum-exp of each query's scores.
        out: An array to write the result to.

    Returns:
        The result, (tokens, heads, head_dim of `v`). With `return_lse`, also a float32 array of
        (heads, tokens). Both can be differentiated.

    Raises:
        ArgumentError: If a type, a shape or an option is wrong.
        RunTimeCheckError: On the CPU, if offsets do not start at 0, decrease, or pass the end of
            their array. A GPU traps.
    """
    shared = arguments.shared(
        *(q, causal, scale, align_ends, window, softcap, sinks, score_mod, mask_mod),
        dropout=dropout,
        seed=seed,
        fp8_scales=(q_scale, k_scale, v_scale),
        deterministic=deterministic,
    )
    return _OPERATORS((q, k, v, cu_seqlens_q, cu_seqlens_k, *shared), return_lse, out)
