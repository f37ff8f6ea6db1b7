"""`rope`: the rotary position embedding."""

from __future__ import annotations

from typing import Any

import cute
from cute import tile
from cute.kernels.arrays import ArrayLike, ArrayT, Result, check_rank, check_shape, check_type
from cute.kernels.layers.tiling import FLOATS, Tiling, heads_spec, heads_tiling
from cute.kernels.matmul.checks import check_broadcasts
from cute.kernels.operators import Launch, Operator
from cute.kernels.rows.blocks import widened
from cute.kernels.rows.launching import launcher
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array


@cute.kernel
def rope_kernel(
    tiling: Tiling,
    x: cute.Tensor,
    cos: cute.Tensor,
    sin: cute.Tensor,
    is_interleaved: bool,
    is_inverse: bool,
    y: cute.Tensor,
    pairs: cute.Constexpr[int],
    head_dim: cute.Constexpr[int],
) -> None:
    at, rows, extents = tiling.head_coordinates(x), tiling.rows, cos.shape[1:-1]
    aligned = zip(at[len(at) - len(extents) :], extents, strict=True)
    in_table = [tile.minimum(index, extent - 1) for index, extent in aligned]
    c, s = [widened(tile.load(each, (0, *in_table, 0), (rows, pairs))) for each in (cos, sin)]
    s = -s if is_inverse else s

    def load(column: int, width: int) -> Any:
        return widened(tile.load(x, (0, *at, column), (rows, width)))

    def store(column: int, values: Any) -> None:
        tile.store(y, values.to(y.element_type), (0, *at, column))

    if is_interleaved:
        both = load(0, 2 * pairs).reshape(rows, pairs, 2)
        a, b = both[..., 0], both[..., 1]
        store(0, tile.stack([a * c - b * s, b * c + a * s], -1).reshape(rows, 2 * pairs))
    else:
        a, b = load(0, pairs), load(pairs, pairs)
        store(0, a * c - b * s)
        store(pairs, b * c + a * s)
    if head_dim > 2 * pairs:
        store(2 * pairs, load(2 * pairs, head_dim - 2 * pairs))


def _results(x: Array, cos: Array, sin: Array, *_: bool) -> list[Result]:
    check_type("x", x, FLOATS)
    check_rank("x", x, range(2, 7), "two to six dimensions, the last of which is a head")
    check_rank("cos", cos, range(2, 7), "(..., length, head_dim / 2)")
    if not 0 < 2 * cos.shape[-1] <= x.shape[-1]:
        raise cute.ArgumentError(
            f"`cos` of {cos.shape} does not fit the heads of `x`, of {x.shape}",
            fix="give one angle for each pair of elements. If the table repeats its angles, as in "
            "transformers, pass `cos[..., : head_dim // 2]`.",
        )
    check_broadcasts("cos", cos, (*x.shape[:-1], cos.shape[-1]))
    check_type("sin", sin, FLOATS)
    check_shape("sin", sin, cos.shape, fix="give it the shape of `cos`.")
    return [Result(x.dtype, x.shape)]


def _plan(
    x: Array, cos: Array, sin: Array, is_interleaved: bool, is_inverse: bool, y: Array
) -> Launch | None:
    if 0 in x.shape:
        return None
    specs = *map(heads_spec, (x, cos, sin)), is_interleaved, is_inverse, heads_spec(y)
    machine, tiling = machine_of(x.device), heads_tiling("x", x)
    return launcher(machine, rope_kernel, tiling, *specs, cos.shape[-1], x.shape[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, cos, sin, ctx.is_interleaved, ctx.is_inverse = inputs
    if cos.requires_grad or sin.requires_grad:
        raise cute.ArgumentError(
            "`cos` or `sin` requires a gradient, but rope has one only for `x`",
            fix="pass `.detach()`.",
        )
    ctx.save_for_backward(cos, sin)


def _differentiate(ctx: Any, dy: Any) -> tuple[Any, ...]:
    return rotate(dy, *ctx.saved_tensors, ctx.is_interleaved, not ctx.is_inverse), *[None] * 4


rotate: Operator = Operator(
    "rope",
    "(Tensor x, Tensor cos, Tensor sin, bool is_interleaved, bool is_inverse) -> Tensor",
    _results,
    _plan,
    backward=_differentiate,
    setup_context=_save,
)


def rope(x: ArrayT, cos: ArrayLike, sin: ArrayLike, *, interleaved: bool = False) -> ArrayT:
    """Rotate pairs of elements of each head: the rotary position embedding.

    Args:
        x: Queries or keys of (..., head_dim), with any strides and a head dimension up to 1,024.
        cos: The cosines, of (..., pairs). Its other axes broadcast against those of `x`: pass
            (length, pairs) for (batch, heads, length, head_dim), and (length, 1, pairs) if the
            length comes before the heads. Elements of `x` after the first ``2 * pairs`` are copied.
        sin: The sines, of the same shape.
        interleaved: Pair each even element with the next, as GPT-J does. By default element i is
            paired with element ``i + pairs``, as in Llama.

    Returns:
        A new array with the shape and type of `x`.

    Raises:
        ArgumentError: The tables do not fit `x`, or require a gradient.
    """
    return rotate(x, cos, sin, bool(interleaved), False)
