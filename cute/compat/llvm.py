"""LLVM ops that remember which `cute.Pointer` an address is, so that the CPU can run them."""

from __future__ import annotations

from typing import Any

from cute.core.tensor import AddressSpace
from cute.dialects.ir import raw
from cute.dialects.ir.raw import Raw
from cute.tensor import make_ptr

__all__ = ["addrspacecast"]

_SAME_ADDRESSES = {"!llvm.ptr": AddressSpace.generic, "!llvm.ptr<1>": AddressSpace.gmem}


def addrspacecast(res: Any, arg: Raw) -> Any:
    old, space = arg.pointer, _SAME_ADDRESSES.get(str(res))
    if old is None or space is None or old.memspace not in _SAME_ADDRESSES.values():
        return raw.build(raw.upstream("dialects.llvm").addrspacecast, res, arg)
    return raw.llvm_pointer(make_ptr(old.dtype, old.toint(), space, assumed_align=old.alignment))
