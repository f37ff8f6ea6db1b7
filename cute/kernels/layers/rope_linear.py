"""A projection of queries or keys, with RoPE as the GEMM's epilogue."""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import tile
from cute.kernels.array_specs import direct_operand
from cute.kernels.arrays import Result
from cute.kernels.matmul.config import Config
from cute.kernels.matmul.heuristics import GemmKind
from cute.kernels.matmul.kernel import Epilogue, Mainloop, launch_gemm
from cute.kernels.matmul.launching import Launch, broadcast
from cute.kernels.matmul.linear import described, projected, transposed
from cute.kernels.matmul.scheduler import TileCoord
from cute.kernels.operators import Operator
from cute.kernels.rows.blocks import widened
from cute.runtime.dlpack import Array
from cute.tile import Tile

HEAD_DIMS = (16, 32, 64, 128)
"""Every target has a tile that holds whole heads of these sizes."""
_FEW_TOKENS = 256
"""The short list's tiles for so few are too narrow for a head, or leave most of the GPU idle."""


class Rotation(NamedTuple):
    """A tile has whole heads. A thread of an MMA holds both elements of each of its pairs."""

    cos: cute.Tensor
    sin: cute.Tensor
    pairs: int

    def apply(self, x: Tile, coord: TileCoord) -> Any:
        rows = (coord.row + tile.iota(x.shape[0])) % cute.Int32(self.cos.shape[0])
        shape = x.shape[0], self.pairs
        cos, sin = (widened(tile.load(each, (rows, 0), shape))[:, None] for each in self[:2])
        heads = x.reshape(x.shape[0], -1, 2, self.pairs)
        a, b = heads[:, :, 0], heads[:, :, 1]
        return tile.stack([a * cos - b * sin, b * cos + a * sin], 2).reshape(x.shape)


@cute.jit
def rope_gemm(
    x: cute.Tensor,
    weight: cute.Tensor,
    bias: cute.Tensor | None,
    cos: cute.Tensor,
    sin: cute.Tensor,
    out: cute.Tensor,
    partials: cute.Tensor | None,
    config: cute.Constexpr[Config],
    pairs: cute.Constexpr[int],
    rows: cute.Int32 | None = None,
) -> None:
    epilogue = Epilogue(out, bias, transform=Rotation(cos, sin, pairs))
    launch_gemm(Mainloop(x, transposed(weight), config, rows=rows), epilogue, partials)


def _results(x: Array, weight: Array, bias: Array | None, *_: Array) -> list[Result]:
    return projected(x, weight, bias, None)


def _plan(x: Array, weight: Array, bias: Array | None, *others: Array) -> Launch | None:
    if 0 in others[-1].shape:
        return None
    pairs = others[0].shape[1]
    problem, machine, arguments = described(GemmKind(x.dtype), x, weight)
    arguments += [broadcast(bias), *map(direct_operand, others)]
    problem = problem._replace(has_few_binaries=x.shape[0] > _FEW_TOKENS, column_unit=2 * pairs)
    return Launch(rope_gemm, problem, machine, arguments, pairs)


rope_linear = Operator(
    "rope_linear",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor cos, Tensor sin) -> Tensor",
    _results,
    _plan,
)
"""`linear` of a matrix, and then `rope`. The tables' rows repeat down it, as a batch's do."""
