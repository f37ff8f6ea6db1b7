"""`attention`, on a batch of sequences that are padded to one length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cute.kernels.arrays import ArrayLike, ArrayT
from cute.kernels.fmha import arguments, checks
from cute.kernels.fmha.arguments import Given
from cute.kernels.fmha.config import Config
from cute.kernels.fmha.operators import Operators
from cute.kernels.fmha.sequences import Padded
from cute.kernels.fmha.variation import Variation

Window = int | tuple[int | None, int | None] | None
_PADDING = "query_starts", "query_lengths", "key_starts", "key_lengths"


class Dense(Variation):
    name, may_grow = "attention", True
    parameters = ", ".join(f"Tensor? {name}" for name in _PADDING)

    def check(self, given: Given) -> None:
        checks.check_batch(*given.values[:3])
        for name in _PADDING:
            checks.check_lengths(name, getattr(given, name), given.q.shape[0])

    def sequences(self, given: Given, tiles: Config, key_tiles: Config | None) -> tuple[Any, Any]:
        arrays = list(map(given.passed, _PADDING))
        return Padded("query", *arrays[:2]), Padded("key", *arrays[2:])


_OPERATORS = Operators(Dense())


def attention(
    q: ArrayT,
    k: ArrayLike,
    v: ArrayLike,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: Window = None,
    align_ends: bool = False,
    query_starts: ArrayLike | None = None,
    query_lengths: ArrayLike | None = None,
    key_starts: ArrayLike | None = None,
    key_lengths: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    batch_invariant: bool = False,
    deterministic: bool = True,
    return_lse: bool = False,
    out: ArrayT | None = None,
) -> ArrayT | Any:
    """Compute ``softmax(scale * q @ k.mT) @ v``, as PyTorch's `scaled_dot_product_attention`.

    Scores are scaled, capped, passed to `score_mod`, biased and masked, in that order. A query that
    sees no key gives zeros.

    Args:
        q: The queries, (batch, heads, length, head_dim), of bfloat16, float16 or fp8. The head
            dimension is at most 512.
        k: The keys, likewise. They may have fewer heads, each shared by a group of consecutive
            heads of `q` (grouped-query attention). They have the type of `q`, or are fp8.
        v: The values, as `k`, but with a head dimension of their own.
        causal: Hide the keys after a query's position. Query i's position is key i.
        scale: It multiplies the scores; by default, ``head_dim ** -0.5``.
        window: With an int, a query sees the keys fewer than that many positions away. A pair gives
            how many it sees before and after its position, with None for no limit.
        align_ends: Make the position of each sequence's last query its last key.
        query_starts: For each sequence, the index of its first query (left padding).
        query_lengths: For each sequence, how many queries it has from there on; by default, all.
        key_starts: As `query_starts`, for the keys and values.
        key_lengths: As `query_lengths`, for the keys and values. Padding affects no result, and
            results and gradients there are zero.
        softcap: Replace each score x by ``softcap * tanh(x / softcap)``.
        sinks: For each head, the score of one more key, whose value is zero.
        mask: Booleans that broadcast to (batch, heads, queries, keys). False hides a key.
        bias: Floats that broadcast likewise, and are added to the scores.
        score_mod: A function ``(score, b, h, q_idx, kv_idx)`` that returns the new score, as for
            FlexAttention.
        mask_mod: A function ``(b, h, q_idx, kv_idx)`` that returns whether the key is visible.
        dropout: The probability of dropping each weight.
        seed: For dropout, an int or an array of one integer. By default it is drawn from PyTorch's
            generator for the device, or else from NumPy's.
        q_scale: The factor that turns fp8 queries into their true values.
        k_scale: The same for the keys.
        v_scale: The same for the values.
        batch_invariant: Make each sequence's result independent of the rest of the batch, bit for
            bit.
        deterministic: With False, the backward pass may sum the gradient of `q` with atomics. That
            is faster for long sequences on Hopper, but the last bits can differ from run to run.
        return_lse: Also return the log-sum-exp of each query's scores.
        out: An array to write the result to. Such a call has no gradient.

    Returns:
        The result, whose axes are in the same order in memory as those of `q`. It has the type of
        `q`, or bfloat16 if that is fp8. With `return_lse`, also a float32 array of (batch, heads,
        length). Both can be differentiated by `q`, `k`, `v`, `bias` and `sinks`.

    Raises:
        ArgumentError: If a type, a shape or an option is not one of those above.
        TraceError: If `score_mod` or `mask_mod` does something that cannot be traced.
        RunTimeCheckError: On the CPU, if a start or a length is outside its array. A GPU traps.

    Example:
        >>> q = torch.randn(1, 4, 32, 64).half()  # Four query heads share two key heads.
        >>> k, v = torch.randn(2, 1, 2, 32, 64).half()
        >>> out = cute.kernels.attention(q, k, v, causal=True)
        >>> torch.equal(out[:, ::2, 0], v[:, :, 0])  # The first query sees only the first key.
        True
    """
    shared = arguments.shared(
        *(q, causal, scale, align_ends, window, softcap, sinks, score_mod, mask_mod),
        bias=bias,
        mask=mask,
        dropout=dropout,
        seed=seed,
        fp8_scales=(q_scale, k_scale, v_scale),
        batch_invariant=batch_invariant,
        deterministic=deterministic,
    )
    padding = query_starts, query_lengths, key_starts, key_lengths
    return _OPERATORS((q, k, v, *padding, *shared), return_lse, out)
