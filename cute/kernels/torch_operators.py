"""The library's functions as PyTorch's operators. They are registered once torch is imported."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from threading import RLock
from typing import Any, NamedTuple

import cute
from cute.core.numeric import DTYPES
from cute.kernels.arrays import Result, as_returned
from cute.kernels.torch_rules import RULES, Rules
from cute.runtime import autograd, dlpack
from cute.runtime.imports import when_imported
from cute.runtime.optional_torch import torch

_BY_NAME = {f"torch.{dlpack.NAMES[dtype]}": dtype for dtype in reversed(DTYPES.values())}


class Definition(NamedTuple):
    schema: str
    names: Sequence[str]
    written: Sequence[str]
    run: Callable[..., Any]
    results: Callable[..., Sequence[Result]]
    backward: Callable[..., Any] | None
    setup_context: Callable[..., None] | None


DEFINITIONS: dict[str, Definition] = {}
_registered: dict[str, Any] = {}
_sharded: set[str] = set()
_registering = RLock()


def call(name: str, arguments: Sequence[Any]) -> Any:
    register()
    return getattr(torch.ops.cute, name).default(*arguments)


def register() -> None:
    """Register all the operators at once: a saved program or a cached graph may use any of them."""
    with _registering:
        for name in DEFINITIONS.keys() - _registered.keys():
            schema, _, written, run, results, backward, setup_context = DEFINITIONS[name]
            library = torch.library
            operator = library.custom_op(f"cute::{name}", run, mutates_args=written, schema=schema)
            operator.register_fake(partial(_fake_results, results))
            autograd.refuse_forward_mode(operator)
            if backward:
                operator.register_autograd(backward, setup_context=setup_context)
            if not written:
                operator.register_vmap(partial(_vmap, name))
            _registered[name] = operator
        # Not an import hook: what this imports could be in the middle of its own import then.
        if hasattr(sys.modules.get("torch.distributed.tensor"), "DTensor"):
            for name in _registered.keys() - _sharded:
                _register_shardings(name)
                _sharded.add(name)


def register_with_torch() -> None:
    """What is done once, when both torch and the library have been imported."""
    register()
    when_imported("torch.utils.flop_counter", _register_flops)


# The mark of `torch.compiler.assume_constant_result`, which cannot be had without importing torch.
# With it, Dynamo calls the function instead of tracing it.
register._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _fake_results(results: Callable[..., Sequence[Result]], *arguments: Any) -> Any:
    like = next(filter(torch.is_tensor, arguments))
    for other in filter(torch.is_tensor, arguments):
        if other.is_meta != like.is_meta:  # Nothing would be written to a real one.
            raise cute.ArgumentError(
                f"one tensor is on {like.device}, but another is on {other.device}",
                fix="put all the arrays on one device.",
            )
    described = (_described(x) if torch.is_tensor(x) else x for x in arguments)
    return as_returned([_fake_result(like, each) for each in results(*described)])


def _fake_result(like: Any, result: Result) -> Any:
    dtype, order = getattr(torch, dlpack.NAMES[result.dtype]), result.order
    if not order:
        return like.new_empty(result.shape, dtype=dtype)
    return torch.empty_permuted(result.shape, order, dtype=dtype, device=like.device)


def _described(fake: Any) -> dlpack.Array:
    if str(fake.dtype) not in _BY_NAME:
        raise cute.ArgumentError(f"{fake.dtype} is not supported", fix="convert the tensor.")
    device = (dlpack.torch_gpu_type(), fake.get_device()) if fake.is_cuda else (dlpack.CPU, 0)
    return dlpack.Array(_BY_NAME[str(fake.dtype)], tuple(fake.shape), fake.stride(), 0, device)


def _named(name: str, arguments: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(DEFINITIONS[name].names, arguments, strict=True))


def autocast(arguments: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
    """Convert these arguments as autocast does those of a matrix multiplication. Fp8 stays."""
    converted = list(arguments)
    for at in positions:
        x = arguments[at]
        if isinstance(x, torch.Tensor) and (x.is_cuda or x.is_cpu):
            kind, floats = x.device.type, (torch.float32, torch.float16, torch.bfloat16)
            if torch.is_autocast_enabled(kind) and x.dtype in floats:
                converted[at] = x.to(torch.get_autocast_dtype(kind))
    return tuple(converted)


def autograd_apply(name: str, run: Callable[..., Any]) -> Any:
    """An `autograd.Function` for plain tensors, which costs the host less than the dispatcher.

    It is the native `apply` that is returned. Python's wrapper of that serves only `torch.func`.
    """
    definition = DEFINITIONS[name]

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = run(*arguments)
        if definition.setup_context:
            definition.setup_context(ctx, arguments, output)
        return output

    function = _function_class(name, forward=forward, backward=definition.backward)
    return super(torch.autograd.Function, function).apply


@cache
def transformable_function(name: str) -> Any:
    """An `autograd.Function` of the form that `torch.func` needs, which a custom op's is not."""
    definition = DEFINITIONS[name]

    def refuse(*_: Any) -> None:
        raise cute.ArgumentError(
            f"a gradient is needed, but {name} has no backward pass",
            fix="detach its arguments. Second derivatives are not supported.",
        )

    function = _function_class(
        name,
        forward=lambda *arguments: call(name, arguments),
        setup_context=definition.setup_context or (lambda ctx, inputs, output: None),
        backward=definition.backward or refuse,
    )
    function.generate_vmap_rule = True
    return function


def _function_class(name: str, **methods: Any) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(f"cute_{name}", (torch.autograd.Function,), members)


def _vmap(name: str, info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Any, int]:
    batched = RULES.get(name, Rules()).batched
    given = _named(name, arguments)
    mapped = {
        key: x.movedim(axis, 0)
        for (key, x), axis in zip(given.items(), axes, strict=True)
        if axis is not None
    }
    if mapped.keys() <= set(batched):
        shared = {key: given[key] for key in batched if key not in mapped}
        given |= {
            k: x.expand(info.batch_size, *x.shape) for k, x in shared.items() if x is not None
        }
        return call(name, list((given | mapped).values())), 0
    if name == "linear" and mapped.keys() == {"x"} and given["residual"] is None:
        y = call(name, list((given | {"x": mapped["x"].flatten(0, 1)}).values()))
        return y.unflatten(0, mapped["x"].shape[:2]), 0
    if name == "gemm" and mapped.keys() == {"a"} and given["b"].ndim < mapped["a"].ndim <= 5:
        return call(name, list((given | mapped).values())), 0
    items = ({key: x[at] for key, x in mapped.items()} for at in range(info.batch_size))
    results = [call(name, list((given | item).values())) for item in items]
    if isinstance(results[0], tuple):
        return tuple(map(torch.stack, zip(*results, strict=True))), 0
    return torch.stack(results), 0


def _register_flops() -> None:
    def count(name: str, flops: Any, *arguments: Any, out_val: Any = None) -> Any:
        return flops(_named(name, arguments))

    for name, rules in RULES.items():
        if rules.flops:
            operator = getattr(torch.ops.cute, name)
            counter = sys.modules["torch.utils.flop_counter"]
            counter.register_flop_formula(operator, get_raw=True)(partial(count, name, rules.flops))


def _register_shardings(name: str) -> None:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
    from torch.distributed.tensor.experimental import register_sharding

    if DEFINITIONS[name].written:  # A write to a redistributed copy would be lost.
        return
    operator = getattr(torch.ops.cute, name).default

    @register_sharding(operator)  # type: ignore[untyped-decorator]
    def strategies(*arguments: Any) -> list[tuple[list[Any], list[Any]]]:
        def inputs(axes: dict[str, int]) -> list[Any]:
            tensors = (key for key, x in given.items() if hasattr(x, "placements"))
            return [Shard(axes[key]) if key in axes else Replicate() for key in tensors]

        given = _named(name, arguments)
        found = [([Replicate()] * len(operator._schema.returns), inputs({}))]
        for axes, outputs in RULES.get(name, Rules()).shardings(given):
            found.append(([Partial() if x is None else Shard(x) for x in outputs], inputs(axes)))
        return found

    # By default, DTensor would reuse its choice for a call that differs only in a string.
    DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[operator] = RuntimeSchemaInfo(0)
