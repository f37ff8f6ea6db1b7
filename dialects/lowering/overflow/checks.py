"""Refusing a call in which a position in a tensor would overflow `Int32` arithmetic.

``block_idx * 1024`` stays a 32-bit multiply, so kernels are unchanged. Instead, this pass follows
each position back through the arithmetic that gave it, and has the host function bound each step
before the launch.

The bounds can be too wide, as under a condition that is not understood. So a step that may
overflow refuses the call only if that is certain, or if the array is too large for 32 bits anyway.
A value that passes through ``%``, ``>>`` or ``&`` may be a hash, which is meant to wrap. It is
taken for a position only if the array is that large, and the value is not far larger still.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from mlir import ir

from cute.core.numeric import Boolean, Int32, Uint32
from cute.dialects.ir.arithmetic import require, value_of
from cute.dialects.ir.builder import Function, Scope, current
from cute.dialects.ir.limits import Budget
from cute.dialects.lowering.driver import find_ops, named_arguments, operations
from cute.dialects.lowering.kernels import kernels_of
from cute.dialects.lowering.overflow import extents, matchers
from cute.dialects.lowering.overflow.matchers import definition_of, op_of
from cute.dialects.lowering.overflow.ranges import HostView, Ranges
from cute.dialects.lowering.overflow.raw_pointers import widen_offsets
from cute.dialects.lowering.overflow.sources import (
    Link,
    is_among,
    is_offset_from,
    is_product,
    may_wrap,
    sources_of,
)
from cute.errors import ArgumentError

_TILE_ACCESSES = ("tile.load", "tile.store", "tile.atomic")
_USES = ("cute.offset", "cute.int_to_ptr", "cute.make_layout", "cute.make_coord", *_TILE_ACCESSES)
_COMPARING = ("arith.cmpi", "tile.pointwise")
_PRODUCTS = ("arith.muli", "arith.shli")
_MIXING = ("arith.xor", "arith.and", "arith.rem", "arith.shr", "arith.extui", "arith.uitofp")
"""The uses of a hash, and those of an unsigned value."""
_MAX_INT32_EXTENT = Int32.limits.high + 1
_HASH_RATIO = 64
"""A position may count units smaller than an element, down to the bits of a 64-bit word."""
_MAX_GUARDS = 32
"""Further guards are ignored, so that the host code for an unrolled kernel stays short."""
_MESSAGE = "a position in a tensor, or a size, overflows the Int32 that it is computed in"
_FIX = (
    "convert an operand first, as in `cute.Int64(block) * 1024`; or, if it is meant to wrap, "
    "reduce it with `%` or `&`."
)


class Use(NamedTuple):
    """A use of `values` as positions in `memory`; with no memory, as coordinates or sizes.

    `is_narrowed` says that even 64-bit values are truncated to 32 bits, as TMA's coordinates are.
    """

    values: list[Any]
    memory: Any = None
    mask: Any = None
    are_sizes: bool = False
    is_narrowed: bool = False


def _users(value: Any, name: str) -> list[Any]:
    return [use.owner for use in value.uses if use.owner.name == name]


def _use_by(op: Any) -> Use | None:
    operands = list(op.operands)
    if op.name == "cute.make_layout":
        return Use(operands, are_sizes=True)
    if op.name == "cute.make_coord":  # The coordinates of a TMA copy or an identity tensor.
        tensors = _users(op.result, "cute.make_tensor")
        is_copied = any(_users(each.result, "cute.copy") for each in tensors)
        return Use(operands, is_narrowed=is_copied) if tensors else None
    text = str((op.result if op.name == "cute.int_to_ptr" else operands[0]).type)
    if '"gmem"' not in text and '"generic"' not in text:
        return None
    if op.name == "cute.int_to_ptr":
        return Use(operands, op.result)
    if op.name == "cute.offset":
        return Use(operands[1:], operands[0])
    named = named_arguments(op, operands)
    return Use(
        [*definition_of(named["at"]).operands, *named["indices"]], operands[0], named["mask"]
    )


class _Checker:
    """Gathers the conditions under which uses would overflow, and emits a check for each line."""

    def __init__(self, host: HostView) -> None:
        self._host, self._outermost = host, Ranges(host)
        self._guarded_ranges: dict[Any, Ranges] = {}
        self._failures: dict[Any, dict[object, Any]] = {}
        self._sizes: dict[Any, Any] = {}
        self._seen: set[Any] = set()

    def _ranges_at(self, op: Any) -> Ranges:
        parent, block = op.parent, op.block
        if parent.name == "gpu.func":
            return self._outermost
        if block not in self._guarded_ranges:
            outer = self._ranges_at(parent)
            is_modelled = parent.name in ("scf.if", "scf.for") or matchers.is_counting_loop(parent)
            if len(self._guarded_ranges) >= _MAX_GUARDS or not is_modelled:
                return self._with_unknown_guard(outer)
            if parent.name == "scf.for":
                self._guarded_ranges[block] = outer.inside(parent)
            else:
                holds = parent.name == "scf.while" or block == parent.regions[0].blocks[0]
                self._guarded_ranges[block] = outer.given(parent.operands[0], holds)
        return self._guarded_ranges[block]

    def _with_unknown_guard(self, outer: Ranges) -> Ranges:
        if outer.has_other_guards:
            return outer
        if outer not in self._guarded_ranges:
            self._guarded_ranges[outer] = Ranges(self._host, outer)
            self._guarded_ranges[outer].has_other_guards = True
        return self._guarded_ranges[outer]

    def _masked(self, ranges: Ranges, mask: Any) -> Ranges:
        if (ranges, mask) not in self._guarded_ranges:
            if len(self._guarded_ranges) >= _MAX_GUARDS:
                return self._with_unknown_guard(ranges)
            self._guarded_ranges[ranges, mask] = ranges.given(mask, True)
        return self._guarded_ranges[ranges, mask]

    def add(self, use: Use, op: Any = None) -> None:
        """Check a use. `op` is the kernel op that makes it, or None for a use in host code."""
        sources = sources_of(use.values, self._host, are_sizes=use.are_sizes)
        narrowed = use.values if use.is_narrowed else []
        if not (narrowed or any(map(may_wrap, sources))) and (op is None or use.memory is None):
            return
        ranges = self._outermost if op is None else self._ranges_at(op)
        ranges = ranges if use.mask is None else self._masked(ranges, use.mask)
        is_certain = not ranges.has_other_guards
        guarding: dict[Any, Ranges] = {}
        for sides, before in ranges.compared:
            varying = [each for each in sides if not self._is_uniform(each, ranges)]
            is_certain &= all(is_among(each, sources) for each in varying)
            # A bounds check such as `i < m * n` must not overflow either.
            if any(is_offset_from(each, sources) for each in varying):
                compared = sources_of(list(sides), self._host)
                sources, guarding = compared | sources, dict.fromkeys(compared, before) | guarding
        for value, link in sources.items():
            # A value that wraps may pass the very guard that it should fail.
            applying = guarding.get(value, ranges)
            key = value, applying, use.memory, link, is_certain
            if key not in self._seen and (may_wrap(value) or value in narrowed):
                self._seen.add(key)
                self._add_step(value, use, applying, link, is_certain=is_certain)

    def is_unbounded(self, use: Use, op: Any) -> bool:
        """Whether it moves a raw pointer by 32-bit arithmetic that no check can cover."""
        if op.name not in ("cute.offset", "cute.int_to_ptr"):
            return False
        if extents.origin_of(use.memory, self._host).root is not None:
            return False
        steps = {x: link for x, link in sources_of(use.values, self._host).items() if may_wrap(x)}
        has_unsigned = any(link is Link.UNSIGNED and is_product(x) for x, link in steps.items())
        links = (Link.DIRECT, Link.UNSIGNED) if has_unsigned else (Link.DIRECT,)
        direct = (x for x, link in steps.items() if link in links)
        is_checked = all(x and x.is_tight for x in map(self._ranges_at(op).unwrapped, direct))
        return Link.SELECTED in steps.values() or not is_checked

    def add_product(self, op: Any, *, is_in_kernel: bool) -> None:
        """A product of an array's extent is a size, whatever its use, unless it is hashed."""
        value = op.result
        if not (may_wrap(value) and self._host.knows(value)):
            return
        users = [use.owner.name for use in value.uses]
        if not users or any(name.startswith(_MIXING) for name in users):
            return
        sources = sources_of([value], self._host, are_sizes=True)
        direct = (x for x, link in sources.items() if link is Link.DIRECT)
        if any(definition_of(x).operator == "cute.leaf" for x in direct):
            ranges = self._ranges_at(op) if is_in_kernel else self._outermost
            self._add_step(value, Use([value]), ranges, Link.DIRECT, is_certain=True)

    def add_comparison(self, op: Any) -> None:
        """An `Int32` that is compared with a size of over 2^31 is meant to count up to that."""
        operator, sides = definition_of(op.result)
        if operator not in ("lt", "le", "gt", "ge") or matchers.element_of(sides[0]) != "i64":
            return
        for position, size in (sides, sides[::-1]):
            sources = sources_of([position], self._host)
            wrapping = [x for x, link in sources.items() if link is Link.DIRECT and may_wrap(x)]
            if not wrapping or not self._is_uniform(size, ranges := self._ranges_at(op)):
                continue
            for value in wrapping:
                if (exact := ranges.unwrapped(value)) and (limit := ranges.of(size)):
                    fails = _both(exact.high > Int32.limits.high, limit.high > _MAX_INT32_EXTENT)
                    self._add_failure(value, _both(fails, ranges.is_reached))

    def _is_uniform(self, value: Any, ranges: Ranges) -> bool:
        known = ranges.of(value)
        return known is not None and known.is_point

    def _add_step(
        self, value: Any, use: Use, ranges: Ranges, link: Link, *, is_certain: bool
    ) -> None:
        origin = None if use.memory is None else extents.origin_of(use.memory, self._host)
        tensor = origin.root if origin else None
        is_host_argument = op_of(value) is None and self._host.knows(value)
        is_raw = origin is not None and tensor is None
        is_direct = link is Link.DIRECT or (link is Link.UNSIGNED and is_raw)
        if is_host_argument or (tensor is None and not is_direct):
            return
        if (exact := ranges.unwrapped(value)) is None:
            is_truncated = definition_of(value).operator == "narrow"
            is_unsigned = link is Link.UNSIGNED and is_product(value)
            is_position = link >= Link.SELECTED or is_unsigned
            if origin is None or tensor is None or not is_position or is_truncated:
                return
            fails = self._needs_64_bit_positions(use, origin, is_unsigned=is_unsigned)
        else:
            is_sure = is_direct and exact.is_tight and (is_certain or is_raw)
            if not is_sure and tensor is None:
                return
            if link <= Link.UNSIGNED:
                fails = exact.high > Uint32.limits.high
                if is_raw and is_product(value):  # The host reads a large factor as negative.
                    fails = _either(fails, exact.low < Int32.limits.low)
            else:
                fails = _either(exact.low < Int32.limits.low, exact.high > Int32.limits.high)
            if not is_sure and not _is_false(fails):
                span = self._span(tensor, use.memory)
                fails = _both(fails, span > _MAX_INT32_EXTENT)
                if link < Link.SELECTED and not _is_false(fails):
                    most = span * _HASH_RATIO
                    fails &= (exact.low >= -most) & (exact.high <= most) & (exact.low <= exact.high)
        self._add_failure(value, _both(fails, ranges.is_reached))

    def _add_failure(self, value: Any, fails: Any) -> None:
        if not _is_false(fails):
            location = (op_of(value) or value.owner.owner).location
            identity = fails.value if fails.is_constant else fails.value.identity
            self._failures.setdefault(location, {})[identity] = fails

    def _span(self, tensor: Any, view: Any) -> Any:
        if (key := (tensor, view.type)) not in self._sizes:
            self._sizes[key] = extents.span_of(tensor, view, self._host)
        return self._sizes[key]

    def _needs_64_bit_positions(
        self, use: Use, origin: extents.Origin, *, is_unsigned: bool
    ) -> Any:
        """For a position that is read from memory: whether a valid one may need over 32 bits."""
        is_pointer = str(use.memory.type).startswith("!cute.ptr")
        limit, offset = _MAX_INT32_EXTENT << is_unsigned, use.values[0]
        is_narrow = is_pointer and (str(offset.type) == "i32" or matchers.is_unsigned(offset))
        if is_narrow and not origin.is_moved:
            return self._span(origin.root, use.memory) > limit
        if origin.nearest not in self._sizes:
            self._sizes[origin.nearest] = extents.longest_mode(origin.nearest, self._host)
        return Boolean(self._sizes[origin.nearest] > limit)

    def emit(self) -> None:
        for location, conditions in self._failures.items():
            current().location, fails = location, Boolean(False)
            for each in conditions.values():
                fails = _either(fails, each)
            # Even a constant failure is left to run time, as this code may never be reached.
            holds = value_of(~fails, Boolean)
            require(holds, ArgumentError, f"{_MESSAGE}\nFix: {_FIX}", ())


def _is_false(condition: Any) -> bool:
    return bool(condition.is_constant and not condition)


def _either(a: Any, b: Any) -> Any:
    return b if _is_false(a) else a if _is_false(b) else a | b


def _both(a: Any, b: Any) -> Any:
    if a.is_constant:
        return b if a else a
    return (a if b else b) if b.is_constant else a & b


@contextmanager
def _checking_before(op: Any, host: HostView) -> Iterator[_Checker]:
    builder = current()
    with builder.entering(Scope(Function(is_kernel=False), op.block)), ir.InsertionPoint(op):
        builder.location = op.location
        yield (checker := _Checker(host))
        checker.emit()


def add_overflow_checks() -> None:
    """Add the checks to the host function of the module that has just been traced."""
    builder = current()
    if not any(name.startswith((*_USES, *_PRODUCTS, "gpu.launch_func")) for name in builder.built):
        return
    kernels = {op.attributes["sym_name"].value: op for op in kernels_of(builder.module)}
    function = next(op for op in operations(builder.module.body) if op.name == "func.func")
    builder.budget = Budget()
    unbounded: dict[Any, None] = {}
    for op in find_ops(function, (*_USES, *_PRODUCTS, "gpu.launch_func")):
        if op.name in _PRODUCTS:
            with _checking_before(op, HostView()) as checker:
                checker.add_product(op, is_in_kernel=False)
            continue
        if op.name != "gpu.launch_func":
            if use := _use_by(op):
                with _checking_before(op, HostView()) as checker:
                    checker.add(use)
            continue
        kernel = kernels[op.attributes["kernel"].value[-1]]
        with _checking_before(op, host := HostView(op, kernel)) as checker:
            checker.add(Use(host.sizes, are_sizes=True))
            for inner in find_ops(kernel, (*_USES, *_PRODUCTS, *_COMPARING)):
                if inner.name in _PRODUCTS:
                    checker.add_product(inner, is_in_kernel=True)
                elif inner.name in _COMPARING:
                    checker.add_comparison(inner)
                elif use := _use_by(inner):
                    checker.add(use, inner)
                    if checker.is_unbounded(use, inner):
                        unbounded[inner] = None
    widen_offsets(unbounded)
