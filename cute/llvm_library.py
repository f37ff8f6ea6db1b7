"""Finding libLLVM, and loading it so that ROCm's own LLVM can share the process.

Both libraries export GNU-unique symbols, which the dynamic loader merges across the whole process,
even under RTLD_LOCAL. The second to load then registers its options in the first one's tables, and
aborts. Where ROCm is installed, we load a copy of ours in which those symbols are weak instead.
MLIR then finds that copy by its soname.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import shutil
import struct
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import platformdirs

_SECTION, _SYMBOL_BYTES, _INFO_OFFSET = struct.Struct("<4xI16xQQ24x"), 24, 4
_DYNAMIC_SYMBOLS, _WEAK, _GNU_UNIQUE = 11, 2, 10


def installed() -> Path:
    package = find_spec("llvm")
    assert package and package.origin
    return Path(package.origin).parent / "lib/libLLVM.so"


def may_meet_rocm() -> bool:
    """Whether this process has loaded ROCm's LLVM, or could come to."""
    torch = PathFinder.find_spec("torch")
    folders = [f"{sys.prefix}/lib", *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
    folders += [f"{os.path.dirname(torch.origin)}/lib"] if torch and torch.origin else []
    signs = ["/dev/kfd", os.environ.get("ROCM_PATH") or "/opt/rocm"]
    signs += [f"{each}/libamd_comgr.so" for each in folders if each]
    signs += [f"{each}/_rocm_sdk_core" for each in sys.path]  # ROCm's own wheels.
    return (
        any(map(os.path.exists, signs)) or b"/libamd_comgr" in Path("/proc/self/maps").read_bytes()
    )


def _write_weakened(file: Path) -> None:
    """Copy the installed library to `file`, with its GNU-unique symbols rebound as weak."""
    shutil.copyfile(installed(), file)
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as image:
        sections, count = struct.unpack_from("<Q12xH", image, 40)
        for index in range(count):
            kind, start, size = _SECTION.unpack_from(image, sections + index * _SECTION.size)
            end = start + size * (kind == _DYNAMIC_SYMBOLS)
            for at in range(start + _INFO_OFFSET, end, _SYMBOL_BYTES):
                if image[at] >> 4 == _GNU_UNIQUE:
                    image[at] = _WEAK << 4 | image[at] & 15
        image.flush()


def _load_copy() -> ctypes.PyDLL:
    """The copy is kept beside the compiled code. Failing that, each process makes its own."""
    status = installed().stat()
    chosen = os.environ.get("CUTE_CACHE_DIR")
    folder = (
        Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("opencute")
    )
    kept = folder / f"libLLVM-{status.st_size}-{status.st_mtime_ns}.so"
    with suppress(OSError):
        if not kept.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as drafts:
                _write_weakened(draft := Path(drafts, kept.name))
                draft.replace(kept)
        return ctypes.PyDLL(str(kept))
    _write_weakened(in_memory := Path(f"/proc/self/fd/{os.memfd_create('libLLVM.so')}"))
    return ctypes.PyDLL(str(in_memory))


@cache
def load() -> ctypes.PyDLL:
    """The one libLLVM of this process. Calls keep the GIL, so that no fork finds it locked."""
    is_loaded = "mlir._mlir_libs._mlir" in sys.modules
    return _load_copy() if may_meet_rocm() and not is_loaded else ctypes.PyDLL(str(installed()))
