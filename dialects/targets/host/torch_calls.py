"""A Python builtin that checks the torch tensors of a call, and tells autograd which it wrote.

DLPack says neither that a view is lazily negated nor that a slice's storage was freed. Asking each
tensor from Python would take as long as the rest of the call, so this code asks PyTorch's C++.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cute.core.numeric import Int32, Int64, Uint8, select
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Function, current
from cute.dialects.ir.control import arguments_of, only_if
from cute.dialects.targets.machine import new_module, object_code
from cute.dialects.targets.native import Native, array, load, store

ENTRY = "call_with_tensors"
OTHER, READ, WRITTEN = range(3)
"""The roles of an argument: not a tensor, a tensor that is only read, or one that is written."""

TYPE_OFFSET, TENSOR_OFFSET, STORAGE_OFFSET, DATA_OFFSET = 8, 16, 16, 16
"""Byte offsets of: a PyObject's type; a tensor object's at::Tensor, which points to a TensorImpl;
the TensorImpl's StorageImpl pointer; and the StorageImpl's data pointer.
"""

_IS_NEG = "_ZN2at6native6is_negERKNS_6TensorE"
_IS_INFERENCE = "_ZN2at6native12is_inferenceERKNS_6TensorE"
_BUMP_VERSION = "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"
TORCH_IMPORTS = (_IS_NEG, _IS_INFERENCE, _BUMP_VERSION)
PYTHON_IMPORTS = ("PyBytes_AsString", "PyObject_Vectorcall", "PyTuple_GetItem", "PyType_IsSubtype")


@contextmanager
def _each_argument(arguments: Any, roles: Any, count: Any) -> Iterator[tuple[Any, Any]]:
    """A run-time loop, whose body gets a PyObject and its role."""
    builder = current()
    loop = builder.operation("scf.for", (), [value_of(x, Int64) for x in (0, count, 1)], regions=1)
    block = loop.regions[0].blocks.append(builder.type("i64"), arg_locs=[builder.here()])
    with builder.entering(builder.inner_scope(block)) as scope:
        index = scalar(arguments_of(scope, ["i64"])[0], Int64)
        yield load(arguments + 8 * index, Int64), load(roles + index, Uint8)
        builder.operation("scf.yield")


def _is_plain(native: Native, argument: Any, tensor_type: Any) -> Any:
    """1 for a torch tensor that has data and is not negated, and 0 for any other object."""
    kind, tensor = load(argument + TYPE_OFFSET, Int64), argument + TENSOR_OFFSET
    answer = array([0], Int32)
    with only_if(native.call("PyType_IsSubtype", kind, tensor_type) != 0):
        storage = load(load(tensor, Int64) + STORAGE_OFFSET, Int64)
        with only_if(storage != 0), only_if(load(storage + DATA_OFFSET, Int64) != 0):
            store(answer, Int32(native.call(_IS_NEG, tensor, result="i8") == 0))
    return load(answer, Int32)


def _body(native: Native, state: Any, arguments: Any, count: Any) -> Any:
    direct, general, tensor_type, role_bytes = (
        native.call("PyTuple_GetItem", state, Int64(index), result="i64") for index in range(4)
    )
    roles, plain = native.call("PyBytes_AsString", role_bytes, result="i64"), array([1], Int32)
    with _each_argument(arguments, roles, count) as (argument, role), only_if(role != OTHER):
        store(plain, load(plain, Int32) & _is_plain(native, argument, tensor_type))
    is_plain = load(plain, Int32) != 0
    callee = select(is_plain, direct, general)
    result = native.call("PyObject_Vectorcall", callee, arguments, count, Int64(0), result="i64")
    with (
        only_if(is_plain & (result != 0)),
        _each_argument(arguments, roles, count) as (argument, role),
        only_if(role == WRITTEN),
        # An inference tensor has no version counter.
        only_if(native.call(_IS_INFERENCE, argument + TENSOR_OFFSET, result="i8") == 0),
    ):
        native.call(_BUMP_VERSION, argument + TENSOR_OFFSET, result="void")
    return result


def build() -> bytes:
    """An object file that defines `ENTRY`, a function with Python's METH_FASTCALL convention.

    Its `self` is the tuple ``(direct, general, torch.Tensor, roles)``, where `roles` is a `bytes`
    with an item for each argument. It calls `direct` if every tensor is one of torch's that has
    data and is not negated, and then bumps the versions of those that are written. Otherwise it
    only calls `general`.
    """
    with new_module():
        native = Native()
        with native.define(ENTRY, ["i64"] * 3, "i64", Function(is_kernel=False)) as words:
            result = _body(native, *(scalar(word, Int64) for word in words))
            current().operation("llvm.return", (), [value_of(result, Int64)])
        return object_code(ENTRY, 1, native.imports)
