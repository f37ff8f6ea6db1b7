"""The `cute` and `isa` MLIR dialects, their lowering, and the targets that they end in."""

from cute import llvm_library

if llvm_library.may_meet_rocm():  # Before any module here imports MLIR.
    llvm_library.load()
