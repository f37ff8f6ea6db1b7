"""What compiled code depends on besides its program, for the keys of the cache."""

from __future__ import annotations

import importlib.util
import os
import secrets
from functools import cache
from hashlib import sha256
from pathlib import Path

import tvm_ffi

from cute import errors


def of_file(path: str | Path) -> tuple[object, ...]:
    """It changes whenever the file is written or replaced."""
    status = os.stat(path)
    return os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ino


def llvm_library() -> Path:
    package = importlib.util.find_spec("llvm")
    assert package and package.origin
    return Path(package.origin).parent / "lib/libLLVM.so"


@cache
def of_compiler() -> str:
    """This package's source, LLVM, MLIR and TVM-FFI."""
    package, digest = Path(errors.__file__).parent, sha256()
    # A glob does not go down the links to the folders at the top level, unless it names them.
    for file in sorted([*package.glob("*.py"), *package.glob("*/**/*.py")]):
        digest.update(f"{file.relative_to(package)}\0".encode() + file.read_bytes())
        if file.stat().st_ctime > errors.IMPORTED_AT:  # So this process may be running older code.
            digest.update(secrets.token_bytes())
    bindings = importlib.util.find_spec("mlir._mlir_libs._mlir")
    assert bindings and bindings.origin
    tools = (of_file(llvm_library())[1:3], of_file(bindings.origin)[1:3], tvm_ffi.__version__)
    return f"{digest.hexdigest()} {tools}"
