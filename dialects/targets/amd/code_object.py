"""Linking a code object, and reading what its metadata says of each kernel."""

from __future__ import annotations

import json
import struct
import tempfile
from pathlib import Path
from typing import NamedTuple

from cute.dialects.targets.amd import toolkit
from cute.dialects.targets.binary import Binary
from cute.errors import ToolchainError

_METADATA_NOTE = struct.pack("<I", 32) + b"AMDGPU\0\0"
"""The type and the name of the ELF note. Its size comes just before them."""


class KernelUsage(NamedTuple):
    """The fields have the names that the metadata gives them. `vgpr_count` includes the AGPRs."""

    vgpr_count: int
    agpr_count: int
    sgpr_count: int
    vgpr_spill_count: int
    sgpr_spill_count: int
    group_segment_fixed_size: int
    private_segment_fixed_size: int


def usage_in(report: str, kernel: str) -> KernelUsage:
    return KernelUsage(**json.loads(report)[kernel])


def _report(code: bytes) -> str:
    at = code.index(_METADATA_NOTE)
    start, (size,) = at + len(_METADATA_NOTE), struct.unpack_from("<I", code, at - 4)
    kernels = toolkit.package("msgpack").unpackb(code[start : start + size])["amdhsa.kernels"]
    usages = {x[".name"]: {name: x[f".{name}"] for name in KernelUsage._fields} for x in kernels}
    return json.dumps(usages, indent=1)


def link(object_file: bytes) -> Binary:
    """The report is JSON, with each kernel's `KernelUsage`."""
    command = [toolkit.find_linker(), "-shared", "--no-undefined", "kernels.o", "-o", "kernels.so"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.o").write_bytes(object_file)
        done = toolkit.run_linker(*command, folder=folder)
        if done.returncode:
            raise ToolchainError(
                f"ld.lld could not link the kernels\n{done.stderr.strip():.2000}",
                fix="check what cute.ffi links, or install newer ROCm device libraries.",
            )
        code = Path(folder, "kernels.so").read_bytes()
    return Binary(code, _report(code))
