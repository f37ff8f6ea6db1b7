"""What the compiler asks of a GPU vendor's back end, and the table of back ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from cute.dialects.ir.settings import Settings
from cute.dialects.targets.binary import Binary
from cute.dialects.targets.host.device import Device
from cute.dialects.targets.native import Native
from cute.dialects.targets.nvidia.backend import NvidiaBackend
from cute.isa.target import Target


class Backend(Protocol):
    """Compiles a module's kernels for one target, and has the host function launch them."""

    @property
    def device_type(self) -> int:
        """DLPack's code for the vendor's GPUs."""

    def to_assembly(self, module: str) -> str:
        """Lower the kernels in the text of a module, which has no tile ops left."""

    def assemble(self, text: str, settings: Settings, flags: Sequence[str] = ()) -> Binary:
        """Run the assembler, with the user's `flags`."""

    def find_assembler(self) -> str:
        """The path of the assembler. Its version is part of a cached binary's key."""

    def host_device(self, native: Native, binary: Binary) -> Device:
        """The emitter of the host function's driver calls, which load `binary` and launch its
        kernels.
        """

    def load_driver(self) -> tuple[str, Callable[[str], Any]]:
        """Load the driver.

        Returns the prefix of its symbols, and a function that resolves a symbol.
        """


_BACKENDS: dict[str, Callable[[Target], Backend]] = {"nvidia": NvidiaBackend}


def backend_for(target: Target) -> Backend:
    return _BACKENDS[target.vendor](target)
