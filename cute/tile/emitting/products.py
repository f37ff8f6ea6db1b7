"""The rule for `tile.gemm`: wgmma, mma.sync, or each thread's own multiply and add."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from math import gcd, prod
from typing import Any

from cute import arch
from cute.algorithm import gemm
from cute.atom.mma import Field, MmaAtom, MmaOp
from cute.core.layout import Layout
from cute.core.numeric import DType
from cute.core.tensor import Tensor
from cute.dialects.ir.builder import current
from cute.dialects.ir.handles import MatrixDescriptor
from cute.dialects.ir.types import VectorType, text_of
from cute.dialects.ir.vectors import TensorSSA, multiply_add
from cute.isa.nvidia.shared_tiles import UNIT, matrix_format
from cute.isa.nvidia.targets import WARPGROUP_SIZE
from cute.nvgpu import warpgroup
from cute.tensor import make_rmem_tensor
from cute.tile.distribution import Coordinates, Mapping
from cute.tile.emitting.basics import Fragment, counting
from cute.tile.emitting.emitter import Emitter, emits
from cute.tile.emitting.flights import Flight
from cute.tile.emitting.room import Access
from cute.tile.planning import views
from cute.tile.planning.arrangement import PATTERN_ROWS
from cute.tile.planning.graph import Node, Var
from cute.tile.planning.products import Product

_DEPTH_AXES = {"a": 1, "b": 0}
_DEEPEST_READ = 4


def in_registers(values: TensorSSA, *repeats: int) -> Tensor:
    """As (the values of one instruction, *repeats)."""
    made = make_rmem_tensor((values.shape // prod(repeats), *repeats), values.dtype)
    made.store(values)
    return made


def values_of(registers: Tensor, size: int) -> TensorSSA:
    loaded: TensorSSA = registers.load().reshape(size)
    return loaded


def _undefined(size: int, dtype: DType) -> TensorSSA:
    """Else LLVM would keep what the registers held in the turn before."""
    kind = VectorType(dtype, size)
    return TensorSSA(current().value("ub.poison", text_of(kind)), kind)


def _deeper(axis: int, depth: int) -> Mapping:
    return lambda at: [x + depth * (each == axis) for each, x in enumerate(at)]


def _descriptors(
    emitter: Emitter, node: Node, role: str, first: Any
) -> tuple[str, Callable[[int, int], Tensor]]:
    """An operand's major, and its descriptor for each instruction from the row `first` on."""
    record, window = emitter.plan.products[node].record, views.window_of(node[role])
    assert record and window
    place, depth_axis = emitter.views[window.root], _DEPTH_AXES[role]
    arrangement, rows = place.arrangement, record.shape[1 - depth_axis]
    panel, next_panel = arrangement.panel, arrangement.panel * arrangement.rows
    if window.axes[depth_axis] == arrangement.axis:
        inside = min(panel, record.k)
        major, tile = "K", Layout((rows, (inside, record.k // inside)), (panel, (1, next_panel)))
    else:
        major, tile = "MN", Layout(((panel, rows // panel), record.k), ((1, next_panel), panel))
    form = matrix_format(tile, rows, place.dtype, major, arrangement.swizzle)

    def offset(row: Any, depth: int) -> Any:
        return arrangement.unswizzled(
            window.source_of([row, depth] if depth_axis else [depth, row])
        )

    pointer = place.pointer(offset(first, 0), UNIT).value
    start = MatrixDescriptor(
        current().emit("cute.make_matrix_desc", text_of(form), pointer=pointer), form
    )
    return major, lambda i, k: Tensor(
        start + (offset(i * rows, k * record.k) - offset(0, 0)) // UNIT, Layout(1)
    )


class Wgmma:
    """A product whose operands are ready. A is fetched unless it is shared, or in `registers`."""

    def __init__(self, emitter: Emitter, node: Node, registers: Tensor | None = None) -> None:
        plan: Product = emitter.plan.products[node]
        self._emitter, self._plan = emitter, plan
        (m, n, _), (down, across), (rows, _, depth) = plan.shape, plan.split, plan.repeats
        group = emitter.threads.warp // (WARPGROUP_SIZE // arch.WARP_SIZE)
        if is_shared := node.named.get("a_is_shared", False):
            a_major, self._a = _descriptors(emitter, node, "a", group % down * (m // down))
        else:
            held = registers
            if held is None:
                held = in_registers(emitter.fetch(node["a"], plan.a), rows, depth)
            a_major, self._a = "K", lambda i, k: held[None, i, k]
        b_major, self._b = _descriptors(emitter, node, "b", group // down % across * (n // across))
        record: Any = plan.record
        self._atom = MmaAtom(
            MmaOp(replace(record, a_in_registers=not is_shared, a_major=a_major, b_major=b_major))
        )
        roots = (views.root_of(node[role]) for role in ("ab" if is_shared else "b"))
        self._reads = [Access(emitter.views[each].span, "read") for each in roots]
        emitter.threads.room.touch(*self._reads)

    def start(self, acc: Tensor, *, adds: bool = True) -> None:
        """Issue and commit the instructions. The caller waits for them."""
        rows, columns, depth = self._plan.repeats
        warpgroup.fence()
        for k, i, j in product(range(depth), range(rows), range(columns)):
            self._atom.set(Field.ACCUMULATE, adds or k > 0)
            gemm(self._atom, acc[None, i, j], self._a(i, k), self._b(j, k), acc[None, i, j])
        warpgroup.commit_group()

    def launch(self, acc: Tensor, result: Var, *, adds: bool = True) -> None:
        """As `start`, but the emitter waits, before the first op that needs it to."""
        emitter, held = self._emitter, self._plan.c

        def land() -> None:
            emitter.views[result] = Fragment(values_of(acc, held.size), held)
            for each in self._reads:  # They have run on past any barrier since.
                emitter.threads.room.note(each)

        self.start(acc, adds=adds)
        emitter.flights.running.append(Flight(result, [x.span for x in self._reads], [land]))


def _is_zero(emitter: Emitter, var: Var) -> bool:
    node = views.root_of(var).node
    return node.name == "tile.full" and repr(emitter.number(node["scalar"], var.dtype).value) in (
        "0",
        "0.0",
    )


def first_sums(emitter: Emitter, node: Node) -> tuple[Tensor, bool]:
    """A wgmma's accumulator, and whether what it holds is to be added."""
    plan, adds = emitter.plan.products[node], not _is_zero(emitter, node["acc"])
    first = (
        emitter.fetch(node["acc"], plan.c) if adds else _undefined(plan.c.size, node.result.dtype)
    )
    return in_registers(first, *plan.repeats[:2]), adds


def _mma(emitter: Emitter, node: Node, plan: Product) -> TensorSSA:
    """Operands in shared memory are read a step at a time, which takes few registers."""
    assert plan.record
    (rows, columns, depth), atom = plan.repeats, MmaAtom(MmaOp(plan.record))
    acc = in_registers(emitter.fetch(node["acc"], plan.c), rows, columns)
    is_shared = node.named.get("a_is_shared")
    whole = None if is_shared else in_registers(emitter.fetch(node["a"], plan.a), rows, depth)
    for k in range(depth):
        a, b = (_deeper(axis, k * plan.record.k) for axis in _DEPTH_AXES.values())
        left = (
            whole[None, None, k]
            if whole is not None
            else in_registers(emitter.fetch(node["a"], plan.a_step, a), rows)
        )
        gemm(atom, acc, left, in_registers(emitter.fetch(node["b"], plan.b_step, b), columns), acc)
    return values_of(acc, plan.c.size)


def _by_each_thread(emitter: Emitter, node: Node, plan: Product) -> TensorSSA:
    """A loop over K, in steps after which both operands' swizzles repeat."""
    (m, n, depth), threads, dtype = plan.shape, emitter.threads, node.result.dtype
    windows: dict[str, Any] = {role: views.window_of(node[role]) for role in _DEPTH_AXES}
    places = {role: emitter.views[window.root] for role, window in windows.items()}
    step = PATTERN_ROWS
    for role, place in places.items():
        threads.room.touch(Access(place.span, "read"))
        if (
            windows[role].axes[_DEPTH_AXES[role]] == place.arrangement.axis
            and place.arrangement.swizzle
        ):
            step = max(step, place.arrangement.panel)
    acc = in_registers(emitter.fetch(node["acc"], plan.c))

    def add(start: Any, count: int, skipped: int) -> None:
        run, sums = gcd(count, _DEEPEST_READ), values_of(acc, plan.c.size)
        for first in range(skipped, skipped + count, run):
            parts = [_factor(role, start, first, run) for role in _DEPTH_AXES]
            for k in range(run):
                a, b = (
                    threads.exchange(part, plan.c, _at_depth(axis, k), node.result)
                    for part, axis in zip(parts, _DEPTH_AXES.values(), strict=True)
                )
                sums = multiply_add(a, b, sums)
        acc.store(sums)

    def _factor(role: str, start: Any, first: int, run: int) -> Fragment:
        axis, place, window = _DEPTH_AXES[role], places[role], windows[role]
        held = plan.c.projected((m, 1) if axis else (1, n)).repeated(axis, run)
        moved = [start if each == axis else 0 for each in window.axes]
        further = place.shifted(place.arrangement.unswizzled(moved))
        values = threads.read(further, held, lambda at: window.source_of(_deeper(axis, first)(at)))
        return Fragment(values.to(dtype), held)

    if (turns := depth // step) > 1:
        with counting(0, turns) as turn:
            add(turn * step, step, 0)
    if rest := depth - (done := turns * step * (turns > 1)):
        add(0, rest, done)
    return values_of(acc, plan.c.size)


def _at_depth(axis: int, depth: int) -> Mapping:
    def mapping(at: Coordinates) -> Coordinates:
        return [depth if each == axis else x for each, x in enumerate(at)]

    return mapping


@emits("tile.gemm")
def _gemm(emitter: Emitter, node: Node) -> Fragment | None:
    plan = emitter.plan.products[node]
    if plan.is_wgmma:
        acc, adds = first_sums(emitter, node)
        Wgmma(emitter, node).launch(acc, node.result, adds=adds)
        return None
    return Fragment((_mma if plan.record else _by_each_thread)(emitter, node, plan), plan.c)
