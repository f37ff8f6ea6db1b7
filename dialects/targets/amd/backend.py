"""AMD's implementation of `Backend`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from cute.dialects.ir.settings import Settings
from cute.dialects.targets.amd import code_object, codegen, toolkit
from cute.dialects.targets.amd.hip import Hip
from cute.dialects.targets.binary import Binary
from cute.dialects.targets.native import Native
from cute.dialects.targets.stages import run_in_subprocess
from cute.isa.target import Target
from cute.runtime import dlpack, hip, versions

_Code = TypeVar("_Code", str, bytes)


@dataclass(frozen=True)
class AmdBackend:
    target: Target
    device_type = dlpack.ROCM
    suffixes = ("s", "hsaco")

    def _generate(self, stage: Callable[[str, Target], _Code], module: str) -> _Code:
        """In a child process, as LLVM exits on code that it cannot select instructions for."""
        toolkit.package("llvmlite.binding")  # Here, so that each child need not import it.
        return run_in_subprocess(stage, module, self.target)

    def to_assembly(self, module: str) -> str:
        return self._generate(codegen.to_assembly, module)

    def to_binary(
        self,
        module: str,
        assembly: Callable[[], str],
        settings: Settings,
        flags: Sequence[str] = (),
    ) -> Binary:
        """LLVM emits the object file directly, so there is no assembler to take `flags`."""
        return code_object.link(self._generate(codegen.to_object, module))

    def compiler_key(self) -> list[object]:
        folder = toolkit.device_libraries()
        libraries = folder and versions.of_file(folder / "ocml.bc")
        return [toolkit.package("llvmlite").__version__, libraries]

    def find_assembler(self) -> str:
        return toolkit.find_linker()

    def host_device(self, native: Native, binary: Binary) -> Hip:
        return Hip(native, binary)

    def load_driver(self) -> tuple[str, Callable[[str], Any]]:
        hip.library()
        return "hip", hip.address_of
