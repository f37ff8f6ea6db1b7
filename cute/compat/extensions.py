"""Attributes that CuTe DSL's classes have and ours lack. Installing the alias adds them to ours."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import FunctionType
from typing import Any

from cute.compat import arguments, block_copy, calls, dsl, element_type, out_of_bounds, pipelines
from cute.compat.members import MEMBERS
from cute.compat.vectors import Vector
from cute.core.layout import Layout
from cute.core.numeric import DType, Numeric, NumericMeta, without_weak_type
from cute.core.numeric.promotion import Rules
from cute.core.tensor import Tensor
from cute.dialects.ir import raw
from cute.dialects.ir.arithmetic import reinterpret
from cute.dialects.ir.builder import Value
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.raw import Raw
from cute.dialects.ir.types import VectorType
from cute.dialects.ir.vectors import TensorSSA, static_size
from cute.errors import ArgumentError
from cute.frontend import parameters
from cute.runtime.arguments import TensorArgument

_INTERNAL_METHODS = {"read", "write", "cast", "leaves", "sliced", "slice_at", "with_domain"}
"""CuTe DSL has no such methods, and tracing calls them too often to wrap them."""
_PACKAGES = ("cute.atom", "cute.pipeline", "cute.utils")


def ignoring_location(function: Callable[..., Any]) -> Any:
    """`function`, ignoring `loc` and `ip`: an op goes where the trace is, with the user's line."""

    @wraps(function, updated=())
    def wrapper(*args: Any, loc: Any = None, ip: Any = None, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return wrapper


def _scalar_ir_value(self: Numeric) -> Any:
    typed = without_weak_type(self)
    return type(typed)(raw.to_value(typed))


def _vector_ir_value(self: TensorSSA) -> Raw:
    return Raw.of(without_weak_type(self).value)


def _make_vector(self: TensorSSA, value: Any, shape: Any, dtype: DType | None = None) -> None:
    if isinstance(value, Value):
        return self._set(value=value, type=shape)
    vector = raw.to_value(value)
    dtype = dtype or value.dtype
    if (
        vector.lanes != static_size(shape, "a TensorSSA's")
        or int(vector.element.lstrip("bfi")) != dtype.width
    ):
        raise ArgumentError(
            f"a {vector.type} is no TensorSSA of {dtype} with the shape {shape}",
            fix="give a shape of as many elements, and a type that is as wide.",
        )
    return self._set(value=reinterpret(vector, dtype), type=VectorType(dtype, Layout(shape).shape))


_PROTOCOL = {
    "__extract_mlir_values__": dsl.own_values,
    "__new_from_mlir_values__": dsl.with_values,
}

_ADDED: dict[type, dict[str, Any]] = {
    NumericMeta: {
        "mlir_type": property(raw.mlir_type),
    },
    Numeric: {
        **_PROTOCOL,
        "ir_value": _scalar_ir_value,
        "type": property(lambda self: raw.mlir_type(type(self))),
    },
    TensorSSA: {**_PROTOCOL, "ir_value": _vector_ir_value, "__init__": _make_vector},
    Pointer: {
        **_PROTOCOL,
        "llvm_ptr": property(raw.llvm_pointer),
        "to_llvm_ptr": raw.llvm_pointer,
        "value_type": Pointer.dtype,
    },
    Tensor: _PROTOCOL,
    TensorArgument: {"__setattr__": element_type.set_attribute},
    Layout: _PROTOCOL,
    Raw: {},
    Vector: {},
    pipelines.Barriers: {},
}


def _ignore_locations(kind: type) -> None:
    for name, member in list(vars(kind).items()):
        if name in _INTERNAL_METHODS:
            continue
        if (
            not name.startswith("_")
            or name in ("__getitem__", "__setitem__")
            or (name == "__init__" and kind is not Layout)
        ):
            if isinstance(member, FunctionType):
                setattr(kind, name, ignoring_location(member))
            elif isinstance(member, classmethod | staticmethod):
                setattr(kind, name, type(member)(ignoring_location(member.__func__)))


def add_all() -> None:
    Rules.widen_integers = True
    parameters.CLASSIFIERS.append(arguments.classify)
    for kind, members in (
        *_ADDED.items(),
        *MEMBERS.items(),
        *block_copy.MEMBERS.items(),
        *calls.MEMBERS.items(),
        *out_of_bounds.MEMBERS.items(),
        *pipelines.MEMBERS.items(),
    ):
        for name, member in members.items():
            setattr(kind, name, member)
    public = (
        getattr(each, name) for each in map(import_module, _PACKAGES) for name in each.__all__
    )
    bases = {base for kind in public if type(kind) is type for base in kind.__mro__[:-1]}
    for kind in {*_ADDED, *bases}:
        _ignore_locations(kind)
