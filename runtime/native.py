"""Calling native code through TVM-FFI, and getting its errors back as `CuteError`s."""

from __future__ import annotations

from ctypes import c_void_p
from typing import Any

import tvm_ffi

from cute import errors
from cute.errors import CuteError


def error_kind(error: type[CuteError] | str) -> str:
    """The name under which native code raises `error`."""
    return f"cute.{error if isinstance(error, str) else error.__name__}"


for _name in errors.__all__:
    tvm_ffi.register_error(error_kind(_name), getattr(errors, _name))


def function_at(address: c_void_p, owner: object) -> Any:
    """A `tvm_ffi.Function`, which keeps the `owner` of its code alive."""
    return tvm_ffi.Function.__from_extern_c__(address.value, keep_alive_object=owner)
