"""Which of a function's tensors are allocated for the caller, and where their extents come from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cute.core import leaves
from cute.core.leaves import SymInt
from cute.errors import ArgumentError
from cute.frontend.parameters import Parameter, Passed
from cute.runtime.arguments import TensorArgument
from cute.runtime.outputs import Output


def names_of(out_idx: Any, names: Sequence[str], parameters: dict[str, Parameter]) -> list[str]:
    """`out_idx` is the index or the name of a parameter, or a list of those."""
    given = (
        list(out_idx) if isinstance(out_idx, list | tuple) else [out_idx] * (out_idx is not None)
    )
    chosen = [names[x] if type(x) is int and -len(names) <= x < len(names) else x for x in given]
    for name in chosen:
        example = getattr(parameters[name], "example", None) if name in names else None
        is_whole = isinstance(example, TensorArgument) and not example.iterator.type.is_packed
        if not is_whole or chosen.count(name) > 1:
            raise ArgumentError(
                f"out_idx={out_idx!r:.100} cannot name {name!r:.100} among ({', '.join(names)})",
                fix="name each once, and only tensors whose elements are whole bytes.",
            )
    return chosen


def _steps(tensor: TensorArgument) -> list[Any]:
    """The modes in allocation order: known strides first, then row-major or the tensor's order."""
    strides, modes = tensor.stride, range(len(tensor.shape))
    ranks = [(type(d) is not int, d if type(d) is int else -mode) for mode, d in enumerate(strides)]
    return [
        [mode, strides[mode] if type(strides[mode]) is int else None, leaves.divisor(strides[mode])]
        for mode in tensor.order or sorted(modes, key=ranks.__getitem__)
    ]


def _check_no_overlap(name: str, tensor: TensorArgument, steps: list[Any]) -> None:
    span: Any = 1
    for mode, stride, _ in steps:
        if (
            stride is not None
            and not leaves.same(tensor.shape[mode], 1)
            and (type(span) is not int or stride < span)
        ):
            raise ArgumentError(
                f"the result `{name}` cannot be allocated as {tensor.layout}, which may overlap",
                fix="compile it for a tensor from make_fake_compact_tensor.",
            )
        if not leaves.same(tensor.shape[mode], 1):
            span = leaves.mul(tensor.shape[mode], stride) if stride else SymInt()


def plan(names: Sequence[str], passed: Sequence[Passed]) -> list[Output]:
    sources: dict[object, list[int]] = {}
    tensors = [
        (i, each) for i, each in enumerate(passed) if isinstance(each.example, TensorArgument)
    ]
    inputs = [(position, each.example) for position, each in tensors if each.name not in names]
    if names and not inputs:
        raise ArgumentError(
            "no input is an array, so nothing says where the results are to be allocated",
            fix="leave out out_idx, and pass them.",
        )
    for position, tensor in inputs:
        ones = [mode for mode, stride in enumerate(tensor.stride) if leaves.same(stride, 1)]
        for mode, extent in enumerate(tensor.shape):
            factor = 2 if tensor.iterator.type.is_packed and [mode] == ones[-1:] else 1
            if isinstance(extent, SymInt):
                sources.setdefault(extent.key, [position, mode, factor])

    def expression(extent: Any, subject: str) -> Any:
        if not isinstance(extent, SymInt):
            return extent
        if extent.key in sources:
            return sources[extent.key]
        if extent.formula:
            return [extent.formula[0], *(expression(x, subject) for x in extent.formula[1:])]
        raise ArgumentError(
            f"no input fixes {extent.symbol or 'the extent'}, {subject}",
            fix="use a constant, or an expression of sym_ints that the inputs' shapes have.",
        )

    outputs = []
    for name in names:
        position, tensor = next((i, each.example) for i, each in tensors if each.name == name)
        shape = [
            expression(extent, f"mode {mode} of the result `{name}`")
            for mode, extent in enumerate(tensor.shape)
        ]
        _check_no_overlap(name, tensor, steps := _steps(tensor))
        pointer = tensor.iterator.type
        outputs.append(Output(position, pointer.dtype.short_name, shape, steps, pointer.alignment))
    return outputs
