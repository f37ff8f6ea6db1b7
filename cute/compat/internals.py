"""Private names of CuTe DSL that libraries use or patch as they are imported."""

from __future__ import annotations

from typing import Any

from cute.compat.dsl import extract_mlir_values
from cute.compat.unsupported import Unsupported
from cute.core.swizzle import ComposedLayout as _ComposedLayout
from cute.core.tensor import Tensor as _Tensor

__all__ = ["DSLPreprocessor", "_ComposedLayout", "_Tensor", "get_c_pointers", "get_mlir_types"]


class DSLPreprocessor:
    """A stub that is never called, so patching it has no effect."""

    visit_If = Unsupported("cutlass.base_dsl.ast_preprocessor.DSLPreprocessor.visit_If")


def get_mlir_types(x: Any) -> list[Any]:
    return [value.type for value in extract_mlir_values(x)]


def get_c_pointers(x: Any) -> list[Any]:
    if isinstance(x, tuple | list) and not hasattr(x, "__c_pointers__"):
        return [each for item in x for each in get_c_pointers(item)]
    return list(x.__c_pointers__()) if hasattr(x, "__c_pointers__") else []
