"""From PTX to CUBIN, with NVIDIA's assembler."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cute.dialects.ir.settings import Settings
from cute.dialects.targets.binary import Binary
from cute.dialects.targets.nvidia.toolkit import find_ptxas as find_ptxas
from cute.dialects.targets.nvidia.toolkit import major_version_of
from cute.errors import ToolchainError
from cute.isa.target import Target

_DEFAULT = Settings()
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432"}
"""With a heap of transparent huge pages, ptxas takes a fifth as many page faults."""


def static_shared_bytes(report: str, kernel: str) -> int:
    """What the kernel's own `.shared` variables take, as from inline PTX or a linked file."""
    part = report.partition(f"Compiling entry function '{kernel}'")[2]
    found = re.search(r"(\d+) bytes smem", part.partition("Compiling entry function")[0])
    return int(found[1]) if found else 0


def assemble(
    ptx: str, target: Target, settings: Settings = _DEFAULT, flags: Sequence[str] = ()
) -> Binary:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.ptx").write_text(ptx)
        command = [find_ptxas(), f"-arch={target.name}", "-v", f"-O{settings.opt_level:d}"]
        command += [
            *["-lineinfo"] * settings.line_info,
            *flags,
            "kernels.ptx",
            "-o",
            "kernels.cubin",
        ]
        environment = _HUGE_PAGES | dict(os.environ)
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, check=False
        )
        if done.returncode or not Path(folder, "kernels.cubin").exists():
            raise ToolchainError(
                f"ptxas rejected the kernels for {target.name}\n{done.stderr.strip():.2000}",
                fix="find the lines that it names in `compiled.ptx`, and check any PtxasOptions.",
            )
        code = Path(folder, "kernels.cubin").read_bytes()
        return Binary(code, done.stderr, major_version_of(command[0]))
