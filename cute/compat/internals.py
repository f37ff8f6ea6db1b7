"""Private names of CuTe DSL that libraries use or patch as they are imported."""

from __future__ import annotations

from typing import Any

from cute.compat.dsl import extract_mlir_values
from cute.compat.unsupported import Unsupported
from cute.core.swizzle import ComposedLayout as _ComposedLayout
from cute.core.tensor import Tensor as _Tensor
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


class DSLPreprocessor:
    """A stub that is never called, so patching it has no effect."""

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
