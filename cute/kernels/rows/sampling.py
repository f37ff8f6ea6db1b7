"""`sample`: drawing a token from each row of logits, with top-k and top-p.

Nothing is sorted. Each cutoff is found by bisection on the logits' bits, so any `top_k` costs the
same. The token is the one whose probability is greatest relative to an exponential random number.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable
from typing import Any

import cute
from cute import tile
from cute.kernels.arrays import HALF_TYPES, ArrayT, Result, check_shape, check_type
from cute.kernels.operators import Launch, Operator
from cute.kernels.options import integer, real
from cute.kernels.rows.argmax import NO_COLUMN, argmax, first_max
from cute.kernels.rows.blocks import Chunk, Rows, widened
from cute.kernels.rows.config import RowConfig
from cute.kernels.rows.launching import check_rows, row_launcher, spec_of
from cute.runtime.dlpack import Array
from cute.runtime.optional_torch import torch
from cute.testing import assert_
from cute.tile import Tile

_SIGNIFICANT_BITS: dict[Any, int] = {cute.BFloat16: 16, cute.Float16: 19, cute.Float32: 32}
"""How many leading bits of its float32 value tell two numbers of a type apart."""
_SIGN = 1 << 31


def _keys(logits: Tile) -> Any:
    """Unsigned integers in the order of the logits."""
    bits = tile.where(logits == 0, 0, widened(logits)).bitcast(cute.Int32)
    return (bits ^ (bits >> 31 | -_SIGN)).bitcast(cute.Uint32)


@cute.jit
def _cutoff(
    rows: Rows,
    keys: Callable[[Chunk], Tile],
    amounts: Callable[[Chunk], Any],
    wanted: Any,
    bits: cute.Constexpr[int],
) -> Tile:
    """The greatest key such that the `amounts` of the keys from it upwards add up to `wanted`."""
    found = tile.zeros((rows.first.shape[0], 1), cute.Uint32)
    for bit in cute.range(bits, unroll=1):
        trial = found | cute.Uint32(_SIGN) >> cute.Uint32(bit)
        found = tile.where(_sum_from(rows, keys, amounts, trial) >= wanted, trial, found)
    return found


def _sum_from(
    rows: Rows, keys: Callable[[Chunk], Tile], amounts: Callable[[Chunk], Any], least: Tile
) -> Tile:
    return rows.sums(lambda chunk: [tile.where(keys(chunk) >= least, amounts(chunk), 0)])[0]


def _exponential(seed: Any, offsets: Tile) -> Any:
    """Small values decide the draw, so they get all 32 random bits and a series for the log."""
    uniform = (tile.randint(seed, offsets).to(cute.Float32) + 0.5) * 2.0**-32
    return tile.where(uniform < 2.0**-10, uniform + 0.5 * uniform * uniform, -cute.log(1 - uniform))


def _row_max(x: Tile) -> tuple[Tile]:
    return (widened(x.max(1, keepdims=True)),)


@cute.kernel
def sample_kernel(
    config: RowConfig,
    logits: cute.Tensor,
    seeds: cute.Tensor | None,
    seed: cute.Int64,
    temperature: cute.Float32,
    top_k: cute.Int32 | None,
    top_p: cute.Float32 | None,
    tokens: cute.Tensor,
) -> None:
    rows, bits = Rows(config, logits), _SIGNIFICANT_BITS[logits.element_type]
    read = rows.reader(logits, fill=-math.inf)
    (peak,) = rows.reduce(lambda chunk: _row_max(read(chunk)), _row_max, [cute.Float32(-math.inf)])
    keys = rows.cached(lambda chunk: _keys(read(chunk)))
    weights = rows.cached(
        lambda chunk: cute.exp((widened(read(chunk)) - peak) * (1 / temperature), fastmath=True)
    )
    least = tile.zeros(peak.shape, cute.Uint32)
    if top_k is not None:
        least = _cutoff(rows, keys, lambda _: cute.Int32(1), top_k, bits)
    if top_p is not None:
        # The likeliest token has the weight 1, and is always kept.
        wanted = tile.maximum(top_p * _sum_from(rows, keys, weights, least), 0.5)
        least = tile.maximum(least, _cutoff(rows, keys, weights, wanted, bits))
    key = seed if seeds is None else tile.load(seeds, (0, 0), ())
    numbers = rows.first.row + tile.iota(config.rows)[:, None]
    is_valid = (abs(peak) < math.inf) | (numbers >= cute.size(logits.shape[:-1]))
    assert_(is_valid.to(cute.Int32).min() == 1, "a row of `logits` has NaN or +inf, or only -inf")
    starts = numbers * rows.length

    def best(chunk: Chunk) -> Any:
        scores = weights(chunk) / _exponential(key, starts + chunk.columns)
        is_kept = (keys(chunk) >= least) & (chunk.columns < rows.length)
        return first_max(tile.where(is_kept, scores, -1), chunk.columns)

    _, column = rows.reduce(best, first_max, (cute.Float32(-math.inf), cute.Int32(NO_COLUMN)))
    rows.write_per_row(tokens, column)


def _results(logits: Array, seeds: Array | None, *_: Any) -> list[Result]:
    check_rows("logits", logits, (*HALF_TYPES, cute.Float32))
    if logits.shape[-1] == 0:
        raise cute.ArgumentError(
            f"`logits` of the shape {logits.shape} has no tokens", fix="pass at least one column."
        )
    if seeds is not None:
        check_type("seed", seeds, [cute.Int64])
        check_shape("seed", seeds, (), fix="pass an int, or an array with no dimensions.")
    return [Result(cute.Int64, logits.shape[:-1])]


def _plan(
    logits: Array, seeds: Array | None, _: int, __: float, top_k: int, top_p: float, tokens: Array
) -> Launch | None:
    cutoffs = (
        cute.Int32 if top_k < logits.shape[-1] else None,
        cute.Float32 if top_p < 1 else None,
    )
    inputs = spec_of(logits), spec_of(seeds, kept=0), cute.Int64, cute.Float32, *cutoffs
    return row_launcher(logits, sample_kernel, *inputs, spec_of(tokens, kept=0), keeps=2)


_sample = Operator(
    "sample",
    "(Tensor logits, Tensor? seeds, SymInt seed, float temperature, SymInt top_k, float top_p)"
    " -> Tensor",
    _results,
    _plan,
)


def sample(
    logits: ArrayT,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: Any = None,
) -> ArrayT:
    """Draw a token from ``softmax(logits / temperature)`` for each row, in one launch.

    Top-k is applied first, and top-p to what remains, as in transformers. Tokens that tie with the
    last one kept are kept too.

    Args:
        logits: An array of (..., vocabulary), in bfloat16, float16 or float32. A row with a NaN or
            ``+inf``, or with nothing but ``-inf``, fails an assertion in the kernel.
        temperature: It divides the logits. With 0 the result is `argmax`.
        top_k: Keep only this many of the likeliest tokens.
        top_p: Keep only the fewest likeliest tokens whose probabilities add up to this.
        seed: An int, or an int64 array with no dimensions. The same seed gives the same tokens. For
            a torch tensor the default is drawn from PyTorch's generator, so `torch.manual_seed`
            applies, and each replay of a CUDA graph draws anew.

    Returns:
        The tokens, as int64, with the shape of `logits` less its last axis.

    Raises:
        ArgumentError: An option is out of range, or there are no columns.
    """
    top_k = 2**31 - 1 if top_k is None else integer("top_k", top_k, 1)
    temperature, top_p = real("temperature", temperature, 0, 1e30), real("top_p", top_p, 0, 1)
    if temperature < 1e-30:
        return argmax(logits)
    if hasattr(logits, "requires_grad"):
        logits = logits.detach()
        seed = torch.randint(2**63 - 1, (), device=logits.device) if seed is None else seed
    if hasattr(seed, "__dlpack__"):
        return _sample(logits, seed, 0, temperature, top_k, top_p)
    seed = secrets.randbits(63) if seed is None else integer("seed", seed)
    return _sample(logits, None, seed, temperature, top_k, top_p)
