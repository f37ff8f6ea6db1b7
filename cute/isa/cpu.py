"""Which GPU the CPU stands for."""

from __future__ import annotations

import os

from cute.errors import ArchitectureError
from cute.isa.nvidia.targets import DEFAULT
from cute.isa.target import Target, named

SETTING = "CUTE_ARCH"


def cpu_target() -> Target:
    """The target of kernels that run on the CPU: the one that `CUTE_ARCH` names, or sm_90a."""
    name = os.environ.get(SETTING, "").strip()
    try:
        return named(name) if name else DEFAULT
    except ArchitectureError as error:
        raise ArchitectureError(
            f"{SETTING} is {name!r}, which is not a supported architecture", fix=error.fix
        ) from None
