"""The CPU as gfx942: waves of 64, and AMD's instructions as raw ops.

The MFMA layouts are written out lane by lane, from the tables in section 7.1.3 of the CDNA3 ISA.
They use neither the atoms nor the general formulas that the model follows.
"""

import ml_dtypes
import numpy as np
import pytest

import cute
from cute import arch
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.vectors import TensorSSA
from cute.isa.amd.instructions import MFMA_OPCODES
from tests.helpers import compile_kernel, refused

LANE = np.arange(64)[:, None]
FNUZ = {
    cute.Float8E4M3FNUZ: ml_dtypes.float8_e4m3fnuz,
    cute.Float8E5M2FNUZ: ml_dtypes.float8_e5m2fnuz,
}
NUMPY = FNUZ | {cute.BFloat16: ml_dtypes.bfloat16, cute.Float16: np.float16, cute.Int8: np.int8}
NUMPY |= {cute.Float32: np.float32, cute.TFloat32: np.float32, cute.Float64: np.float64}
NUMPY |= {cute.Int32: np.int32}


def run(body, *arrays, block=64, **launch):
    static = [cute.runtime.from_dlpack(each) for each in arrays]
    compile_kernel(body, *static, arch="gfx942", block=block, **launch)(*static)


def thread():
    return arch.thread_idx()[0]


def mfma(name):
    def body(a, b, c):
        rows = {key: x[thread(), None].load() for key, x in zip("abc", (a, b, c), strict=True)}
        given = {key: row.value for key, row in rows.items()}
        made = current().emit("isa.mfma", given["c"].type, opcode=name, **given)
        c[thread(), None].store(TensorSSA(made, rows["c"].type))

    return body


def input_coordinates(opcode):
    """The block, the row of A (or the column of B) and the k of each lane's items."""
    item = np.arange(opcode.inputs_per_lane)
    group = LANE // opcode.m
    if opcode.blocks == 1:
        return 0, LANE % opcode.m, group * len(item) + item
    if opcode.a is cute.Float64:
        return group % 4, LANE % 4, LANE // 16
    return group, LANE % opcode.m, item


def output_coordinates(opcode):
    """The block, the row and the column of each lane's items."""
    item = np.arange(opcode.outputs_per_lane)
    if opcode.c is cute.Float64:
        return (LANE // 4 % 4 if opcode.m == 4 else 0), LANE // 16 + 4 * item, LANE % opcode.m
    return {
        32: (item // 16, item % 16 // 4 * 8 + LANE // 32 * 4 + item % 4, LANE % 32),
        16: (item // 4, LANE // 16 * 4 + item % 4, LANE % 16),
        4: (LANE // 4, item, LANE % 4),
    }[opcode.m]


QUICK = ("f32_32x32x8_f16", "f32_16x16x32_fp8_bf8")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in MFMA_OPCODES]
)
def test_mfma(name):
    opcode, random = MFMA_OPCODES[name], np.random.default_rng(0)
    scale = 40 if opcode.a is cute.Int8 else 1
    a, b = (
        (random.standard_normal((opcode.blocks, opcode.m, opcode.k)) * scale).astype(NUMPY[dtype])
        for dtype in (opcode.a, opcode.b)
    )
    shape = opcode.blocks, opcode.m, opcode.n
    c = (random.standard_normal(shape) * scale**5).astype(NUMPY[opcode.c])
    lanes = [np.ascontiguousarray(x[input_coordinates(opcode)]) for x in (a, b)]
    d = np.ascontiguousarray(c[output_coordinates(opcode)])
    run(mfma(name), *lanes, d)
    if opcode.a is cute.TFloat32:
        a, b = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b))
    exact = a.astype(float) @ b.astype(float).swapaxes(1, 2) + c
    tolerance = {cute.Int32: 0, cute.Float32: 1e-5, cute.Float64: 1e-14}[opcode.c]
    np.testing.assert_allclose(d, exact[output_coordinates(opcode)], rtol=0, atol=tolerance)


def test_mfma_needs_a_whole_wave_and_operands_of_the_right_size():
    a, c = np.zeros((64, 4), np.float16), np.zeros((64, 4), np.float32)
    with refused(cute.BarrierError, "diverged", "only 32 threads"):
        run(mfma("f32_16x16x16_f16"), a, a, c, block=32)
    with refused(cute.ArgumentError, "512 bits of C"):
        run(mfma("f32_32x32x8_f16"), a, a, c)
    with refused(cute.ArchitectureError, "needs gfx942"):
        compile_kernel(mfma("f32_16x16x16_f16"), *map(cute.runtime.from_dlpack, (a, a, c)))


def test_warp_instructions_span_64_lanes(checked):
    def body(out):
        t, lane = thread(), arch.lane_idx()
        results = [
            *(lane, arch.warp_idx(), arch.WARP_SIZE, arch.warp_reduction_sum(t)),
            *(arch.shuffle_sync(t, 63), arch.shuffle_sync_bfly(t, 32)),
            *(arch.shuffle_sync_up(t, 33), arch.shuffle_sync_down(t, 40)),
            arch.shuffle_sync(t, 1, mask_and_clamp=(64 - 16) << 8 | 63),
            *(arch.vote_ballot_sync(lane >= 33), arch.vote_all_sync(lane < 63)),
            *(arch.vote_any_sync(lane == 63), arch.popc(arch.vote_ballot_sync(True))),
        ]
        for index, result in enumerate(results):
            out[index, t] = cute.Int64(result)
        if lane >= 32:
            out[len(results), t] = arch.vote_ballot_sync(lane % 32 == 0, mask=0xFFFFFFFF << 32)

    run(body, out := np.zeros((14, 128), np.int64), block=128)
    t = np.arange(128)
    lane, first = t % 64, t // 64 * 64
    expected = [
        *(lane, t // 64, 64, first * 64 + 2016, first + 63, t ^ 32),
        *(np.where(lane >= 33, t - 33, t), np.where(lane < 24, t + 40, t), t // 16 * 16 + 1),
        *(-1 << 33, 0, 1, 64, np.where(lane >= 32, 1 << 32, 0)),
    ]
    assert np.array_equal(out, np.broadcast_arrays(*expected))


def exchange(distance, wait):
    def body(x):
        lds = cute.utils.SmemAllocator().allocate_tensor(cute.Int32, 128)
        lds[thread()] = x[thread()]
        wait()
        x[thread()] = lds[thread() ^ distance]

    return body


@pytest.mark.parametrize(("distance", "wait"), [(32, arch.sync_warp), (64, arch.sync_threads)])
def test_a_wave_or_a_workgroup_exchanges_through_lds(checked, distance, wait):
    run(exchange(distance, wait), x := np.arange(128, dtype=np.int32), block=128)
    assert np.array_equal(x, np.arange(128) ^ distance)


@pytest.mark.parametrize(
    ("distance", "wait", "error", "text"),
    [
        (64, arch.sync_warp, (cute.RaceError, cute.MemoryAccessError), "shared array of 128"),
        (128, arch.sync_threads, cute.MemoryAccessError, "out of bounds"),
        (1, lambda: arch.barrier(barrier_id=1), cute.ArchitectureError, "a named barrier needs"),
    ],
)
def test_lds_faults(checked, distance, wait, error, text):
    with refused(error, text):
        run(exchange(distance, wait), np.zeros(128, np.int32), block=128)


def test_a_barrier_needs_both_halves_of_a_wave(checked):
    def body(x):
        if thread() < 32:
            arch.sync_threads()
        else:
            arch.sync_threads()

    with refused(cute.BarrierError, "diverged"):
        run(body, np.zeros(1, np.int32))


def test_the_cpu_stands_for_an_mi300x(monkeypatch):
    monkeypatch.setenv("CUTE_ARCH", "gfx942")

    @cute.kernel
    def kernel(x, multiprocessors):
        x[0], x[1] = arch.warp_reduction_sum(cute.Int32(1)), multiprocessors

    @cute.jit
    def host(x):
        multiprocessors = cute.utils.HardwareInfo().get_device_multiprocessor_count()
        kernel(x, multiprocessors).launch(block=arch.WARP_SIZE)

    host(x := np.zeros(2, np.int32))
    assert x.tolist() == [64, 304]


def test_a_float_atomic_keeps_subnormals():
    def body(x):
        arch.atomic_add(x.iterator, x[1])

    run(body, x := np.array([0, 2.0**-140], np.float32))
    assert x[0] == 2.0**-134


def buffer(x, size, offset):
    bytes, offset = (value_of(each, cute.Int32) for each in (size, offset))
    return {"base": x.iterator.value, "bytes": bytes, "offset": offset}


def buffer_copy(kind, step, loaded, stored, start=0):
    def body(x, y):
        at = thread() * step + start
        value = current().emit("isa.buffer_load", kind, **buffer(x, loaded, at))
        current().emit("isa.buffer_store", value=value, **buffer(y, stored, at))

    return body


@pytest.mark.parametrize(
    ("kind", "step", "start"),
    [("vector<4xi32>", 16, 0), ("vector<8xf16>", 16, 4), ("vector<3xi32>", 12, 0), ("i8", 1, -8)],
)
def test_buffer_accesses_are_checked_for_each_dword(checked, kind, step, start):
    x, y = np.arange(1, 21, dtype=np.uint8), np.full(64, 255, np.uint8)
    run(buffer_copy(kind, step, 20, 44, start), x, y)
    first = max(start, 0)
    assert y.tolist() == [255] * first + x[first:].tolist() + [0] * 24 + [255] * 20


@pytest.mark.parametrize(
    ("copy", "error", "text"),
    [
        (buffer_copy("i32", 4, 68, 64), cute.MemoryAccessError, "out of bounds"),
        (buffer_copy("i32", 4, 62, 64), cute.MemoryAccessError, "ends inside one component"),
        (buffer_copy("i32", 4, 60, 64, 2), cute.MemoryAccessError, "misaligned"),
    ],
)
def test_buffer_faults(checked, copy, error, text):
    x, y = np.arange(16, dtype=np.int32), np.zeros(16, np.int32)
    with refused(error, text):
        run(copy, x, y)


def test_buffer_stores_can_race(checked):
    def body(y):
        current().emit("isa.buffer_store", value=thread().value, **buffer(y, 4, 0))

    with refused(cute.RaceError):
        run(body, np.zeros(1, np.int32))


@pytest.mark.parametrize("target", ["gfx942", "sm_90a"])
@pytest.mark.parametrize("dtype", FNUZ, ids=str)
def test_fnuz_conversions(dtype, target):
    """`.to` saturates, with or without the instruction, which does not."""

    def body(x, narrow, wide, raw):
        for i in range(thread(), x.shape[0], 64):
            narrow[i] = x[i].to(dtype)
            wide[i] = narrow[i].to(cute.Float32)
            if cute.const_expr(target == "gfx942"):
                pair = {"low": x[i].value, "high": x[i].value, "element": dtype.short_name}
                raw[i] = scalar(current().emit("isa.pack_fnuz", "i16", **pair), cute.Uint16)

    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        x = halves.astype(np.float32)
        expected = np.clip(x, -dtype.largest, dtype.largest).astype(FNUZ[dtype])
        unsaturated = x.astype(FNUZ[dtype]).view(np.uint8)
    arrays = x, np.zeros_like(expected), np.zeros_like(x), np.zeros(len(x), np.uint16)
    compile_kernel(body, *arrays, arch=target, block=64)(*arrays)
    assert np.array_equal(arrays[1].view(np.uint8), expected.view(np.uint8))
    assert np.array_equal(arrays[2], expected.astype(np.float32), equal_nan=True)
    assert target != "gfx942" or np.array_equal(arrays[3], unsaturated * np.uint16(0x101))
    assert [dtype(each).bits for each in x[::61].tolist()] == expected[::61].view(np.uint8).tolist()
