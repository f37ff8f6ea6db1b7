"""The fast path for calls with torch tensors. `dialects/targets/host/torch_calls` has its code."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_void_p, py_object
from functools import cache
from typing import Any

from cute.dialects.targets.host import torch_calls
from cute.runtime import objects, versions
from cute.runtime.cache import cached

_METH_FASTCALL = 0x80
_new_builtin = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_kept: list[object] = []
"""Builtin functions point into these objects, so they are kept alive for good."""


class _MethodDefinition(ctypes.Structure):
    """PyMethodDef"""

    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


def _has_known_layout(torch: Any) -> bool:
    """Whether this PyTorch keeps a tensor's storage, and its data, where the native code looks."""

    def word_at(address: int) -> int:
        return ctypes.c_uint64.from_address(address).value

    # The user's modes, such as one that makes tensors fake, must not see this tensor.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        with torch._C._DisableFuncTorch():
            tensor = torch.empty(1, device="cpu")
        storage = tensor.untyped_storage()
        return bool(
            word_at(id(tensor) + torch_calls.TYPE_OFFSET) == id(type(tensor))
            and word_at(id(tensor) + torch_calls.TENSOR_OFFSET) == tensor._cdata
            and word_at(tensor._cdata + torch_calls.STORAGE_OFFSET) == storage._cdata
            and word_at(storage._cdata + torch_calls.DATA_OFFSET) == storage.data_ptr()
        )


@cache
def _definition() -> int | None:
    """The address of the builtin's PyMethodDef, or None if it does not suit this PyTorch."""
    torch = sys.modules["torch"]
    library = ctypes.CDLL(torch._C.__file__)
    found = {name: getattr(library, name, None) for name in torch_calls.TORCH_IMPORTS}
    found |= {name: getattr(ctypes.pythonapi, name, None) for name in torch_calls.PYTHON_IMPORTS}
    if None in found.values() or not _has_known_layout(torch):
        return None
    symbols = {name: ctypes.cast(each, c_void_p) for name, each in found.items() if each}
    code = cached("torch", [versions.of_compiler(), objects.processor()], torch_calls.build)
    linked = objects.LinkedObject(code, symbols)
    name = torch_calls.ENTRY
    definition = _MethodDefinition(name.encode(), linked.address_of(name), _METH_FASTCALL)
    _kept.append((linked, definition))
    return ctypes.addressof(definition)


def fast_path(
    direct: Callable[..., Any],
    general: Callable[..., Any],
    is_array: Sequence[bool],
    written: Sequence[int],
) -> Callable[..., Any]:
    """A function that does what `general` does, but calls `direct` for ordinary torch tensors.

    It must be given exactly one argument for each item of `is_array`.
    """
    if (definition := _definition()) is None:
        return general
    roles = bytes(
        (torch_calls.WRITTEN if at in written else torch_calls.READ) if each else torch_calls.OTHER
        for at, each in enumerate(is_array)
    )
    state = direct, general, sys.modules["torch"].Tensor, roles
    builtin: Callable[..., Any] = _new_builtin(definition, state, None)
    return builtin
