"""A compiled function or a loaded bundle as an operator. Its code states its parameters."""

from __future__ import annotations

from collections.abc import Sequence
from inspect import Parameter, Signature
from typing import Any

from cute.compiler.compiled import CompiledFunction
from cute.core.numeric import DTYPES, Boolean, Float
from cute.errors import ArgumentError
from cute.export.binding import from_literal
from cute.export.interface import interface_of
from cute.export.loading import LoadedFunction
from cute.runtime.outputs import Output


def _type_of(argument: dict[str, Any]) -> str | None:
    if argument["kind"] != "scalar":
        return "Tensor" if argument["kind"] == "tensor" else None
    dtype = DTYPES[argument["dtype"]]
    return "float" if issubclass(dtype, Float) else "bool" if dtype is Boolean else "SymInt"


class Precompiled:
    """`signature` has the run-time inputs, annotated with their types in PyTorch's schemas.

    `positions` gives the native argument of each input, or a list of them for a list of tensors.
    """

    def __init__(self, function: CompiledFunction | LoadedFunction) -> None:
        self.function, self.name = function, function.__name__
        if isinstance(function, LoadedFunction):
            interface = function.manifest["signature"]
        else:
            interface = interface_of(function)
        if interface["result"] or interface["constant_result"] != "None":
            raise ArgumentError(
                f"{self.name} returns a value, which an operator cannot",
                fix="compile it with out_idx for each tensor that it writes, and return nothing.",
            )
        self._arguments = interface["arguments"]
        self.names = [each["name"] for each in self._arguments]
        self.positions: dict[str, Any] = {}
        given = [each for each in interface["parameters"] if "constant" not in each["form"]]
        self.signature = Signature(list(map(self._input, given)), __validate_parameters__=False)
        self.returns = ["Tensor" for each in interface["outputs"] if not each.get("is_workspace")]
        results = sorted(interface["outputs"], key=lambda each: each.get("is_workspace", False))
        self.result_positions = [each["position"] for each in results]
        self.mutates = [
            name
            for name, at in self.positions.items()
            if any(self._arguments[x].get("written") for x in (at if type(at) is list else [at]))
        ]

    def _input(self, described: dict[str, Any]) -> Parameter:
        name, form = described["name"], described["form"]
        items = form.get("items", {})
        if "argument" in form:
            self.positions[name] = at = form["argument"]
            kind = _type_of(self._arguments[at])
        else:
            self.positions[name] = at = [each.get("argument") for each in items.values()]
            is_list = "items" in form and list(items) == list(map(str, range(len(items))))
            kinds = {None if each is None else _type_of(self._arguments[each]) for each in at}
            kind = "Tensor[]" if is_list and kinds <= {"Tensor"} else None
        if kind is None:
            raise ArgumentError(
                f"an operator cannot take `{name}` of {self.name}",
                fix="give the function only tensors, lists of tensors and numbers.",
            )
        literal = described.get("default")
        default = from_literal(literal) if literal and "Tensor" not in kind else Parameter.empty
        return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=kind)

    def flatten(self, inputs: Sequence[Any]) -> list[Any]:
        """The native arguments, with None for each result."""
        flat: list[Any] = [None] * len(self.names)
        for (name, at), value in zip(self.positions.items(), inputs, strict=True):
            if type(at) is int:
                flat[at] = value
            elif not isinstance(value, list | tuple) or len(value) != len(at):
                raise ArgumentError(
                    f"`{name}` of {self.name} was compiled as a list of {len(at)} tensors",
                    fix="pass that many; or register the jit function, which takes any number.",
                )
            else:
                for position, item in zip(at, value, strict=True):
                    flat[position] = item
        return flat

    @property
    def has_gpu_code(self) -> bool:
        return (
            isinstance(self.function, CompiledFunction) or self.function.manifest["device"] != "cpu"
        )

    def outputs_for(self, flat: Sequence[Any]) -> Sequence[Output]:
        if isinstance(self.function, LoadedFunction):
            return self.function._outputs_for(flat)
        return self.function._outputs

    def native(self, device_type: int) -> Any:
        """The `tvm_ffi.Function` for arrays on that kind of device."""
        if isinstance(self.function, LoadedFunction):
            return self.function.tvm_ffi
        return self.function._function(device_type)
