"""Inline PTX."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from cute.core.numeric import DTYPES, Boolean, DType, as_numeric, check_dtype, without_weak_type
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.handles import Pointer
from cute.errors import ArgumentError

_WIDTHS = (1, 16, 32, 64)


def _bits_type(dtype: DType) -> DType:
    check_dtype(dtype)
    if dtype.width not in _WIDTHS:
        raise ArgumentError(f"PTX has no register for a {dtype}", fix="widen it to 16 bits.")
    return Boolean if dtype is Boolean else DTYPES[f"i{dtype.width}"]


def inline_ptx(
    ptx_code: str, *, write_only_types: Sequence[DType] = (), read_only_args: Sequence[Any] = ()
) -> Any:
    """Insert PTX into a kernel.

    The CPU executor runs the instructions that it models, and raises an error for the others.

    Args:
        ptx_code: The instructions, in which ``{$r0}`` is the first operand and ``{$w0}`` the first
            result.
        write_only_types: The type of each result.
        read_only_args: The operands. A pointer is passed as its address.

    Returns:
        None, one result, or a tuple of results.

    Raises:
        ArgumentError: If the text names a missing operand, or a type has no PTX register.
    """
    builder = current()
    given = [x.toint() if isinstance(x, Pointer) else as_numeric(x) for x in read_only_args]
    operands = [x.bitcast(_bits_type(type(x))) for x in map(without_weak_type, given)]
    types = [_bits_type(dtype) for dtype in write_only_types]
    by_width = sorted(range(len(operands)), key=lambda index: operands[index].width)
    numbers = {f"w{index}": index for index in range(len(types))}
    numbers |= {f"r{index}": at for at, index in enumerate(by_width, len(types))}

    def placeholder(found: re.Match[str]) -> str:
        if found[1] is not None and found[1] not in numbers:
            raise ArgumentError(
                f"the PTX names {found[0]}, "
                f"but has {len(operands)} operands and {len(types)} results",
                fix="count each from 0, as {$r0} and {$w0}.",
            )
        return "$$" if found[1] is None else f"${{{numbers[found[1]]}}}"

    text = re.sub(r"\{\$(\w+)\}|\$", placeholder, ptx_code)
    groups = {f"bits{w}": [value_of(x, type(x)) for x in operands if x.width == w] for w in _WIDTHS}
    fields = [f"i{dtype.width}" for dtype in types]
    made = builder.emit(
        "isa.inline_ptx", f"!llvm.struct<({', '.join(fields)})>", text=text, **groups
    )
    results = tuple(
        scalar(
            builder.value("llvm.extractvalue", field, made, position=f"array<i64: {at}>"), bits
        ).bitcast(dtype)
        for at, (field, bits, dtype) in enumerate(zip(fields, types, write_only_types, strict=True))
    )
    return results if len(results) > 1 else next(iter(results), None)
