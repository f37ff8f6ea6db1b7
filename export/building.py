"""From compiled functions to the contents of a bundle's files."""

from __future__ import annotations

import platform
import re
import sys
from dataclasses import replace
from typing import Any

from cute.compiler.program import Program, Runner
from cute.dialects.targets import portable
from cute.dialects.targets.host.exported import entries
from cute.dialects.targets.host.exported.drivers import DRIVERS
from cute.dialects.targets.host.exported.launches import describe_launches
from cute.dialects.targets.host.exported.signature import Signature
from cute.dialects.targets.host.exported.variants import Build, compile_variant
from cute.executor.loading import portable_bitcode
from cute.export import grouping, linker, manifest
from cute.export.header import header_for
from cute.runtime import dlpack

_FOLDER_OF_A_LOCATION = re.compile(r'(?<=loc\(")[^"\n]*/(?=[^"/\n]*":\d+:\d+)')


def _without_folders(program: Program) -> Program:
    """Messages and line tables name source files, but must not say where this machine has them."""
    text = _FOLDER_OF_A_LOCATION.sub("", program.trace.mlir)
    return Program(replace(program.trace, mlir=text), program.options)


class _Bundle:
    def __init__(self, name: str, hides_folders: bool) -> None:
        self.name, self.hides_folders = name, hides_folders
        self.files: dict[str, bytes] = {}
        self.variants: list[entries.Variant] = []
        self._cpu_programs: list[Program] = []

    def add(self, group: grouping.Group, stem: str) -> None:
        variant = entries.Variant(group.description | {"architectures": {}}, [])
        self.variants.append(variant)
        for each in group.functions:
            program = _without_folders(each._program) if self.hides_folders else each._program
            suffix = f".{each.arch}"
            built = self._build(variant, program, stem + suffix * (len(group.functions) > 1))
            variant.builds.append(built)

    def _build(self, variant: entries.Variant, program: Program, stem: str) -> Build:
        on_gpu = variant.is_on_gpu
        device_type = dlpack.DEVICE_TYPES[variant.description["device"]]
        runner = Runner(device_type, as_loops=program.has_pure_kernels and not on_gpu)
        (text, cpu), target = program.source_for(runner, is_portable=True), program.target
        binary = None
        if program.trace.has_kernels and on_gpu:
            binary, span = program.binary, DRIVERS[target.vendor].capabilities(target)
            source, code = program.backend.suffixes
            self.files[f"{stem}.{code}"] = binary.code
            self.files[f"{stem}.{source}"] = program.assembly.encode()
            variant.description["architectures"][target.name] = {
                code: f"{stem}.{code}",
                source: f"{stem}.{source}",
                "runs_on": [span[0], span[-1]],
                **describe_launches(text, target, binary),
            }
        elif program.trace.has_kernels:
            self._cpu_programs.append(program)
        entry = f"variant.{len(self.variants)}.{target.name}"
        return compile_variant(entry, text, target, device_type, binary, cpu)

    def link(self, signature: Signature) -> bytes:
        public = {
            entries.TVM_FFI: f"__tvm_ffi_{self.name}",
            entries.LAUNCH: f"{self.name}_launch",
            entries.LAST_ERROR: f"{self.name}_last_error",
        }
        parts = [entries.compile_entries(self.name, signature, self.variants)]
        parts += [build.bitcode for each in self.variants for build in each.builds]
        if self._cpu_programs:
            needs_executor = any(each.has_other_kernels for each in self._cpu_programs)
            parts.append(portable_bitcode(parts, pool_only=not needs_executor))
        return portable.linked_object(parts, public)

    def describe_variants(self) -> dict[str, Any]:
        """An only variant is described by the manifest's own keys, as in format version 1."""
        described = [each.description for each in self.variants]
        if len(described) == 1:
            return {"architectures": described[0]["architectures"]}
        builds = (item for each in described for item in each["architectures"].items())
        spans = {arch: {"runs_on": build["runs_on"]} for arch, build in builds}
        return {"architectures": spans, "variants": described}


def build(
    compiled: Any,
    name: str,
    device: str | None,
    shared_library: bool,
    *,
    hides_folders: bool = True,
) -> dict[str, bytes]:
    """Without `hides_folders`, the kernels need not be compiled again."""
    interface, groups = grouping.variants_of(compiled, device)
    if shared_library:
        linker.find_c_compiler()  # Fail early, before the slow build.
    signature = Signature(interface["arguments"], interface["result"])
    bundle = _Bundle(name, hides_folders)
    for index, group in enumerate(groups):
        bundle.add(group, name + f".v{index}" * (len(groups) > 1))
    files, code = bundle.files, bundle.link(signature)
    on_gpu = any(each.is_on_gpu for each in bundle.variants)
    files |= {f"{name}.o": code, f"{name}.h": header_for(name, signature, on_gpu).encode()}
    if shared_library:
        files[f"{name}.so"] = linker.shared_library(name, code)
    description = {
        "name": name,
        "platform": f"{sys.platform}-{platform.machine()}",
        "device": next((x.description["device"] for x in bundle.variants if x.is_on_gpu), "cpu"),
        "signature": interface,
        **bundle.describe_variants(),
    }
    return files | {f"{name}.json": manifest.encode(description, files)}
