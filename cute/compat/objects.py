"""`export_to_c` and `load_module`, on which libraries build their caches of compiled functions.

The object file is a bundle's. Its manifest follows the ELF data, where linkers ignore it, so that
`load_module` can check the file and knows how to flatten a call's arguments.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import tvm_ffi

from cute.compiler import CompiledFunction
from cute.errors import ArgumentError
from cute.executor import is_checking
from cute.export import linker, manifest
from cute.export.building import build
from cute.export.loading import LoadedFunction, check_machine, from_library
from cute.runtime import driver, versions
from cute.runtime.cache import cached

__all__ = ["find_runtime_libraries", "load_module"]

_SEPARATOR = b"\0opencute manifest\0"


def export_to_c(
    self: CompiledFunction,
    object_file_path: str | os.PathLike[str],
    function_name: str | None = None,
    **others: Any,
) -> None:
    """Write an object file that defines ``__tvm_ffi_<function_name>``."""
    if others or Path(object_file_path).is_dir():
        raise ArgumentError(
            "export_to_c writes only TVM-FFI's object file, no header",
            fix="give the object file's path, or use cute.export.save.",
        )
    manifest.check_name(name := function_name or self.__name__)
    files = build(self, name, None, shared_library=False, hides_folders=False)
    Path(object_file_path).write_bytes(files[f"{name}.o"] + _SEPARATOR + files[f"{name}.json"])


def find_runtime_libraries(*, enable_tvm_ffi: bool = True) -> list[str]:
    """An exported object needs no run-time library."""
    return []


class Module(dict[str, LoadedFunction]):
    """Its function is both an item and an attribute, as in TVM-FFI's modules."""

    def __getattr__(self, name: str) -> LoadedFunction:
        if name not in self:
            raise AttributeError(f"the module has no function {name!r}, only {[*self]}")
        return self[name]


def load_module(file_path: str | os.PathLike[str], *, enable_tvm_ffi: bool = True) -> Any:
    """Load what `export_to_c` wrote, or a shared library that was linked from it.

    The first load of an object file links it, which needs a C compiler.
    """
    path = Path(file_path)
    if not enable_tvm_ffi or not path.is_file():
        raise ArgumentError(
            f"{path} is not a file with TVM-FFI's functions",
            fix="give what export_to_c wrote, or a shared library that is linked from it.",
        )
    if path.suffix == ".so":
        return tvm_ffi.load_module(str(path))
    code, _, text = path.read_bytes().rpartition(_SEPARATOR)
    described = manifest.parse(text)
    if not described or "name" not in described:
        raise manifest.damaged(path, "is not a complete object file of export_to_c")
    name = described["name"]
    described = manifest.decode(text, path.with_name(f"{name}.json"))
    if (digest := manifest.digest(code)) != described["files"][f"{name}.o"]:
        raise manifest.damaged(path, "does not match its digest")
    check_machine(described)
    if described["architectures"] and driver.is_hidden():
        raise ArgumentError(f"{path} is for a GPU", fix="export it again under `--cpu`.")
    if is_checking() and not described["architectures"]:
        raise ArgumentError(f"{path} cannot be checked", fix="compile the function again.")
    for parameter in described["signature"]["parameters"]:
        _allow_none_for_constants(parameter["form"])
    key = [versions.of_compiler(), digest]
    library = cached("library", key, lambda: linker.shared_library(name, code))
    return Module({name: from_library(described, library, digest)})


def _allow_none_for_constants(form: dict[str, Any]) -> None:
    """A call gives None for a `Constexpr` field, whatever it was compiled as."""
    for member in (form.get("items") or form.get("fields") or {}).values():
        if member.get("constant", "None") != "None":
            member["may_be_none"] = True
        _allow_none_for_constants(member)
