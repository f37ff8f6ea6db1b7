"""From LLVM IR to assembly or an object file, with llvmlite.

The LLVM under our MLIR is the same version, but was built without the AMDGPU target.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from cute.dialects.targets.amd import toolkit
from cute.dialects.targets.amd.amdgpu import LINK_FIX, Source, to_llvm
from cute.errors import ArgumentError, ToolchainError
from cute.isa.target import Target

_TRIPLE = "amdgcn-amd-amdhsa"
_CODE_OBJECT_VERSION = 500
"""Version 6, which is LLVM's default, needs ROCm 6.3."""
_LIBRARY_PREFIXES = ("__ocml_", "__ockl_")
_BITCODE_MAGIC = b"BC\xc0\xde"


def _settings(llvm: Any, target: Target) -> Any:
    """A module with the code object's version, and the constants that the libraries read."""
    major, minor, stepping = target.name[3:-2], *target.name[-2:]
    constants = {
        "ABI_version": ("i32", _CODE_OBJECT_VERSION),
        "ISA_version": ("i32", int(major) * 1000 + int(minor) * 100 + int(stepping, 16)),
        "wavefrontsize64": ("i8", int(target.warp_size == 64)),
        "wavefrontsize_log2": ("i32", target.warp_size.bit_length() - 1),
        "correctly_rounded_sqrt32": ("i8", 1),
        **dict.fromkeys(("daz_opt", "finite_only_opt", "unsafe_math_opt"), ("i8", 0)),
    }
    lines = [f"@__oclc_{n} = addrspace(4) constant {t} {x}" for n, (t, x) in constants.items()]
    lines.append("!llvm.module.flags = !{!0}")
    lines.append(f'!0 = !{{i32 1, !"amdhsa_code_object_version", i32 {_CODE_OBJECT_VERSION}}}')
    return llvm.parse_assembly("\n".join(lines))


def _read(llvm: Any, file: Path) -> Any:
    contents = file.read_bytes()
    try:
        if contents.startswith(_BITCODE_MAGIC):
            module = llvm.parse_bitcode(contents)
        else:
            module = llvm.parse_assembly(contents.decode(errors="replace"))
    except RuntimeError as error:
        raise ToolchainError(f"cannot read {file}: {error!s:.500}", fix=LINK_FIX) from None
    if module.triple and not module.triple.startswith(("amdgcn", "unknown")):
        raise ArgumentError(f"{file} is for {module.triple}, not for an AMD GPU", fix=LINK_FIX)
    return module


def _linked(llvm: Any, source: Source, target: Target, layout: str) -> Any:
    """The kernels with all that they call. Only they stay visible, so the rest can be dropped."""
    module = llvm.parse_assembly(source.text)
    module.triple, module.data_layout = _TRIPLE, layout
    kernels = {each.name for each in module.functions if not each.is_declaration}

    def link(other: Any) -> None:
        other.triple, other.data_layout = _TRIPLE, layout
        module.link_in(other)

    def undefined() -> list[str]:
        return [each.name for each in module.functions if each.is_declaration]

    for file in source.linked:
        link(_read(llvm, Path(file)))
    for prefix in _LIBRARY_PREFIXES:
        if symbol := next((name for name in undefined() if name.startswith(prefix)), None):
            library = _read(llvm, toolkit.find_device_library(symbol, source.calls.get(symbol)))
            link(library)
    link(_settings(llvm, target))
    for symbol in source.calls.keys() & undefined():
        where = source.calls[symbol]
        raise ArgumentError(f"nothing that is linked defines {symbol}", fix=LINK_FIX, where=where)
    for each in (*module.functions, *module.global_variables):
        if not (each.is_declaration or each.name in kernels or each.name.startswith("llvm.")):
            each.linkage = "internal"
    return module


def _without_assembly(llvm: Any, module: Any) -> Any:
    """Empty the inline assembly that is only a comment, as OCKL's optimization barriers are.

    llvmlite cannot parse any other for this target.
    """
    text = re.sub(r'(\bcall .*? asm (?:\w+ )*)";[^"\\]*"', r'\1""', str(module))
    if found := re.search(r'^ .*?\bcall .*? asm (?:\w+ )*"([^"]+)"', text, re.MULTILINE):
        raise ArgumentError(
            f"a linked function has the inline assembly {found[1]!r:.100}",
            fix="write it with LLVM's AMDGPU intrinsics.",
        )
    return llvm.parse_assembly(text)


def _optimized(text: str, target: Target) -> tuple[Any, Any]:
    """LLVM's target machine, and the module that is ready for it."""
    llvm, source = toolkit.package("llvmlite.binding"), to_llvm(text, target)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # It would put private arrays where a launch's dynamic shared memory is.
    llvm.set_option("opencute", "--disable-promote-alloca-to-lds")
    # This order keeps a comparison beside its select, where the default one runs out of SGPRs.
    llvm.set_option("opencute", "--pre-RA-sched=list-burr")
    level = source.settings.opt_level
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(
        target.name, opt=level, reloc="pic", codemodel="small"
    )
    module = _linked(llvm, source, target, str(machine.target_data))
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(level))
    passes.getModulePassManager().run(module, passes)
    return machine, _without_assembly(llvm, module) if source.calls else module


def to_assembly(text: str, target: Target) -> str:
    machine, module = _optimized(text, target)
    return str(machine.emit_assembly(module))


def to_object(text: str, target: Target) -> bytes:
    machine, module = _optimized(text, target)
    return bytes(machine.emit_object(module))
