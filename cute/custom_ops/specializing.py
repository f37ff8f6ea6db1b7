"""A jit or tuned function as an operator.

It is compiled at each new kind of call, but a framework must know its parameters and results before
that. So they come from its annotations, and from what the user states.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter, Signature
from typing import Any, TypeAlias

from cute.autotune.decorator import TunedFunction
from cute.compiler.compiled import CompiledFunction
from cute.compiler.decorators import Call, JitFunction
from cute.core.numeric import DTYPES, Boolean, Float
from cute.errors import ArgumentError
from cute.frontend.parameters import passed_in
from cute.runtime.dlpack import NAMES
from cute.typing import Constexpr

Outputs: TypeAlias = Mapping[str, Callable[..., Any]]
"""For each parameter that is a result, a function of some inputs that describes it."""

_PLAIN_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str"}
_SEQUENCE = re.compile(r"\b(list|tuple|List|Tuple|Sequence)\b")
_OPTIONAL = re.compile(r"\b(None|Optional)\b")


def _schema_type(parameter: Parameter, written: Any) -> str | None:
    """`written` is the annotation before it is resolved. None for a default that no schema has."""
    text = written if isinstance(written, str) else inspect.formatannotation(written)
    annotation, default = parameter.annotation, parameter.default
    suffix = "?" * (default is None or bool(_OPTIONAL.search(text)))
    if annotation in DTYPES.values():
        is_float = issubclass(annotation, Float)
        return ("float" if is_float else "bool" if annotation is Boolean else "SymInt") + suffix
    types = (y for x, y in _PLAIN_TYPES.items() if re.search(rf"\b{x.__name__}\b", text))
    named, is_sequence = next(types, None), _SEQUENCE.search(text)
    if annotation is Constexpr:
        if named and is_sequence:
            return f"{named}[]{suffix}"
        if named == "str":
            return named + suffix
        if default is parameter.empty or default is None or type(default) is int:
            return "Scalar" + suffix
        return _PLAIN_TYPES.get(type(default))
    if is_sequence:
        return f"{named or 'Tensor'}[]{suffix}"
    if found := named or _PLAIN_TYPES.get(type(default)):
        return found + suffix
    return "Tensor" + suffix if default is parameter.empty or default is None else None


def _is_shape(shape: Sequence[Any]) -> bool:
    """An extent may be symbolic, and is then not compared."""
    return all(x >= 0 if type(x) is int else hasattr(x, "__index__") for x in shape)


def _result(name: str, described: Any, make: Callable[[tuple[Any, ...], Any], Any]) -> Any:
    if hasattr(described, "shape") and hasattr(described, "dtype"):
        return make(tuple(described.shape), described.dtype)
    is_sequence = isinstance(described, tuple | list)
    is_pair = is_sequence and len(described) == 2 and isinstance(described[0], tuple | list)
    shape, dtype = described if is_pair else (described, None)
    if is_sequence and _is_shape(shape):
        with suppress(AttributeError, TypeError):  # The framework knows no such dtype.
            return make(tuple(shape), None if dtype is None else NAMES.get(dtype, dtype))
    raise ArgumentError(
        f"outputs[{name!r}] returns {described!r:.100}",
        fix="return a tuple of integers from 0 up, a pair of that and a dtype, or an array to "
        "resemble; for a parameter that is annotated as a list, a list of those.",
    )


class Specializing:
    """`signature` has the inputs, annotated with their types in PyTorch's schemas."""

    def __init__(
        self, function: JitFunction | TunedFunction, outputs: Outputs, mutates: Sequence[str]
    ) -> None:
        self.function, self.name = function, function.__name__
        jit = function if isinstance(function, JitFunction) else function.function
        is_tuned = isinstance(function, TunedFunction)
        self._declared = inspect.signature(function) if is_tuned else jit.signature
        self.constants = {
            n for n, x in jit.signature.parameters.items() if x.annotation is Constexpr
        }
        self.mutates = [mutates] if isinstance(mutates, str) else list(mutates)
        self._check_names(outputs)
        written = inspect.signature(jit.__wrapped__).parameters
        self._types = {
            name: _schema_type(jit.signature.parameters[name], written[name].annotation)
            for name in self._declared.parameters
        }
        inputs = [x for x in self._declared.parameters.values() if x.name not in outputs]
        self.signature = Signature([x.replace(annotation=self._types[x.name]) for x in inputs])
        self.returns = ["Tensor" + "[]" * ("[]" in str(self._types[name])) for name in outputs]
        self.result_names = list(outputs)
        self._outputs = {
            name: (describe, self._inputs_of(name, describe)) for name, describe in outputs.items()
        }

    def _check_names(self, outputs: Outputs) -> None:
        declared = self._declared.parameters
        if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in declared.values()):
            raise ArgumentError(
                f"{self.name} has *args or **kwargs, which an operator cannot",
                fix="name each parameter; one may be a list of tensors.",
            )
        fix = (
            f"name each parameter among ({', '.join(declared)}) that it writes, as in "
            'outputs={"y": lambda x: x.shape} or mutates=["x"].'
        )
        if not isinstance(outputs, Mapping):
            raise ArgumentError(f"`outputs` must be a dict, not {outputs!r:.100}", fix=fix)
        if not (named := [*outputs, *self.mutates]):
            raise ArgumentError(f"{self.name} has neither `outputs` nor `mutates`", fix=fix)
        for name in named:
            if name not in declared:
                raise ArgumentError(f"{self.name} has no parameter {name!r:.100}", fix=fix)
            if named.count(name) > 1:
                raise ArgumentError(f"`outputs` and `mutates` name {name!r} twice", fix=fix)

    def _inputs_of(self, name: str, describe: Any) -> list[str]:
        wanted: list[Any] = [None]
        with suppress(TypeError, ValueError):  # It may not be callable, or have no signature.
            wanted = list(inspect.signature(describe).parameters)
        if not set(wanted) <= self.signature.parameters.keys():
            raise ArgumentError(
                f"outputs[{name!r}] must be a function whose parameters are among the inputs, "
                f"({', '.join(self.signature.parameters)})",
                fix="write a lambda that names the inputs that it needs, and returns a shape.",
            )
        return [str(each) for each in wanted]

    def results(
        self, inputs: Mapping[str, Any], make: Callable[[tuple[Any, ...], Any], Any]
    ) -> dict[str, Any]:
        """Each result by name, from ``make(shape, dtype)``. The `dtype` may be a name or None."""
        made = {}
        for (name, (describe, wanted)), kind in zip(
            self._outputs.items(), self.returns, strict=True
        ):
            found = describe(**{each: inputs[each] for each in wanted})
            made[name] = (
                [_result(name, each, make) for each in found]
                if "[]" in kind
                else _result(name, found, make)
            )
        return made

    def arguments(self, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The `args` and `kwargs` of a call. A parameter that `values` lacks has its default."""
        args, kwargs = [], {}
        for name, each in self._declared.parameters.items():
            if each.kind is each.KEYWORD_ONLY:
                kwargs[name] = values.get(name, each.default)
            else:
                args.append(values.get(name, each.default))
        return tuple(args), kwargs

    def specialize(self, values: Mapping[str, Any]) -> tuple[Call, CompiledFunction]:
        """The code for a call, once it is checked to write only what the framework was told."""
        call, compiled, _ = self.function.specialize(*self.arguments(values))
        owners = [name for name, each in call.parameters.items() for _ in passed_in(each)]
        written = {owners[at] for at in compiled._program.written}
        if unstated := written - {*self._outputs, *self.mutates}:
            raise ArgumentError(
                f"{self.name} writes `{min(unstated)}`, which the operator declares as only read",
                fix="name it in `outputs` or in `mutates`.",
            )
        if compiled._program.trace.returns or compiled._program.trace.result is not None:
            raise ArgumentError(
                f"{self.name} returns a value, which an operator cannot",
                fix="write it to a tensor that `outputs` names, and return nothing.",
            )
        return call, compiled
