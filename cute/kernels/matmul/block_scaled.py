"""`block_scaled_gemm`: fp8 with a scale for each 1 x 128 block of A and 128 x 128 block of B."""

from __future__ import annotations

from typing import Any

import cute
from cute.kernels.array_specs import Argument, ArraySpec, direct_operand, mainloop_operand
from cute.kernels.arrays import ArrayLike, ArrayT, Result, check_rank, check_shape, check_type
from cute.kernels.matmul import checks
from cute.kernels.matmul.config import Config
from cute.kernels.matmul.dense import name_of_type
from cute.kernels.matmul.grouped import check_sizes, plan_groups
from cute.kernels.matmul.heuristics import GemmKind, Problem
from cute.kernels.matmul.kernel import SCALE_BLOCK, Epilogue, Mainloop, launch_gemm
from cute.kernels.matmul.launching import Launch
from cute.kernels.operators import Operator
from cute.kernels.variants import Access, machine_of
from cute.runtime.dlpack import Array


@cute.jit
def scaled_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    sizes: None,
    scale_a: cute.Tensor,
    scale_b: cute.Tensor,
    out: cute.Tensor,
    partials: cute.Tensor | None,
    config: cute.Constexpr[Config],
) -> None:
    launch_gemm(Mainloop(a, b, config, block_scales=(scale_a, scale_b)), Epilogue(out), partials)


def _results(
    a: Array, b: Array, sizes: Array | None, scale_a: Array, scale_b: Array, out_dtype: str | None
) -> list[Result]:
    check_rank("a", a, [2], "(M, K)")
    check_rank("b", b, [2 if sizes is None else 3], "(K, N), or with `group_sizes` (groups, K, N)")
    checks.check_operands(a, b, checks.FP8)
    if sizes is not None:
        check_sizes(sizes, b)
    deep, across = ((extent + SCALE_BLOCK - 1) // SCALE_BLOCK for extent in b.shape[-2:])
    check_type("scale_a", scale_a, [cute.Float32])
    check_type("scale_b", scale_b, [cute.Float32])
    fix = "give one scale for each 1 x 128 block of `a`, and each 128 x 128 block of `b`."
    check_shape("scale_a", scale_a, (a.shape[0], deep), fix=fix)
    check_shape("scale_b", scale_b, (*b.shape[:-2], deep, across), fix=fix)
    return [Result(checks.result_type(a, out_dtype), (a.shape[0], b.shape[-1]))]


def _plan(
    a: Array, b: Array, sizes: Array | None, scale_a: Array, scale_b: Array, _: Any, out: Array
) -> Any:
    checks.check_extents(a=a, b=b)
    machine = machine_of(a.device)
    machine.target.check("a GEMM of fp8", checks.FP8[a.dtype])
    kind = GemmKind(a.dtype, True, True, block=(0, SCALE_BLOCK), block_columns=SCALE_BLOCK)
    if sizes is not None:
        return plan_groups(kind, a, b, sizes, scale_a, scale_b, out)
    if 0 in out.shape:
        return None
    operands = map(mainloop_operand, (a, b), (machine, machine), (-1, -2))
    scales = (Argument(ArraySpec.of(each, Access(None, 1))) for each in (scale_a, scale_b))
    problem = Problem(kind, (a.shape[0], b.shape[1], a.shape[1]), along_k="ab")
    return Launch(scaled_gemm, problem, machine, [*operands, None, *scales, direct_operand(out)])


_OPERATOR = Operator(
    "block_scaled_gemm",
    "(Tensor a, Tensor b, Tensor? group_sizes, Tensor scale_a, Tensor scale_b, str? out_dtype)"
    " -> Tensor",
    _results,
    _plan,
)


def block_scaled_gemm(
    a: ArrayT,
    b: ArrayLike,
    scale_a: ArrayLike,
    scale_b: ArrayLike,
    *,
    group_sizes: ArrayLike | None = None,
    out_dtype: Any = None,
) -> ArrayT:
    """Multiply fp8 matrices that are scaled in blocks, as DeepSeek-V3's are.

    The product of each 128 elements along K is scaled, and added to a float32 sum.

    Args:
        a: An fp8 array of (M, K).
        b: An fp8 array of (K, N), or with `group_sizes` of (groups, K, N). Keep it contiguous along
            K, or it is first copied.
        scale_a: A float32 factor for each 1 x 128 block of `a`: (M, ceil(K / 128)).
        scale_b: One for each 128 x 128 block of `b`: (..., ceil(K / 128), ceil(N / 128)).
        group_sizes: How many rows of `a` each matrix of `b` takes, as for `grouped_gemm`.
        out_dtype: The result's type. The default is bfloat16.

    Returns:
        A new array of (M, N).

    Raises:
        ArgumentError: The shapes or types do not fit.
        ArchitectureError: The GPU cannot multiply fp8.
    """
    return _OPERATOR(a, b, group_sizes, scale_a, scale_b, name_of_type(out_dtype))
