"""What compiled code depends on besides its program, for the keys of the cache."""

from __future__ import annotations

import importlib.util
import os
import secrets
from functools import cache
from glob import glob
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
    package, digest = os.path.dirname(errors.__file__), sha256()
    # Strings, as making hundreds of `Path`s takes longer than reading the files.
    for name in sorted(glob("**/*.py", root_dir=package, recursive=True)):
        with open(os.path.join(package, name), "rb") as file:
            digest.update(f"{name}\0".encode() + file.read())
            # Then this process may be running older code.
            if os.fstat(file.fileno()).st_ctime > errors.IMPORTED_AT:
                digest.update(secrets.token_bytes())
    bindings = importlib.util.find_spec("mlir._mlir_libs._mlir")
    assert bindings and bindings.origin
    tools = (of_file(llvm_library())[1:3], of_file(bindings.origin)[1:3], tvm_ffi.__version__)
    return f"{digest.hexdigest()} {tools}"
