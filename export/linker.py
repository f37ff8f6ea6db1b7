"""Links an object file into a shared library. This is the only step that needs a C compiler."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from cute.errors import ToolchainError

_FIX = "install gcc or clang, or set CC; or leave the .so out, with shared_library=False."
_LIBRARIES = ("-lm", "-ldl", "-lpthread")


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


def shared_library(name: str, code: bytes) -> bytes:
    files = f"{name}.o", f"{name}.so"
    # `nodelete`: the CPU's idle worker threads would crash if the library were unloaded.
    flags = [
        "-shared",
        "-Wl,-z,defs,-z,nodelete",
        f"-Wl,-soname,{files[1]}",
        "-o",
        files[1],
        files[0],
    ]
    command = [*find_c_compiler(), *flags, *_LIBRARIES]
    # The linker would write this machine's folders into the library.
    environment = {key: value for key, value in os.environ.items() if key != "LD_RUN_PATH"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, files[0]).write_bytes(code)
        try:
            done = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, check=False
            )
            if not done.returncode:
                return Path(folder, files[1]).read_bytes()
            problem = done.stderr.decode(errors="replace").strip()
        except OSError as error:
            problem = str(error)
    raise ToolchainError(f"{command[0]} could not link {files[1]}\n{problem:.2000}", fix=_FIX)
