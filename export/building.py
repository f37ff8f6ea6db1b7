"""From compiled functions to the contents of a bundle's files."""

from __future__ import annotations

import platform
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cute.compiler.compiled import CompiledFunction
from cute.compiler.program import Program, Runner
from cute.dialects.targets import portable
from cute.dialects.targets.host.exported import entries
from cute.dialects.targets.host.exported.launches import describe_launches
from cute.dialects.targets.host.exported.signature import Signature
from cute.dialects.targets.host.exported.variants import Variant, compile_variant
from cute.errors import ArgumentError
from cute.executor.loading import portable_bitcode
from cute.export import linker, manifest
from cute.export.header import header_for
from cute.export.interface import interface_of
from cute.isa.nvidia.targets import runs_on
from cute.runtime import dlpack

_FOLDER_OF_A_LOCATION = re.compile(r'(?<=loc\(")[^"\n]*/(?=[^"/\n]*":\d+:\d+)')


def _is_for_gpu(function: CompiledFunction, device: str | None) -> bool:
    return function._program.exports_for_gpu if device is None else device == "cuda"


def _as_list(compiled: Any, device: str | None) -> list[CompiledFunction]:
    functions = list(compiled) if isinstance(compiled, list | tuple) else [compiled]
    if not functions or not all(isinstance(each, CompiledFunction) for each in functions):
        raise ArgumentError(
            f"cannot export {compiled!r:.100}",
            fix="pass what cute.compile returns, or a list of one for each architecture.",
        )
    archs = [each.arch for each in functions]
    are_for_gpus = all(_is_for_gpu(each, device) for each in functions)
    if len(functions) > 1 and (not are_for_gpus or len(set(archs)) < len(archs)):
        targets = (each.arch if _is_for_gpu(each, device) else "the CPU" for each in functions)
        raise ArgumentError(
            f"one bundle cannot hold functions for {', '.join(targets)}",
            fix="compile each for another cute.GPUArch; give other functions names of their own.",
        )
    return sorted(functions, key=lambda each: (each._program.target.generation, each.arch))


def _common_interface(functions: Sequence[CompiledFunction]) -> dict[str, Any]:
    first, *others = interfaces = list(map(interface_of, functions))
    for arguments in zip(*(each["arguments"] for each in interfaces), strict=False):
        if any(each.get("written") for each in arguments):
            for each in arguments:
                each["written"] = True
    for function, other in zip(functions[1:], others, strict=True):
        _merge_compile_time_parameters(first, other)
        for key, value in first.items():
            if other[key] != value:
                raise ArgumentError(
                    f"the functions for {functions[0].arch} and {function.arch} differ in their "
                    f"{key}\n{value!s:.1000}\n{other[key]!s:.1000}",
                    fix="compile them all with the same run-time arguments.",
                )
    return first


def _merge_compile_time_parameters(*interfaces: dict[str, Any]) -> None:
    """If compile-time parameters differ between architectures, as tile sizes do, a call must omit
    them.
    """
    if interfaces[0]["parameters"] != interfaces[1]["parameters"]:
        for each in interfaces:
            each["parameters"] = [x for x in each["parameters"] if not x["left_out"]]


def _without_folders(program: Program) -> Program:
    """Messages and line tables name source files, but must not say where this machine has them."""
    text = _FOLDER_OF_A_LOCATION.sub("", program.trace.mlir)
    return Program(replace(program.trace, mlir=text), program.options)


class _Bundle:
    def __init__(self, name: str, on_gpu: bool) -> None:
        self.name, self.on_gpu = name, on_gpu
        self.files: dict[str, bytes] = {}
        self.architectures: dict[str, Any] = {}
        self.variants: list[Variant] = []
        self.support: list[bytes] = []

    def add(self, program: Program, stem: str) -> None:
        device_type = dlpack.CUDA if self.on_gpu else dlpack.CPU
        runner = Runner(device_type, as_loops=program.has_pure_kernels and not self.on_gpu)
        (text, cpu), target = program.source_for(runner, is_portable=True), program.target
        binary = None
        if program.trace.has_kernels and self.on_gpu:
            binary = program.binary
            self.files |= {f"{stem}.cubin": binary.code, f"{stem}.ptx": program.assembly.encode()}
            self.architectures[target.name] = {
                "cubin": f"{stem}.cubin",
                "ptx": f"{stem}.ptx",
                "runs_on": [runs_on(target)[0], runs_on(target)[-1]],
                **describe_launches(text, target, binary),
            }
        elif program.trace.has_kernels:
            self.support = [portable_bitcode(pool_only=not program.has_other_kernels)]
        self.variants.append(compile_variant(text, target, device_type, binary, cpu))

    def link(self, signature: Signature) -> bytes:
        public = {
            entries.TVM_FFI: f"__tvm_ffi_{self.name}",
            entries.LAUNCH: f"{self.name}_launch",
            entries.LAST_ERROR: f"{self.name}_last_error",
        }
        first = entries.compile_entries(signature, self.variants, self.on_gpu)
        parts = [first, *(each.bitcode for each in self.variants), *self.support]
        return portable.linked_object(parts, public)


def build(compiled: Any, name: str, device: str | None, shared_library: bool) -> dict[str, bytes]:
    if device not in (None, "cuda", "cpu"):
        raise ArgumentError(
            f"cannot export for the device {device!r:.80}", fix='pass "cuda" or "cpu".'
        )
    functions = _as_list(compiled, device)
    if shared_library:
        linker.find_c_compiler()  # Fail early, before the slow build.
    interface = _common_interface(functions)
    signature = Signature(interface["arguments"], interface["result"])
    bundle = _Bundle(name, _is_for_gpu(functions[0], device))
    for each in functions:
        bundle.add(_without_folders(each._program), name + f".{each.arch}" * (len(functions) > 1))
    files, code = bundle.files, bundle.link(signature)
    files |= {f"{name}.o": code, f"{name}.h": header_for(name, signature, bundle.on_gpu).encode()}
    if shared_library:
        files[f"{name}.so"] = linker.shared_library(name, code)
    description = {
        "name": name,
        "platform": f"{sys.platform}-{platform.machine()}",
        "device": "cuda" if bundle.on_gpu else "cpu",
        "signature": interface,
        "architectures": bundle.architectures,
    }
    return files | {f"{name}.json": manifest.encode(description, files)}
