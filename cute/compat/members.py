"""Small attributes that CuTe DSL's types, layouts, pointers and functions have."""

from __future__ import annotations

from collections.abc import Callable
from math import gcd
from typing import Any

from cute.atom.copy import TiledCopy
from cute.atom.mma import TiledMma
from cute.compat import arguments, cuda_errors, objects
from cute.compiler import CompiledFunction
from cute.core import leaves
from cute.core.layout import Immutable, Layout, Shaped, as_layout
from cute.core.numeric import DType, Float, Float32, Int32, Integer, Numeric, NumericMeta
from cute.core.simplify import coalesce_static
from cute.core.swizzle import Swizzle
from cute.core.tensor import AddressSpace, PointerType, Tensor
from cute.dialects.ir import raw
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.vectors import TensorSSA
from cute.errors import DriverError
from cute.frontend.control import loops
from cute.runtime import dlpack
from cute.runtime.arguments import HostPointer, TensorArgument
from cute.utils.structs import RangeView


def _max_alignment(layout: Layout) -> int:
    """The longest run of contiguous elements that the layout is certain to be made of."""
    rest, run = coalesce_static(layout).leaves(), 1
    while (at := _stepping_by(run, rest)) is not None:
        extent = rest.pop(at)[0]
        run *= leaves.divisor(extent)
        if type(extent) is not int:
            break
    return gcd(run, *(leaves.divisor(stride) for _, stride in rest))


def _stepping_by(step: int, pairs: list[Any]) -> int | None:
    return next((at for at, (_, stride) in enumerate(pairs) if leaves.same(stride, step)), None)


def _as_layouts(tiler: Any) -> Any:
    if isinstance(tiler, tuple):
        return tuple(map(_as_layouts, tiler))
    return tiler if tiler is None else as_layout(tiler)


def _is_same_kind(kind: DType, other: DType) -> bool:
    return issubclass(kind, Float) == issubclass(other, Float)


def _field_pointer(field: Numeric) -> Pointer:
    if (pointer := raw.loaded_from(field)) is None:
        raise AttributeError("only a scalar field of a struct has a `ptr`")
    return pointer


def _field_pointer_getter(field: Numeric) -> Callable[[], Pointer]:
    pointer = _field_pointer(field)
    return lambda: pointer


_make_range = loops.Range.__init__


def _make_hinted_range(
    self: loops.Range, *bounds: Any, prefetch_stages: Any = None, vectorize: Any = None, **rest: Any
) -> None:
    """Neither hint changes what a loop computes."""
    _make_range(self, *bounds, **rest)


def _dtype_in_memory(tensor: Tensor) -> Any:
    if not tensor.in_memory:
        raise AttributeError("a tensor of coordinates has no `dtype`")
    return tensor.element_type


def _set_attribute(self: Tensor, name: str, value: Any) -> None:
    """CuTe DSL forgets a program's own types, so programs assign them again."""
    if name != "_dtype" or value is not self.element_type:
        Immutable.__setattr__(self, name, value)


MEMBERS: dict[type, dict[str, Any]] = {
    NumericMeta: {
        "is_integer": property(lambda kind: issubclass(kind, Integer)),
        "is_float": property(lambda kind: issubclass(kind, Float)),
        "zero": property(lambda kind: {Float: Float32, Integer: Int32}.get(kind, kind)(0)),
        "is_same_kind": _is_same_kind,
        "numpy_dtype": property(lambda kind: dlpack.numpy_dtype(kind).type),
    },
    Numeric: {
        **arguments.PROTOCOL,
        "ptr": property(_field_pointer),
        "data_ptr": property(_field_pointer_getter),
    },
    # Its text holds all that is static about it, as its type does.
    Shaped: {"type": property(str)},
    # Programs for the alias write `if bias:` to ask whether an optional tensor was passed.
    Tensor: {
        "dtype": property(_dtype_in_memory),
        "_dtype": Tensor.element_type,
        "__bool__": lambda self: True,
        "__setattr__": _set_attribute,
    },
    Layout: {"max_alignment": property(_max_alignment)},
    Pointer: {"max_alignment": Pointer.alignment},
    AddressSpace: {"__index__": lambda space: space.value},
    PointerType: {"swizzle_type": property(lambda kind: kind.swizzle or Swizzle(0, 4, 3))},
    TiledMma: {
        f"_thrfrg_{x}": lambda mma, layout, x=x: mma.tiling.thread_fragments(x, layout)
        for x in "ABC"
    },
    TensorSSA: {"maybe_downcast": lambda self: self},
    TiledCopy: {"tiler_mn": property(lambda copy: _as_layouts(copy.tiling.tiler))},
    HostPointer: {
        **arguments.PROTOCOL,
        "__extract_mlir_values__": lambda self: [self],
        "__new_from_mlir_values__": lambda self, values: values[0],
        "dtype": property(lambda self: self.type.dtype),
        "_pointer": property(lambda self: self.address),
        "memspace": property(lambda self: self.type.space),
    },
    TensorArgument: arguments.PROTOCOL,
    # A swizzle acts on whole addresses, so any start is safe that keeps its rows whole.
    RangeView: {"_alignment_for": lambda self, period: min(period, 128)},
    DriverError: {"error_code": property(cuda_errors.error_code)},
    CompiledFunction: {
        "export_to_c": objects.export_to_c,
        **{f"__{name}__": getattr(CompiledFunction, name) for name in ("cubin", "mlir", "ptx")},
    },
    loops.Range: {"__init__": _make_hinted_range},
}
