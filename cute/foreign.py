"""The foreign function interface: calling C functions from traced code."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cute.core.numeric import DType, Float32, Float64, Int32, Int64, Uint32, Uint64
from cute.core.tensor import AddressSpace
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import current
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.types import register_text
from cute.dialects.ir.vectors import as_word
from cute.errors import ArgumentError
from cute.tensor import check_pointer

__all__ = ["ffi"]

_SCALARS = (Int32, Uint32, Int64, Uint64, Float32, Float64)


def _address(x: Any) -> tuple[str, Any]:
    """The pointer's kind, which decides how it is converted to a generic one, and its address."""
    pointer = check_pointer(x, "the argument")
    if pointer.type.swizzle:
        raise ArgumentError(f"C cannot swizzle {pointer}", fix="pass cute.recast_ptr(pointer).")
    return "shared" if pointer.memspace is AddressSpace.smem else "ptr", Int64(pointer.toint())


def ffi(
    *,
    name: str,
    params_types: Sequence[Any] = (),
    return_type: DType | None = None,
    source: str | os.PathLike[str] | None = None,
) -> Callable[..., Any]:
    """Declare a C function, to call in traced code.

    Nothing checks that the types are the function's own.

    Args:
        name: The function's symbol.
        params_types: The type of each parameter: a 32- or 64-bit number, or `cute.Pointer`.
        return_type: A 32- or 64-bit number, or None for ``void``.
        source: Where the function is. For host code it is a shared library, by default the process.
            For a kernel it is a file of LLVM bitcode or text for NVPTX, by default libdevice; such
            a kernel runs only on a GPU.

    Returns:
        A Python function that emits the call.

    Raises:
        ArgumentError: If `name` is not a C identifier, or a type is not one of those.
    """
    kinds = list(params_types) if isinstance(params_types, Sequence) else [None]
    if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII) or not (
        {*kinds} <= {*_SCALARS, Pointer} and return_type in (*_SCALARS, None)
    ):
        raise ArgumentError(
            f"no C function can be {name!r}, from {params_types} to {return_type}",
            fix=f"give its symbol, and use cute.Pointer for parameters or any of {_SCALARS}.",
        )
    path = "" if source is None else os.path.expanduser(source)
    path = str(Path(path).resolve()) if Path(path).is_file() else path

    def call(*arguments: Any) -> Any:
        if len(arguments) != len(kinds):
            raise ArgumentError(
                f"{name} takes {len(kinds)} arguments, but was given {len(arguments)}",
                fix=f"pass {kinds}.",
            )
        given = [
            _address(x) if kind is Pointer else (register_text(kind), kind(x))
            for kind, x in zip(kinds, arguments, strict=True)
        ]
        result = register_text(return_type) if return_type else "void"
        made = current().emit(
            "cute.call",
            result if return_type else "i1",
            words=[as_word(x) for _, x in given],
            symbol=name,
            source=path,
            types=" ".join([result, *(text for text, _ in given)]),
        )
        return scalar(made, return_type) if return_type else None

    call.__name__ = call.__qualname__ = name
    return call
