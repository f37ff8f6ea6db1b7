"""`linear`: a GEMM with a weight as `torch.nn.Linear` stores it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import cute
from cute.kernels.array_specs import Argument, direct_operand, mainloop_operand
from cute.kernels.arrays import ArrayLike, ArrayT, Result, check_shape, check_type
from cute.kernels.matmul import checks
from cute.kernels.matmul.config import Config
from cute.kernels.matmul.dense import bias_gradient, gemm, operand_gradient
from cute.kernels.matmul.heuristics import GemmKind, Problem, unaligned
from cute.kernels.matmul.kernel import Epilogue, Mainloop, launch_gemm
from cute.kernels.matmul.launching import Launch, broadcast
from cute.kernels.operators import Operator
from cute.kernels.variants import Machine, library_cache, machine_of
from cute.runtime.dlpack import Array

TOKEN_UNIT = 8
"""It divides the rows of every tile, so counts that round up alike have the same tiles."""


def transposed(matrix: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(matrix.iterator, cute.select(matrix.layout, mode=[1, 0]))


@cute.jit
def linear_gemm(
    x: cute.Tensor,
    weight: cute.Tensor,
    bias: cute.Tensor | None,
    residual: cute.Tensor | None,
    out: cute.Tensor,
    partials: cute.Tensor | None,
    config: cute.Constexpr[Config],
    rows: cute.Int32 | None = None,
) -> None:
    mainloop = Mainloop(x, transposed(weight), config, rows=rows)
    launch_gemm(mainloop, Epilogue(out, bias, addend=residual), partials)


def check_weight(name: str, weight: Any, x: Any) -> None:
    shapes = [tuple(getattr(each, "shape", ())) for each in (x, weight)]
    if not shapes[0] or len(shapes[1]) != 2 or shapes[0][-1] != shapes[1][1]:
        raise cute.ArgumentError(
            f"cannot apply a `{name}` of {shapes[1]} to `x` of {shapes[0]}",
            fix="pass arrays of (..., in_features) and (out_features, in_features).",
        )


def projected(x: Array, weight: Array, bias: Array | None, residual: Array | None) -> list[Result]:
    check_type("x", x, checks.FLOATS)
    check_type("weight", weight, [x.dtype])
    check_weight("weight", weight, x)
    shape = x.shape[0], weight.shape[0]
    if bias is not None:
        check_type("bias", bias, checks.FLOATS)
        check_shape("bias", bias, shape[1:], fix="give an element for each row of the weight.")
    if residual is None:
        return [Result(x.dtype, shape)]
    check_type("residual", residual, checks.FLOATS)
    check_shape("residual", residual, shape, fix="give it the shape of the result.")
    return [Result(residual.dtype, shape)]


def described(
    kind: GemmKind, x: Array, *weights: Array
) -> tuple[Problem, Machine, list[Argument | None]]:
    """The GEMM of `x` with weights that stand side by side, and how each of them is loaded."""
    checks.check_extents(x=x, weight=weights[0])
    machine = machine_of(x.device)
    operands = [mainloop_operand(each, machine) for each in (x, *weights)]
    along_k = [each.spec.access.leading == 1 for each in operands]
    problem = Problem(
        kind,
        (x.shape[0], sum(each.shape[0] for each in weights), x.shape[1]),
        unaligned=unaligned(a=x, b=weights[0]),
        along_k="a" * along_k[0] + "b" * all(along_k[1:]),
    )
    return problem, machine, [*operands]


@library_cache
def _launch_for(problem: Problem, machine: Machine, *arguments: Argument | None) -> Launch:
    return Launch(linear_gemm, problem, machine, arguments)


class Plan:
    """The launches for any number of tokens. Numbers that round up alike share one."""

    takes_any_rows = True

    def __init__(
        self, x: Array, weight: Array, bias: Array | None, residual: Array | None, out: Array
    ) -> None:
        kind = GemmKind(x.dtype, accumulates=residual is not None)
        self._problem, self.machine, operands = described(kind, x, weight)
        epilogue = broadcast(bias), residual and direct_operand(residual), direct_operand(out)
        self.arguments = *operands, *epilogue

    def problem(self, tokens: int) -> Problem:
        shape = -(-tokens // TOKEN_UNIT) * TOKEN_UNIT, *self._problem.shape[1:]
        return self._problem._replace(shape=shape, has_few_binaries=True)

    def launch(self, tokens: int) -> Launch:
        return _launch_for(self.problem(tokens), self.machine, *self.arguments)

    def __call__(self, *given: Any) -> None:
        self.launch(given[0].shape[0])(*given)

    def on_tensors(self, given: Sequence[Any]) -> Callable[..., Any]:
        is_given, runners = [each is not None for each in given], dict[int, Callable[..., Any]]()

        def runner(tensors: Sequence[Any]) -> Callable[..., Any]:
            def spread(tensors: Sequence[Any]) -> list[Any]:
                remaining = iter(tensors)
                return [next(remaining) if each else None for each in is_given]

            launch = self.launch(tensors[0].shape[0])
            return launch.on_tensors(spread(tensors)) or (lambda *now: launch(*spread(now)))

        def run(*tensors: Any) -> None:
            if not (found := runners.get(key := -(-tensors[0].shape[0] // TOKEN_UNIT))):
                found = runners[key] = runner(tensors)
            found(*tensors)

        return run


def _plan(x: Array, weight: Array, *others: Any) -> Plan | Launch | None:
    if 0 in others[-1].shape:
        return None
    plan = Plan(x, weight, *others)
    if any(each and each.realign for each in plan.arguments):  # A copy has a fixed shape.
        return Launch(linear_gemm, plan.problem(x.shape[0]), plan.machine, plan.arguments)
    return plan


def weight_gradient(dy: Any, x: Any, weight: Any) -> Any:
    return operand_gradient(dy.mT, x, weight, False)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3])


def _differentiate(ctx: Any, dy: Any) -> tuple[Any, ...]:
    (x, weight, bias), (for_x, for_weight, for_bias, for_residual) = (
        ctx.saved_tensors,
        ctx.needs_input_grad,
    )
    narrow = dy.to(x.dtype)
    return (
        _linear(narrow, weight.mT, None, None) if for_x else None,
        weight_gradient(narrow, x, weight) if for_weight else None,
        bias_gradient(dy, bias) if for_bias else None,
        dy if for_residual else None,
    )


_linear: Operator = Operator(
    "linear",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? residual) -> Tensor",
    projected,
    _plan,
    backward=_differentiate,
    setup_context=_save,
    rows=("x", "residual"),
)


def as_rows(name: str, array: Any, x: Any) -> Any:
    """`array` as a matrix. All its axes but the last must be those of `x`."""
    if array is None:
        return None
    shape = tuple(getattr(array, "shape", ()))
    if not shape or (array is not x and shape[:-1] != tuple(x.shape[:-1])):
        raise cute.ArgumentError(
            f"`{name}` of {shape} does not fit `x` of {tuple(x.shape)}",
            fix="give it the shape of the result.",
        )
    return array if len(shape) == 2 else array.reshape(prod(shape[:-1]), shape[-1])


def like_rows_of(x: Any, y: Any) -> Any:
    """The matrix `y`, with the leading axes of `x`."""
    return y if x.ndim == 2 else y.reshape((*x.shape[:-1], y.shape[1]))


def linear(
    x: ArrayT,
    weight: ArrayT,
    bias: ArrayLike | None = None,
    *,
    residual: ArrayLike | None = None,
) -> ArrayT:
    """Compute ``x @ weight.T + bias``, as `torch.nn.functional.linear` does.

    Args:
        x: An array of (..., in_features), in bfloat16, float16 or float32.
        weight: An array of (out_features, in_features). Its gradient has its layout.
        bias: An array of (out_features,).
        residual: An array of the result's shape, which is added to it before it is rounded.

    Returns:
        A new array of (..., out_features), with the type of `residual`, or else of `x`.

    Raises:
        ArgumentError: The shapes or types do not fit.
    """
    if getattr(x, "ndim", 0) == 2:
        return _linear(x, weight, bias, residual)
    check_weight("weight", weight, x)
    if hasattr(x, "placements") and x.ndim > 2:  # A DTensor cannot merge every sharded axis.
        y = gemm(x, weight.mT, bias=bias)
        return y if residual is None else y + residual
    rows, addend = as_rows("x", x, x), as_rows("residual", residual, x)
    return like_rows_of(x, _linear(rows, weight, bias, addend))
