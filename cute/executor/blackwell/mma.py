"""tcgen05.mma.

Each quadrant of tensor memory gets some rows and columns of D, and computes them with the rows of
A, the sparsity metadata and the scale factors in its own lanes. Products are summed in f32.
"""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Float16, Float32, Int32, Int64, Uint16, Uint32, select
from cute.dialects.ir.vectors import full, multiply_add, where
from cute.dialects.targets.cpu.abi import ABSENT
from cute.errors import MemoryAccessError
from cute.executor.blackwell.descriptors import Accumulator, Mma, decode_descriptor
from cute.executor.blackwell.formats import (
    LANES,
    bits_of,
    decode_elements,
    field_at,
    padding_below,
    scale_factor,
)
from cute.executor.blackwell.pipeline import access_of, check_operand_tile, issue, shift_quadrant
from cute.executor.blackwell.shared_tiles import SharedTile, gather_shared_tile
from cute.executor.blackwell.tensor_memory import (
    QUADRANTS,
    Action,
    TensorMemory,
    check_region,
    column_of,
    lane_of,
    tensor_memory_of,
)
from cute.executor.heap import allocate, deallocate
from cute.executor.language import (
    Bytes,
    Field,
    Floats,
    Registers,
    String,
    Struct,
    Word,
    clear,
    native,
)
from cute.executor.reports import fault
from cute.executor.state import Block, Thread
from cute.isa.nvidia.targets import TMEM_LANES, WARP_SIZE

_ROWS_AT_ONCE = 8


class Quadrant(Struct):
    """From `lane` on, it holds the `rows` by `columns` at (`top`, `left`) of its block's D."""

    block = Field(Block)
    memory = Field(TensorMemory)
    lane = Field()
    top = Field()
    rows = Field()
    left = Field()
    columns = Field()


@native
def describe_quadrant(op: Mma, rank: Word, number: Word, part: Quadrant) -> None:
    """With too few rows to fill the lanes, the quadrants divide N among them instead."""
    part.block = op.first.at(rank)
    part.memory = tensor_memory_of(op.thread.cluster, part.block)
    part.rows = select(op.uses_half_the_lanes, WARP_SIZE // 2, WARP_SIZE)
    down = op.m // op.cta_group // part.rows
    part.lane, part.top = number * WARP_SIZE + lane_of(op.d), number % down * part.rows
    part.columns = op.n * down // QUADRANTS
    part.left = number // down * part.columns


@native
def describe_tile(op: Mma, block: Block, is_b: Word, tile: SharedTile) -> None:
    """Describe a block's part of A or B. A zero-column mask can shift B."""
    tile.thread, tile.site, tile.block = op.thread, op.site, block
    tile.bits = bits_of(select(is_b, op.b_format, op.a_format))
    tile.per_unit, tile.is_mn_major = 128 // op.container_bits, op.descriptor >> 15 + is_b & 1
    if is_b:
        tile.descriptor, tile.rows, tile.depth = op.b, op.n // op.cta_group, op.k
        tile.top = select(op.zero_columns == ABSENT, 0, op.zero_columns >> 56 & 63)
    else:
        tile.descriptor, tile.rows, tile.depth = op.a, op.m // op.cta_group, op.a_depth
        tile.top = 0


def _scale_position(op: Mma, is_b: Any, index: Any) -> tuple[Any, Any]:
    """The column and the byte of the first row's scale factor `index`.

    Each 32 rows take a column. Only with K = 96 do a row's factors run on into a second word.
    """
    byte = select(is_b, op.bits(4, 2), op.bits(29, 2)) + index
    first = column_of(select(is_b, op.scale_b, op.scale_a))
    return first + byte // 4 * select((is_b != 0) & (op.n > TMEM_LANES), 8, 4), byte % 4


@native
def scale_operand(op: Mma, part: Quadrant, is_b: Word, source: Floats, target: Floats) -> None:
    """Apply the scale factors to the quadrant's rows of A, or to its columns of B."""
    span, first = op.k // op.scales, select(is_b, 0, part.top)
    row_step, k_step = select(is_b, 1, op.k), select(is_b, op.n, 1)
    for index in range(op.scales):
        column, byte = _scale_position(op, is_b, index)
        for row in range(select(is_b, part.columns, part.rows)):
            down, across = (first + row) % WARP_SIZE, (first + row) // WARP_SIZE
            word = Bytes(part.memory.word_at(part.lane + down, column + across))
            factor = scale_factor(word[byte], op.bits(23))
            for k in range(index * span, (index + 1) * span):
                at = row * row_step + k * k_step
                target[at] = source[at] * factor


@native
def metadata_of(op: Mma, part: Quadrant, row: Word) -> Word:
    """Four bits for each chunk of a row of A.

    With 16- and 32-bit elements, a word has half of two rows that are eight apart. Otherwise a row
    has two words of its own lane.
    """
    column = column_of(op.metadata) + op.bits(0, 2)
    if op.container_bits < 16:
        words = part.memory.word_at(part.lane + row, column)
        return Int64(words[0]) | Int64(words[1]) << 32
    low, high = (
        Int64(part.memory.word_at(part.lane + (row & ~8) + at, column)[0]) >> 2 * (row & 8) & 0xFFFF
        for at in (0, 8)
    )
    return low | high << 16


@native
def expand_sparse(op: Mma, part: Quadrant, stored: Floats, dense: Floats) -> None:
    """Each 2-bit index places one element; two of 4 bits; or half of a tf32."""
    clear(dense, part.rows * op.k * Floats.size)
    is_tf32, run = op.container_bits == 32, select(op.container_bits == 4, 2, 1)
    for row in range(part.rows):
        metadata = metadata_of(op, part, row)
        for index in range(op.a_depth):
            number = select(is_tf32, 2 * index, index // run)
            position = number // 2 * 4 + (metadata >> 2 * number & 3)
            k = select(is_tf32, position // 2, position * run + index % run)
            dense[row * op.k + k] = stored[row * op.a_depth + index]


@native
def read_a(op: Mma, part: Quadrant, into: Registers) -> None:
    depth, bits = op.a_depth, op.container_bits
    if op.a_tmem == ABSENT:
        describe_tile(op, part.block, False, tile := SharedTile.on_stack())
        tile.top, tile.rows = part.top, part.rows
        gather_shared_tile(tile, into, depth, 1)
    else:
        padding = padding_below(op.a_format, bits)
        for row in range(part.rows):
            start = part.memory.word_at(part.lane + row, column_of(op.a_tmem)).address
            for k in range(depth):
                into[row * depth + k] = field_at(start, k * bits + padding)
    decode_elements(into, part.rows * depth, op.a_format)


@native
def zero_masked_columns(op: Mma, b: Floats) -> None:
    """Each part of N has its own mask, of alternating spans of used and zeroed columns."""
    mask, width = op.zero_columns, op.n * op.m // TMEM_LANES
    zeroed, used = (mask >> 40 & 0xFF) + 1, (mask >> 48 & 0xFF) + 1
    for column in range(op.n):
        number = column // width
        start = (mask >> 8 * number & 0xFF) + select(mask >> 32 + number & 1, 0, zeroed)
        if (start + column % width) % (zeroed + used) < zeroed:
            for k in range(op.k):
                b[k * op.n + column] = 0


@native
def read_b(op: Mma, into: Registers) -> None:
    """K by N, row-major. The blocks of a pair have half of N each."""
    tile = SharedTile.on_stack()
    for rank in range(op.cta_group):
        describe_tile(op, op.first.at(rank), True, tile)
        gather_shared_tile(tile, into.at(rank * tile.rows), 1, op.n)
    decode_elements(into, op.k * op.n, op.b_format)
    if op.zero_columns != ABSENT and op.zero_columns >> 39 & 1:
        zero_masked_columns(op, into)


@native
def multiply_quadrant(op: Mma, part: Quadrant, a: Floats, b: Floats, products: Floats) -> None:
    depth, stride, columns = op.k, op.n, part.columns
    for column in range(0, columns, LANES):
        for top in range(0, part.rows, _ROWS_AT_ONCE):
            totals = [full(LANES, 0, Float32)] * _ROWS_AT_ONCE
            for k in range(depth):
                factors = b.vector(k * stride + column, LANES)
                totals = [
                    multiply_add(factors, a[(top + row) * depth + k], total)
                    for row, total in enumerate(totals)
                ]
            for row, total in enumerate(totals):
                products[(top + row) * columns + column] = total


@native
def accumulate_row(op: Mma, products: Floats, target: Registers, columns: Word) -> None:
    """An f16 is in the low half of its word."""
    sign = Float32(1 - 2 * (op.bits(13) ^ op.bits(14)))
    scale, accumulates = Uint32(127 - op.input_scale << 23).bitcast(Float32), op.accumulates != 0
    accumulator, saturates = op.accumulator, op.bits(3) != 0
    for column in range(0, columns, LANES):
        total, old = products.vector(column, LANES) * sign, target.vector(column, LANES)
        old = where(accumulates, old, 0)
        if accumulator == Accumulator.F32:
            Floats(target)[column] = total + old.bitcast(Float32) * scale
        elif accumulator == Accumulator.F16:
            halves = (total + old.to(Uint16).bitcast(Float16).to(Float32) * scale).to(Float16)
            target[column] = halves.bitcast(Uint16).to(Uint32)
        else:
            exact = total.to(Int32).to(Int64) + old.bitcast(Int32).to(Int64)
            low, high = Int32.limits.low, Int32.limits.high
            clamped = where(exact < low, low, where(exact > high, high, exact))
            target[column] = where(saturates, clamped, exact).to(Uint32)


@native
def run_mma(op: Mma) -> None:
    cluster, part = op.thread.cluster, Quadrant.on_stack()
    a_size, b_size = WARP_SIZE * op.k, op.k * op.n
    size = (2 * a_size + 2 * b_size + WARP_SIZE * op.n) * Floats.size
    stored = Floats(allocate(cluster, size))
    dense, b = stored.at(a_size), stored.at(2 * a_size)
    scaled_b, products = b.at(b_size), b.at(2 * b_size)
    read_b(op, b)
    for number in range(op.cta_group * QUADRANTS):
        describe_quadrant(op, number // QUADRANTS, number % QUADRANTS, part)
        read_a(op, part, stored)
        a, own_b = stored, b.at(part.left)
        if op.is_sparse:
            expand_sparse(op, part, stored, dense)
            a = dense
        if op.scales:
            scale_operand(op, part, False, a, a)
            scale_operand(op, part, True, own_b, scaled_b)
            own_b = scaled_b
        multiply_quadrant(op, part, a, own_b, products)
        for row in range(part.rows):
            if not Int64(op.disabled_lanes[number]) >> (part.lane + row) % WARP_SIZE & 1:
                target = part.memory.word_at(part.lane + row, column_of(op.d))
                accumulate_row(op, products.at(row * part.columns), target, part.columns)
        if op.shifts_a:
            shift_quadrant(part.memory, part.lane, column_of(op.a_tmem))
    deallocate(cluster, stored, size)


@native
def check_columns(op: Mma, part: Quadrant, action: Word, first: Word, count: Word) -> None:
    corner = (part.lane << 16) + first
    check_region(access_of(op, action), op.thread.clock, part.block, corner, part.rows, count)


@native
def check_quadrant(op: Mma, part: Quadrant) -> None:
    if op.a_tmem != ABSENT:
        action = select(op.shifts_a, int(Action.COPY), int(Action.OPERAND))
        check_columns(op, part, action, column_of(op.a_tmem), op.a_depth * op.container_bits // 32)
    if op.is_sparse:
        first = column_of(op.metadata) + op.bits(0, 2)
        check_columns(op, part, Action.OPERAND, first, select(op.container_bits < 16, 2, 1))
    for index in range(op.scales):
        first = _scale_position(op, Int64(0), index)[0] + part.top // WARP_SIZE
        check_columns(op, part, Action.OPERAND, first, 1)
        first, count = _scale_position(op, Int64(1), index)[0], -(-part.columns // WARP_SIZE)
        check_columns(op, part, Action.OPERAND, first, count)
    action = select(op.accumulates, int(Action.ACCUMULATE), int(Action.OVERWRITE))
    check_columns(op, part, action, column_of(op.d), part.columns)


@native
def tcgen05_mma(
    thread: Thread,
    site: String,
    d: Word,
    a: Word,
    a_tmem: Word,
    b: Word,
    descriptor: Word,
    accumulates: Word,
    metadata: Word,
    scale_a: Word,
    scale_b: Word,
    disabled_lanes: Registers,
    mask_words: Word,
    zero_columns: Word,
    kind: Word,
    cta_group: Word,
    scale_block: Word,
    input_scale: Word,
    is_weight_stationary: Word,
    collector: Word,
    shifts_a: Word,
) -> None:
    """A collector buffer is only a cache that the hardware may use, so it has no model."""
    op = issue(Mma, run_mma, thread, site, cta_group)
    op.d, op.a, op.a_tmem, op.b, op.descriptor = d, a, a_tmem, b, descriptor
    op.accumulates, op.metadata, op.scale_a, op.scale_b = accumulates, metadata, scale_a, scale_b
    op.zero_columns, op.kind, op.input_scale = zero_columns, kind, input_scale
    op.is_weight_stationary, op.shifts_a = is_weight_stationary, shifts_a
    if mask_words and mask_words != QUADRANTS * cta_group:
        text, fix = "disables lanes with a mask of {} words", "give four words for each block."
        fault(thread, site, MemoryAccessError, text, mask_words, fix=fix)
    for index in range(mask_words):
        op.disabled_lanes[index] = disabled_lanes[index]
    decode_descriptor(op, scale_block)
    part, tile = Quadrant.on_stack(), SharedTile.on_stack()
    for rank in range(cta_group):
        if a_tmem == ABSENT:
            describe_tile(op, op.first.at(rank), False, tile)
            check_operand_tile(op, tile, "A")
        describe_tile(op, op.first.at(rank), True, tile)
        check_operand_tile(op, tile, "B")
        for number in range(QUADRANTS):
            describe_quadrant(op, rank, number, part)
            check_quadrant(op, part)
