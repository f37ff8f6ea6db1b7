"""Objects that list their run-time values for a jit function, through ``__c_pointers__``.

Here that method gives the pointers, tensors and scalars themselves, not their C addresses.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any

from cute.compat import events
from cute.core.conventions import Conventions
from cute.core.leaves import SymInt
from cute.core.numeric import DTYPES, Numeric
from cute.errors import ArgumentError, is_library_module
from cute.frontend import parameters
from cute.frontend.annotations import resolved
from cute.frontend.parameters import Constant, Group, Parameter
from cute.frontend.state.snapshot import Mutability, mutability_of, parts_of
from cute.runtime.arguments import HostPointer, TensorArgument
from cute.typing import Constexpr

_PASSED = HostPointer | TensorArgument | Numeric

PROTOCOL = {
    "__c_pointers__": lambda self: [self],
    "__get_mlir_types__": lambda self: [self.type],
}


def _values_of(value: Any) -> list[Any]:
    values = list(value.__c_pointers__())
    if not all(isinstance(each, _PASSED) for each in values):
        raise ArgumentError(
            f"{type(value).__name__}.__c_pointers__ returns raw addresses",
            fix="join the __c_pointers__() of pointers, tensors and scalars such as Int32(n).",
        )
    return values


def _static_part(value: Any, passed: list[Any], ancestors: tuple[int, ...] = ()) -> Any:
    """The object without the run-time values in `passed`. This part is a compile-time constant."""
    if any(value is each for each in passed) or id(value) in ancestors:
        return None
    if mutability_of(value) is Mutability.ATOM:
        return value
    parts, ancestors = parts_of(value).items(), (*ancestors, id(value))
    return type(value), {key: _static_part(part, passed, ancestors) for key, part in parts}


@dataclass(frozen=True)
class _CPointersGroup(Group):
    """`unused` holds the object only until it is traced, so that its arrays are not kept alive."""

    unused: list[Any] = field(default_factory=list)

    def rebuild(self, values: list[Any]) -> Any:
        return self.unused.pop().__new_from_mlir_values__(values[:-1])

    def members_of(self, value: Any) -> dict[Any, Any] | None:
        if type(value) is not self.container:
            return None
        values = _values_of(value)
        return {**dict(enumerate(values)), "the rest": _static_part(value, values)}


@dataclass(frozen=True)
class _NamedTupleGroup(Group):
    """A call may give None for the fields in `constants`, which are annotated `Constexpr`."""

    constants: dict[int, Any]

    def members_of(self, value: Any) -> dict[Any, Any] | None:
        given = super().members_of(value)
        return given and {at: self.constants.get(at) if x is None else x for at, x in given.items()}


def _classify_named(name: str, value: Any) -> Parameter:
    kind, hints = type(value), getattr(type(value), "__annotations__", {})
    names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    members, constants = {}, {}
    for at, (label, item) in enumerate(zip(kind._fields, value, strict=True)):
        annotation = resolved(getattr(hints.get(label), "__forward_arg__", hints.get(label)), names)
        members[at] = parameters.classify_annotated(f"{name}.{label}", item, annotation)
        if annotation is Constexpr:
            constants[at] = item
    return _NamedTupleGroup(kind, members, constants)


def classify(name: str, value: Any) -> Parameter | None:
    kind = type(value)
    if isinstance(value, SymInt):  # It stands for any integer that a call passes.
        return parameters.classify(name, DTYPES[f"i{value.width}"](0))
    if event := events.classify(name, value):
        return event
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return _classify_named(name, value)
    if is_library_module(kind.__module__) or isinstance(value, Numeric):
        return None
    if not hasattr(kind, "__c_pointers__"):
        return None
    values = _values_of(value)
    members: dict[Any, Parameter] = {
        index: parameters.classify(f"{name}[{index}]", each) for index, each in enumerate(values)
    }
    return _CPointersGroup(
        kind, members | {"the rest": Constant(_static_part(value, values))}, [value]
    )


CONVENTIONS = Conventions(
    widens_integers=True,
    drops_mismatched_attributes=True,
    barriers_span_fields=True,
    converts_only_numbers=True,
    checks_alignment_for_tma=True,
    tma_ignores_broadcasts=True,
    classify=classify,
)
"""What the alias's `jit`, `kernel` and `dsl_user_op` apply to the functions that they mark."""
