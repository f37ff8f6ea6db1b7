"""From a module of the LLVM dialect to PTX, through LLVM's C API.

It is MLIR's serializer without the costs that most kernels need not pay: reading libdevice, and
the passes that `llvm_passes` leaves out.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p, py_object
from functools import cache
from pathlib import Path
from typing import Any

from mlir import _mlir_libs

from cute.dialects.targets.nvidia.llvm_passes import pipeline
from cute.errors import ToolchainError

_TRIPLE = b"nvptx64-nvidia-cuda"
_REPORT = "please report this as a bug."
_ASSEMBLY_FILE = 0
_LINK_ONCE_ODR, _INTERNAL = 3, 8
_P = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "mlirTranslateModuleToLLVMIR": (_P, _P, _P),
    "LLVMContextCreate": (_P,),
    "LLVMContextDispose": (None, _P),
    "LLVMContextSetDiscardValueNames": (None, _P, c_int),
    "LLVMGetTargetFromName": (_P, c_char_p),
    "LLVMCreateTargetMachine": (_P, _P, c_char_p, c_char_p, c_char_p, c_int, c_int, c_int),
    "LLVMDisposeTargetMachine": (None, _P),
    "LLVMCreateTargetDataLayout": (_P, _P),
    "LLVMDisposeTargetData": (None, _P),
    "LLVMSetModuleDataLayout": (None, _P, _P),
    "LLVMGetModuleDataLayout": (_P, _P),
    "LLVMSetTarget": (None, _P, c_char_p),
    "LLVMCreateMemoryBufferWithMemoryRange": (_P, _P, c_size_t, c_char_p, c_int),
    "LLVMGetBitcodeModuleInContext2": (c_int, _P, _P, POINTER(_P)),
    "LLVMLinkModules2": (c_int, _P, _P),
    "LLVMGetFirstFunction": (_P, _P),
    "LLVMGetNextFunction": (_P, _P),
    "LLVMGetValueName": (c_char_p, _P),
    "LLVMIsDeclaration": (c_int, _P),
    "LLVMSetLinkage": (None, _P, c_int),
    "LLVMGetErrorMessage": (c_char_p, _P),
    "LLVMCreatePassBuilderOptions": (_P,),
    "LLVMDisposePassBuilderOptions": (None, _P),
    "LLVMRunPasses": (_P, _P, c_char_p, _P, _P),
    "LLVMTargetMachineEmitToMemoryBuffer": (c_int, _P, _P, c_int, POINTER(c_char_p), POINTER(_P)),
    "LLVMGetBufferStart": (_P, _P),
    "LLVMGetBufferSize": (c_size_t, _P),
    "LLVMDisposeMemoryBuffer": (None, _P),
}
"""The result and the parameters of each function."""


@cache
def _library() -> Any:
    """MLIR's library, through which those of its LLVM are found too."""
    library = ctypes.CDLL(str(Path(_mlir_libs.__file__).with_name("libMLIRPythonCAPI.so")))
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter"):
        library[f"LLVMInitializeNVPTX{part}"]()
    return library


def _functions(module: Any) -> Iterator[Any]:
    llvm = _library()
    function = llvm.LLVMGetFirstFunction(module)
    while function:
        yield function
        function = llvm.LLVMGetNextFunction(function)


def _link_libdevice(module: Any, context: Any) -> None:
    """Link the functions that `module` calls from the copy of libdevice that MLIR embeds."""
    llvm, library = _library(), c_void_p()
    start = ctypes.addressof(ctypes.c_char.in_dll(llvm, "_mlir_embedded_libdevice"))
    size = c_int.in_dll(llvm, "_mlir_embedded_libdevice_size").value
    bitcode = llvm.LLVMCreateMemoryBufferWithMemoryRange(start, size, b"libdevice", 0)
    if llvm.LLVMGetBitcodeModuleInContext2(context, bitcode, byref(library)):
        raise ToolchainError("MLIR's copy of libdevice is damaged", fix="install MLIR again.")
    for function in _functions(library):  # The linker skips those of this kind that are not called.
        if llvm.LLVMGetValueName(function).startswith(b"__nv_") and not llvm.LLVMIsDeclaration(
            function
        ):
            llvm.LLVMSetLinkage(function, _LINK_ONCE_ODR)
    llvm.LLVMSetTarget(library, _TRIPLE)
    llvm.LLVMSetModuleDataLayout(library, llvm.LLVMGetModuleDataLayout(module))
    kernels = {each for each in _functions(module) if not llvm.LLVMIsDeclaration(each)}
    llvm.LLVMLinkModules2(module, library)
    for function in _functions(module):
        if function not in kernels and not llvm.LLVMIsDeclaration(function):
            llvm.LLVMSetLinkage(function, _INTERNAL)


def emit_ptx(kernels: Any, chip: str, version: int, opt_level: int, *, packs: bool) -> str:
    """The PTX of a `gpu.module` that calls nothing but libdevice and the driver.

    With `packs`, scalar operations are combined into instructions that take two values.
    """
    llvm, address_in = _library(), ctypes.pythonapi["PyCapsule_GetPointer"]
    address_in.restype, address_in.argtypes = c_void_p, (py_object, c_char_p)
    with ExitStack() as cleanup:

        def owned(handle: Any, kind: str) -> Any:
            cleanup.callback(getattr(llvm, f"LLVMDispose{kind}"), handle)
            return handle

        cleanup.callback(llvm.LLVMContextDispose, context := llvm.LLVMContextCreate())
        llvm.LLVMContextSetDiscardValueNames(context, True)
        operation = address_in(kernels._CAPIPtr, b"mlir.ir.Operation._CAPIPtr")
        if not (module := llvm.mlirTranslateModuleToLLVMIR(operation, context)):
            raise ToolchainError("MLIR could not translate the kernels", fix=_REPORT)
        target, names = llvm.LLVMGetTargetFromName(b"nvptx64"), (chip, f"+ptx{version}")
        machine = llvm.LLVMCreateTargetMachine(
            target, _TRIPLE, *map(str.encode, names), opt_level, 0, 0
        )
        layout = owned(
            llvm.LLVMCreateTargetDataLayout(owned(machine, "TargetMachine")), "TargetData"
        )
        llvm.LLVMSetTarget(module, _TRIPLE)
        llvm.LLVMSetModuleDataLayout(module, layout)
        if any(llvm.LLVMGetValueName(x).startswith(b"__nv_") for x in _functions(module)):
            _link_libdevice(module, context)
        passes = pipeline(opt_level, packs=packs).encode()
        options = owned(llvm.LLVMCreatePassBuilderOptions(), "PassBuilderOptions")
        if error := llvm.LLVMRunPasses(module, passes, machine, options):
            raise ToolchainError(llvm.LLVMGetErrorMessage(error).decode(), fix=_REPORT)
        message, text = c_char_p(), c_void_p()
        if llvm.LLVMTargetMachineEmitToMemoryBuffer(
            machine, module, _ASSEMBLY_FILE, byref(message), byref(text)
        ):
            raise ToolchainError(f"LLVM could not emit PTX: {message.value!r}", fix=_REPORT)
        start = llvm.LLVMGetBufferStart(owned(text, "MemoryBuffer"))
        return ctypes.string_at(start, llvm.LLVMGetBufferSize(text)).decode()
