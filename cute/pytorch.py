"""Compiled functions as PyTorch's own operators."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from itertools import chain
from typing import Any

from cute.atom.base import expect
from cute.compiler import CompiledFunction
from cute.core.numeric import Boolean, Float
from cute.dialects.ir.types import ScalarType, TensorType
from cute.errors import ArgumentError
from cute.frontend.parameters import Passed
from cute.runtime import autograd, outputs

__all__ = ["custom_op"]


def _schema_type(parameter: Passed) -> str:
    kind = parameter.kind
    if not re.fullmatch(r"\w+", parameter.name, re.ASCII) or not isinstance(
        kind, TensorType | ScalarType
    ):
        raise ArgumentError(
            f"an operator of PyTorch cannot take `{parameter.name}`",
            fix="give the function only tensors and numbers, each a parameter with an ASCII name.",
        )
    if isinstance(kind, TensorType):
        return "Tensor"
    return (
        "float" if issubclass(kind.dtype, Float) else "bool" if kind.dtype is Boolean else "SymInt"
    )


def _default(compiled: CompiledFunction, parameter: Passed) -> str:
    given = compiled._signatures.short.parameters[parameter.name].default
    return f"={given!r}" if type(given) in (bool, int, float) and math.isfinite(given) else ""


def custom_op(
    name: str,
    compiled: CompiledFunction,
    *,
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> Any:
    """Register `compiled` as ``torch.ops.<library>.<op>``, for the `name` "library::op"; return it.

    It works under ``torch.compile(fullgraph=True)``. It takes the run-time arguments, and returns
    the results of `out_idx`. PyTorch is told of any other tensor that the function writes.

    ``backward(ctx, *gradients)`` returns a gradient, or None, for each argument. It finds the
    tensor arguments and then the results in ``ctx.saved_tensors``, and the numbers in
    ``ctx.scalars``; unless ``setup_context(ctx, inputs, output)`` is given to save other things.
    Forward-mode differentiation, as by ``torch.func.jvp``, is refused.
    """
    import torch

    results, passed = expect(compiled, CompiledFunction, "cute.compile")._outputs, compiled._passed
    allocated, written = {output.position for output in results}, compiled._written_inputs()
    inputs = {position: each for position, each in enumerate(passed) if position not in allocated}
    mutated = [each.name for position, each in inputs.items() if position in written]
    if not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", str(name), re.ASCII):
        raise ArgumentError(f"{name!r} cannot name an operator", fix='write "my_library::my_op".')
    trace = compiled._program.trace
    if trace.returns or trace.result is not None or (backward and (mutated or not results)):
        raise ArgumentError(
            f"{compiled.__name__} returns a value, or has a backward pass "
            f"but writes {mutated or 'nothing'}",
            fix="compile it with out_idx for each tensor that it writes, and return nothing.",
        )
    if (backward or setup_context) and not (
        callable(backward) and callable(setup_context or backward)
    ):
        raise ArgumentError(
            f"backward={backward!r:.80} and setup_context={setup_context!r:.80} do not fit",
            fix="pass a function as `backward`, and perhaps another as `setup_context`.",
        )
    declared = [
        f"{_schema_type(each)}{f'(a{position}!)' * (each.name in mutated)} "
        f"{each.name}{_default(compiled, each)}"
        for position, each in inputs.items()
    ]
    returned = "Tensor" if len(results) == 1 else f"({', '.join(['Tensor'] * len(results))})"

    defaults = [
        compiled._signatures.short.parameters[each.name].default for each in inputs.values()
    ]

    def allocate(given: tuple[Any, ...]) -> tuple[list[Any], Any]:
        remaining = chain(given, defaults[len(given) :])  # PyTorch leaves those out.
        arguments = [None if at in allocated else next(remaining) for at in range(len(passed))]
        return arguments, outputs.allocate(results, arguments, compiled._names) if results else None

    def run(*given: Any) -> Any:
        arguments, made = allocate(given)
        compiled.run(*arguments)
        return made

    schema = f"({', '.join(declared)}) -> {returned}"
    try:
        operator = torch.library.custom_op(name, run, mutates_args=mutated, schema=schema)
    except (AttributeError, RuntimeError, ValueError) as error:
        raise ArgumentError(
            f"PyTorch refuses the operator {name}{schema}: {error!s:.300}",
            fix="use names that are no keywords, and put parameters with defaults last.",
        ) from None
    operator.register_fake(lambda *given: allocate(given)[1])
    autograd.refuse_forward_mode(operator)
    if backward:
        operator.register_autograd(backward, setup_context=setup_context or _save_everything)
    return operator


def _save_everything(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    made = output if isinstance(output, tuple) else (output,)
    ctx.save_for_backward(*(each for each in inputs if hasattr(each, "stride")), *made)
    ctx.scalars = tuple(each for each in inputs if not hasattr(each, "stride"))
