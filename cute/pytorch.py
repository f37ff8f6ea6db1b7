"""Jit, tuned, compiled and exported functions as PyTorch's own operators."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache, partial
from inspect import Parameter
from typing import Any

from cute.custom_ops.precompiled import Precompiled
from cute.custom_ops.specializing import Outputs, Specializing
from cute.custom_ops.wrapping import Function, check_callback, wrap
from cute.errors import ArgumentError
from cute.runtime import autograd
from cute.runtime.outputs import allocate
from cute.tracebacks import entry_point

__all__ = ["custom_op"]

_MAX_CHECKED_CALLS = 4096


class _PrecompiledCalls:
    def __init__(self, callee: Precompiled) -> None:
        self._callee = callee

    def fake(self, inputs: dict[str, Any]) -> Any:
        flat = self._callee.flatten(list(inputs.values()))
        results = [each for each in self._callee.outputs_for(flat) if not each.is_workspace]
        return allocate(results, flat, self._callee.names)

    def run(self, inputs: dict[str, Any]) -> Any:
        flat = self._callee.flatten(list(inputs.values()))
        made = allocate(self._callee.outputs_for(flat), flat, self._callee.names)
        self._callee.function.run(*flat)
        return made


class _SpecializingCalls:
    def __init__(self, callee: Specializing) -> None:
        self._callee, self._checked = callee, set[Hashable]()
        parameters = callee.signature.parameters
        self._constants = [
            name for name in parameters if parameters[name].annotation and name in callee.constants
        ]
        self._lists = [name for name in self._constants if "[]" in parameters[name].annotation]

    def _results(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if (like := next(iter(autograd.tensors_in(inputs.values())), None)) is None:
            raise ArgumentError(
                f"no input of {self._callee.name} is a tensor, so its results have no device",
                fix="pass the results too, and name them in `mutates`.",
            )
        return self._callee.results(inputs, partial(_empty, like))

    def fake(self, inputs: dict[str, Any]) -> Any:
        return _as_returned(self._results(inputs))

    def run(self, inputs: dict[str, Any]) -> Any:
        """The first call of each kind is checked. Later ones take the function's own fast path."""
        for name in self._lists:  # PyTorch passes a tuple as a list.
            inputs[name] = None if inputs[name] is None else _interned(*inputs[name])
        callee, results = self._callee, self._results(inputs)
        kind = *map(_kind_of, inputs.values()), *map(inputs.get, self._constants)
        if kind in self._checked:
            args, kwargs = callee.arguments(inputs | results)
            callee.function(*args, **kwargs)
        else:
            call, compiled = callee.specialize(inputs | results)
            if len(self._checked) >= _MAX_CHECKED_CALLS:
                self._checked.clear()
            self._checked.add(kind)
            call.run(compiled)
        return _as_returned(results)


@lru_cache(_MAX_CHECKED_CALLS, typed=True)
def _interned(*items: Any) -> tuple[Any, ...]:
    """The fast path of a call recognizes a compile-time tuple by its identity."""
    return items


def _empty(like: Any, shape: tuple[Any, ...], dtype: Any) -> Any:
    kind = getattr(sys.modules["torch"], dtype) if isinstance(dtype, str) else dtype
    return like.new_empty(shape, dtype=kind)


def _kind_of(value: Any) -> Any:
    """What a function is compiled for, and so may decide which arguments it writes."""
    if isinstance(value, list):
        return tuple(map(_kind_of, value))
    if isinstance(value, sys.modules["torch"].Tensor):
        return value.dtype, value.shape, value.stride(), value.is_cuda
    return value if isinstance(value, str | bool) else type(value)


def _as_returned(results: dict[str, Any]) -> Any:
    made = tuple(results.values())
    return made[0] if len(made) == 1 else made or None


def _declaration(position: int, parameter: Parameter, is_mutated: bool) -> str:
    if not parameter.name.isascii():
        raise ArgumentError(
            f"an operator of PyTorch cannot take `{parameter.name}`", fix="give it an ASCII name."
        )
    kind, default = parameter.annotation, parameter.default
    if is_mutated:
        kind = kind.replace("Tensor", f"Tensor(a{position}!)")
    is_list = isinstance(default, tuple | list) and "Tensor" not in kind
    items = list(default) if is_list else [default]
    is_number = all(type(x) in (bool, int, float) and math.isfinite(x) for x in items)
    is_literal = is_number or default is None or (type(default) is str and default.isidentifier())
    return f"{kind} {parameter.name}" + f"={items if is_list else default!r}" * is_literal


@cache
def _operator_class() -> type:
    import torch

    class Operator(torch.library.CustomOpDef):  # type: ignore[misc]
        """Says how to declare a parameter, if PyTorch's dispatcher rejects an argument."""

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return self._opoverload(*args, **kwargs)
            except RuntimeError as error:
                if not str(error).startswith(f"{self._qualname}() "):
                    raise
                problem = re.split(r"\.?\s(?:Position|Declaration):", str(error))[0]
                raise ArgumentError(
                    f"{problem}\nThe operator is {self._opoverload._schema}.",
                    fix="pass arguments of those types, or annotate the function's parameter, as "
                    "in `float`, `cute.Constexpr[str]` or `cute.Constexpr[tuple[int, int]]`.",
                ) from None

    return Operator


def _checked_backward(backward: Callable[..., Any], ctx: Any, *gradients: Any) -> Any:
    found = backward(ctx, *gradients)
    count, needed = len(found) if isinstance(found, tuple) else 1, len(ctx.needs_input_grad)
    if count < needed:
        raise ArgumentError(
            f"`backward` must return {needed} gradients, but returned {count}",
            fix="return a tuple with one item for each input, and None for each number.",
        )
    return found


@partial(entry_point, kind=ArgumentError)
def custom_op(
    name: str,
    compiled: Function,
    *,
    outputs: Outputs | None = None,
    mutates: Sequence[str] = (),
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> Any:
    """Register a function as an operator that works under ``torch.compile(fullgraph=True)``.

    The operator takes the function's tensors, lists of tensors and numbers, and returns its
    results. Forward-mode differentiation, as by ``torch.func.jvp``, is refused.

    Args:
        name: "library::op", which becomes ``torch.ops.library.op``.
        compiled: A jit function, a tuned function, a compiled function or a loaded bundle. The
            last two return the results of their `out_idx`, and know what else they write. For the
            first two, a parameter is a tensor unless its annotation or default says otherwise.
        outputs: For a jit or tuned function: the parameters to allocate and return, by name. Each
            has a function of the inputs that it names. That returns a shape, a pair of a shape and
            a dtype, or a tensor to resemble; or a list of those, for a parameter that is annotated
            as a list. The default dtype is that of the first tensor. Results are contiguous.
        mutates: For a jit or tuned function: the names of the inputs that it writes.
        backward: ``backward(ctx, *gradients)`` returns a gradient, or None, for each input. It
            finds the input tensors and then the results in ``ctx.saved_tensors``, with lists
            flattened, and the other inputs in ``ctx.scalars``.
        setup_context: ``setup_context(ctx, inputs, output)`` saves other things instead.

    Returns:
        The operator, as `torch.library.custom_op` returns it.

    Raises:
        ArgumentError: A parameter has a type that no operator takes, or there is a `backward` for a
            function that writes an input. A call raises it if the function writes an input that
            `mutates` does not name.

    Example:
        >>> import torch
        >>> @cute.jit
        ... def evens(x, y):
        ...     for i in range(cute.size(y)):
        ...         y[i] = x[2 * i]
        >>> op = custom_op("example::evens", evens, outputs={"y": lambda x: (len(x) // 2,)})
        >>> op(torch.arange(6))
        tensor([0, 2, 4])
    """
    import torch

    if not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", str(name), re.ASCII):
        raise ArgumentError(
            f"{name!r} cannot name an operator",
            fix='pass a name such as "my_library::my_op", and then the function.',
        )
    callee = wrap(compiled, outputs, mutates)
    if backward and (callee.mutates or not callee.returns):
        raise ArgumentError(
            f"{callee.name} has a backward pass but writes {callee.mutates or 'nothing'}",
            fix="make each tensor that it writes a result, with out_idx or `outputs`.",
        )
    if backward or setup_context:
        check_callback("backward", backward, "ctx", *["gradient"] * len(callee.returns))
    if setup_context:
        check_callback("setup_context", setup_context, "ctx", "inputs", "output")
    inputs = [each for each in callee.signature.parameters.values() if each.annotation]
    for at, each in enumerate(inputs):  # A schema has no default before a required parameter.
        if any(later.default is later.empty for later in inputs[at:]):
            inputs[at] = each.replace(default=each.empty)
    declared = [_declaration(at, x, x.name in callee.mutates) for at, x in enumerate(inputs)]
    returned = callee.returns[0] if len(callee.returns) == 1 else f"({', '.join(callee.returns)})"
    schema = f"({', '.join(declared)}) -> {returned}"
    calls = (
        _PrecompiledCalls(callee) if isinstance(callee, Precompiled) else _SpecializingCalls(callee)
    )
    names = [each.name for each in inputs]
    defaults = {key: each.default for key, each in callee.signature.parameters.items()}

    def named(given: tuple[Any, ...]) -> dict[str, Any]:
        """PyTorch leaves out the last arguments if they have their defaults."""
        return defaults | dict(zip(names, given, strict=False))

    try:
        operator = torch.library.custom_op(
            name, lambda *given: calls.run(named(given)), mutates_args=callee.mutates, schema=schema
        )
    except (AttributeError, RuntimeError, ValueError) as error:
        raise ArgumentError(
            f"PyTorch refuses the operator {name}{schema}: {error!s:.300}",
            fix="use names that are not keywords, and defaults that are plain numbers.",
        ) from None
    operator.__class__ = _operator_class()
    operator.register_fake(lambda *given: calls.fake(named(given)))
    autograd.refuse_forward_mode(operator)
    if backward:
        save = setup_context or partial(_save_everything, [each.annotation for each in inputs])
        operator.register_autograd(partial(_checked_backward, backward), setup_context=save)
    return operator


def _save_everything(kinds: list[str], ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    made = output if isinstance(output, tuple) else (output,)
    ctx.save_for_backward(*autograd.tensors_in((*inputs, *made)))
    pairs = zip(inputs, kinds, strict=True)
    ctx.scalars = tuple(x for x, kind in pairs if x is None or "Tensor" not in kind)
