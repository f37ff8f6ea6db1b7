"""A call of an operator while JAX traces: its results' types, and the native code that runs it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import jax
import numpy as np

from cute.core.numeric import DTYPES, Numeric, python_number
from cute.custom_ops.precompiled import Precompiled
from cute.custom_ops.specializing import Specializing
from cute.errors import ArgumentError
from cute.runtime import arguments, dlpack, outputs

_NUMBERS = "Scalar", "SymInt", "bool", "float"
_ARRAY = object()
"""Stands for an operand among the leaves of a call's inputs."""


class NativeCall(NamedTuple):
    """`sources` has each argument's index among the operands, the results and then `numbers`."""

    function: Any
    sources: list[int]
    numbers: list[Any]


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _described(array: Any, device_type: int) -> dlpack.Array:
    """XLA's buffers are row-major."""
    if (dtype := dlpack.BY_NAME.get(array.dtype.name)) is None or dtype.memory_bits < 8:
        raise ArgumentError(f"{array.dtype} is not supported", fix="convert the array.")
    strides = list(accumulate(reversed(array.shape), mul, initial=1))[:-1][::-1]
    return dlpack.Array(dtype, tuple(array.shape), tuple(strides), 0, (device_type, 0))


def _attribute(value: Any) -> Any:
    number = python_number(value.value if isinstance(value, Numeric) else value)
    if number is None or (type(number) is int and number >> 63 not in (0, -1)):
        raise ArgumentError(
            f"{value!r:.100} cannot be passed through XLA",
            fix="pass arrays, floats and signed 64-bit integers. For a stream, pass "
            "make_fake_stream(use_tvm_ffi_env_stream=True).",
        )
    return (np.float64 if isinstance(number, float) else np.int64)(number)


def _native_call(function: Any, flat: Sequence[Any], buffers: Sequence[Any]) -> NativeCall:
    """Each of `flat` is a number or one of `buffers`: the operands, and then the results."""
    indices = {id(each): index for index, each in enumerate(buffers)}
    sources, numbers = [], list[Any]()
    for each in flat:
        sources.append(indices.get(id(each), len(buffers) + len(numbers)))
        if id(each) not in indices:
            numbers.append(_attribute(each))
    return NativeCall(function, sources, numbers)


@dataclass(frozen=True)
class Call:
    """All of a call but its operands. XLA compiles again for each value of `constants`."""

    callee: Precompiled | Specializing
    structure: Any
    constants: tuple[tuple[Any, Any], ...]

    @classmethod
    def of(
        cls, callee: Precompiled | Specializing, inputs: Sequence[Any]
    ) -> tuple[Call, list[Any]]:
        """The call and its operands. A `repr` tells 1 from 1.0, and 0.0 from -0.0."""
        for (name, parameter), value in zip(
            callee.signature.parameters.items(), inputs, strict=True
        ):
            if is_array(value) and parameter.annotation in _NUMBERS:
                raise ArgumentError(
                    f"`{name}` of {callee.name} is a number, but JAX passes it as an array",
                    fix="pass a Python number, and list it in static_argnums if it is an argument "
                    f"of jax.jit; or take it as a tensor, and read `{name}[()]` in the kernel.",
                )
        leaves, structure = jax.tree.flatten(tuple(inputs))
        for each in leaves:
            if not is_array(each) and dlpack.is_array(each):
                raise ArgumentError(
                    f"{callee.name} is given a {type(each).__name__}, which is not a JAX array",
                    fix="convert it with `jax.numpy.from_dlpack`.",
                )
        constants = tuple((_ARRAY, "") if is_array(x) else (x, repr(x)) for x in leaves)
        try:
            hash(constants)
        except TypeError as error:
            raise ArgumentError(
                f"an argument of {callee.name} is neither an array nor hashable: {error}",
                fix="pass arrays, numbers, frozen objects, and lists or tuples of those.",
            ) from None
        return cls(callee, structure, constants), list(filter(is_array, leaves))

    def inputs(self, operands: Sequence[Any]) -> dict[str, Any]:
        remaining = iter(operands)
        leaves = [next(remaining) if each is _ARRAY else each for each, _ in self.constants]
        return dict(
            zip(self.callee.signature.parameters, self.structure.unflatten(leaves), strict=True)
        )

    def aliases(self) -> list[int]:
        """The operands that are written. Each is also a result, after the allocated ones."""
        inputs = self.inputs([_Operand(at) for at in range(len(self.constants))])
        written = jax.tree.leaves([inputs[name] for name in self.callee.mutates])
        return [each.index for each in written if isinstance(each, _Operand)]

    def results(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The types of what the operator returns, each an array or a list, and of its workspace."""
        callee, types = self.callee, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        inputs = self.inputs(types)
        updated = [inputs[name] for name in callee.mutates]
        if isinstance(callee, Precompiled):
            allocated = self._allocated(callee, operands)
            workspace = [each for output, each in allocated if output.is_workspace]
            return [
                each for output, each in allocated if not output.is_workspace
            ] + updated, workspace
        made = callee.results(
            inputs, lambda x, dtype: jax.ShapeDtypeStruct(x, dtype or types[0].dtype)
        )
        return [*made.values(), *updated], []

    def _allocated(self, callee: Precompiled, operands: Sequence[Any]) -> list[tuple[Any, Any]]:
        is_on_cpu = jax.default_backend() == "cpu" or not callee.has_gpu_code
        device_type = dlpack.CPU if is_on_cpu else dlpack.CUDA
        inputs = self.inputs([_described(each, device_type) for each in operands])
        flat, allocated = callee.flatten(list(inputs.values())), []
        for output in callee.outputs_for(flat):
            shape = tuple(outputs.shape_of(output, flat, callee.names))
            dtype = dlpack.numpy_dtype(DTYPES[output.element])
            allocated.append((output, jax.ShapeDtypeStruct(shape, dtype)))
        return allocated

    def compile(
        self, device_type: int, operands: Sequence[Any], results: Sequence[Any], returned: Any
    ) -> NativeCall:
        """`returned` is the tree of the first `results`. The rest of them are the workspace."""
        buffers = [
            arguments.wrap(None, _described(each, device_type)).mark_layout_dynamic()
            for each in (*operands, *results)
        ]
        callee, made = self.callee, buffers[len(operands) :]
        trees = returned.unflatten(made[: returned.num_leaves])
        count = len(callee.returns)
        values = self.inputs(buffers) | dict(zip(callee.mutates, trees[count:], strict=True))
        if isinstance(callee, Specializing):
            values |= zip(callee.result_names, trees, strict=False)
            call, compiled = callee.specialize(values)
            flat = [each.example for each in call.passed]
            return _native_call(compiled._function(device_type), flat, buffers)
        flat, workspace = callee.flatten(list(values.values())), made[returned.num_leaves :]
        for position, buffer in zip(
            callee.result_positions, trees[:count] + workspace, strict=True
        ):
            flat[position] = buffer
        return _native_call(callee.native(device_type), flat, buffers)


@dataclass
class _Operand:
    index: int
