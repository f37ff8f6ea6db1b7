"""The JAX primitive of every operator. It is compiled when JAX lowers it for a platform."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cute.errors import ArgumentError
from cute.jax.calls import Call
from cute.jax.targets import attribute_name, target_for
from cute.runtime import dlpack

_MAX_EAGER_CALLS = 1024

cute_call = Primitive("cute_call")
cute_call.multiple_results = True


def bind(call: Call, vmap_method: str, *operands: Any) -> tuple[Any, ...]:
    """What the operator returns, as a tuple."""
    returned, workspace = call.results(operands)
    leaves, tree = jax.tree.flatten(returned)
    results = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in (*leaves, *workspace))
    made = cute_call.bind(*operands, call=call, results=results, tree=tree, method=vmap_method)
    return tuple(tree.unflatten(made[: len(leaves)]))


@lru_cache(_MAX_EAGER_CALLS)
def _jitted(**params: Any) -> Any:
    return jax.jit(partial(cute_call.bind, **params))


def _lower(device_type: int, ctx: Any, *operands: Any, call: Call, tree: Any, **_: Any) -> Any:
    function, sources, numbers = call.compile(device_type, ctx.avals_in, ctx.avals_out, tree)
    name, written = target_for(function, device_type, sources, len(numbers)), call.aliases()
    aliases = {each: at for at, each in enumerate(written, tree.num_leaves - len(written))}
    attributes = {attribute_name(at): each for at, each in enumerate(numbers)}
    return jax.ffi.ffi_lowering(name, operand_output_aliases=aliases)(ctx, *operands, **attributes)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    batched = {
        at: jax.numpy.moveaxis(each, axis, 0)
        for at, (each, axis) in enumerate(zip(operands, axes, strict=True))
        if axis is not None
    }

    def one(items: dict[int, Any]) -> Any:
        return cute_call.bind(*(items.get(at, x) for at, x in enumerate(operands)), **params)

    if params["method"] == "sequential":
        made = jax.lax.map(one, batched)
    else:
        size = len(next(iter(batched.values())))
        given = [
            batched[at] if at in batched else jax.lax.broadcast(each, (size,))
            for at, each in enumerate(operands)
        ]
        results = tuple(jax.core.ShapedArray((size, *x.shape), x.dtype) for x in params["results"])
        made = cute_call.bind(*given, **params | {"results": results})
    return made, [0] * len(made)


def _refuse_derivative(*_: Any, call: Call, **__: Any) -> None:
    raise ArgumentError(
        f"JAX differentiates {call.callee.name}, which has no derivative of that kind",
        fix="give custom_op a `backward` and use reverse mode, or use jax.lax.stop_gradient.",
    )


cute_call.def_impl(lambda *operands, **params: _jitted(**params)(*operands))
cute_call.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(cute_call, partial(_lower, dlpack.CPU), platform="cpu")
mlir.register_lowering(cute_call, partial(_lower, dlpack.CUDA), platform="cuda")
batching.primitive_batchers[cute_call] = _batch
ad.primitive_jvps[cute_call] = _refuse_derivative
