"""A TVM-FFI function that calls another with its own arguments in another order."""

from __future__ import annotations

from collections.abc import Sequence

from cute.core.numeric import Int64
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Function, current
from cute.dialects.targets.host.arguments import ANY_BYTES
from cute.dialects.targets.machine import new_module, object_code
from cute.dialects.targets.native import Native, array, load

ENTRY = "call_reordered"


def build(callee: int, sources: Sequence[int]) -> bytes:
    """An object file that defines `ENTRY`, for this process only.

    `callee` is the handle of a `tvm_ffi.Function`. Its argument i is the entry's ``sources[i]``.
    """
    with new_module():
        native, types = Native(), ["i64", "i64", "i32", "i64"]
        with native.define(ENTRY, types, "i32", Function(is_kernel=False)) as (_, slots, _, result):
            starts = [scalar(slots, Int64) + each * ANY_BYTES for each in sources]
            words = [load(start + offset, Int64) for start in starts for offset in (0, 8)]
            given = Int64(callee), array(words, Int64), len(sources), scalar(result, Int64)
            status = native.call("TVMFFIFunctionCall", *given)
            current().operation("llvm.return", (), [value_of(status, type(status))])
        return object_code(ENTRY, 1, native.imports)
