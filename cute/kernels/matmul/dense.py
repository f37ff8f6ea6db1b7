"""`gemm`, with its checks and its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import cute
from cute.isa.target import Feature
from cute.kernels.array_specs import direct_operand, mainloop_operand
from cute.kernels.arrays import HALF_TYPES, ArrayLike, ArrayT, Result, check_rank
from cute.kernels.matmul import activations, checks, microscaling
from cute.kernels.matmul.checks import FLOATS, FP8
from cute.kernels.matmul.config import Config
from cute.kernels.matmul.heuristics import GemmKind, Problem, unaligned
from cute.kernels.matmul.kernel import Epilogue, Mainloop, launch_gemm
from cute.kernels.matmul.launching import Launch, broadcast, is_column_major
from cute.kernels.operators import Operator
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array
from cute.tile import Tile


@cute.jit
def dense_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    bias: cute.Tensor | None,
    scale_a: cute.Tensor | None,
    scale_b: cute.Tensor | None,
    factor: cute.Tensor | None,
    out: cute.Tensor,
    partials: cute.Tensor | None,
    config: cute.Constexpr[Config],
    kind: cute.Constexpr[GemmKind],
    activation: cute.Constexpr[activations.Activation | None],
) -> None:
    if kind.dtype is cute.TFloat32:
        a, b = (cute.recast_tensor(each, cute.TFloat32) for each in (a, b))
    addend = out if kind.accumulates else None
    epilogue = Epilogue(out, bias, scale_a, scale_b, factor, activation, addend)
    launch_gemm(Mainloop(a, b, config, kind.promotes), epilogue, partials)


def _results(
    a: Array,
    b: Array,
    bias: Array | None,
    scale_a: Array | None,
    scale_b: Array | None,
    factor: Array | None,
    activation: str | None,
    is_fast: bool,
    out_dtype: str | None,
) -> Sequence[Result]:
    for name, array in {"a": a, "b": b}.items():
        check_rank(name, array, range(2, checks.MAX_RANK + 1), "two to five dimensions")
    is_quantized = b.dtype is cute.Int8 and a.dtype in HALF_TYPES
    checks.check_operands(a, b._replace(dtype=a.dtype) if is_quantized else b, (*FLOATS, *FP8))
    shape = checks.result_shape(a, b, bias, scale_a, scale_b)
    checks.check_broadcasts("factor", factor, shape)
    return [Result(checks.result_type(a, out_dtype), shape)]


def _no_results(*arguments: Any) -> Sequence[Result]:
    *given, out = arguments
    checks.check_out(out, *_results(*given), has_type=given[-1] is not None)
    return []


def _plan(
    a: Array,
    b: Array,
    bias: Array | None,
    scale_a: Array | None,
    scale_b: Array | None,
    factor: Array | None,
    activation: str | None,
    is_fast: bool,
    out_dtype: str | None,
    out: Array,
    *,
    accumulates: bool = False,
) -> Any:
    checks.check_extents(a=a, b=b)
    if 0 in out.shape:
        return None
    machine, is_fp8 = machine_of(a.device), a.dtype in FP8
    if is_fp8:
        machine.target.check("a GEMM of fp8", FP8[a.dtype])
    dtype = cute.TFloat32 if is_fast and a.dtype is cute.Float32 else a.dtype
    # An MFMA sums in float32, and CUTLASS does not promote tcgen05's sums either.
    promotes = FP8.get(a.dtype) is Feature.FP8 and not (
        is_fast or machine.target.has(Feature.TCGEN05)
    )
    loads_a_tile = any(x and len(x.shape) > 1 and 1 not in x.shape[-2:] for x in (bias, factor))
    needs_registers = promotes or loads_a_tile
    kind = GemmKind(dtype, promotes, needs_registers, accumulates=accumulates)
    if b.dtype is cute.Int8:
        kind = kind._replace(is_packed=True, packed_bits=8, group_arrays=0)
    # The tensor cores can transpose only 16-bit operands.
    along_k = (-1, -2) if is_fp8 or dtype is cute.TFloat32 else (None, None)
    arguments = [
        *map(mainloop_operand, (a, b), (machine, machine), along_k),
        *map(broadcast, (bias, scale_a, scale_b, factor)),
        target := direct_operand(out),
    ]
    *batch, m, n = out.shape
    modes = zip("ab", arguments, (len(a.shape) - 1, len(b.shape) - 2), strict=False)
    problem = Problem(
        kind,
        (m, n, a.shape[-1]),
        prod(batch),
        is_column_major(target),
        unaligned=unaligned(a=a, b=b),
        along_k="".join(name for name, x, mode in modes if x and x.spec.access.leading == mode),
    )
    plan = partial(Launch, dense_gemm, problem, machine, arguments, kind)
    return activations.planned(activation, plan)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    a, b, bias, scale_a, scale_b, factor, ctx.activation, ctx.is_fast, _ = inputs
    is_plain = b.element_size() > 1 and scale_a is scale_b is factor is None
    if not is_plain or (ctx.activation and not activations.derivative_of(ctx.activation)):
        raise cute.ArgumentError(
            "an operand requires a gradient, but gemm has no backward pass for 8 bits, for scales, "
            "for a function as its activation, or for an activation's own gradient",
            fix="call it under torch.no_grad(), or apply those after it.",
        )
    ctx.save_for_backward(a, b, bias)


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """The activation's input is computed again, so no array of the result's size is kept."""
    (a, b, bias), (for_a, for_b, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    if ctx.activation:
        derivative = activations.derivative_of(ctx.activation)
        gradient = _GEMM(a, b, bias, None, None, gradient, derivative, ctx.is_fast, None)
    narrow = gradient.to(a.dtype)
    return (
        operand_gradient(narrow, b.mT, a, ctx.is_fast) if for_a else None,
        operand_gradient(a.mT, narrow, b, ctx.is_fast) if for_b else None,
        bias_gradient(gradient, bias) if for_bias else None,
        *[None] * 6,
    )


def operand_gradient(left: Any, right: Any, operand: Any, is_fast: bool) -> Any:
    """``left @ right`` in the operand's layout, so that autograd need not copy it to `.grad`."""
    if operand.stride(-2) == 1 and operand.stride(-1) != 1:
        return _summed_gemm(right.mT, left.mT, operand.mT.shape, is_fast).mT
    return _summed_gemm(left, right, operand.shape, is_fast)


def _broadcast_modes(shape: Sequence[Any], whole: Sequence[Any]) -> tuple[list[int], list[int]]:
    """The modes of `whole` along which `shape` is repeated, and the others."""
    padded = (*[1] * (len(whole) - len(shape)), *shape)
    repeated = [mode for mode, extent in enumerate(padded) if extent != whole[mode]]
    return repeated, [mode for mode in range(len(whole)) if mode not in repeated]


def _summed_gemm(left: Any, right: Any, shape: Sequence[Any], is_fast: bool) -> Any:
    """``left @ right`` summed to `shape`. What is summed becomes part of K, and so stays in f32."""
    batch = checks.batch_of(left, right)
    summed, kept = _broadcast_modes(shape[:-2], batch)
    if summed:
        depth = prod(batch[mode] for mode in summed) * left.shape[-1]
        left, right = (
            x.expand(*batch, -1, -1)
            .permute(*kept, *summed, -2, -1)
            .reshape(*(batch[mode] for mode in kept), depth, x.shape[-1])
            for x in (left.mT, right)
        )
        left = left.mT
    return gemm(left, right, tf32=is_fast).reshape(shape)


def bias_gradient(gradient: Any, bias: Any) -> Any:
    summed, kept = _broadcast_modes(bias.shape, gradient.shape)
    if not summed:
        return gradient.to(bias.dtype).reshape(bias.shape)
    count = prod(gradient.shape[mode] for mode in summed)
    rows = gradient.permute(*summed, *kept).reshape(count, bias.numel())
    return gemm(rows.new_ones(1, count), rows, out_dtype=bias.dtype).reshape(bias.shape)


_PARAMETERS = (
    "Tensor a, Tensor b, Tensor? bias, Tensor? scale_a, Tensor? scale_b, Tensor? factor, "
    "str? activation, bool is_fast, str? out_dtype"
)
_GEMM = Operator(
    "gemm", f"({_PARAMETERS}) -> Tensor", _results, _plan, backward=_backward, setup_context=_save
)
_GEMM_INTO = Operator("gemm_into", f"({_PARAMETERS}, Tensor(a!) out) -> ()", _no_results, _plan)
_GEMM_ACCUMULATE = Operator(
    "gemm_accumulate",
    f"({_PARAMETERS}, Tensor(a!) out) -> ()",
    _no_results,
    partial(_plan, accumulates=True),
)


def name_of_type(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    return name.lower().removeprefix("torch.")


def _is_contiguous(x: Any) -> bool:
    if hasattr(x, "is_contiguous"):
        return bool(x.is_contiguous())
    return bool(getattr(getattr(x, "flags", None), "c_contiguous", False))


def _is_same_for_every_row(x: Any, columns: Any) -> bool:
    rank = getattr(x, "ndim", None)
    return x is None or rank == 0 or (rank == 1 and (x.shape[0] == 1 or x.shape[0] == columns))


def _is_one_matrix(a: Any, b: Any, out: Any, bias: Any, scale_a: Any, scale_b: Any) -> bool:
    """Whether the rows of a batch can as well be taken together, which fills the tiles.

    Shapes that do not fit are left as they are, for the error to name.
    """
    return (
        getattr(b, "ndim", 0) == 2
        and _is_contiguous(a)
        and not hasattr(a, "placements")  # A DTensor cannot merge every sharded axis.
        and _is_same_for_every_row(bias, b.shape[1])
        and _is_same_for_every_row(scale_a, 1)
        and _is_same_for_every_row(scale_b, b.shape[1])
        and a.shape[-1] == b.shape[0]
        and (out is None or (_is_contiguous(out) and out.shape == (*a.shape[:-1], b.shape[1])))
    )


def gemm(
    a: ArrayT,
    b: ArrayLike,
    out: ArrayT | None = None,
    *,
    bias: ArrayLike | None = None,
    activation: str | Callable[[Tile], Tile] | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    out_dtype: Any = None,
    tf32: bool = False,
    fast_accumulation: bool = False,
    accumulate: bool = False,
) -> ArrayT:
    """Compute ``activation(scale_a * scale_b * (a @ b) + bias)`` in float32, and round it once.

    Scales of 8 bits belong to blocks along K: `scale_a` is (..., M, K / 32) of E8M0 for MXFP8 and
    MXFP4, or (..., M, K / 16) of E4M3 for NVFP4, and `scale_b` has the axes of `b`. Operands of 4
    bits are uint8 or ``torch.float4_e2m1fn_x2``, with two neighbours along K in each byte. A pair
    gives both these scales and wider ones, such as NVFP4's for the whole tensor.

    Args:
        a: (..., M, K), of bfloat16, float16, float32 or fp8, with any strides.
        b: (..., K, N), of the same type, though E4M3 and E5M2 can be mixed. The batch axes
            broadcast as in NumPy. With an `a` of 16 bits it may also be int8: quantized weights,
            whose scales are `scale_b`.
        out: An array of (..., M, N) to write the result to.
        bias: Floats that broadcast to the result.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh"; or a function that
            maps each element of a `cute.tile.Tile`, and is traced into the kernel. See also
            `register_activation`.
        scale_a: Floats with one column, which broadcast to the result; or block scales.
        scale_b: Floats with one row, which broadcast to the result; or block scales.
        out_dtype: The result's type. By default it is the operands' type, or bfloat16 for fp8.
        tf32: Multiply float32 on the tensor cores, which read 10 bits of the mantissa.
        fast_accumulation: Keep a sum of fp8 products in the tensor cores' accumulator, which has
            about 14 bits.
        accumulate: Add the result to what `out` holds.

    Returns:
        `out`, or a new row-major array of (..., M, N).

    Raises:
        ArgumentError: If a shape or a type does not fit, or there is no `out` to accumulate into.

    Example:
        >>> a, b = torch.ones(2, 8).bfloat16(), torch.ones(8, 2).bfloat16()
        >>> cute.kernels.gemm(a, b, bias=torch.tensor([1.0, -9.0]), activation="relu").tolist()
        [[9.0, 0.0], [9.0, 0.0]]
    """
    if accumulate and out is None:
        raise cute.ArgumentError("there is no `out` to accumulate into", fix="pass one.")
    is_fast, into = False, _GEMM_ACCUMULATE if accumulate else _GEMM_INTO
    if tf32 or fast_accumulation:
        is_fast = bool(
            tf32 if getattr(getattr(a, "dtype", None), "itemsize", 4) == 4 else fast_accumulation
        )
    options = (
        bias,
        scale_a,
        scale_b,
        None,
        activation if activation is None else activations.name_of(activation),
        is_fast,
        name_of_type(out_dtype),
    )
    if not (scale_a is scale_b is None) and any(map(microscaling.is_block_scale, options[1:3])):
        scales, names = (scale_a, scale_b), (options[4], options[6])
        return microscaling.gemm(a, b, out, scales, bias, *names, accumulate=accumulate)
    if getattr(a, "ndim", 0) > 2 and _is_one_matrix(a, b, out, bias, scale_a, scale_b):
        rows, (depth, columns) = prod(a.shape[:-1]), b.shape
        if out is None:
            return _GEMM(a.reshape(rows, depth), b, *options).reshape(*a.shape[:-1], columns)
        into(a.reshape(rows, depth), b, *options, out.reshape(rows, columns))
    elif out is None:
        return _GEMM(a, b, *options)
    else:
        into(a, b, *options, out)
    return out
