"""`gemv`: a linear layer for the few tokens of a decode step, with its neighbours folded in.

So few tokens need no tensor cores. A block holds whole rows of the weight in registers, and each
block normalizes the tokens for itself. It is launched while the previous kernel still runs, and
fetches its rows into L2 before it waits for that, so that DRAM stays busy between the two.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import arch, tile
from cute.kernels.arrays import VECTOR_BYTES, ArrayLike, ArrayT, Result, check_shape, check_type
from cute.kernels.layers.gated_linear import checked_activation
from cute.kernels.layers.tiling import FLOATS
from cute.kernels.matmul.activations import WITH_DERIVATIVES
from cute.kernels.matmul.linear import as_rows, check_weight, like_rows_of, projected
from cute.kernels.operators import Launch, Operator
from cute.kernels.options import real
from cute.kernels.pdl import has_pdl, launch_dependents, wait_for_previous_kernel
from cute.kernels.rows.blocks import widened
from cute.kernels.rows.launching import launcher, spec_of
from cute.kernels.variants import access_of, machine_of
from cute.runtime.dlpack import Array
from cute.tile import Tile

MAX_TOKENS, MAX_FEATURES = 4, 32768
_ELEMENTS_PER_THREAD, _THREADS, _MAX_ROWS = 64, 256, 16


class GemvConfig(NamedTuple):
    """A block multiplies all the `tokens` by `rows` rows of each weight, of `depth` elements."""

    tokens: int
    depth: int
    rows: int
    threads: int
    blocks: int
    prefetches: bool

    @classmethod
    def of(cls, x: Array, weights: list[Array], features: int, *, at_once: int) -> GemvConfig:
        """For `features` rows in all, of each of the weights that a block reads `at_once`."""
        tokens, depth = x.shape
        threads = _THREADS * (1 + (at_once * depth > _THREADS * _ELEMENTS_PER_THREAD))
        fitting = max(threads * _ELEMENTS_PER_THREAD // (at_once * depth), 1)
        rows = min(1 << fitting.bit_length() - 1, _MAX_ROWS)
        accesses = {access_of(each, whole_vectors=True) for each in weights}
        is_aligned = accesses == {(1, 8 * VECTOR_BYTES // x.dtype.width)}
        prefetches = is_aligned and not machine_of(x.device).runs_loops
        return cls(tokens, depth, rows, threads, -(-features // rows), prefetches)

    def launch(self, kernel: Any, *arguments: Any) -> None:
        kernel(self, *arguments).launch(grid=self.blocks, block=self.threads, use_pdl=has_pdl())


@cute.jit
def start_early(config: GemvConfig, *parts: tuple[cute.Tensor, Any]) -> None:
    """Prefetch the block's rows of each weight, and wait for the previous kernel.

    L2 is coherent, so this is right even if that kernel writes the weights.
    """
    launch_dependents()
    for weight, first in parts if config.prefetches and has_pdl() else ():
        row, size = first + arch.thread_idx()[0], config.depth * weight.element_type.width // 8
        if row < min(first + config.rows, weight.shape[0]):
            instruction = f"cp.async.bulk.prefetch.L2.global [{{$r0}}], {size};"
            arch.inline_ptx(instruction, read_only_args=[weight[row, None].iterator])
    wait_for_previous_kernel()


def products(
    config: GemvConfig, x: cute.Tensor, gain: cute.Tensor | None, eps: Any, *parts: Any
) -> list[list[Tile]]:
    """For each token, its products with the block's rows of each (weight, first row)."""
    rows = [tile.load(weight, (first, 0), (config.rows, config.depth)) for weight, first in parts]
    gains = None if gain is None else widened(tile.load(gain, (0, 0), (1, config.depth)))
    found = []
    for token in range(config.tokens):
        values, scale = widened(tile.load(x, (token, 0), (1, config.depth))), 1.0
        if gains is not None:
            scale = cute.rsqrt((values * values).sum() * (1 / config.depth) + eps)
            values *= gains
        found.append([(widened(each) * values).sum(1) * scale for each in rows])
    return found


def part_of(config: GemvConfig, array: cute.Tensor | None, row: Any, first: Any) -> Any:
    """The block's elements of a row of a bias, a residual or a table. An absent one has zeros."""
    return 0.0 if array is None else widened(tile.load(array, (row, first), config.rows))


@cute.kernel
def gemv_kernel(
    config: GemvConfig,
    x: cute.Tensor,
    weight: cute.Tensor,
    bias: cute.Tensor | None,
    residual: cute.Tensor | None,
    up_weight: cute.Tensor | None,
    gain: cute.Tensor | None,
    eps: cute.Float32,
    activation: str | None,
    y: cute.Tensor,
) -> None:
    first = arch.block_idx()[0] * config.rows
    parts = [(each, first) for each in (weight, up_weight) if each is not None]
    start_early(config, *parts)
    offset = part_of(config, bias, 0, first)
    addends = [part_of(config, residual, token, first) for token in range(config.tokens)]
    for token, sums in enumerate(products(config, x, gain, eps, *parts)):
        values = sums[0] + offset
        values = values if activation is None else WITH_DERIVATIVES[activation][0](values)
        values = values if up_weight is None else values * sums[1]
        tile.store(y, (values + addends[token]).to(y.element_type), (token, first))


def check_tokens(x: Array, norm_weight: Array | None) -> None:
    if x.shape[0] > MAX_TOKENS or not 0 < x.shape[1] <= MAX_FEATURES:
        raise cute.ArgumentError(
            f"`x` has {x.shape[0]} tokens of {x.shape[1]} features",
            fix=f"pass at most {MAX_TOKENS} tokens of 1 to {MAX_FEATURES:,}, or call `linear`.",
        )
    if norm_weight is not None:
        check_type("norm_weight", norm_weight, FLOATS)
        check_shape("norm_weight", norm_weight, x.shape[1:], fix="give one for each feature.")


def _results(
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    up_weight: Array | None,
    norm_weight: Array | None,
    *_: Any,
) -> list[Result]:
    check_tokens(x, norm_weight)
    if up_weight is not None:
        check_type("up_weight", up_weight, [x.dtype])
        check_shape("up_weight", up_weight, weight.shape, fix="give both weights one shape.")
    return projected(x, weight, bias, residual)


def _plan(*given: Any) -> Launch | None:
    *arrays, _, activation, y = given
    if 0 in y.shape:
        return None
    x, weights = arrays[0], [each for each in (arrays[1], arrays[4]) if each]
    config = GemvConfig.of(x, weights, y.shape[1], at_once=len(weights))
    specs = *map(spec_of, arrays), cute.Float32, activation, spec_of(y)
    return launcher(machine_of(x.device), gemv_kernel, config, *specs)


_gemv = Operator(
    "gemv",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, Tensor? up_weight, "
    "Tensor? norm_weight, float eps, str? activation) -> Tensor",
    _results,
    _plan,
)


def gemv(
    x: ArrayT,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    norm_weight: ArrayLike | None = None,
    eps: float = 1e-6,
    activation: str | None = None,
    up_weight: ArrayLike | None = None,
    residual: ArrayLike | None = None,
) -> ArrayT:
    """Apply a linear layer to at most four tokens, with the steps before and after it.

    With ``h = rmsnorm(x, norm_weight)``, it computes
    ``activation(h @ weight.T + bias) * (h @ up_weight.T) + residual`` in float32, in one kernel.
    A step whose argument is None is left out. There is no backward pass.

    Args:
        x: An array of (..., in_features), with at most 32,768 features.
        weight: An array of (out_features, in_features), with the type of `x`.
        bias: An array of (out_features,).
        norm_weight: The norm's factor for each input feature.
        eps: It is added to the norm's mean square.
        activation: One of `gemm`'s names, such as "silu".
        up_weight: A gated MLP's second weight, with the shape of the first.
        residual: An array of the result's shape.

    Returns:
        A new array of (..., out_features), with the type of `residual`, or else of `x`.

    Raises:
        ArgumentError: There are too many tokens or features, or the shapes or types do not fit.
    """
    check_weight("weight", weight, x)
    options = real("eps", eps, 0), None if activation is None else checked_activation(activation)
    rows, addend = as_rows("x", x, x), as_rows("residual", residual, x)
    return like_rows_of(x, _gemv(rows, weight, bias, addend, up_weight, norm_weight, *options))
