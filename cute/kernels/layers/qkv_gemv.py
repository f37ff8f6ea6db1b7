"""`qkv_gemv`: everything that comes before the attention of a decode step, in one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

import cute
from cute import arch, tile
from cute.kernels.arrays import ArrayLike, Result, check_rank, check_shape, check_type
from cute.kernels.layers.gemv import GemvConfig, check_tokens, part_of, products, start_early
from cute.kernels.layers.tiling import FLOATS, INDICES
from cute.kernels.matmul.checks import check_broadcasts
from cute.kernels.matmul.linear import projected
from cute.kernels.operators import Launch, Operator
from cute.kernels.options import real
from cute.kernels.rows.launching import launcher, spec_of
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array
from cute.testing import assert_

Tensor = cute.Tensor


class Projection(NamedTuple):
    """`out` is (1, batch, heads, length, head_dim). It is written at `lengths`, or else at 0."""

    weight: Tensor
    bias: Tensor | None
    tables: Sequence[Any]
    out: Tensor
    lengths: Tensor | None


def _for_token(array: Tensor, token: int) -> Any:
    """The row of an array that has one for each token, or one for all."""
    return tile.minimum(token, array.shape[0] - 1)


def _project(
    config: GemvConfig, inputs: tuple[Any, ...], projection: Projection, head: Any, first: Any
) -> None:
    """A block takes the same features of both halves of a head, which RoPE mixes."""
    head_dim, (weight, bias, tables, out, lengths) = inputs[-1], projection
    columns, tokens = (first, first + head_dim // 2), range(config.tokens)
    parts = [(weight, head * head_dim + column) for column in columns]
    start_early(config, *parts)
    offsets = [part_of(config, bias, 0, row) for _, row in parts]
    angles = [[part_of(config, x, _for_token(x, at), first) for x in tables] for at in tokens]
    slots = [0 if lengths is None else lengths[_for_token(lengths, at), 0] for at in tokens]
    for token, sums in enumerate(products(config, *inputs[:-1], *parts)):
        a, b = (each + offset for each, offset in zip(sums, offsets, strict=True))
        if tables:
            cos, sin = angles[token]
            a, b = a * cos - b * sin, b * cos + a * sin
        slot = slots[token]
        if lengths is not None:
            assert_((slot >= 0) & (slot < out.shape[3]), "a new token lies outside the cache")
        for values, column in zip((a, b), columns, strict=True):
            tile.store(out, values.to(out.element_type), (0, token, head, cute.Int32(slot), column))


@cute.kernel
def qkv_gemv_kernel(
    config: GemvConfig,
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    q_bias: Tensor | None,
    k_bias: Tensor | None,
    v_bias: Tensor | None,
    gain: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    lengths: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eps: cute.Float32,
    head_dim: cute.Constexpr[int],
) -> None:
    head, first = divmod(arch.block_idx()[0] * config.rows, head_dim // 2)
    inputs, tables = (x, gain, eps, head_dim), () if cos is None else (cos, sin)
    q_heads, k_heads = cute.Int32(q.shape[2]), cute.Int32(k.shape[2])
    if head < q_heads:
        _project(config, inputs, Projection(q_weight, q_bias, tables, q, None), head, first)
    elif head < q_heads + k_heads:
        keys = Projection(k_weight, k_bias, tables, k, lengths)
        _project(config, inputs, keys, head - q_heads, first)
    else:
        values = Projection(v_weight, v_bias, (), v, lengths)
        _project(config, inputs, values, head - q_heads - k_heads, first)


def _no_results(x: Array, *given: Any) -> list[Result]:
    weights, biases, (norm_weight, cos, sin, lengths, *outs, _) = given[:3], given[3:6], given[6:]
    check_rank("x", x, [2], "(batch, features)")
    check_tokens(x, norm_weight)
    for name, weight, bias, out in zip("qkv", weights, biases, outs, strict=True):
        batch, features = projected(x, weight, bias, None)[0].shape
        check_type(name, out, FLOATS)
        check_rank(name, out, [4], "(batch, heads, length, head_dim)")
        (_, heads, length, _), head_dim = out.shape, outs[0].shape[3]
        fits = heads * head_dim == features and head_dim % 2 == 0 and length > 0
        if not fits or out.shape[::3] != (batch, head_dim):
            raise cute.ArgumentError(
                f"`{name}` of {out.shape} does not fit {batch} tokens and a weight {weight.shape}",
                fix="pass (batch, heads, length, head_dim), with one even head_dim for all three.",
            )
    if cos is not None or sin is not None:
        if cos is None or sin is None or len(cos.shape) != 2 or 2 * cos.shape[1] != head_dim:
            raise cute.ArgumentError(
                f"`cos` and `sin` do not fit heads of {head_dim} elements",
                fix="pass both, of (batch, head_dim / 2) or (1, head_dim / 2).",
            )
        check_broadcasts("cos", cos, (batch, head_dim // 2))
        check_type("sin", sin, FLOATS)
        check_shape("sin", sin, cos.shape, fix="give it the shape of `cos`.")
    if lengths is not None:
        check_type("lengths", lengths, INDICES)
        shape = (batch,) if lengths.shape else ()
        check_shape("lengths", lengths, shape, fix="give one for each sequence, or a scalar.")
    return []


def _plan(*given: Any) -> Launch | None:
    (x, *weights), (lengths, *outs, _) = given[:4], given[10:]
    pairs, head_dim = sum(each.shape[0] for each in weights) // 2, outs[0].shape[3]
    if not (pairs and x.shape[0]):
        return None
    config = GemvConfig.of(x, weights, pairs, at_once=2)
    rows = gcd(config.rows, head_dim // 2)
    config = config._replace(rows=rows, blocks=pairs // rows)
    specs = *map(spec_of, given[:10]), spec_of(lengths, 0), *(spec_of(each, 4) for each in outs)
    return launcher(machine_of(x.device), qkv_gemv_kernel, config, *specs, cute.Float32, head_dim)


_qkv_gemv = Operator(
    "qkv_gemv",
    "(Tensor x, Tensor q_weight, Tensor k_weight, Tensor v_weight, Tensor? q_bias, Tensor? k_bias, "
    "Tensor? v_bias, Tensor? norm_weight, Tensor? cos, Tensor? sin, Tensor? lengths, "
    "Tensor(a!) q, Tensor(b!) k, Tensor(c!) v, float eps) -> ()",
    _no_results,
    _plan,
)


def qkv_gemv(
    x: ArrayLike,
    weights: Sequence[Any],
    out: Sequence[Any],
    *,
    biases: Sequence[Any] = (None, None, None),
    norm_weight: ArrayLike | None = None,
    eps: float = 1e-6,
    cos: ArrayLike | None = None,
    sin: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
) -> None:
    """Normalize one token of each sequence, project it, apply RoPE, and append it to a cache.

    It is one kernel, which works as `gemv` does. A step whose argument is None is left out. A token
    that lies outside the cache fails an assertion in the kernel.

    Args:
        x: An array of (batch, features), with a batch of at most 4.
        weights: The weights of the queries, keys and values, each (heads * head_dim, features).
        out: The three arrays to write, each (batch, heads, length, head_dim). The query is written
            at position 0, and the key and the value at `lengths`.
        biases: A bias for each weight.
        norm_weight: The weight of an `rmsnorm` of `x`.
        eps: It is added to the norm's mean square.
        cos: The cosines for the query and the key, of (batch, head_dim / 2) or (1, head_dim / 2).
            Element i of a head is paired with element ``i + head_dim / 2``.
        sin: The sines, of the same shape.
        lengths: How many tokens the cache has, as for `append_kv`. By default it has none.

    Raises:
        ArgumentError: The shapes or types do not fit, or an array of `out` overlaps another.
    """
    for name, three in {"weights": weights, "out": out, "biases": biases}.items():
        if not isinstance(three, tuple | list) or len(three) != 3:
            raise cute.ArgumentError(
                f"`{name}` is not a tuple of three", fix="give the query's, key's and value's."
            )
    _qkv_gemv(x, *weights, *biases, norm_weight, cos, sin, lengths, *out, real("eps", eps, 0))
