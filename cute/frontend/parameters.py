"""What a call passes at run time, and what it fixes at compile time."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Any, TypeVar

from cute import typing
from cute.core.conventions import NATIVE, current_conventions
from cute.core.numeric import DTYPES, Numeric, WeakFloat, as_numeric, python_number
from cute.core.numeric.python_ints import mark_of
from cute.core.tensor import Tensor
from cute.dialects.ir.types import LayoutType, ScalarType, StreamType, TensorType
from cute.errors import ArgumentError, is_library_module, module_of
from cute.frontend.annotations import resolved
from cute.frontend.dependencies.contents import UnreadableError, summary
from cute.frontend.dependencies.fingerprint import Fingerprint
from cute.frontend.state.snapshot import extra_attributes, parts_of, set_parts
from cute.frontend.traceable import as_annotated
from cute.runtime import arguments, dlpack
from cute.runtime.arguments import FakeStream, HostPointer, TensorArgument
from cute.runtime.signatures import Mismatch
from cute.runtime.streams import is_stream
from cute.typing import Constexpr

_Adapter = TypeVar("_Adapter", bound=Callable[[Any], Any])


@dataclass(frozen=True)
class Passed:
    """One argument of the native function. `example` is what it was compiled with.

    Once it is compiled, a tensor keeps the `shape` and `order` of its `TensorArgument` here.
    """

    name: str
    kind: Any
    example: Any
    shape: tuple[Any, ...] = ()
    order: tuple[int, ...] = ()


@dataclass(frozen=True)
class Constant:
    """A value that is compiled in. `compiled_as` is its `state_of_constant` once it has been."""

    value: Any
    compiled_as: object = None


@dataclass(frozen=True)
class Group:
    """A tuple, list or dict of parameters."""

    container: type
    members: dict[Any, Passed | Constant | Group]

    def rebuild(self, values: list[Any]) -> Any:
        if self.container is dict:
            return dict(zip(self.members, values, strict=True))
        return values if self.container is list else tuple.__new__(self.container, values)

    def members_of(self, value: Any) -> dict[Any, Any] | None:
        if (
            hasattr(value, "_fields")
            and getattr(self.container, "_fields", value._fields) != value._fields
        ):
            return None
        if isinstance(value, tuple | list):
            return dict(enumerate(value))
        return value if isinstance(value, dict) else None


@dataclass(frozen=True)
class Adapted(Group):
    """An argument of the class `container`. Its one member is what that class's adapter gives."""

    def rebuild(self, values: list[Any]) -> Any:
        return values[0]

    def members_of(self, value: Any) -> dict[Any, Any] | None:
        return {0: _ADAPTERS[kind](value)} if (kind := _adapted_as(value)) else None


@dataclass(frozen=True)
class Fields(Group):
    """An instance of the dataclass `container`."""

    def rebuild(self, values: list[Any]) -> Any:
        made: Any = object.__new__(self.container)
        set_parts(made, dict(zip(self.members, values, strict=True)))
        return made

    def members_of(self, value: Any) -> dict[Any, Any] | None:
        return parts_of(value) if type(value) is self.container else None


_ADAPTERS: dict[type, Callable[[Any], Any]] = {}


def count_adapters() -> int:
    return len(_ADAPTERS)


def _adapted_as(value: Any) -> type | None:
    return next((kind for kind in type(value).__mro__ if kind in _ADAPTERS), None)


def register_jit_arg_adapter(python_type: type) -> Callable[[_Adapter], _Adapter]:
    """Register a function that turns an instance of `python_type` into an argument.

    It is called each time that Python passes one to a jit or compiled function, which gets what it
    returns: an array, a number, or a tuple, named tuple or dict of arguments.

    Args:
        python_type: The class to adapt. Its subclasses are adapted too.

    Returns:
        A decorator for the function.
    """
    if not isinstance(python_type, type):
        raise ArgumentError(
            f"{python_type!r:.100} is not a class",
            fix="write @cute.register_jit_arg_adapter(MyClass).",
        )

    def register(adapter: _Adapter) -> _Adapter:
        _ADAPTERS[python_type] = adapter
        return adapter

    return register


Parameter = Passed | Constant | Group


def classify(name: str, value: Any) -> Parameter:
    if adapted := _adapted_as(value):
        return Adapted(adapted, {0: _classify_as_it_is(name, _ADAPTERS[adapted](value))})
    return _classify_as_it_is(name, value)


def _classify_as_it_is(name: str, value: Any) -> Parameter:
    found: Parameter | None = (current_conventions.get() or NATIVE).classify(name, value)
    if found:
        return found
    if dlpack.is_array(value):
        array = dlpack.describe(value, f"argument `{name}`")
        value = arguments.wrap(value, array).mark_layout_dynamic()
    if isinstance(value, TensorArgument):
        return Passed(name, TensorType(value.iterator.type, LayoutType(str(value.layout))), value)
    if isinstance(value, HostPointer):
        return Passed(name, value.type, value)
    if isinstance(value, FakeStream) and value.is_current:
        return Constant(None)
    if isinstance(value, FakeStream) or is_stream(value):
        return Passed(name, StreamType(), value)
    if isinstance(value, Numeric) or (
        python_number(value) is not None and not isinstance(value, Enum)
    ):
        scalar = _as_scalar(value)
        mark = mark_of(value) if type(value) is int else None
        return Passed(name, ScalarType(type(scalar), python_int=mark), scalar)
    if type(value) in (list, dict) or (isinstance(value, tuple) and not extra_attributes(value)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return Group(type(value), {key: classify(f"{name}[{key!r}]", item) for key, item in items})
    if (
        is_dataclass(value)
        and name != "self"
        and not is_library_module(module_of(type(value)))
        and not isinstance(value, type)
    ):
        notes = {
            each.name: resolved(
                each.type, getattr(sys.modules.get(module_of(type(value))), "__dict__", {})
            )
            for each in fields(value)
        }
        members = parts_of(value).items()
        return Fields(
            type(value),
            {key: classify_annotated(f"{name}.{key}", x, notes.get(key)) for key, x in members},
        )
    if isinstance(value, Tensor) and value.in_memory:
        raise ArgumentError(
            f"argument `{name}` is {value}, which has no array behind it",
            fix="pass the array, or what from_dlpack returns; tile it inside the function.",
        )
    return Constant(value)


def _as_scalar(value: Any) -> Numeric:
    """A NumPy scalar keeps its width. A Python float keeps its precision, until it is used."""
    if isinstance(value, float) and not hasattr(value, "dtype"):
        return WeakFloat(value)
    name = str(getattr(value, "dtype", "")).capitalize()
    return getattr(typing, name, as_numeric)(value)


def classify_annotated(name: str, value: Any, annotation: Any) -> Parameter:
    if annotation is Constexpr:
        return Constant(value)
    is_scalar = isinstance(annotation, type) and annotation in DTYPES.values()
    needs_type = is_scalar and not isinstance(value, tuple | dict | None)
    return classify(name, as_annotated(value, annotation, name) if needs_type else value)


def classify_all(bound: inspect.BoundArguments) -> dict[str, Parameter]:
    return {
        name: classify_annotated(name, value, bound.signature.parameters[name].annotation)
        for name, value in bound.arguments.items()
    }


def passed_in(parameter: Parameter) -> Iterator[Passed]:
    if isinstance(parameter, Passed):
        yield parameter
    elif isinstance(parameter, Group):
        for member in parameter.members.values():
            yield from passed_in(member)


def substitute(parameter: Parameter, values: Iterator[Any]) -> Any:
    """The argument as the traced function sees it, with `values` for what is passed."""
    if isinstance(parameter, Group):
        return parameter.rebuild([substitute(each, values) for each in parameter.members.values()])
    return next(values) if isinstance(parameter, Passed) else parameter.value


def state_of_constant(value: Any) -> object:
    """What a compiled function compares, if a call repeats a compile-time argument."""
    state, elements = Fingerprint(value), None
    if any(each is value for each in state.opaque):
        with suppress(UnreadableError):
            elements = summary(value)
    return state.key, elements


def _shown(parameter: Constant | Group) -> str:
    if isinstance(parameter, Constant):
        return f"the compile-time value {parameter.value!r:.100}"
    return f"a {parameter.container.__name__} of {len(parameter.members)} items"


def native_arguments(parameter: Parameter, name: str, value: Any) -> Iterator[Any]:
    """What a call with `value` passes to the native function. The rest must be as compiled."""
    if isinstance(parameter, Passed):
        yield value
        return
    if isinstance(parameter, Constant):
        if state_of_constant(value) == parameter.compiled_as:
            return
    else:
        members = parameter.members_of(value)
        if members is not None and members.keys() == parameter.members.keys():
            for key, member in parameter.members.items():
                yield from native_arguments(member, f"{name}[{key!r}]", members[key])
            return
    raise Mismatch(
        lambda: f"argument `{name}` was compiled as {_shown(parameter)}, but is now {value!r:.100}",
        fix="compile again for this value, or call the @cute.jit function itself.",
    )
