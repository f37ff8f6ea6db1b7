"""tcgen05.mma, cp and shift against NumPy, on random operands and under the checker."""

import numpy as np
import pytest

import cute
from tests.executor.blackwell.support import (
    B_START,
    blank_images,
    instruction_descriptor,
    lay_out,
    packed,
    random_elements,
    transformer,
    values_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("checked")]

A_COLUMN, METADATA, SCALES_A, SCALES_B = 256, 280, 288, 320
CODES = {"f16": 0, "bf16": 1, "tf32": 2, "u8": 0, "s8": 1}
CODES |= {"e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}
CONTAINERS = {"f16": 16, "tf32": 32, "mxf4": 4, "mxf4nvf4": 4}


def places_of_rows(m, group, fills_lanes):
    """For each block and lane that holds some of D: its row, and which part of N, of how many."""
    rows = m // group
    for block, lane in np.ndindex(group, 128):
        if fills_lanes or rows == 128:
            yield block, lane, block * rows + lane % rows, lane // rows, 128 // rows
        elif lane % 32 < 16:
            yield block, lane, block * rows + lane // 32 * 16 + lane % 32, 0, 1


def sparse_pattern(rng, container, stored):
    """The dense matrix, and the four bits of each chunk."""
    m, run = len(stored), 2 if container == 4 else 1
    if container == 32:
        which = rng.integers(0, 2, (*stored.shape, 1))
        chunks, values, nibbles = np.zeros((*stored.shape, 2, 1)), stored, 4 + 10 * which[..., 0]
    else:
        count = stored.shape[1] // (2 * run)
        which = np.sort(rng.random((m, count, 4)).argsort()[..., :2])
        chunks, values = np.zeros((m, count, 4, run)), stored
        nibbles = which[..., 0] | which[..., 1] << 2
    np.put_along_axis(chunks, which[..., None], values.reshape(*which.shape, run), 2)
    return chunks.reshape(m, -1), nibbles


def check_mma(
    kind,
    a_type,
    b_type,
    m,
    n,
    *,
    group=1,
    in_tmem=False,
    is_sparse=False,
    ws=False,
    swizzle=128,
    mn_major=False,
    d_type=1,
    scale=None,
    depth=None,
    negates=False,
):
    rng, container = np.random.default_rng(m + n), CONTAINERS.get(kind, 8)
    k = depth or 256 // container
    a_bits, a, a_width = random_elements(rng, a_type, (m, k))
    b_bits, b, b_width = random_elements(rng, b_type, (n, k << is_sparse))
    a, b, (shared, tensor) = a.astype(float), b.astype(float), blank_images(group)
    for block in range(group):
        form = 128 // container, swizzle, mn_major
        a_desc = lay_out(shared[block], 0, np.split(a_bits, group)[block], a_width, *form)
        b_desc = lay_out(shared[block], B_START, np.split(b_bits, group)[block], b_width, *form)
    if in_tmem:
        shared[:, :B_START] = 0xFF
    places = list(places_of_rows(m, group, ws or (group == 2 and not is_sparse)))
    if is_sparse:
        a, nibbles = sparse_pattern(rng, container, a)
    others = is_sparse << 2 | mn_major * 3 << 15 | negates << 13 | (k == 96) << 31
    as_bytes, as_halves = tensor.view(np.uint8), tensor.view(np.uint16)
    if scale:
        name, span, first = scale
        count, table = (
            k // span,
            2.0 ** (np.arange(256) - 127) if name == "ue8m0" else values_of("e4m3"),
        )
        middle = 127 if name == "ue8m0" else 56
        a_codes, b_codes = (rng.integers(middle - 3, middle + 4, (x, count)) for x in (m, n))
        a = a * table[a_codes].repeat(a.shape[1] // count, 1)
        b = b * table[b_codes].repeat(b.shape[1] // count, 1)
        d_type, others = first, others | first << 29 | (name == "ue8m0") << 23
    is_integer, is_half = kind == "i8", d_type == 0 and not scale
    old = rng.integers(-99, 99, (m, n))
    as_d = tensor.view(np.int32 if is_integer else np.float32)
    as_d = tensor.view(np.float16)[..., ::2] if is_half else as_d
    for block, lane, row, part, parts in places:
        width = n // parts
        as_d[block, lane, :width] = old[row, part * width :][:width]
        if in_tmem:
            centred = a_bits[row] << 2 * (a_width == 4 and container == 8)
            as_bytes[block, lane, 4 * A_COLUMN :][:32] = packed(centred, container, 32)
        if is_sparse and container < 16:
            as_bytes[block, lane, 4 * METADATA :][:8] = packed(nibbles[row], 4, 8)
        elif is_sparse:
            for half, bits in enumerate(packed(nibbles[row], 4, 4).view(np.uint16)):
                as_halves[block, lane & ~8 | 8 * half, 2 * METADATA + lane // 8 % 2] = bits
        for index in range(count if scale else 0):
            word, byte = divmod(first + index, 4)
            column = SCALES_A + row % (m // group) // 32 + 4 * word
            as_bytes[block, lane, 4 * column + byte] = a_codes[row, index]
            for at in range(lane % 32, width, 32):
                column = SCALES_B + at // 32 + (8 if n > 128 else 4) * word
                as_bytes[block, lane, 4 * column + byte] = b_codes[part * width + at, index]
    text = f"tcgen05.mma{'.ws' * ws}{'.sp' * is_sparse}.cta_group::{group}.kind::{kind}"
    text += f".block_scale.block{span}" if scale else ""
    text += f" [0], {f'[{A_COLUMN}]' if in_tmem else '$0'}, $1, {f'[{METADATA}], ' * is_sparse}$3, "
    text += f"[{SCALES_A}], [{SCALES_B}], p" if scale else "p"
    codes = [1 if container == 4 else CODES[each] for each in (a_type, b_type)]
    descriptor = instruction_descriptor(m, n, *codes, 2 if is_integer else d_type, others)
    before = tensor.copy()
    tensor[:] = transformer(text, group)(shared, tensor, a_desc, b_desc, 0, descriptor)
    expected, sizes = old + (-a if negates else a) @ b.T, abs(old) + abs(a) @ abs(b.T)
    for block, lane, row, part, parts in places:
        columns = slice(part * n // parts, (part + 1) * n // parts)
        error = abs(as_d[block, lane, : n // parts] - expected[row, columns])
        bound = 0 if is_integer else sizes[row, columns] * (2**-11 if is_half else 2**-20)
        assert (error <= bound).all(), (block, lane)
        before[block, lane, : n // parts] = tensor[block, lane, : n // parts]
    assert np.array_equal(before, tensor), "it wrote outside D"


@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
@pytest.mark.parametrize("mn_major", [False, True])
@pytest.mark.parametrize(("kind", "dtype"), [("f16", "bf16"), ("f8f6f4", "e4m3")])
def test_each_canonical_layout(kind, dtype, swizzle, mn_major):
    check_mma(kind, dtype, dtype, 64, 48, swizzle=swizzle, mn_major=mn_major)


def test_tf32_is_transposed_with_32_byte_atoms():
    check_mma("tf32", "tf32", "tf32", 128, 40, swizzle="128/32", mn_major=True)
    check_mma("tf32", "tf32", "tf32", 128, 8, swizzle=32, negates=True)


@pytest.mark.parametrize("in_tmem", [False, True])
@pytest.mark.parametrize("types", [("e5m2", "e2m1"), ("e2m1", "e3m2"), ("e2m3", "e4m3")])
def test_narrow_floats(types, in_tmem):
    check_mma("f8f6f4", *types, 128, 24, in_tmem=in_tmem, swizzle=32)


def test_integer_and_half_accumulators():
    check_mma("i8", "s8", "u8", 128, 32, swizzle=32)
    check_mma("f16", "f16", "f16", 128, 256, d_type=0, swizzle=32)


@pytest.mark.parametrize(
    ("m", "group", "ws"), [(128, 2, False), (256, 2, False), (32, 1, True), (64, 1, True)]
)
@pytest.mark.parametrize("in_tmem", [False, True])
def test_each_data_path_layout(m, group, ws, in_tmem):
    check_mma("f16", "f16", "f16", m, 64, group=group, ws=ws, in_tmem=in_tmem, swizzle=32)


@pytest.mark.parametrize(
    ("kind", "dtype", "m", "group"),
    [("f16", "f16", 128, 2), ("tf32", "tf32", 128, 1), ("i8", "s8", 64, 1)],
)
def test_sparse(kind, dtype, m, group):
    check_mma(kind, dtype, dtype, m, 32, group=group, is_sparse=True, swizzle=64)


@pytest.mark.parametrize(
    ("kind", "dtype", "scale", "m", "options"),
    [
        ("mxf8f6f4", "e4m3", ("ue8m0", 32, 3), 128, {}),
        ("mxf4", "e2m1", ("ue8m0", 32, 2), 128, {"in_tmem": True}),
        ("mxf4nvf4", "e2m1", ("ue4m3", 16, 0), 128, {"group": 2}),
        ("mxf4nvf4", "e2m1", ("ue4m3", 16, 2), 256, {"group": 2, "depth": 96}),
        ("mxf4nvf4", "e2m1", ("ue8m0", 16, 0), 128, {"is_sparse": True}),
    ],
)
def test_block_scaling(kind, dtype, scale, m, options):
    check_mma(kind, dtype, dtype, m, 192, scale=scale, swizzle=64, **options)


def operands_of_ones(n):
    shared, tensor = blank_images()
    ones = np.full((128, 16), 0x3C00)
    numbered = np.arange(1, 1 + n, dtype=np.float16).view(np.uint16)[:, None].repeat(16, 1)
    descriptors = (
        lay_out(shared[0], at, x, 16, 8, 32) for at, x in [(0, ones), (B_START, numbered)]
    )
    tensor.view(np.float32)[:] = 8
    return shared, tensor, *descriptors


def test_disabled_lanes_and_a_scaled_input():
    text = "tcgen05.mma.cta_group::1.kind::f16 [0], $0, $1, $3, {1, 0, 6, 0}, p, 2"
    found = transformer(text)(*operands_of_ones(8), 0, instruction_descriptor(128, 8))
    expected = np.tile(16 * np.arange(1, 9) + 2, (128, 1))
    expected[[0, 65, 66]] = 8
    assert np.array_equal(found.view(np.float32)[0, :, :8], expected)


def test_a_zero_column_mask():
    """The fourth example of the PTX ISA."""
    mask = 0x01020100 | 0b0011 << 32 | 1 << 39 | 2 << 40 | 3 << 48 | 2 << 56
    text = "tcgen05.mma.ws.cta_group::1.kind::f16 [0], $0, $1, $3, !p, $2"
    found = transformer(text)(*operands_of_ones(72), mask, instruction_descriptor(32, 64))
    for part, bits in enumerate(
        ["00001110000111", "0000111000011", "111000011100", "1110000111000"]
    ):
        expected = [16 * (16 * part + at + 3) * (bit == "0") for at, bit in enumerate(bits[::-1])]
        assert found.view(np.float32)[0, 32 * part, : len(bits)].tolist() == expected


@pytest.mark.parametrize(
    ("form", "width", "sources"),
    [
        ("128x256b", 8, range(128)),
        ("128x128b.b8x16.b6x16_p32", 6, range(128)),
        ("64x128b.warpx2::02_13.b8x16.b4x16_p64", 4, [*range(64)] * 2),
        ("64x128b.warpx2::01_23", 8, [*range(32)] * 2 + [*range(32, 64)] * 2),
        ("32x128b.warpx4", 8, [*range(32)] * 4),
    ],
)
def test_copies(form, width, sources):
    (shared, tensor), depth = blank_images(), 32 if "256b" in form else 16
    bits = np.random.default_rng(0).integers(0, 2**width, (max(sources) + 1, depth))
    source = lay_out(shared[0], 0, bits, width, 16, 16)
    found = transformer(f"tcgen05.cp.cta_group::1.{form} [8], $0")(shared, tensor, source, 0, 0, 0)
    tensor.view(np.uint8)[0, :, 32 : 32 + depth] = bits[list(sources)] << 2 * (width == 4)
    assert np.array_equal(found, tensor)


def test_a_shift_moves_one_quadrant():
    shared, tensor = blank_images()
    tensor[0] = np.arange(tensor.size).reshape(128, -1)
    shift = transformer(f"tcgen05.shift.cta_group::1.down [{32 << 16 | 8}]")
    found = shift(shared, tensor, 0, 0, 0, 0)
    tensor[0, 32:63, 8:16] = tensor[0, 33:64, 8:16].copy()
    assert np.array_equal(found, tensor)


@pytest.mark.parametrize(
    ("matrix_bits", "descriptor", "problem"),
    [
        (1 << 46, instruction_descriptor(128, 8), "bits 46 to 48"),
        (1 << 61, instruction_descriptor(128, 8), "swizzling mode"),
        (1 << 55, instruction_descriptor(128, 8), "bits 53 to 60"),
        (0, instruction_descriptor(256, 8), "no such M and N"),
        (0, instruction_descriptor(128, 0), "no such M and N"),
        (0, instruction_descriptor(128, 8, a=2), "no such type of A"),
        (0, instruction_descriptor(128, 8, a=1, b=1, d=0), "no such type of D"),
        (0, instruction_descriptor(128, 8, others=4), "sparsity bit"),
        (0, instruction_descriptor(128, 8, others=1 << 23), "reserved bit"),
    ],
)
def test_an_invalid_descriptor_is_refused(matrix_bits, descriptor, problem):
    shared, tensor, a, b = operands_of_ones(8)
    multiply = transformer("tcgen05.mma.cta_group::1.kind::f16 [0], $0, $1, $3, p")
    with pytest.raises(cute.MemoryAccessError, match=f"invalid .* descriptor.*{problem}"):
        multiply(shared, tensor, a, b ^ matrix_bits, 0, descriptor)
