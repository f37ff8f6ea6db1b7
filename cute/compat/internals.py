"""Private names of CuTe DSL that libraries use or patch as they are imported."""

from __future__ import annotations

from typing import Any

from cute.compat import patching
from cute.compat.dsl import extract_mlir_values
from cute.compat.unsupported import Unsupported, UnsupportedError
from cute.core.swizzle import ComposedLayout as _ComposedLayout
from cute.core.tensor import Tensor
from cute.dialects.ir import raw

__all__ = [
    "AcceptableNumericTypesForScalar",
    "DSLPreprocessor",
    "NumericToTVMFFIDtype",
    "_ComposedLayout",
    "_Tensor",
    "_convert_single_arg",
    "bitcast",
    "get_c_pointers",
    "get_mlir_types",
]

# Libraries register their own types and annotations with these. Nothing here reads them.
AcceptableNumericTypesForScalar: list[type] = []
NumericToTVMFFIDtype: dict[type, str] = {}
_convert_single_arg = Unsupported("cutlass.cute._tvm_ffi_args_spec_converter._convert_single_arg")


class _StandsForTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or issubclass(subclass, Tensor)

    def __getattr__(cls, name: str) -> Any:
        return getattr(Tensor, name)

    def __setattr__(cls, name: str, member: Any) -> None:
        super().__setattr__(name, member)
        patching.extend(Tensor, name, member)


class _Tensor(metaclass=_StandsForTensor):
    """Libraries give tensors their own methods through this. Native functions do not see those."""


class DSLPreprocessor:
    """It is never run, so patching it has no effect."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise UnsupportedError.of("cutlass.base_dsl.ast_preprocessor.DSLPreprocessor")

    visit_If = Unsupported("cutlass.base_dsl.ast_preprocessor.DSLPreprocessor.visit_If")


def get_mlir_types(x: Any) -> list[Any]:
    return [value.type for value in extract_mlir_values(x)]


def get_c_pointers(x: Any) -> list[Any]:
    if isinstance(x, tuple | list) and not hasattr(x, "__c_pointers__"):
        return [each for item in x for each in get_c_pointers(item)]
    return list(x.__c_pointers__()) if hasattr(x, "__c_pointers__") else []


def bitcast(src: Any, res_elem_type: Any) -> Any:
    """The bits of a scalar, or of each element of a vector, as an MLIR type that is as wide."""
    lanes = raw.to_value(src).lanes
    result = raw.upstream("ir").VectorType.get([lanes], res_elem_type) if lanes else res_elem_type
    return raw.build(raw.upstream("dialects.arith").bitcast, result, src)
