"""Linking an object file into this process, with LLVM's JIT and no C compiler."""

from __future__ import annotations

import ctypes
import platform
import weakref
from collections.abc import Mapping
from ctypes import byref, c_size_t, c_uint8, c_void_p
from functools import cache
from typing import Any

from cute import llvm_library
from cute.errors import ToolchainError

_TARGETS = {"x86_64": "X86", "aarch64": "AArch64"}
_EXPORTED_AND_CALLABLE = 5


class _Symbol(ctypes.Structure):
    """LLVMOrcCSymbolMapPair"""

    _fields_ = (("name", c_void_p), ("address", c_void_p), ("flags", c_uint8 * 2))


@cache
def _library() -> Any:
    library = llvm_library.load()
    for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"):
        library[f"LLVMInitialize{_TARGETS[platform.machine()]}{part}"]()
    return library


def call_llvm(name: str, *arguments: Any) -> c_void_p:
    function = _library()[name]
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def check_llvm(name: str, *arguments: Any) -> None:
    if error := call_llvm(name, *arguments):
        message = ctypes.string_at(call_llvm("LLVMGetErrorMessage", error)).decode(errors="replace")
        raise ToolchainError(f"cannot link native code: {message}", fix="report this as a bug.")


@cache
def processor() -> str:
    """The CPU's name and features, which decide whether code built here runs on another machine."""
    name, features = (call_llvm(f"LLVMGetHostCPU{part}") for part in ("Name", "Features"))
    listed = sorted(ctypes.string_at(features).decode().split(","))
    return " ".join([platform.machine(), ctypes.string_at(name).decode(), *listed])


class LinkedObject:
    """An object file linked into this process, until this is freed.

    Symbols not in `symbols` come from the process.
    """

    def __init__(self, code: bytes, symbols: Mapping[str, c_void_p]) -> None:
        self._jit = c_void_p()
        check_llvm("LLVMOrcCreateLLJIT", byref(self._jit), None)
        weakref.finalize(self, call_llvm, "LLVMOrcDisposeLLJIT", self._jit).atexit = False
        library, pairs = (
            call_llvm("LLVMOrcLLJITGetMainJITDylib", self._jit),
            (_Symbol * len(symbols))(),
        )
        for pair, (name, address) in zip(pairs, symbols.items(), strict=True):
            pair.name = call_llvm("LLVMOrcLLJITMangleAndIntern", self._jit, name.encode())
            pair.address, pair.flags[0] = address, _EXPORTED_AND_CALLABLE
        definitions = call_llvm("LLVMOrcAbsoluteSymbols", pairs, c_size_t(len(pairs)))
        check_llvm("LLVMOrcJITDylibDefine", library, definitions)
        buffer = call_llvm(
            "LLVMCreateMemoryBufferWithMemoryRangeCopy", code, c_size_t(len(code)), b""
        )
        check_llvm("LLVMOrcLLJITAddObjectFile", self._jit, library, buffer)

    def address_of(self, symbol: str) -> c_void_p:
        address = c_void_p()
        check_llvm("LLVMOrcLLJITLookup", self._jit, byref(address), symbol.encode())
        return address
