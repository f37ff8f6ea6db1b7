"""Object files for other machines, through LLVM's C API.

MLIR's execution engine builds only for this machine's processor, and one module at a time.
"""

from __future__ import annotations

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_size_t, c_void_p, string_at

from cute.errors import ToolchainError
from cute.runtime.objects import call_llvm, check_llvm

_BASELINES = {"x86_64": b"x86-64", "aarch64": b"generic"}
_DEFAULT_LEVEL, _POSITION_INDEPENDENT, _DEFAULT_CODE_MODEL = 2, 2, 0
_INTERNAL_LINKAGE, _OBJECT_FILE = 8, 1


def _holds(name: str, *arguments: object) -> bool:
    """Call a function that returns a 32-bit truth value."""
    return bool((call_llvm(name, *arguments).value or 0) & 0xFFFFFFFF)


def _must(name: str, *arguments: object) -> None:
    if _holds(name, *arguments):
        raise ToolchainError(f"{name} failed on exported code", fix="report this as a bug.")


class _Session:
    """An LLVM context, and the baseline processor of this machine's family."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, target = stack, c_void_p()
        self._triple = f"{platform.machine()}-unknown-linux-gnu".encode()
        self._context = self._own("LLVMContextDispose", call_llvm("LLVMContextCreate"))
        _must("LLVMGetTargetFromTriple", self._triple, byref(target), None)
        settings = _DEFAULT_LEVEL, _POSITION_INDEPENDENT, _DEFAULT_CODE_MODEL
        processor = target, self._triple, _BASELINES[platform.machine()], b""
        machine = call_llvm("LLVMCreateTargetMachine", *processor, *settings)
        self.machine = self._own("LLVMDisposeTargetMachine", machine)

    def _own(self, dispose: str, handle: c_void_p) -> c_void_p:
        self._stack.callback(call_llvm, dispose, handle)
        return handle

    def parse(self, code: bytes) -> c_void_p:
        """Text or bitcode, as a module that lasts as long as the context."""
        module = c_void_p()
        copy = "LLVMCreateMemoryBufferWithMemoryRangeCopy", code, c_size_t(len(code)), b""
        _must("LLVMParseIRInContext", self._context, call_llvm(*copy), byref(module), None)
        layout = call_llvm("LLVMCreateTargetDataLayout", self.machine)
        call_llvm("LLVMSetModuleDataLayout", module, self._own("LLVMDisposeTargetData", layout))
        call_llvm("LLVMSetTarget", module, self._triple)
        return module

    def run_passes(self, module: c_void_p, passes: str) -> None:
        options = call_llvm("LLVMCreatePassBuilderOptions")
        self._own("LLVMDisposePassBuilderOptions", options)
        check_llvm("LLVMRunPasses", module, passes.encode(), self.machine, options)

    def take(self, buffer: c_void_p) -> bytes:
        self._own("LLVMDisposeMemoryBuffer", buffer)
        size = call_llvm("LLVMGetBufferSize", buffer).value or 0
        return string_at(call_llvm("LLVMGetBufferStart", buffer), size)


@contextmanager
def _session() -> Iterator[_Session]:
    with ExitStack() as stack:
        yield _Session(stack)


def optimised(text: str, opt_level: int, entry: str | None = None) -> bytes:
    """The bitcode of a module in LLVM's IR. With an `entry`, other modules can see only that."""
    with _session() as session:
        module = session.parse(text.encode())
        session.run_passes(module, f"default<O{opt_level}>")
        if entry:
            _keep_only(module, {entry: entry})
        return session.take(call_llvm("LLVMWriteBitcodeToMemoryBuffer", module))


def _keep_only(module: c_void_p, public: Mapping[str, str]) -> None:
    """Internalize the functions that are not in `public`, under names that cannot clash with a
    public one.
    """
    function = call_llvm("LLVMGetFirstFunction", module)
    while function:
        if not _holds("LLVMIsDeclaration", function):
            name = string_at(call_llvm("LLVMGetValueName", function)).decode()
            if name not in public:
                call_llvm("LLVMSetLinkage", function, _INTERNAL_LINKAGE)
                call_llvm("LLVMSetValueName", function, f"local.{name}".encode())
        function = call_llvm("LLVMGetNextFunction", function)
    for old, new in public.items():
        function = call_llvm("LLVMGetNamedFunction", module, old.encode())
        call_llvm("LLVMSetValueName", function, new.encode())


def linked_object(bitcodes: Sequence[bytes], public: Mapping[str, str]) -> bytes:
    """One object file. It defines no symbols but the functions in `public`, by their new names."""
    with _session() as session:
        (module, *others), buffer = map(session.parse, bitcodes), c_void_p()
        for other in others:
            _must("LLVMLinkModules2", module, other)
        _keep_only(module, public)
        session.run_passes(module, "globaldce")
        emit = "LLVMTargetMachineEmitToMemoryBuffer", session.machine, module, _OBJECT_FILE
        _must(*emit, byref(c_void_p()), byref(buffer))
        return session.take(buffer)
