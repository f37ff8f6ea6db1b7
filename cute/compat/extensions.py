"""Members that CuTe DSL's classes have and ours lack. Importing `cutlass` adds them to ours."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

from cute.compat import (
    block_copy,
    cute_nvgpu,
    dsl,
    out_of_bounds,
    patching,
    pipelines,
)
from cute.compat.experimental import arrays
from cute.compat.members import MEMBERS
from cute.compat.vectors import Vector
from cute.core.layout import Layout
from cute.core.numeric import DType, Numeric, NumericMeta, without_weak_type
from cute.core.tensor import Tensor
from cute.dialects.ir import raw
from cute.dialects.ir.arithmetic import reinterpret
from cute.dialects.ir.builder import Value
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.raw import Raw
from cute.dialects.ir.types import VectorType
from cute.dialects.ir.vectors import TensorSSA, static_size
from cute.errors import ArgumentError
from cute.utils import PersistentTileSchedulerParams, SmemAllocator

_WITH_LOCATION = {
    *("__getitem__", "__setitem__", "load", "store", "fill", "toint", "align"),
    *("to", "bitcast", "reshape", "broadcast_to", "reduce", "get_hier_coord", "get_flat_coord"),
    *("get", "set", "get_slice", "retile", "partition_S", "partition_D"),
    *(f"{name}_{x}" for name in ("make_fragment", "partition", "partition_shape") for x in "ABC"),
    *("create", "advance", "reverse", "reset", "reset_count", "arrive", "arrive_and_wait", "sync"),
    *("wait", "try_wait", "wait_and_advance", "release", "commit", "tail"),
    *("acquire", "try_acquire", "acquire_and_advance", "make_participants"),
    *(f"producer_{x}" for x in ("acquire", "try_acquire", "commit", "get_barrier", "tail")),
    *(f"consumer_{x}" for x in ("wait", "try_wait", "release", "get_barrier")),
    *("get_grid_shape", "get_current_work", "initial_work_tile_info", "advance_to_next_work"),
    *("allocate", "allocate_array", "allocate_tensor"),
    *("get_tensormap_ptr", "init_tensormap_from_atom", "update_tensormap"),
    *("fence_tensormap_initialization", "fence_tensormap_update"),
}
"""The methods that build ops in CuTe DSL, to which programs pass on `loc` and `ip`."""
_CONSTRUCTED_WITH_LOCATION = (Numeric, TensorSSA, PersistentTileSchedulerParams, SmemAllocator)
_PACKAGES = ("cute.atom", "cute.pipeline", "cute.utils")


def _scalar_ir_value(self: Numeric) -> Any:
    typed = without_weak_type(self)
    return raw.as_result((typed.storage or type(typed))(raw.to_value(typed)))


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
    Layout: _PROTOCOL,
}


@cache
def add_all() -> None:
    """Called when `cutlass` is first imported."""
    for table in (
        _ADDED,
        MEMBERS,
        arrays.MEMBERS,
        block_copy.MEMBERS,
        cute_nvgpu.MEMBERS,
        out_of_bounds.MEMBERS,
        pipelines.MEMBERS,
    ):
        for kind, members in table.items():
            for name, member in members.items():
                patching.extend(kind, name, member)
    public = (
        getattr(each, name) for each in map(import_module, _PACKAGES) for name in each.__all__
    )
    bases = {base for kind in public if type(kind) is type for base in kind.__mro__[:-1]}
    for kind in {*_ADDED, *bases}:
        for name in _WITH_LOCATION & vars(kind).keys():
            patching.accept_locations(kind, name)
    for kind in _CONSTRUCTED_WITH_LOCATION:
        patching.accept_locations(kind, "__init__")
    for kind in (
        Raw,
        Vector,
        pipelines.Barriers,
        pipelines.TmemBarriers,
    ):  # Only programs for the alias have these.
        for name in [*vars(kind)]:
            if name in ("__init__", "__getitem__") or not name.startswith("_"):
                patching.accept_locations(kind, name)
