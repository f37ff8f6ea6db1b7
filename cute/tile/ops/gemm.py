"""Matrix multiplication as traced, and with a synchronous instruction chosen for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from math import gcd, prod
from typing import Any

from cute.algorithm import gemm
from cute.atom.mma import MmaAtom, MmaOp
from cute.core.numeric import Float, Float32, Int32
from cute.core.tensor import Tensor
from cute.dialects.ir.vectors import TensorSSA, multiply_add
from cute.tensor import make_rmem_tensor
from cute.tile.analysis import views
from cute.tile.analysis.mma_tiling import K_AXES, SCALED_MODES, MmaTiling, tiling_of
from cute.tile.backends.cpu.values import Array, View, extents
from cute.tile.ir.definition import Anchor, Priority, TileOp, define
from cute.tile.ir.editing import InsertionPoint, update
from cute.tile.ir.graph import Node, Var
from cute.tile.ir.padding import Axis, AxisGroup, Padding
from cute.tile.ir.register_layout import CoordinateMap, RegisterLayout
from cute.tile.lowering import conversions, shared_memory
from cute.tile.lowering.helpers import for_range

OPERANDS = dict.fromkeys(("a", "b", "acc"), "tile")
EXTRAS = dict.fromkeys((*SCALED_MODES, "metadata"), "any?")
_SWIZZLE_ROWS, _LONGEST_READ = 8, 4


def _load_with_zeros(x: Var, axis: int) -> bool:
    """If `x` is a load that can give zeros as its padding along `axis`, make it do so."""
    while x.node.name == "tile.transpose":
        x, axis = x.node["x"], x.node["order"][axis]
    if x.node.name != "tile.load" or x.node["fill"]:
        return False
    x.node.named["zeroed"] = tuple(sorted({*x.node.get("zeroed", ()), axis}))
    return True


@define("tile.gemm", OPERANDS, "tile", {"split": tuple}, pure=True)
class Gemm(TileOp):
    """`a @ b + acc`; `split` may say how many warps share the rows, and the columns."""

    def paddable_axes(self, node: Node) -> Iterable[AxisGroup]:
        (a, b, acc), result = node.operands, node.result
        return (
            [Axis(a, 0), Axis(acc, 0), Axis(result, 0)],
            [Axis(b, 1), Axis(acc, 1), Axis(result, 1)],
            [Axis(a, 1), Axis(b, 0)],
        )

    def apply_padding(self, node: Node, padding: Padding) -> None:
        """Both operands need zeros along K, since the other's padding may hold a NaN."""
        for name, axis in K_AXES.items():
            if padding.is_padded(x := node[name], axis) and not _load_with_zeros(x, axis):
                update(node, **{name: padding.filled(InsertionPoint.before(node), x, axis, "gemm")})

    def lower_on_cpu(self, node: Node, cpu: Any) -> View:
        from cute.tile.backends.cpu.gemm import converted, multiply  # Slow to import.

        (a, b, acc), dtype, shape = (
            map(cpu.view, node.operands),
            node.result.dtype,
            node.result.shape,
        )
        narrowest = Float32 if issubclass(dtype, Float) else Int32
        wide = narrowest if dtype.width < narrowest.width else dtype
        out = acc if node in cpu.carried.in_place else cpu.carried.results.get(node)
        if not (isinstance(out, Array) and wide is dtype):
            out = cpu.space.array(wide, extents(shape))
        multiply(cpu.space, out, a, b, converted(acc, wide), (*shape, node["a"].shape[1]))
        return converted(out, dtype)


@define(
    "tile.mma",
    OPERANDS | EXTRAS,
    "tile",
    {"atom": str, "split": tuple},
    decisions={"a_in_registers": bool},
    pure=True,
)
class Mma(TileOp):
    """`a @ b + acc` by the instruction `atom`, whose groups of threads are `split` over M and N.

    With an empty `atom`, each thread multiplies and adds by itself. A block-scaled `atom` takes
    `scale_a` and `scale_b`, which have a row for each row of `a` and for each column of `b`.
    A sparse one takes `metadata`, and half of the columns of `a`.
    """

    def anchors(self, node: Node) -> Iterator[Anchor]:
        tiling = tiling_of(node)
        yield Anchor(Priority.ACCUMULATOR, node.result, tiling.c)
        yield Anchor(Priority.ACCUMULATOR_INPUT, node["acc"], tiling.c)
        if tiling.atom:
            yield Anchor(Priority.MMA_OPERAND, node["a"], tiling.a)
        for name in filter(node.get, EXTRAS):
            yield Anchor(Priority.MMA_OPERAND, node[name], self.operand_layout(node, name))

    def operand_layout(self, node: Node, name: str) -> RegisterLayout:
        if name == "metadata":
            return tiling_of(node).metadata
        if name in SCALED_MODES:
            return tiling_of(node).scales(name, node[name].shape[1])
        return tiling_of(node).c if name == "acc" else tiling_of(node).a

    def lower(self, node: Node, gpu: Any) -> Any:
        tiling = tiling_of(node)
        assert not tiling.is_async, "schedule-mma replaces it"
        acc = (_on_tensor_cores if tiling.atom else _by_each_thread)(node, gpu, tiling)
        return acc.load().reshape(tiling.c.size)


def in_registers(values: TensorSSA, *repeats: int) -> Tensor:
    """As (the values of one instruction, *repeats)."""
    made = make_rmem_tensor((values.shape // prod(repeats), *repeats), values.dtype)
    made.store(values)
    return made


def _with_axis(axis: int, change: Callable[[Any], Any]) -> CoordinateMap:
    return lambda at: [change(x) if each == axis else x for each, x in enumerate(at)]


def shifted(axis: int, by: int) -> CoordinateMap:
    return _with_axis(axis, lambda x: x + by)


def _on_tensor_cores(node: Node, gpu: Any, tiling: MmaTiling) -> Tensor:
    """Operands in shared memory are read one step of K at a time, which takes few registers."""
    assert tiling.atom
    (rows, columns, steps), atom = tiling.repeats, MmaAtom(MmaOp(tiling.atom))
    acc, whole = in_registers(gpu.read(node["acc"], tiling.c), rows, columns), None
    if node.get("a_in_registers"):
        whole = in_registers(gpu.read(node["a"], tiling.a), rows, steps)
    for k in range(steps):
        in_a, in_b = (shifted(axis, k * tiling.atom.k) for axis in K_AXES.values())
        if whole is not None:
            a = whole[None, None, k]
        else:
            a = in_registers(gpu.read(node["a"], tiling.a_step, in_a), rows)
        gemm(atom, acc, a, in_registers(gpu.read(node["b"], tiling.b_step, in_b), columns), acc)
    return acc


def _by_each_thread(node: Node, gpu: Any, tiling: MmaTiling) -> Tensor:
    """A loop over K, in steps after which both operands' swizzles repeat."""
    (m, n, depth), step = tiling.shape, _SWIZZLE_ROWS
    windows: dict[str, Any] = {name: views.window_of(node[name]) for name in K_AXES}
    for name, window in windows.items():
        shared = window.root.layout
        if window.axes[K_AXES[name]] == shared.axis and shared.swizzle:
            step = max(step, shared.panel)
    acc = in_registers(gpu.read(node["acc"], tiling.c))

    def factors(name: str, start: Any, first: int, count: int) -> Callable[[int], TensorSSA]:
        """Read `count` columns of A or rows of B. The result spreads one over the accumulator."""
        axis, window = K_AXES[name], windows[name]
        layout = tiling.c.projected((m, 1) if axis else (1, n)).repeated(axis, count)
        moved = window.root.layout.unswizzled([start if x == axis else 0 for x in window.axes])
        at = views.ViewChain((shifted(axis, first), window.source_of))
        values = shared_memory.read(gpu[window.root].shifted(moved), layout, at, gpu.thread)
        wide = values.to(node.result.dtype)
        return lambda k: conversions.convert(
            wide, layout, tiling.c, _with_axis(axis, lambda _: k), gpu.thread
        )

    def add(start: Any, skipped: int, count: int) -> None:
        run, total = gcd(count, _LONGEST_READ), acc.load().reshape(tiling.c.size)
        for first in range(skipped, skipped + count, run):
            a, b = (factors(name, start, first, run) for name in K_AXES)
            for k in range(run):
                total = multiply_add(a(k), b(k), total)
        acc.store(total)

    if (iterations := depth // step) > 1:
        with for_range(0, iterations) as index:
            add(index * step, 0, step)
    if rest := depth - (done := iterations * step * (iterations > 1)):
        add(0, done, rest)
    return acc
