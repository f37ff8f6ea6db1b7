"""Calling the user's reference function, on copies of the arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from cute.autotune.devices import Cpu
from cute.autotune.scratch import Scratch, as_strided_array
from cute.autotune.tolerance import is_float
from cute.compiler.decorators import Call
from cute.core.numeric import Numeric
from cute.errors import ArgumentError
from cute.frontend.parameters import substitute
from cute.runtime import dlpack
from cute.runtime.arguments import TensorArgument


def _copy(array: Any) -> Any:
    framework = dlpack.framework_of(array)
    if framework == "torch":
        return array.detach().clone()
    return array.copy() if framework in ("numpy", "cupy") else array


class Reference:
    """`signature` is that of the function without its tuned parameters."""

    def __init__(
        self, function: Callable[..., Any], signature: inspect.Signature, call: Call
    ) -> None:
        self._function, self._signature, self._call = function, signature, call
        self._left_out = self._not_taken()

    def _not_taken(self) -> set[str]:
        """The parameters that the reference lacks. It may omit those left at their defaults."""
        try:
            taken = inspect.signature(self._function)
        except ValueError:  # A built-in function may not say.
            return set()
        given, parameters = self._call.bound.arguments, self._signature.parameters
        defaults = {name for name, each in parameters.items() if given[name] is each.default}
        for left_out in (set(), defaults - taken.parameters.keys()):
            bound = self._bound(given, left_out)
            with suppress(TypeError):
                taken.bind(*bound.args, **bound.kwargs)
                return left_out
        raise ArgumentError(
            f"the reference takes {taken}, but the call passes ({', '.join(parameters)})",
            fix="give it the function's parameters, without the tuned ones.",
        )

    def _bound(self, given: Mapping[str, Any], left_out: set[str]) -> inspect.BoundArguments:
        kept: Any = {name: value for name, value in given.items() if name not in left_out}
        return inspect.BoundArguments(self._signature, kept)

    def _arguments(self) -> list[Any]:
        """Copies of the flat arguments. An array that is passed twice is copied once."""
        copies: dict[Any, Any] = {}

        def own(value: Any) -> Any:
            if not isinstance(value, TensorArgument):
                return value.value if isinstance(value, Numeric) else value
            if value.description not in copies:
                copies[value.description] = _copy(value.array)
            return copies[value.description]

        return [own(each.example) for each in self._call.passed]

    def results(self, scratch: Scratch, changes: Mapping[int, Any]) -> dict[int, Any]:
        """What is expected of the written arrays, if those in `changes` start with other values."""
        flat = self._arguments()
        for position in scratch.written:
            if flat[position] is self._call.passed[position].example.array:
                raise ArgumentError(
                    f"cannot copy argument `{scratch.names[position]}` for the reference",
                    fix="pass a torch, CuPy or NumPy array.",
                )
        for position, values in changes.items():
            as_strided_array(flat[position], "an argument").write(scratch.device, values)
        remaining = iter(flat)
        given = {n: substitute(each, remaining) for n, each in self._call.parameters.items()}
        bound = self._bound(given, self._left_out)
        returned = self._function(*bound.args, **bound.kwargs)
        if returned is None:
            arrays = {position: flat[position] for position in scratch.written}
        else:
            arrays = _by_position(returned, scratch)
        return {position: _expected(x, position, scratch) for position, x in arrays.items()}


def _by_position(returned: Any, scratch: Scratch) -> dict[int, Any]:
    written = {scratch.names[position]: position for position in sorted(scratch.written)}
    if isinstance(returned, Mapping):
        if returned and returned.keys() <= written.keys():
            return {written[name]: value for name, value in returned.items()}
        shown = f"the names {list(returned)}"
    else:
        values = returned if isinstance(returned, tuple | list) else [returned]
        if len(values) == len(written):
            return dict(zip(written.values(), values, strict=True))
        shown = f"{len(values)} of them"
    raise ArgumentError(
        f"the function may write the arrays {list(written)}, but the reference returns {shown}",
        fix="return one array for each, in that order, or a dict of those to check, by name.",
    )


def _expected(value: Any, position: int, scratch: Scratch) -> Any:
    name, like = f"the reference's `{scratch.names[position]}`", scratch.initial[position]
    array = np.asarray(value) if isinstance(value, np.generic | int | float) else value
    place = as_strided_array(array, name)
    is_on_cpu = place.view.device.dlpack_device_type() == dlpack.CPU
    values = place.read(Cpu(ExitStack()) if is_on_cpu else scratch.device)
    if values.shape != like.shape and (values.size, like.size) != (1, 1):
        raise ArgumentError(
            f"{name} has the shape {values.shape}, but the argument has {like.shape}",
            fix="return what the whole array is to hold after the call.",
        )
    with np.errstate(all="ignore"):
        return (values.astype(like.dtype) if is_float(like) else values).reshape(like.shape)
