"""What `gemm` does for MXFP8, MXFP4 and NVFP4, which have a scale factor for each block along K."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cute
from cute import tile
from cute.isa.target import Feature
from cute.kernels.array_specs import Argument, direct_operand, mainloop_operand
from cute.kernels.arrays import Result, check_rank, check_shape, check_type
from cute.kernels.matmul import activations, checks
from cute.kernels.matmul.config import Config, Tiling
from cute.kernels.matmul.heuristics import GemmKind, Problem
from cute.kernels.matmul.kernel import Epilogue, Mainloop, launch_gemm
from cute.kernels.matmul.launching import Launch, broadcast
from cute.kernels.matmul.scheduler import TileCoord
from cute.kernels.operators import Operator
from cute.kernels.variants import Machine, access_of, machine_of
from cute.runtime.dlpack import Array
from cute.tile import Tile

_BLOCKS: dict[type[cute.Numeric], int] = {cute.Float8E8M0FNU: 32, cute.Float8E4M3FN: 16}
"""How many elements share a scale factor of each type."""
_FP8 = (cute.Float8E4M3FN, cute.Float8E5M2)
_DEPTH, _MOST_STAGES, _RESERVED_BYTES, _WORD = 128, 4, 20 << 10, 4


class Format(NamedTuple):
    """`packing` elements share a byte, and `block` share a scale factor."""

    packing: int
    block: int


@dataclass(frozen=True, kw_only=True)
class ScaledMainloop(Mainloop):
    """Operands of 4 bits are tensors of bytes."""

    scale_a: cute.Tensor
    scale_b: cute.Tensor
    format: Format

    def steps(self, coord: TileCoord) -> Any:
        return cute.ceil_div(self.a.shape[-1], self.config.tile[2] // self.format.packing)

    def accumulate(self, acc: Tile, coord: TileCoord, step: Any) -> Tile:
        m, n, k = self.config.tile

        def pair(a: cute.Tensor, b: cute.Tensor, depth: int) -> tuple[Tile, Tile]:
            left = tile.load(a, coord.at(a, coord.row, step * depth), (m, depth))
            return left, tile.load(b, coord.at(b, step * depth, coord.column), (depth, n))

        left, right = pair(self.a, self.b, k // self.format.packing)
        of_left, of_right = pair(self.scale_a, self.scale_b, k // self.format.block)
        if self.format.packing > 1:
            left, right = left.bitcast(cute.Float4E2M1FN, 1), right.bitcast(cute.Float4E2M1FN, 0)
        return tile.gemm(left, right, acc, scale_a=of_left, scale_b=of_right)


@cute.jit
def microscaled_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    blocks_a: cute.Tensor,
    blocks_b: cute.Tensor,
    bias: cute.Tensor | None,
    scale_a: cute.Tensor | None,
    scale_b: cute.Tensor | None,
    out: cute.Tensor,
    partials: cute.Tensor | None,
    config: cute.Constexpr[Config],
    format: cute.Constexpr[Format],
    accumulates: cute.Constexpr[bool],
    activation: cute.Constexpr[activations.Activation | None],
) -> None:
    mainloop = ScaledMainloop(a, b, config, scale_a=blocks_a, scale_b=blocks_b, format=format)
    addend = out if accumulates else None
    epilogue = Epilogue(out, bias, scale_a, scale_b, activation=activation, addend=addend)
    launch_gemm(mainloop, epilogue, partials)


def _format_of(a: Array, b: Array, blocks_a: Array, blocks_b: Array) -> Format:
    check_type("scale_a", blocks_a, _BLOCKS)
    check_type("scale_b", blocks_b, [blocks_a.dtype])
    check_type("a", a, (cute.Uint8, *_FP8 * (blocks_a.dtype is cute.Float8E8M0FNU)))
    checks.check_operands(a, b, (cute.Uint8, *_FP8))
    return Format(2 if a.dtype is cute.Uint8 else 1, _BLOCKS[blocks_a.dtype])


def _results(
    a: Array,
    b: Array,
    blocks_a: Array,
    blocks_b: Array,
    bias: Array | None,
    scale_a: Array | None,
    scale_b: Array | None,
    activation: str | None,
    out_dtype: str | None,
) -> Sequence[Result]:
    for name, array in {"a": a, "b": b}.items():
        check_rank(name, array, range(2, checks.MAX_RANK + 1), "two to five dimensions")
    packing, block = _format_of(a, b, blocks_a, blocks_b)
    count = (a.shape[-1] * packing + block - 1) // block
    fix = f"give each {block} elements along K one factor, in a plain array that is not swizzled."
    check_shape("scale_a", blocks_a, (*a.shape[:-1], count), fix=fix)
    check_shape("scale_b", blocks_b, (*b.shape[:-2], count, b.shape[-1]), fix=fix)
    shape = checks.result_shape(a, b, bias, scale_a, scale_b)
    return [Result(checks.result_type(a, out_dtype), shape)]


def _no_results(*arguments: Any) -> Sequence[Result]:
    *given, _, out = arguments
    checks.check_out(out, *_results(*given), has_type=given[-1] is not None)
    return []


def _has_scaled_mma(machine: Machine) -> bool:
    return machine.target.has(Feature.TCGEN05) or machine.target.has(Feature.MMA_SYNC_F8F6F4)


def _factors_operand(factors: Array, machine: Machine, along: int) -> Argument:
    """For a block-scaled MMA, the producer warp loads any rows that are whole 32-bit words."""
    if not _has_scaled_mma(machine):
        return direct_operand(factors)
    if (width := access_of(factors, whole_vectors=True).width) >= _WORD:
        return direct_operand(factors, widest=width)
    # NVFP4 has so many factors that threads which loaded them one by one would spill.
    is_nvfp4 = factors.dtype is cute.Float8E4M3FN
    return mainloop_operand(factors, machine, along) if is_nvfp4 else direct_operand(factors)


def _config(machine: Machine, format: Format, rows: int) -> Config:
    """Blackwell's instructions need 128 rows. Elsewhere B is dequantized into shared memory."""
    target, multiprocessors = machine.target, machine.multiprocessors
    is_native = _has_scaled_mma(machine)
    size = 128 if is_native or machine.has_async_mma or machine.runs_loops else 64
    k = _DEPTH * (format.packing if is_native else 1)
    room = target.shared.capacity - _RESERVED_BYTES - (0 if is_native else 2 * size * k)
    stages = min(room // (2 * size * k // format.packing), _MOST_STAGES)
    if target.has(Feature.MFMA):
        return Config((size, size, k), 2, 256, multiprocessors, is_persistent=False)
    if machine.runs_loops:
        return Config((size, size, k), 1, 2 * size, multiprocessors)
    has_pairs = target.has(Feature.TCGEN05) and not (isinstance(rows, int) and rows <= size)
    return Config((size, size, k), stages, 2 * size, multiprocessors, (2 if has_pairs else 1, 1))


def _plan(a: Array, b: Array, blocks_a: Array, blocks_b: Array, *others: Any) -> Any:
    bias, scale_a, scale_b, activation, _, *accumulates, out = others
    checks.check_extents(a=a, b=b)
    if 0 in out.shape:
        return None
    machine, format = machine_of(a.device), _format_of(a, b, blocks_a, blocks_b)
    arguments = [
        *map(mainloop_operand, (a, b), (machine, machine), (-1, -2)),
        *map(_factors_operand, (blocks_a, blocks_b), (machine, machine), (-1, -2)),
        *map(broadcast, (bias, scale_a, scale_b)),
        direct_operand(out),
    ]
    problem = Problem(GemmKind(a.dtype), (a.shape[-2], b.shape[-1], a.shape[-1]))
    constants, tiling = (format, any(accumulates)), Tiling(_config(machine, format, a.shape[-2]))
    plan = partial(Launch, microscaled_gemm, problem, machine, arguments, *constants, tiling=tiling)
    return activations.planned(activation, plan)


_PARAMETERS = (
    "Tensor a, Tensor b, Tensor blocks_a, Tensor blocks_b, Tensor? bias, Tensor? scale_a, "
    "Tensor? scale_b, str? activation, str? out_dtype"
)
_GEMM = Operator("microscaled_gemm", f"({_PARAMETERS}) -> Tensor", _results, _plan)
_GEMM_INTO = Operator(
    "microscaled_gemm_into",
    f"({_PARAMETERS}, bool accumulate, Tensor(a!) out) -> ()",
    _no_results,
    _plan,
)


def is_block_scale(scale: Any) -> bool:
    """Whether an argument of `gemm` has 8-bit factors, alone or in a pair with wider ones."""
    return isinstance(scale, tuple) or getattr(getattr(scale, "dtype", None), "itemsize", 0) == 1


def _levels(name: str, scale: Any) -> tuple[Any, Any]:
    if not is_block_scale(scale) or (isinstance(scale, tuple) and len(scale) != 2):
        raise cute.ArgumentError(
            f"`{name}` has no scale factors for blocks, but this GEMM needs them for both operands",
            fix="pass an array of E8M0 or E4M3, or a pair of that and the whole tensor's factor.",
        )
    return scale if isinstance(scale, tuple) else (scale, None)


def _as_bytes(x: Any) -> Any:
    if str(getattr(x, "dtype", "")) != "torch.float4_e2m1fn_x2":
        return x
    import torch

    return x.view(torch.uint8)


def gemm(
    a: Any, b: Any, out: Any, scales: tuple[Any, Any], bias: Any, *options: Any, accumulate: bool
) -> Any:
    """`options` are the names of the activation and of the result's type."""
    (blocks_a, scale_a), (blocks_b, scale_b) = map(_levels, ("scale_a", "scale_b"), scales)
    arguments = _as_bytes(a), _as_bytes(b), blocks_a, blocks_b, bias, scale_a, scale_b, *options
    if out is None:
        return _GEMM(*arguments)
    _GEMM_INTO(*arguments, bool(accumulate), out)
    return out
