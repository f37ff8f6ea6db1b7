"""Warp and warpgroup collectives: shuffles, votes, reductions and register reallocation."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from cute.arch.indices import kernel, lane_idx
from cute.arch.numbers import fmax, fmin
from cute.arch.operands import immediate, register
from cute.core.numeric import (
    DTYPES,
    Boolean,
    DType,
    Int32,
    Integer,
    Numeric,
    Scalar,
    Uint32,
    as_numeric,
    facts_of,
)
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.types import register_text
from cute.dialects.ir.vectors import TensorSSA, elements, from_elements, from_scalars
from cute.errors import ArgumentError, TraceError
from cute.frontend.control.branches import Predicated
from cute.isa.target import Feature
from cute.typing import Int

ValueT = TypeVar("ValueT", bound=Scalar | TensorSSA)

_ALL_LANES = -1
_FOR_BUILTINS: dict[Any, Any] = {max: fmax, min: fmin}
_REDUCTIONS = ("add", "min", "max", "and", "or", "xor")
_WORD = range(-(2**31), 2**32)


def _mask_type() -> DType:
    """The integer with one bit for each lane of the target's warp."""
    return DTYPES[f"i{current().target.warp_size}"]


def _mask(mask: Any) -> Value:
    dtype = _mask_type()
    return register(mask, "the mask", range(-(2 ** (dtype.width - 1)), 2**dtype.width), dtype)


def sync_warp(mask: Int = _ALL_LANES) -> None:
    """Wait for the lanes in `mask`. Their earlier writes are visible afterwards.

    Args:
        mask: A bit for each lane that takes part. By default all do.
    """
    current().emit("isa.sync_warp", mask=_mask(mask))


def elect_one() -> Predicated:
    """``with elect_one():`` runs its body in one lane, always the same. A whole warp calls it."""
    builder = current()
    builder.check_in_kernel("`elect_one`")
    if builder.scope.one_lane:
        return Predicated(True)
    if not builder.target.has(Feature.ELECT):
        return Predicated(lane_idx() == 0)
    elected = builder.emit("isa.elect", "i1")
    elected.lane = "one"
    return Predicated(scalar(elected, Boolean))


def _shuffle(mode: str, value: Any, lane: Any, mask: Any, clamp: Any) -> Any:
    if isinstance(value, TensorSSA):
        parts = [_shuffle(mode, each, lane, mask, clamp) for each in value.scalars()]
        return from_scalars(parts, value.shape)
    builder, number = current(), as_numeric(value)
    dtype, text = type(number), register_text(type(number))
    clamp = builder.target.warp_size - 1 if clamp is None else clamp
    operands = {
        "lane": register(lane, "the offset", range(builder.target.warp_size)),
        "clamp": register(clamp, "mask_and_clamp", _WORD),
        "mask": _mask(mask),
    }

    def cast(name: str, result: str, operand: Any) -> Any:
        return operand if operand.type == result else builder.pure(name, result, operand)

    def shuffled(word: Any) -> Any:
        return builder.emit("isa.shuffle", "i32", value=word, mode=mode, **operands)

    bits = cast("llvm.bitcast", f"i{dtype.width}", value_of(number, dtype))
    if dtype.width == 64:
        halves = elements(cast("llvm.bitcast", "vector<2xi32>", bits))
        moved = from_elements([shuffled(half) for half in halves])
    else:
        moved = cast("arith.trunci", bits.type, shuffled(cast("arith.extui", "i32", bits)))
    return scalar(cast("llvm.bitcast", text, moved), dtype)


def shuffle_sync(
    value: ValueT, offset: Int, mask: Int = _ALL_LANES, mask_and_clamp: Int | None = None
) -> ValueT:
    """Read a value from one lane of the warp.

    Args:
        value: This lane's scalar or `TensorSSA`.
        offset: The index of the lane to read.
        mask: A bit for each lane that takes part. By default all do.
        mask_and_clamp: The operand of PTX's ``shfl.sync`` that divides the warp into segments. By
            default the warp is one segment.

    Returns:
        That lane's `value`.
    """
    return _shuffle("idx", value, offset, mask, mask_and_clamp)


def shuffle_sync_up(
    value: ValueT, offset: Int, mask: Int = _ALL_LANES, mask_and_clamp: Int = 0
) -> ValueT:
    """Read a value from a lane with a lower index.

    Args:
        value: This lane's scalar or `TensorSSA`.
        offset: The distance to that lane.
        mask: A bit for each lane that takes part. By default all do.
        mask_and_clamp: The operand of PTX's ``shfl.sync`` that divides the warp into segments. By
            default the warp is one segment.

    Returns:
        The `value` of the lane `offset` below, or this lane's own if there is none.
    """
    return _shuffle("up", value, offset, mask, mask_and_clamp)


def shuffle_sync_down(
    value: ValueT, offset: Int, mask: Int = _ALL_LANES, mask_and_clamp: Int | None = None
) -> ValueT:
    """Read a value from a lane with a higher index.

    Args:
        value: This lane's scalar or `TensorSSA`.
        offset: The distance to that lane.
        mask: A bit for each lane that takes part. By default all do.
        mask_and_clamp: The operand of PTX's ``shfl.sync`` that divides the warp into segments. By
            default the warp is one segment.

    Returns:
        The `value` of the lane `offset` above, or this lane's own if there is none.
    """
    return _shuffle("down", value, offset, mask, mask_and_clamp)


def shuffle_sync_bfly(
    value: ValueT, offset: Int, mask: Int = _ALL_LANES, mask_and_clamp: Int | None = None
) -> ValueT:
    """Exchange values between lanes in a butterfly pattern.

    Args:
        value: This lane's scalar or `TensorSSA`.
        offset: The bits in which the two lanes' indices differ.
        mask: A bit for each lane that takes part. By default all do.
        mask_and_clamp: The operand of PTX's ``shfl.sync`` that divides the warp into segments. By
            default the warp is one segment.

    Returns:
        The `value` of the lane ``lane_idx() ^ offset``.
    """
    return _shuffle("bfly", value, offset, mask, mask_and_clamp)


def _vote(question: str, pred: Any, mask: Any) -> Any:
    dtype = _mask_type() if question == "ballot" else Boolean
    operands = {"predicate": value_of(pred, Boolean), "mask": _mask(mask)}
    return scalar(
        current().emit("isa.vote", register_text(dtype), question=question, **operands), dtype
    )


def vote_ballot_sync(pred: Boolean | bool, mask: Int = _ALL_LANES) -> Integer:
    """Collect the condition of every lane into one integer.

    Args:
        pred: This lane's condition.
        mask: A bit for each lane that takes part. By default all do.

    Returns:
        A bit for each lane of `mask` in which `pred` holds: an `Int32`, or an `Int64` for 64 lanes.
    """
    return _vote("ballot", pred, mask)


def vote_any_sync(pred: Boolean | bool, mask: Int = _ALL_LANES) -> Boolean:
    """Test whether `pred` holds in any lane of `mask`.

    Args:
        pred: This lane's condition.
        mask: A bit for each lane that takes part. By default all do.

    Returns:
        A `Boolean`.
    """
    return _vote("any", pred, mask)


def vote_all_sync(pred: Boolean | bool, mask: Int = _ALL_LANES) -> Boolean:
    """Test whether `pred` holds in every lane of `mask`.

    Args:
        pred: This lane's condition.
        mask: A bit for each lane that takes part. By default all do.

    Returns:
        A `Boolean`.
    """
    return _vote("all", pred, mask)


def vote_uni_sync(pred: Boolean | bool, mask: Int = _ALL_LANES) -> Boolean:
    """Test whether the lanes of `mask` agree on `pred`.

    Args:
        pred: This lane's condition.
        mask: A bit for each lane that takes part. By default all do.

    Returns:
        A `Boolean`.
    """
    return _vote("uni", pred, mask)


def warp_reduction(
    val: ValueT, op: Callable[[Any, Any], Any], *, threads_in_group: int | None = None
) -> ValueT:
    """Reduce `val` over each group of adjacent lanes. The whole warp calls this.

    Args:
        val: This lane's scalar or `TensorSSA`.
        op: An associative and commutative function of two values.
        threads_in_group: The lanes in each group: a compile-time power of 2. By default, the whole
            warp.

    Returns:
        The result of its group, in every lane.
    """
    lanes = current().target.warp_size
    given = lanes if threads_in_group is None else threads_in_group
    group = immediate(given, "threads_in_group", range(1, lanes + 1))
    if group & group - 1:
        raise ArgumentError(f"lanes cannot work in groups of {group}", fix="use a power of two.")
    op = _FOR_BUILTINS.get(op, op)
    for level in reversed(range(group.bit_length() - 1)):
        val = op(val, shuffle_sync_bfly(val, 1 << level))
    return val


def warp_reduction_sum(val: ValueT, *, threads_in_group: int | None = None) -> ValueT:
    """Sum `val` over each group of adjacent lanes. The whole warp calls this.

    Args:
        val: This lane's scalar or `TensorSSA`.
        threads_in_group: The lanes in each group: a compile-time power of 2. By default, the whole
            warp.

    Returns:
        The sum of its group, in every lane.
    """
    return warp_reduction(val, operator.add, threads_in_group=threads_in_group)


def warp_reduction_max(val: ValueT, *, threads_in_group: int | None = None) -> ValueT:
    """Reduce `val` with `fmax` over each group of adjacent lanes. The whole warp calls this.

    Args:
        val: This lane's scalar or `TensorSSA`.
        threads_in_group: The lanes in each group: a compile-time power of 2. By default, the whole
            warp.

    Returns:
        The maximum of its group, in every lane.
    """
    return warp_reduction(val, fmax, threads_in_group=threads_in_group)


def warp_redux_sync(value: Int, kind: str, mask_and_clamp: Int = _ALL_LANES) -> Integer:
    """Reduce a 32-bit integer over the lanes of a mask, in one instruction.

    Args:
        value: This lane's `Int32` or `Uint32`.
        kind: "add", "min", "max", "and", "or" or "xor".
        mask_and_clamp: A bit for each lane that takes part. By default all do.

    Returns:
        The result, in each of those lanes.
    """
    dtype = type(as_numeric(value))
    if kind not in _REDUCTIONS or dtype not in (Int32, Uint32):
        raise ArgumentError(
            f"no instruction reduces {dtype} by {kind!r}",
            fix=f"pass an Int32 or a Uint32 and one of {_REDUCTIONS}; or use warp_reduction.",
        )
    operands = {
        "value": value_of(value, dtype),
        "mask": register(mask_and_clamp, "the mask", _WORD),
    }
    made = current().emit(
        "isa.reduce_warp", "i32", operation=kind, element=dtype.short_name, **operands
    )
    return scalar(made, dtype)


def nanosleep(*, sleep_time: Int) -> None:
    """Let other warps run for about `sleep_time` nanoseconds, as a loop that polls may.

    Args:
        sleep_time: The time in nanoseconds.
    """
    current().emit("isa.sleep", nanoseconds=register(sleep_time, "sleep_time", range(2**31)))


def make_warp_uniform(value: ValueT) -> ValueT:
    """Mark a value as equal in all lanes, so that it can be kept in a scalar register.

    Args:
        value: A scalar, which must be the same in every lane of the warp.

    Returns:
        The same value.
    """
    if not isinstance(value, Numeric) or value.is_constant:
        return value
    uniform = shuffle_sync(value, 0)
    return (
        scalar(uniform.value, type(value), facts_of(value))
        if isinstance(value, Integer)
        else uniform
    )


def _set_max_registers(count: int, *, increase: bool) -> None:
    count = immediate(count, "the register count", range(24, 257, 8))
    if not all(kernel().block):
        raise TraceError(
            "registers cannot be reallocated in a block whose size is a run-time value",
            fix="launch with a `block` of compile-time integers.",
        )
    current().emit("isa.set_max_registers", count=count, increase=increase)


def setmaxregister_increase(reg_count: int) -> None:
    """Wait until each thread of this warpgroup can have `reg_count` registers, and take them.

    Args:
        reg_count: A compile-time multiple of 8, from 24 to 256.

    Raises:
        TraceError: If the size of the block is a run-time value.
    """
    _set_max_registers(reg_count, increase=True)


def setmaxregister_decrease(reg_count: int) -> None:
    """Give up this warpgroup's registers beyond `reg_count` for each thread.

    Args:
        reg_count: A compile-time multiple of 8, from 24 to 256.

    Raises:
        TraceError: If the size of the block is a run-time value.
    """
    _set_max_registers(reg_count, increase=False)


warpgroup_reg_alloc, warpgroup_reg_dealloc = setmaxregister_increase, setmaxregister_decrease
