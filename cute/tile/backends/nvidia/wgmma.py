"""Hopper's asynchronous MMA, which a warpgroup issues on matrix descriptors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import product, takewhile
from typing import Any

from cute import arch
from cute.algorithm import gemm
from cute.atom.mma import Field, MmaAtom, MmaOp
from cute.core.layout import Layout
from cute.core.modes import size
from cute.core.numeric import Int32, select
from cute.core.tensor import Tensor
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import only_if
from cute.dialects.ir.handles import MatrixDescriptor
from cute.dialects.ir.types import text_of
from cute.dialects.ir.vectors import regrouped
from cute.isa.nvidia.shared_tiles import UNIT, matrix_format
from cute.isa.nvidia.targets import WARP_SIZE, WARPGROUP_SIZE
from cute.nvgpu import warpgroup
from cute.tile.analysis import views
from cute.tile.analysis.effects import MMA_QUEUE
from cute.tile.analysis.mma_tiling import tiling_of
from cute.tile.backend import Rules
from cute.tile.backends.nvidia.matrices import SharedMatrix
from cute.tile.backends.nvidia.sparse_mma import SparseAtom, metadata_words
from cute.tile.ir.graph import Node, Var
from cute.tile.ir.types import FragmentType
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.helpers import for_range, hidden_zero

_Operands = Callable[[int, int], Tensor]
"""The operand of each instruction, by its number along M or N, and along K."""


def _warpgroup(gpu: Emitter) -> Any:
    return gpu.warp // (WARPGROUP_SIZE // WARP_SIZE)


def _zero_in_each_iteration() -> Any:
    """Keeps LLVM from hoisting each instruction's descriptor out of a loop.

    They would overflow the uniform registers, and then be spilled. ptxas folds the zero away.
    """
    return arch.inline_ptx("mov.u32 {$w0}, 0;", write_only_types=[Int32])


def _descriptors(node: Node, gpu: Emitter, name: str, first_row: Any) -> tuple[str, _Operands]:
    """An operand's major mode, and its descriptors from `first_row` on."""
    atom = tiling_of(node).atom
    assert atom
    rows = atom.m if name == "a" else node.get("columns", atom.n)
    matrix = SharedMatrix(node, gpu, name, rows)
    dtype = node[name].dtype
    form = matrix_format(matrix.tile, rows, dtype, matrix.major, matrix.swizzle, matrix.k_bytes)
    first = matrix.offset(first_row, 0)
    if node.is_in_loop and views.root_of(node[name]).block is not node.block:
        first += _zero_in_each_iteration()
    pointer = matrix.array.pointer(first, UNIT).value
    made = current().emit("cute.make_matrix_desc", text_of(form), pointer=pointer)
    start, origin = MatrixDescriptor(made, form), matrix.offset(0, 0)
    return matrix.major, lambda i, k: Tensor(
        start + (matrix.offset(i * rows, k) - origin) // UNIT, Layout(1)
    )


def _parts(fragment: Tensor, first: int, second: int) -> _Operands:
    shape = (size(fragment) // first // second, first, second)
    return lambda i, j: Tensor(fragment.iterator, Layout(shape))[None, i, j]


def _reuse_last_product(mma: Node, gpu: Emitter) -> None:
    """If the last MMA's result has only gone into a carried sum, take over its registers.

    LLVM and ptxas would move that sum past this MMA, and so need registers for both results.
    """
    assert mma.block
    earlier = reversed(mma.block.nodes[: mma.block.nodes.index(mma)])
    products: dict[Var, Var] = {}
    for node in [*takewhile(lambda each: each.name != "tile.async_mma", earlier)][::-1]:
        if node.name == "tile.fragment_load" and node["fragment"].kind == mma["acc"].kind:
            products[node.result] = node.result
        elif node.name == "tile.pointwise" and (read := products.keys() & node.operands):
            products[node.result] = products[min(read, key=lambda each: each.node.position)]
            if all(x.name in ("tile.splice", "scf.yield") for x in views.readers(node.result)):
                arch.inline_ptx("", read_only_args=gpu[node.result].scalars())
                gpu[mma["acc"]].store(gpu[products[node.result]])  # The MMA ignores these.


def _async_mma(node: Node, gpu: Emitter) -> None:
    tiling, group = tiling_of(node), _warpgroup(gpu)
    (m, n, _), (down, across), (rows, columns, steps) = tiling.shape, tiling.split, tiling.repeats
    if in_registers := isinstance(node["a"].kind, FragmentType):
        a_major, a = "K", _parts(gpu[node["a"]], rows, steps)
    else:
        a_major, a = _descriptors(node, gpu, "a", group % down * (m // down))
    b_major, b = _descriptors(node, gpu, "b", group // down % across * (n // across))
    record: Any = tiling.atom
    record = replace(record, a_in_registers=in_registers, a_major=a_major, b_major=b_major)
    whole, record = record.n, replace(record, n=node.get("columns", record.n))
    atom: Any = (SparseAtom if record.is_sparse else MmaAtom)(MmaOp(record))
    acc = _parts(gpu[node["acc"]], rows, columns)
    words = metadata_words(node, gpu) if record.is_sparse else None
    if not node["accumulate"]:
        _reuse_last_product(node, gpu)
    # It is part of this op, so that no barrier of the whole block can come after it: the other
    # warpgroups could not reach that.
    if node.get("ping_pong"):
        _wait_for_predecessor(gpu)
    warpgroup.fence()
    for k, i, j in product(range(steps), range(rows), range(columns)):
        atom.set(Field.ACCUMULATE, node["accumulate"] or k > 0)
        if words:
            atom.metadata = words[k][i]
        total = Tensor(acc(i, j).iterator, Layout(size(acc(i, j)) * record.n // whole))
        gemm(atom, total, a(i, k), b(j, k), total)
    warpgroup.commit_group()
    chain = [each for each in node["acc"].users if each.name == "tile.async_mma"]
    if (
        in_registers
        and node.block is node["acc"].block is chain[-1].block
        and any(map(_computes_a, chain[chain.index(node) + 1 :]))
    ):
        _end_block()  # Or ptxas would compute every A first, and start most of the MMAs after that.


def _computes_a(mma: Node) -> bool:
    """Whether its A is in registers that are filled in its own block."""
    source = mma["a"].node.get("x") if isinstance(mma["a"].kind, FragmentType) else None
    return source is not None and views.root_of(source).block is mma.block


def _end_block() -> None:
    """A loop of no iterations ends a basic block, and ptxas schedules each block alone."""
    with for_range(0, hidden_zero()):
        arch.sync_warp()


def _keep_alive(node: Node, gpu: Emitter) -> None:
    with only_if(hidden_zero() != 0):
        for word in regrouped(gpu[node["fragment"]].load(), Int32).scalars():
            arch.nanosleep(sleep_time=word)


def _wait(node: Node, gpu: Emitter) -> None:
    if node.get("after_work"):
        _end_block()  # ptxas moves a wait to the top of its basic block.
    warpgroup.wait_group(node["pending"])


def _wait_for_predecessor(gpu: Emitter) -> None:
    arch.barrier(barrier_id=1 + _warpgroup(gpu), number_of_threads=2 * WARPGROUP_SIZE)


def _ping_pong(node: Node, gpu: Emitter) -> None:
    """Each warpgroup waits at a named barrier of its own, at which the one before it arrives."""
    group = _warpgroup(gpu)
    is_last = group == node.kernel.threads // WARPGROUP_SIZE - 1

    def arrive() -> None:
        following = select(is_last, 0, group + 1)
        arch.barrier_arrive(barrier_id=1 + following, number_of_threads=2 * WARPGROUP_SIZE)

    if node["step"] == "next":
        arrive()
    elif node["step"] == "start":
        with only_if(is_last):
            arrive()
    else:
        with only_if(group == 0):
            _wait_for_predecessor(gpu)


RULES: Rules = {
    "tile.async_mma": _async_mma,
    ("tile.async_wait", MMA_QUEUE): _wait,
    "tile.keep_alive": _keep_alive,
    "tile.mma_fence": lambda node, gpu: warpgroup.fence(),
    "tile.ping_pong": _ping_pong,
}
