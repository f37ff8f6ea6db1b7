"""`custom_op`. JAX is imported only when it is called."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from cute.autotune.decorator import TunedFunction
from cute.custom_ops.specializing import Outputs
from cute.custom_ops.wrapping import Function, check_callback, wrap
from cute.errors import ArgumentError, ToolchainError
from cute.tracebacks import entry_point

if TYPE_CHECKING:
    from cute.jax.calls import Call


def _as_returned(made: tuple[Any, ...]) -> Any:
    return made[0] if len(made) == 1 else made


def _differentiable(run: Callable[..., Any], call: Call, backward: Callable[..., Any]) -> Any:
    import jax

    from cute.jax.calls import is_array

    def forward(*operands: Any) -> tuple[Any, Any]:
        made = function(*operands)
        return made, (operands, made)

    def reverse(saved: tuple[Any, Any], gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        inputs = tuple(call.inputs(saved[0]).values())
        found = backward(inputs, _as_returned(saved[1]), *gradients)
        if not isinstance(found, tuple | list) or len(found) != len(inputs):
            count = len(found) if isinstance(found, tuple | list) else 1
            raise ArgumentError(
                f"the backward rule of {call.callee.name} must return a tuple of {len(inputs)} "
                f"gradients, but returned {count}",
                fix=f"return a gradient, or None, for each of its {len(inputs)} inputs, "
                f"({', '.join(call.callee.signature.parameters)}).",
            )
        flat: list[Any] = []
        for value, gradient in zip(inputs, found, strict=True):
            leaves, tree = jax.tree.flatten(value)
            parts = [None] * len(leaves) if gradient is None else tree.flatten_up_to(gradient)
            flat += [part for leaf, part in zip(leaves, parts, strict=True) if is_array(leaf)]
        return tuple(flat)

    function = jax.custom_vjp(lambda *operands: run(*operands))
    function.defvjp(forward, reverse)
    return function


@partial(entry_point, kind=ArgumentError)
def custom_op(
    function: Function,
    *,
    outputs: Outputs | None = None,
    mutates: Sequence[str] = (),
    backward: Callable[..., Any] | None = None,
    vmap_method: Literal["sequential", "broadcast_all"] = "sequential",
) -> Callable[..., Any]:
    """Make a function an operation that runs inside `jax.jit`, on the CPU or on XLA's GPU stream.

    A call runs no Python and does not wait for the GPU. Arguments that are not arrays are constants
    of the JAX program; pass a number that JAX traces as an array.

    Args:
        function: A jit function, a compiled function or a loaded bundle. Arrays are row-major.
        outputs: For a jit function: the parameters to allocate and return, as for
            `cute.pytorch.custom_op`. Their functions get a `jax.ShapeDtypeStruct` for each array.
        mutates: For a jit function: the names of the inputs that it writes. JAX's arrays do not
            change, so the operation returns their new values, after the other results.
        backward: ``backward(inputs, results, *gradients)`` returns a tuple with a gradient, or
            None, for each input. `inputs` is a tuple, and `results` is what the operation returned.
        vmap_method: Under `jax.vmap`, "sequential" calls the function once for each item.
            "broadcast_all" calls it once, with a new first axis on every array, which the function
            must treat as a batch.

    Returns:
        A function of the inputs, which returns the one result or a tuple of them.

    Raises:
        ArgumentError: The function is tuned, or writes nothing, or an option is not valid.
        ToolchainError: jax-tvm-ffi is not installed.
    """
    if not (find_spec("jax") and find_spec("jax_tvm_ffi")):
        raise ToolchainError("cute.jax needs jax and jax-tvm-ffi", fix="pip install jax-tvm-ffi.")
    from cute.jax.calls import Call
    from cute.jax.primitive import bind

    if isinstance(function, TunedFunction):
        raise ArgumentError(
            f"{function.__name__} is tuned by running it, but JAX compiles it with no data",
            fix="register its `.function`, and pass the values of `.tune(...).best`.",
        )
    callee = wrap(function, outputs, mutates)
    if not (callee.returns or callee.mutates):
        raise ArgumentError(f"{callee.name} writes nothing", fix="compile it with an out_idx.")
    if vmap_method not in ("sequential", "broadcast_all"):
        raise ArgumentError(
            f"there is no vmap_method {vmap_method!r:.80}",
            fix='pass "sequential" or "broadcast_all".',
        )
    if backward:
        gradients = ["gradient"] * (len(callee.returns) + len(callee.mutates))
        check_callback("backward", backward, "inputs", "results", *gradients)

    @entry_point
    def operation(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = callee.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(
                f"cannot call {callee.name}: {error}",
                fix=f"pass its inputs: ({', '.join(callee.signature.parameters)}).",
            ) from None
        bound.apply_defaults()
        call, operands = Call.of(callee, list(bound.arguments.values()))
        run = partial(bind, call, vmap_method)
        return _as_returned((_differentiable(run, call, backward) if backward else run)(*operands))

    return operation
