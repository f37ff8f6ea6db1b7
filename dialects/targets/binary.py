"""The output of a back end's assembler."""

from __future__ import annotations

from typing import NamedTuple


class Binary(NamedTuple):
    """The machine code of a module's kernels, such as a CUBIN.

    `report` is the assembler's text: each kernel's registers, stack frame and spills, and warnings.
    `driver_version` is the major version of the oldest driver that can load it.
    """

    code: bytes
    report: str
    driver_version: int = 0
