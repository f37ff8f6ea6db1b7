"""Blackwell's other instructions: register moves, launch control, conversions and mma.sync."""

import numpy as np
import pytest

import cute
from cute import arch
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import current
from tests.executor.blackwell.support import (
    alloc,
    dealloc,
    load,
    packed,
    ptx,
    random_elements,
    registers,
    run,
    store,
    values_of,
    wait,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("checked")]


def around_tensor_memory(middle, count, target="sm_100a"):
    """One warp fills each cell with ``lane << 8 | column``, and returns `middle()` by thread."""

    def body(out):
        thread = arch.thread_idx()[0]
        alloc(cute.utils.SmemAllocator().allocate_tensor(cute.Int32, 1).iterator, 32)
        store(0, [thread << 8 | column for column in range(16)], "32x32b.x16")
        wait("st")
        for at, word in enumerate(middle()):
            out[thread, at] = word
        dealloc(0, 32)

    out = np.zeros((32, count), np.uint32)
    assert run(body, out, block=32, target=target).cubin
    return out


@pytest.mark.parametrize(
    ("form", "of_thread_6", "of_thread_29"),
    [
        ("16x64b.x2", [0x101, 0x103], [0xF00, 0xF02]),
        ("16x128b.x2", [0x102, 0x902, 0x106, 0x906], [0x701, 0xF01, 0x705, 0xF05]),
        ("16x256b.x1", [0x104, 0x105, 0x904, 0x905], [0x702, 0x703, 0xF02, 0xF03]),
        ("16x32bx2.x2", [0x600, 0x601], [0xD08, 0xD09]),
        ("32x32b.x2.pack::16b", [0x06010600, 0x06030602], [0x1D011D00, 0x1D031D02]),
    ],
)
def test_each_shape_loads_its_fragment_and_stores_it_back(form, of_thread_6, of_thread_29):
    count, offset = len(of_thread_6), ", 8" * ("bx2" in form)

    def middle():
        words = load(0, count, form, offset)
        store(16, words, form.replace("pack", "unpack"), offset)
        wait("st")
        return (*words, *load(16, count, form, offset))

    found = around_tensor_memory(middle, 2 * count)
    assert found[[6, 29], :count].tolist() == [of_thread_6, of_thread_29]
    assert np.array_equal(found[:, :count], found[:, count:])


@pytest.mark.parametrize(("form", "column"), [("max.u32", 3), ("min.abs.f32", 0)])
def test_a_load_that_reduces(form, column):
    text = f"tcgen05.ld.red.sync.aligned.32x32b.x4.{form} {registers('@', 0, 4)}, @4, [$0];"
    found = around_tensor_memory(lambda: ptx(text, 0, out=[cute.Uint32] * 5), 5, "sm_103a")
    assert np.array_equal(found[:, 4], np.arange(32) << 8 | column)


def test_launch_control_both_succeeds_and_fails():
    query = """{ .reg .b128 r; .reg .pred p; ld.shared.b128 r, [$0];
        clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, r; selp.u32 @0, 1, 0, p;
        clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {@1, @2, _, _}, r; }"""

    def body(visits, owners):
        memory, rank = cute.utils.SmemAllocator(), arch.block_idx_in_cluster()
        response = memory.allocate_tensor(cute.Int32, 4, 16).iterator
        barrier = memory.allocate_tensor(cute.Int64, 1).iterator
        arch.mbarrier_init(barrier, 1)
        x, y, _ = arch.block_idx()
        owner, has_work, phase = x + 8 * y, cute.Int32(1), 0
        while has_work != 0:
            visits[x, y] += 1
            owners[x, y] = owner
            arch.mbarrier_arrive_and_expect_tx(barrier, 16)
            arch.fence_proxy("async.shared")
            arch.cluster_arrive()
            arch.cluster_wait()
            if rank == 0:
                ptx(
                    "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
                    ".multicast::cluster::all.b128 [$0], [$1];",
                    *(response, barrier),
                )
            arch.mbarrier_wait(barrier, phase)
            has_work, x, y = ptx(query, response, out=[cute.Int32] * 3)
            x, phase = x + rank, phase ^ 1

    visits, owners = np.zeros((2, 8, 5), np.int32)
    assert run(body, visits, owners, block=1, grid=(8, 5), cluster=(2, 1, 1)).cubin
    assert (visits == 1).all() and 2 < len(np.unique(owners)) < owners.size


def mapped(function, dtype, *inputs):
    def body(out, *given):
        for at in range(arch.thread_idx()[0], len(inputs[0]), 128):
            out[at] = function(*(each[at] for each in given))

    out = np.zeros(len(inputs[0]), dtype)
    assert run(body, out, *inputs).cubin
    return out


def op(name, dtype, **arguments):
    given = {key: getattr(each, "value", each) for key, each in arguments.items()}
    return scalar(current().emit(f"isa.{name}", f"i{dtype.width}", **given), dtype)


@pytest.mark.parametrize("name", ["e2m1", "e2m3", "e3m2"])
def test_narrow_floats_round_to_even_and_saturate(name):
    table = values_of(name)
    sizes = table[: len(table) // 2]
    ties = (sizes[1:] + sizes[:-1]) / 2
    x = np.concatenate([sizes, ties, ties * 0.999, ties * 1.001, [1e9, np.inf, 1e-40]])
    distances = abs(np.minimum(x, sizes[-1])[:, None] - sizes) + np.arange(len(sizes)) % 2 * 1e-9
    nearest = sizes[distances.argmin(1)]

    def there_and_back(x):
        pair = op("pack_narrow", cute.Uint16, low=x, high=-x, narrow_format=name)
        return op("unpack_narrow", cute.Uint32, pair=pair, narrow_format=name)

    found = mapped(there_and_back, np.uint32, x.astype(np.float32)).view(np.float16)
    assert np.array_equal(found.reshape(-1, 2), np.stack([nearest, -nearest], 1))


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("rz", [127, 127, 126, 0, 254, 255]), ("rp", [127, 128, 127, 0, 254, 255])],
)
def test_scale_factors(rounding, expected):
    def convert(x):
        pair = op("pack_ue8m0", cute.Uint16, low=x, high=x, rounding=rounding, saturate=True)
        return op("unpack_ue8m0", cute.Uint32, pair=pair) << 16 | pair & 0xFF

    found = mapped(convert, np.uint32, np.float32([1, 1.5, 0.75, 0, np.inf, np.nan]))
    assert (found & 0xFF).tolist() == expected
    powers = [np.nan if each == 255 else 2.0 ** (each - 127) for each in expected]
    assert np.array_equal((found >> 16 << 16).view(np.float32), powers, equal_nan=True)


def test_packed_arithmetic_and_the_maximum_of_three():
    a, b, c = np.random.default_rng(0).standard_normal((3, 64)).astype(np.float32)
    pairs = (each.view(np.uint64) for each in (a, b, c))
    fma = lambda *x: ptx("fma.rn.ftz.f32x2 @0, $0, $1, $2;", *x, out=[cute.Uint64])  # noqa: E731
    assert np.array_equal(
        mapped(fma, np.uint64, *pairs).view("f"), np.float32(a.astype("d") * b + c)
    )
    largest = lambda *x: ptx("max.abs.f32 @0, $0, $1, $2;", *x, out=[cute.Float32])  # noqa: E731
    assert np.array_equal(mapped(largest, np.float32, a, b, c), abs(np.stack([a, b, c])).max(0))


def test_a_register_outside_all_braces_outlives_its_assembly():
    def count(x):
        ptx(".reg .b32 kept_<2>; mov.b32 kept_1, $0;", x)
        for _ in range(3):
            ptx("{ add.s32 kept_1, kept_1, 2; }")
        return ptx("mov.b32 @0, kept_1;", out=[cute.Int32])

    assert mapped(count, np.int32, np.int32([1, 10])).tolist() == [7, 16]


@pytest.mark.parametrize(
    ("kind", "a_type", "b_type", "scale", "count", "byte"),
    [
        ("f8f6f4", "e2m1", "e3m2", "", 0, 0),
        ("mxf8f6f4", "e4m3", "e2m3", "ue8m0", 1, 3),
        ("mxf4", "e2m1", "e2m1", "ue8m0", 2, 2),
        ("mxf4nvf4", "e2m1", "e2m1", "ue4m3", 4, 0),
    ],
)
def test_mma_sync(kind, a_type, b_type, scale, count, byte):
    rng, k = np.random.default_rng(0), 64 if kind.startswith("mxf4") else 32
    words, factors, matrices = np.zeros((32, 8), np.uint32), np.zeros((32, 2, 4), np.uint8), []
    for is_b, (name, rows) in enumerate([(a_type, 16), (b_type, 8)]):
        bits, values, width = random_elements(rng, name, (rows, k))
        by_row = packed(bits << 2 * (width == 4 and k == 32), 256 // k, 32).view(np.uint32)
        fragments = by_row.reshape(rows // 8, 8, 2, 4).transpose(1, 3, 2, 0).reshape(32, -1)
        words[:, 4 * is_b :][:, : rows // 4] = fragments
        if scale:
            codes = rng.integers(-3, 4, (rows, count)) + (127 if scale == "ue8m0" else 56)
            lanes = np.arange(rows) % 8 * 4 + (3 if is_b else 2 + np.arange(rows) // 8)
            factors[lanes, is_b, byte : byte + count] = codes
            decoded = 2.0 ** (codes - 127) if scale == "ue8m0" else values_of("e4m3")[codes]
            values = values * decoded.repeat(k // count, 1)
        matrices.append(values)
    words[:, 6:] = factors.view(np.uint32)[..., 0]
    text = f"mma.sync.aligned.m16n8k{k}.row.col.kind::{kind}"
    text += f".block_scale.scale_vec::{count}X" * bool(scale) + f".f32.{a_type}.{b_type}.f32"
    text += (
        f".{scale}" * bool(scale)
        + " {@0, @1, @2, @3}, {$0, $1, $2, $3}, {$4, $5}, {$8, $8, $8, $8}"
    )
    text += f", $6, {{{byte}, 1}}, $7, {{{byte}, 3}}" * bool(scale) + ";"

    def body(words, out):
        lane = arch.thread_idx()[0]
        found = ptx(text, *(words[lane, at] for at in range(8)), 1.0, out=[cute.Float32] * 4)
        for at, total in enumerate(found):
            out[lane // 4 + at // 2 * 8, lane % 4 * 2 + at % 2] = total

    out = np.zeros((16, 8), np.float32)
    assert run(body, words, out, block=32, target="sm_120a").cubin
    np.testing.assert_allclose(out, matrices[0] @ matrices[1].T + 1, rtol=1e-5, atol=1e-2)


@pytest.mark.parametrize(
    ("form", "width"),
    [("m16n16.x1.trans.shared.b8", 8), ("m8n16.x2.shared.b8x16.b6x16_p32", 6),
     ("m16n16.x1.trans.shared.b8x16.b4x16_p64", 4)],
)  # fmt: skip
def test_matrices_of_bytes(form, width):
    matrix = np.random.default_rng(0).integers(0, 2**width, (16, 16))

    def body(image, loaded):
        lane = arch.thread_idx()[0]
        shared = cute.utils.SmemAllocator().allocate_tensor(cute.Uint32, 64, 16)
        shared[lane], shared[lane + 32] = image[lane], image[lane + 32]
        arch.sync_warp()
        row = shared.iterator + lane % 16 * 4
        words = ptx(f"ldmatrix.sync.aligned.{form} {{@0, @1}}, [$0];", row, out=[cute.Uint32] * 2)
        loaded[0, lane], loaded[1, lane] = words
        arch.sync_warp()
        ptx("stmatrix.sync.aligned.m16n8.x2.trans.shared.b8 [$0], {$1, $2};", row, *words)
        arch.sync_warp()
        image[lane], image[lane + 32] = shared[lane], shared[lane + 32]

    image, loaded = packed(matrix, width, 16).view(np.uint32).ravel(), np.zeros((2, 32), np.uint32)
    assert run(body, image, loaded, block=32, target="sm_120a").cubin
    assert np.array_equal(
        loaded.view(np.uint8).reshape(16, 16), matrix.T if "trans" in form else matrix
    )
    # By register, quad, lane of the quad, half of the rows and column of the pair
    stored = loaded.view(np.uint8).reshape(2, 8, 4, 2, 2).transpose(0, 2, 4, 3, 1)
    assert np.array_equal(image.view(np.uint8), stored.ravel())
