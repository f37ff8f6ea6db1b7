"""NVIDIA's implementation of `Backend`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cute.dialects.ir.settings import Settings
from cute.dialects.targets.binary import Binary
from cute.dialects.targets.native import Native
from cute.dialects.targets.nvidia import nvptx, ptxas
from cute.dialects.targets.nvidia.cuda import Cuda
from cute.isa.target import Target
from cute.runtime import dlpack, driver


@dataclass(frozen=True)
class NvidiaBackend:
    target: Target
    device_type = dlpack.CUDA
    suffixes = ("ptx", "cubin")

    def to_assembly(self, module: str) -> str:
        return nvptx.to_ptx(module, self.target)

    def to_binary(
        self,
        module: str,
        assembly: Callable[[], str],
        settings: Settings,
        flags: Sequence[str] = (),
    ) -> Binary:
        return ptxas.assemble(assembly(), self.target, settings, flags)

    def compiler_key(self) -> list[object]:
        return []

    def find_assembler(self) -> str:
        return ptxas.find_ptxas()

    def host_device(self, native: Native, binary: Binary) -> Cuda:
        return Cuda(native, binary)

    def load_driver(self) -> tuple[str, Callable[[str], Any]]:
        driver.library()
        return "cu", driver.address_of
