"""A small warp-specialized GEMM is clean, and each fault that is seeded in it is caught."""

import numpy as np
import pytest

import cute
from cute import arch
from cute.export import load as load_bundle
from cute.export import save
from tests.executor.blackwell import support
from tests.executor.blackwell.support import (
    alloc,
    commit,
    dealloc,
    instruction_descriptor,
    load,
    ptx,
    store,
    wait,
)

pytestmark = pytest.mark.slow

A_COLUMN = 16
B_DESCRIPTOR = 8 << 16 | 16 << 32 | 1 << 46


def gemm(fault):
    """Warps 0 to 3 put A in tensor memory and read D. Warp 4 multiplies. It all happens twice."""

    def body(out):
        thread, memory = arch.thread_idx()[0], cute.utils.SmemAllocator()
        b = memory.allocate_tensor(cute.Float16, 128, 1024)
        ready, done = (memory.allocate_tensor(cute.Int64, 1).iterator for _ in range(2))
        slot = memory.allocate_tensor(cute.Int32, 1)
        if thread >= 128:
            if fault == "alloc after relinquish":
                ptx("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;")
            alloc(slot.iterator, {"48 columns": 48, "too many columns": 512}.get(fault, 32))
            if fault == "too many columns":
                alloc(slot.iterator, 32)
        if thread == 0:
            arch.mbarrier_init(ready, 128)
            arch.mbarrier_init(done, 1)
        arch.sync_threads()
        base = slot[0]
        own = base + (0 if fault == "no lane offset" else thread // 32 * 32 << 16)
        for step in range(2):
            if thread < 128:
                b[thread] = cute.Float16(step + 1)
                if fault != "no proxy fence":
                    arch.fence_proxy("async.shared")
                store(own + A_COLUMN, [0x3C003C00] * 8, "32x32b.x8")
                if fault != "no wait for the store":
                    wait("st")
                arch.mbarrier_arrive(ready)
                if fault == "B is overwritten early":
                    b[thread] = cute.Float16(0)
                if fault != "no wait for the MMA":
                    arch.mbarrier_wait(done, step)
                (word,) = load(own + (32 if fault == "unallocated column" else 0))
                if fault != "no wait for the load":
                    out[step, thread] = word.bitcast(cute.Float32)
            elif thread == 128:
                arch.mbarrier_wait(ready, step)
                ptx(
                    "tcgen05.mma.cta_group::1.kind::f16 [$0], [$1], $2, $3, $4;",
                    base,
                    base + A_COLUMN,
                    cute.Int64(b.iterator.toint() >> 4) | B_DESCRIPTOR,
                    instruction_descriptor(128, 8),
                    cute.Boolean(fault == "accumulates at first"),
                )
                if fault != "no commit":
                    commit(done)
        if fault != "no barrier before dealloc":
            arch.sync_threads()
        if thread >= 128 and fault != "no dealloc":
            dealloc(base, 32)
            if fault == "two deallocs":
                dealloc(base, 32)

    out = np.zeros((2, 128), np.float32)
    return out, support.run(body, out, block=160)


def test_it_is_right_and_clean_and_assembles(checked):
    out, compiled = gemm(None)
    assert (out == [[16], [32]]).all() and compiled.cubin


@pytest.mark.parametrize(
    ("fault", "error", "phrase"),
    [
        ("no wait for the store", cute.RaceError, "tcgen05.wait::st"),
        ("no wait for the load", cute.RaceError, "tcgen05.wait::ld"),
        ("no wait for the MMA", cute.RaceError, "with tcgen05.mma"),
        ("no proxy fence", cute.RaceError, "proxy fence is missing"),
        ("B is overwritten early", cute.RaceError, "reads it with tcgen05.mma"),
        ("no barrier before dealloc", cute.CuteError, "frees it|not allocated"),
        ("no commit", cute.DeadlockError, "mbarrier"),
        ("no dealloc", cute.MemoryAccessError, "never frees"),
        ("two deallocs", cute.MemoryAccessError, "not an allocation"),
        ("no lane offset", cute.MemoryAccessError, "but its warp has lanes 32 to 63"),
        ("unallocated column", cute.MemoryAccessError, "column 32 of tensor memory, which is not"),
        ("accumulates at first", cute.MemoryAccessError, "nothing has written it"),
        ("48 columns", cute.MemoryAccessError, "48 columns"),
        ("too many columns", cute.DeadlockError, "32 free columns"),
        ("alloc after relinquish", cute.MemoryAccessError, "given up the right"),
    ],
)
def test_a_seeded_fault_is_caught(checked, fault, error, phrase):
    with pytest.raises(error, match=phrase):
        gemm(fault)


@pytest.mark.parametrize(
    "fault", ["no wait for the store", "no wait for the MMA", "accumulates at first"]
)
def test_an_unchecked_run_gives_poison(fault):
    assert np.isnan(gemm(fault)[0][0]).all()


@pytest.mark.parametrize("missing", [None, "before", "after"])
def test_a_pipeline_across_warps_needs_both_fences(checked, missing):
    def fence(side):
        if side != missing:
            ptx(f"tcgen05.fence::{side}_thread_sync;")

    def body(out):
        thread, memory = arch.thread_idx()[0], cute.utils.SmemAllocator()
        ones = memory.allocate_tensor(cute.Float16, 2048, 1024)
        done, slot = (memory.allocate_tensor(cute.Int64, 1).iterator for _ in range(2))
        source = cute.Int64(ones.iterator.toint() >> 4) | B_DESCRIPTOR
        if thread < 32:
            alloc(slot, 32)
        if thread == 0:
            arch.mbarrier_init(done, 1)
        for at in range(thread, 2048, 64):
            ones[at] = cute.Float16(1)
        arch.fence_proxy("async.shared")
        arch.sync_threads()
        if thread == 0:
            ptx(f"tcgen05.cp.cta_group::1.128x256b [{A_COLUMN}], $0;", source)
            fence("before")
        arch.sync_threads()
        if thread == 32:
            fence("after")
            text = f"tcgen05.mma.cta_group::1.kind::f16 [0], [{A_COLUMN}], $0, $1, 0;"
            ptx(text, source, instruction_descriptor(128, 8))
            commit(done)
        if thread < 32:
            arch.mbarrier_wait(done, 0)
            out[thread] = load(0)[0].bitcast(cute.Float32)
            dealloc(0, 32)

    out = np.zeros(32, np.float32)
    if missing:
        with pytest.raises(cute.RaceError, match="fence::before_thread_sync"):
            support.run(body, out, block=64)
    else:
        support.run(body, out, block=64)
        assert (out == 16).all()


def test_an_export_for_the_cpu_has_the_models(tmp_path):
    out, compiled = gemm(None)
    save(compiled, tmp_path, "gemm", device="cpu")
    load_bundle(tmp_path, "gemm")(again := np.zeros_like(out))
    assert np.array_equal(again, out)
