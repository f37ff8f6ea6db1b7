"""What the compiler asks of a GPU vendor's back end, and the table of back ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from cute.dialects.ir.settings import Settings
from cute.dialects.targets.amd.backend import AmdBackend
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

    @property
    def suffixes(self) -> tuple[str, str]:
        """Those of a file of assembly, and of a binary."""

    def to_assembly(self, module: str) -> str:
        """Lower the kernels in the text of a module, which has no tile ops left."""

    def to_binary(
        self,
        module: str,
        assembly: Callable[[], str],
        settings: Settings,
        flags: Sequence[str] = (),
    ) -> Binary:
        """The machine code of `module`. `assembly` gives the cached result of `to_assembly`, and
        `flags` are the user's, for the assembler.
        """

    def compiler_key(self) -> list[object]:
        """What `to_assembly` depends on besides this package, for the keys of the cache."""

    def find_assembler(self) -> str:
        """The path of the assembler or linker. Its version is part of a cached binary's key."""

    def host_device(self, native: Native, binary: Binary) -> Device:
        """The emitter of the host function's driver calls, which load `binary` and launch its
        kernels.
        """

    def load_driver(self) -> tuple[str, Callable[[str], Any]]:
        """Load the driver.

        Returns the prefix of its symbols, and a function that resolves a symbol.
        """


_BACKENDS: dict[str, Callable[[Target], Backend]] = {"amd": AmdBackend, "nvidia": NvidiaBackend}


def backend_for(target: Target) -> Backend:
    return _BACKENDS[target.vendor](target)
