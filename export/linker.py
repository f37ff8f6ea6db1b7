"""Links an object file into a shared library. This is the only step that needs a C compiler."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from cute.errors import ToolchainError
from cute.export import glibc

_FIX = "install gcc or clang, or set CC; or leave the .so out, with shared_library=False."


def find_c_compiler() -> list[str]:
    """The command in CC, or else the first of the usual ones."""
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise ToolchainError(f"CC cannot be split into words: {error}", fix=_FIX) from None
    candidates = [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]
    for program, *flags in candidates:
        if found := shutil.which(program):
            return [os.path.abspath(found), *flags]
    tried = ", ".join(program for program, *_ in candidates)
    raise ToolchainError(f"there is no C compiler to link a .so with (tried {tried})", fix=_FIX)


def _link(folder: str, file: str, *arguments: str) -> None:
    command = [*find_c_compiler(), "-shared", f"-Wl,-soname,{file}", "-o", file, *arguments]
    # The linker would write this machine's folders into the library.
    environment = {key: value for key, value in os.environ.items() if key != "LD_RUN_PATH"}
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, check=False
        )
        if not done.returncode:
            return
        problem = done.stderr.decode(errors="replace").strip()
    except OSError as error:
        problem = str(error)
    raise ToolchainError(f"{command[0]} could not link {file}\n{problem:.2000}", fix=_FIX)


def shared_library(name: str, code: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        stubs = glibc.stub_sources()
        for file, (source, versions) in stubs.items():
            Path(folder, "stub.c").write_text(source)
            Path(folder, "stub.map").write_text(versions)
            flags = "-fPIC", "-fno-builtin", "-nostdlib", "-Wl,--version-script=stub.map"
            _link(folder, file, "stub.c", *flags)
        Path(folder, f"{name}.o").write_bytes(code)
        # `nodelete`: the CPU's idle worker threads would crash if the library were unloaded.
        flags = "-Wl,-z,defs,-z,nodelete", "-static-libgcc", "-Wl,--as-needed", f"{name}.o"
        _link(folder, f"{name}.so", *flags, *stubs)
        return Path(folder, f"{name}.so").read_bytes()
