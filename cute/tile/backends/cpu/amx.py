"""A GEMM's inner loops on Intel's AMX, whose eight tile registers each hold 16 x 16 words.

Four registers accumulate a block of 32 x 32, two hold A, and two hold B.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from cute.core.numeric import Int64
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import attribute_of, current
from cute.dialects.targets import native as c
from cute.tile.backends.cpu.loops import repeat, strips
from cute.tile.backends.cpu.values import Array
from cute.tile.ir.register_layout import Shape

SIDE = 16
"""The rows of a tile register, and the words in each."""
BLOCK = 2 * SIDE
_REGISTERS, _FIRST_OF_A, _FIRST_OF_B = 8, 4, 6
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[4 * SIDE] * _REGISTERS, *[SIDE] * _REGISTERS)
"""Palette 1, then the bytes in a row of each register, then its rows."""


def emit(text: str, *integers: Any) -> None:
    """Emit an instruction. LLVM uses no tile register itself, so the text may name them."""
    attributes = {
        "asm_string": attribute_of(text),
        "constraints": attribute_of("r," * len(integers) + "~{memory}"),
        "has_side_effects": "unit",
    }
    current().operation("llvm.inline_asm", (), [value_of(x, Int64) for x in integers], attributes)


def _load(register: int, matrix: Array, *at: Any) -> None:
    emit(f"tileloadd ($0,$1,1), %tmm{register}", matrix(list(at)), matrix.strides[0])


def accumulate(
    instruction: str,
    out: Array,
    a: Array,
    panel_at: Callable[[Any], Array],
    shape: Shape,
    *,
    from_zero: bool,
) -> None:
    """Add ``a @ b`` to `out`. `shape` is (M, N, K), with K in words; all are multiples of `SIDE`.

    `panel_at` gives the `BLOCK` columns of B that start at a column. With `from_zero`, `out` is
    not read.
    """
    m, n, depth = shape

    def block(rows: int, i: Any, columns: int, j: Any) -> None:
        down, across = range(rows // SIDE), range(columns // SIDE)
        accumulators = {(row, column): 2 * row + column for row, column in product(down, across)}

        def step(k: Any) -> None:
            for (row, column), register in accumulators.items():
                left, right = _FIRST_OF_A + row, _FIRST_OF_B + column
                if column == 0:
                    _load(left, a, i + row * SIDE, k)
                if row == 0:
                    _load(right, panel_at(j), k, column * SIDE)
                emit(f"{instruction} %tmm{right}, %tmm{left}, %tmm{register}")

        for (row, column), register in accumulators.items():
            if from_zero:
                emit(f"tilezero %tmm{register}")
            else:
                _load(register, out, i + row * SIDE, j + column * SIDE)
        repeat((0, depth, SIDE), step)
        for (row, column), register in accumulators.items():
            address = out([i + row * SIDE, j + column * SIDE])
            emit(f"tilestored %tmm{register}, ($0,$1,1)", address, out.strides[0])

    def strip(rows: int, i: Any) -> None:
        for columns in strips(n, BLOCK):
            repeat(columns, partial(block, rows, i, columns[2]))

    # Other code on this thread, such as PyTorch's, may have set another configuration.
    emit("ldtilecfg ($0)", c.array(list(struct.unpack("<8q", _CONFIGURATION)), Int64))
    for rows in strips(m, BLOCK):
        repeat(rows, partial(strip, rows[2]))
    emit("tilerelease")
