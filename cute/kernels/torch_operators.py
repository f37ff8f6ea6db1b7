"""The library's functions as PyTorch's operators. They are registered once torch is imported."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

import cute
from cute.core.numeric import DTYPES
from cute.kernels.arrays import Result, as_returned
from cute.runtime import autograd, dlpack

_BY_NAME = {f"torch.{dlpack.NAMES[dtype]}": dtype for dtype in reversed(DTYPES.values())}


class Definition(NamedTuple):
    schema: str
    written: Sequence[str]
    run: Callable[..., Any]
    results: Callable[..., Sequence[Result]]
    backward: Callable[..., Any] | None
    setup_context: Callable[..., None] | None


DEFINITIONS: dict[str, Definition] = {}
_registered: dict[str, Any] = {}
_registering = Lock()


def call(name: str, arguments: Sequence[Any]) -> Any:
    register()
    return getattr(sys.modules["torch"].ops.cute, name).default(*arguments)


def register() -> None:
    """Register all the operators at once: a saved program or a cached graph may use any of them."""
    with _registering:
        for name in DEFINITIONS.keys() - _registered.keys():
            schema, written, run, results, backward, setup_context = DEFINITIONS[name]
            library = sys.modules["torch"].library
            operator = library.custom_op(f"cute::{name}", run, mutates_args=written, schema=schema)
            operator.register_fake(partial(_fake_results, results))
            autograd.refuse_forward_mode(operator)
            if backward:
                operator.register_autograd(backward, setup_context=setup_context)
            _registered[name] = operator


# The mark of `torch.compiler.assume_constant_result`, which cannot be had without importing torch.
# With it, Dynamo calls the function instead of tracing it.
register._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _fake_results(results: Callable[..., Sequence[Result]], *arguments: Any) -> Any:
    torch = sys.modules["torch"]
    like = next(filter(torch.is_tensor, arguments))
    for other in filter(torch.is_tensor, arguments):
        if other.is_meta != like.is_meta:  # Nothing would be written to a real one.
            raise cute.ArgumentError(
                f"one tensor is on {like.device}, but another is on {other.device}",
                fix="put all the arrays on one device.",
            )
    made = [
        like.new_empty(shape, dtype=getattr(torch, dlpack.NAMES[dtype]))
        for dtype, shape in results(
            *(_described(x) if torch.is_tensor(x) else x for x in arguments)
        )
    ]
    return as_returned(made)


def _described(fake: Any) -> dlpack.Array:
    if str(fake.dtype) not in _BY_NAME:
        raise cute.ArgumentError(f"{fake.dtype} is not supported", fix="convert the tensor.")
    device = (dlpack.torch_gpu_type(), fake.get_device()) if fake.is_cuda else (dlpack.CPU, 0)
    return dlpack.Array(_BY_NAME[str(fake.dtype)], tuple(fake.shape), fake.stride(), 0, device)
