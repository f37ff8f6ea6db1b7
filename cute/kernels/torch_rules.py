"""What PyTorch needs to know of each operator for autocast, `vmap`, DTensor and FLOP counting.

The functions here get a call's arguments as a dict. They use only the shapes of the tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

Arguments = dict[str, Any]


class Sharding(NamedTuple):
    """One way to divide a call among devices.

    `inputs` has the axis along which each argument is divided. Any other is replicated. `outputs`
    has an axis for each result, or None if the devices' results are to be summed.
    """

    inputs: dict[str, int]
    outputs: tuple[int | None, ...]


class Rules(NamedTuple):
    """Autocast converts the arguments in `narrowed` to its type.

    Those in `batched` may all be given one more leading axis, which every result then has too. For
    any other use of `vmap`, the operator is called once for each item.
    """

    narrowed: tuple[str, ...] = ()
    batched: tuple[str, ...] = ()
    shardings: Callable[[Arguments], Iterator[Sharding]] = lambda _: iter(())
    flops: Callable[[Arguments], int] | None = None


def _along(axis: int, shape: Any, given: Arguments, names: tuple[str, ...]) -> dict[str, int]:
    """The axis of each named tensor that matches this axis of `shape`, unless it broadcasts."""
    present = {name: given[name].shape for name in names if given.get(name) is not None}
    axes = {name: axis + len(each) - len(shape) for name, each in present.items()}
    return {name: at for name, at in axes.items() if at >= 0 and present[name][at] == shape[axis]}


def _by_rows(names: tuple[str, ...], results: int, given: Arguments) -> Iterator[Sharding]:
    for axis in range(len(given[names[0]].shape) - 1):
        yield Sharding(dict.fromkeys(names, axis), (axis,) * results)


def _rows(*names: str, results: int = 1) -> Rules:
    return Rules(batched=names, shardings=partial(_by_rows, names, results))


def _elementwise(*names: str, results: int = 1) -> Rules:
    def shardings(given: Arguments) -> Iterator[Sharding]:
        for axis in range(len(given[names[0]].shape)):
            yield Sharding(dict.fromkeys(names, axis), (axis,) * results)

    return Rules(batched=names, shardings=shardings)


def _norm_gradient_shardings(given: Arguments) -> Iterator[Sharding]:
    for inputs, (axis,) in _by_rows(("x", "dy", "addend"), 1, given):
        yield Sharding(inputs, (axis, None, None))


def _cross_entropy_shardings(given: Arguments) -> Iterator[Sharding]:
    """A mean needs the count of all the targets, so it is computed whole."""
    for each in _by_rows(("logits", "target"), 1, given):
        if given["reduction"] != "mean":
            yield each._replace(outputs=(None,)) if given["reduction"] == "sum" else each


def _rope_shardings(given: Arguments) -> Iterator[Sharding]:
    shape = given["x"].shape
    for axis in range(len(shape) - 1):
        yield Sharding(_along(axis, shape, given, ("x", "cos", "sin")), (axis,))


def _gemm_shape(given: Arguments) -> tuple[int, ...]:
    a, b = given["a"].shape, given["b"].shape
    a, b = ((*[1] * (max(len(a), len(b)) - len(x)), *x) for x in (a, b))
    return *(y if x == 1 else x for x, y in zip(a[:-2], b[:-2], strict=True)), a[-2], b[-1]


def _gemm_shardings(given: Arguments) -> Iterator[Sharding]:
    shape, epilogue = _gemm_shape(given), ("bias", "scale_a", "scale_b", "factor")
    for axis, operands in enumerate([*["ab"] * (len(shape) - 2), "a", "b"]):
        if shape[axis] > 1:
            yield Sharding(_along(axis, shape, given, (*operands, *epilogue)), (axis,))
    if all(given[name] is None for name in (*epilogue, "activation")):
        yield Sharding({"a": len(given["a"].shape) - 1, "b": len(given["b"].shape) - 2}, (None,))


def _gemm_flops(given: Arguments) -> int:
    return 2 * prod(_gemm_shape(given)) * int(given["a"].shape[-1])


def _linear_shardings(given: Arguments) -> Iterator[Sharding]:
    """By tokens, by output features, and by input features if nothing is added."""
    yield Sharding({"x": 0, "residual": 0}, (0,))
    yield Sharding({"weight": 0, "bias": 0, "residual": 1}, (1,))
    if given["bias"] is None and given["residual"] is None:
        yield Sharding({"x": 1, "weight": 1}, (None,))


def _gated_linear_shardings(given: Arguments) -> Iterator[Sharding]:
    if given["saves"]:  # Otherwise two results are empty, and have no such axes.
        yield Sharding({"x": 0}, (0, 0, 0))
    yield Sharding({"gate_weight": 0, "up_weight": 0}, (1, 1, 1))


def _projection_flops(given: Arguments) -> int:
    weights = (x for name, x in given.items() if name.endswith("weight") and x is not None)
    return int(2 * prod(given["x"].shape) * sum(x.shape[0] for x in weights if len(x.shape) == 2))


def _attention_shardings(is_backward: bool, given: Arguments) -> Iterator[Sharding]:
    """By sequences, and by heads if each device gets whole groups. `saved` has a leading axis.

    Functions and dropout depend on a score's indices, which dividing the call would change.
    """
    if any(given[name] is not None for name in ("score_mod", "mask_mod", "bias", "mask", "seed")):
        return
    ranks = {name: len(x.shape) for name, x in given.items() if hasattr(x, "shape")}
    for axis in (0, 1) if given["k"].shape[1] % given["k"].mesh.size() == 0 else (0,):
        inputs = {
            name: axis + (name in ("saved", "dlse")) for name, rank in ranks.items() if rank > axis
        }
        inputs.pop("sinks", None)
        inputs |= {"sinks": 0} if axis == 1 else {}
        yield Sharding(inputs, (*[axis] * (4 if is_backward else 1), axis + 1))


def _attention_flops(over_keys: int, over_values: int, given: Arguments) -> int:
    """As PyTorch counts them, with no allowance for a mask."""
    q, v = given["q"].shape, given["v"].shape
    return int(2 * prod(q[:3]) * v[2] * (over_keys * q[3] + over_values * v[3]))


def _grouped_flops(given: Arguments) -> int:
    return int(2 * prod(given["a"].shape) * given["b"].shape[-1])


def _head_flops(given: Arguments) -> int:
    gemms = 1 + given["for_x"] + given["for_weight"]
    return int(2 * gemms * prod(given["x"].shape) * given["weight"].shape[0])


_QKV = "q", "k", "v"
RULES = {
    "gemm": Rules(("a", "b"), shardings=_gemm_shardings, flops=_gemm_flops),
    "gemm_into": Rules(flops=_gemm_flops),
    "gemm_accumulate": Rules(flops=_gemm_flops),
    "linear": Rules(("x", "weight"), shardings=_linear_shardings, flops=_projection_flops),
    "gated_linear": Rules(
        ("x", "gate_weight", "up_weight"),
        shardings=_gated_linear_shardings,
        flops=_projection_flops,
    ),
    "gemv": Rules(("x", "weight", "up_weight"), flops=_projection_flops),
    "rope_linear": Rules(flops=_projection_flops),
    "qkv_gemv": Rules(flops=_projection_flops),
    "block_scaled_gemm": Rules(flops=_grouped_flops),
    "block_sparse_gemm": Rules(("a", "b")),
    "grouped_gemm": Rules(("a", "b"), flops=_grouped_flops),
    "transposed_grouped_gemm": Rules(flops=_grouped_flops),
    "linear_cross_entropy": Rules(("x", "weight"), flops=_head_flops),
    "attention": Rules(
        _QKV, shardings=partial(_attention_shardings, False), flops=partial(_attention_flops, 1, 1)
    ),
    "attention_backward": Rules(
        shardings=partial(_attention_shardings, True), flops=partial(_attention_flops, 3, 2)
    ),
    "attention_out": Rules(flops=partial(_attention_flops, 1, 1)),
    "attention_varlen": Rules(_QKV),
    "block_sparse_attention": Rules(_QKV),
    "native_sparse_attention": Rules(_QKV),
    "softmax": _rows("x"),
    "softmax_backward": _rows("y", "dy"),
    "argmax": _rows("x"),
    "norm": _rows("x"),
    "norm_backward": Rules(shardings=_norm_gradient_shardings),
    "add_rmsnorm": _rows("x", "residual", results=2),
    "cross_entropy": Rules(shardings=_cross_entropy_shardings),
    "cross_entropy_backward": _rows("logits", "target", "dloss"),
    "transpose": Rules(batched=("x",)),
    "gated": _elementwise("gate", "up"),
    "gated_backward": _elementwise("gate", "up", "dy", results=2),
    "gated_backward_and_forward": _elementwise("gate", "up", "dy", results=3),
    "rope": Rules(shardings=_rope_shardings),
}
