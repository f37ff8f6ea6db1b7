"""CuTe DSL's loads, stores and reductions, which also take LLVM pointers and vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cute import arch
from cute.algorithm import autovec_copy
from cute.atom.copy import CacheEvictionPriority
from cute.compat.nvvm import pointer_of
from cute.compat.vectors import Vector, as_tensor
from cute.core.numeric import DTYPES, DType, Float32, Int32, Numeric, Uint32
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.raw import Raw
from cute.dialects.ir.vectors import TensorSSA
from cute.errors import ArgumentError
from cute.frontend.control.branches import choose
from cute.tensor import make_rmem_tensor, make_tensor, recast_ptr

_ATOMICS = [name for name in arch.__all__ if name.startswith("atomic_")]
__all__ = ["atomic_fmax", "atomic_fmin", "inline_ptx", "load", "red", "store"]
__all__ += _ATOMICS

_NORMAL, _FIRST = CacheEvictionPriority.EVICT_NORMAL, CacheEvictionPriority.EVICT_FIRST
_LOAD_HINTS = {"ca": _NORMAL, "cs": _FIRST, "lu": _FIRST}
_STORE_HINTS = {None: _NORMAL, "wb": _NORMAL, "cg": CacheEvictionPriority.NO_ALLOCATE, "cs": _FIRST}
_LOAD_SCOPES, _STORE_SCOPES = {"cg": "gpu", "cv": "sys"}, {"wt": "sys"}
"""Programs rely on these cache operators to bypass a cache, as an access of that scope does."""


def _check_cop(cop: Any, allowed: list[Any], sem: Any, scope: Any) -> None:
    if cop is not None and (cop not in allowed or sem or scope):
        raise ArgumentError(
            f"this access cannot take cop={cop!r}",
            fix=f"use one of {allowed}, and then no `sem` or `scope`.",
        )


def _elements(ptr: Any, val: Any, dtype: DType | None = None) -> tuple[Pointer, list[Any]]:
    """The scalars in `val`, and `ptr` recast to their type."""
    pointer = pointer_of(ptr)
    if isinstance(val, Raw | Vector | TensorSSA):
        values = as_tensor(val, dtype).scalars()
    else:
        values = [(dtype or (type(val) if isinstance(val, Numeric) else pointer.dtype))(val)]
    return recast_ptr(pointer, dtype=type(values[0])), values


def load(ptr: Any, dtype: DType, *, sem: Any = None, scope: Any = None, cop: Any = None) -> Any:
    _check_cop(cop, [*_LOAD_HINTS, *_LOAD_SCOPES], sem, scope)
    if cop not in _LOAD_HINTS:
        return arch.load(pointer_of(ptr), dtype, sem=sem, scope=_LOAD_SCOPES.get(cop, scope))
    source, registers = (
        make_tensor(recast_ptr(pointer_of(ptr), dtype=dtype), 1),
        make_rmem_tensor(1, dtype),
    )
    autovec_copy(source, registers, l1c_evict_priority=_LOAD_HINTS[cop])
    return registers[0]


def store(ptr: Any, val: Any, *, sem: Any = None, scope: Any = None, cop: Any = None) -> None:
    _check_cop(cop, [*_STORE_HINTS, *_STORE_SCOPES], sem, scope)
    pointer, values = _elements(ptr, val)
    if sem or scope or cop in _STORE_SCOPES:
        for index, value in enumerate(values):
            arch.store(pointer + index, value, sem=sem, scope=_STORE_SCOPES.get(cop, scope))
        return
    registers = make_rmem_tensor(len(values), pointer.dtype)
    for index, value in enumerate(values):
        registers[index] = value
    autovec_copy(registers, make_tensor(pointer, len(values)), l1c_evict_priority=_STORE_HINTS[cop])


_REDUCTIONS = ("add", "min", "max", "and", "or", "xor")
_PTX_TYPES = {name.replace("i", "s"): dtype for name, dtype in DTYPES.items()}
_PTX_TYPES |= {"b32": DTYPES["u32"], "b64": DTYPES["u64"]}


def red(ptr: Any, val: Any, *, op: str, dtype: Any, sem: Any = None, scope: Any = None) -> None:
    """Emit an atomic for each element. ptxas turns an atomic with an unused result into `red`."""
    if op not in _REDUCTIONS or (isinstance(dtype, str) and dtype not in _PTX_TYPES):
        raise ArgumentError(
            f"there is no reduction {op!r} of {dtype}",
            fix=f'use one of {_REDUCTIONS}, and a type such as "f32" or "s32".',
        )
    pointer, values = _elements(ptr, val, _PTX_TYPES.get(dtype, dtype))
    for index, value in enumerate(values):
        getattr(arch, f"atomic_{op}")(pointer + index, value, sem=sem, scope=scope)


def inline_ptx(ptx_code: str, *, read_only_args: Sequence[Any] = (), **rest: Any) -> Any:
    operands = [pointer_of(x) if isinstance(x, Raw) else x for x in read_only_args]
    return arch.inline_ptx(ptx_code, read_only_args=operands, **rest)


def _atomic(name: str) -> Callable[..., Any]:
    def atomic(ptr: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(ptr, Raw):  # An LLVM pointer has no type, so the value gives it.
            value = kwargs.get("val", args[-1] if args else None)
            ptr = _elements(ptr, value)[0]
        return getattr(arch, name)(ptr, *args, **kwargs)

    return atomic


globals().update({name: _atomic(name) for name in _ATOMICS})


def _atomic_extreme(if_positive: Callable[..., Any], if_negative: Callable[..., Any]) -> Any:
    def atomic(ptr: Any, val: Any, *, sign_bit: bool | None = None, **order: Any) -> Any:
        """Positive floats are ordered as signed integers, negative ones as unsigned reversed."""
        bits, pointer = Float32(val).bitcast(Int32), pointer_of(ptr)

        def update(function: Callable[..., Any], dtype: Any) -> list[Any]:
            return [
                function(recast_ptr(pointer, dtype=dtype), dtype(bits), **order).bitcast(Float32)
            ]

        is_negative = bits < 0 if sign_bit is None else sign_bit
        (old,) = choose(
            is_negative, lambda: update(if_negative, Uint32), lambda: update(if_positive, Int32)
        )
        return old

    return atomic


atomic_fmax = _atomic_extreme(arch.atomic_max, arch.atomic_min)
atomic_fmin = _atomic_extreme(arch.atomic_min, arch.atomic_max)
