"""ldmatrix and stmatrix: lane ``8 * i + r`` gives the address of row `r` of the 8x8 matrix `i`."""

from __future__ import annotations

from cute.core.numeric import Uint16, select
from cute.dialects.targets.cpu.abi import Use
from cute.executor.language import Array, String, Word, native
from cute.executor.shared_memory import access_shared
from cute.executor.state import Thread
from cute.executor.warps import converge_full_warp

_ROW_BYTES = 16


class Halves(Array):
    dtype, size = Uint16, 2


@native
def move_matrices(
    thread: Thread,
    site: String,
    address: Word,
    registers: Word,
    count: Word,
    is_transposed: Word,
    use: Word,
) -> None:
    thread.operands[0], thread.operands[1] = address, registers
    if not converge_full_warp(thread, site):
        return
    lanes = thread.warp.lanes
    for source in range(8 * count):
        row = Halves(
            access_shared(lanes.at(source), site, lanes.at(source).operands[0], _ROW_BYTES, use)
        )
        for column in range(8):
            # Four lanes hold a row of the fragment, two neighbouring elements each.
            down = select(is_transposed, column, source % 8)
            across = select(is_transposed, source % 8, column)
            register = Halves(lanes.at(4 * down + across // 2).operands[1]).at(
                source // 8 * 2 + across % 2
            )
            if use == Use.READS:
                register[0] = row[column]
            else:
                row[column] = register[0]


@native
def ldmatrix(
    thread: Thread, site: String, source: Word, is_transposed: Word, result: Word, count: Word
) -> None:
    move_matrices(thread, site, source, result, count, is_transposed, Use.READS)


@native
def stmatrix(
    thread: Thread, site: String, target: Word, registers: Word, count: Word, is_transposed: Word
) -> None:
    move_matrices(thread, site, target, registers, count, is_transposed, Use.WRITES)
