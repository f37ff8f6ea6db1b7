"""`precompile_linear`: getting `linear` ready for every number of tokens."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import cute
from cute.autotune.workers import Workers
from cute.kernels.array_specs import ArraySpec
from cute.kernels.arrays import VECTOR_BYTES, Result
from cute.kernels.matmul import heuristics
from cute.kernels.matmul.config import Config
from cute.kernels.matmul.launching import compile_gemm, specs_for
from cute.kernels.matmul.linear import TOKEN_UNIT, Plan, linear_gemm, projected
from cute.kernels.options import integer
from cute.runtime import dlpack


def _fill_disk_cache(arch: str, specs: tuple[ArraySpec | None, ...], config: Config) -> int:
    return len(compile_gemm(linear_gemm, arch, specs, config, ()).cubin)


def _plan_for(weight: Any, has_bias: bool, has_residual: bool) -> Plan:
    given = dlpack.describe(weight, "a weight")
    if len(given.shape) != 2 or 0 in given.shape:
        raise cute.ArgumentError(
            f"a weight has the shape {given.shape}",
            fix="pass a list of arrays of (out_features, in_features).",
        )
    given, (rows, columns) = given._replace(address=given.address % VECTOR_BYTES), given.shape
    shapes = (TOKEN_UNIT, columns), (rows,), (TOKEN_UNIT, rows)
    x, bias, out = (Result(given.dtype, shape).described(given.device) for shape in shapes)
    arrays = x, given, bias if has_bias else None, out if has_residual else None
    projected(*arrays)
    return Plan(*arrays, out)


def precompile_linear(
    weights: Iterable[Any], max_tokens: int = 4096, *, bias: bool = False, residual: bool = False
) -> int:
    """Compile, on all cores, what `linear` needs for these weights and up to `max_tokens` tokens.

    It also chooses the tiles for each number of tokens, so that no later call has to. The inputs
    are taken to be contiguous. It runs no kernel, so a binary is still loaded at its first call,
    and on the CPU compiled then.

    Args:
        weights: Arrays of (out_features, in_features), on the device that will run the calls.
        max_tokens: The most rows that `x` will have.
        bias: Prepare for calls with a bias of the weight's type, instead of those without.
        residual: Likewise for a residual.

    Returns:
        How many binaries those calls use.

    Raises:
        ArgumentError: A weight is not a matrix of floats, or `max_tokens` is not positive.
    """
    end = integer("max_tokens", max_tokens, 1, 1 << 20) + TOKEN_UNIT
    plans = [_plan_for(each, bool(bias), bool(residual)) for each in weights]
    calls = {
        (plan.problem(tokens), plan.machine, plan.arguments): plan
        for plan in plans
        for tokens in range(TOKEN_UNIT, end, TOKEN_UNIT)
    }
    binaries = {}
    for problem, machine, arguments in calls:
        tiling = heuristics.choose(problem, machine)
        binaries[machine.arch, specs_for(arguments, tiling), tiling.config] = machine
    with Workers() as workers:
        for_gpus = (key for key, machine in binaries.items() if not machine.runs_loops)
        for task in [workers.submit(_fill_disk_cache, *key) for key in for_gpus]:
            task.result()
    for (problem, *_), plan in calls.items():
        plan.launch(problem.shape[0])
    return len(binaries)
