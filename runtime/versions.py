"""What compiled code depends on besides its program, for the keys of the cache."""

from __future__ import annotations

import importlib.util
import marshal
import os
import secrets
from functools import cache
from hashlib import sha256
from operator import attrgetter
from pathlib import Path

import tvm_ffi

from cute import errors, llvm_library


def of_file(path: str | Path) -> tuple[object, ...]:
    """A fingerprint that changes whenever the file is written or replaced."""
    status = os.stat(path)
    return os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ino


def _sources(folder: str) -> list[str]:
    """A recursive glob, or hundreds of `Path`s, would take longer than reading the files."""
    found, pending = [], [folder]
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.name.endswith(".py"):
                    found.append(entry.path)
                elif entry.name != "__pycache__" and entry.is_dir():
                    pending.append(entry.path)
    return sorted(found)


@cache
def of_source() -> str:
    """A digest of this package's source text, which is the same wherever it is installed."""
    digest = sha256()
    for path in _sources(os.path.dirname(errors.__file__)):
        with open(path, "rb") as file:
            digest.update(file.read())
    return digest.hexdigest()


@cache
def of_compiler() -> str:
    """A fingerprint of this package's source, LLVM, MLIR and TVM-FFI."""
    paths = _sources(os.path.dirname(errors.__file__))
    # Every write changes `st_ctime`, and nothing can set it back.
    states = [*map(attrgetter("st_size", "st_mtime_ns", "st_ctime_ns"), map(os.stat, paths))]
    digest = sha256(marshal.dumps((paths, states), 2))
    # If a file changed after the import, this process may be running older code.
    if max(changed for *_, changed in states) / 1e9 > errors.IMPORTED_AT:
        digest.update(secrets.token_bytes())
    bindings = importlib.util.find_spec("mlir._mlir_libs._mlir")
    assert bindings and bindings.origin
    tools = (
        of_file(llvm_library.installed())[1:3],
        of_file(bindings.origin)[1:3],
        tvm_ffi.__version__,
    )
    return f"{digest.hexdigest()} {tools}"
