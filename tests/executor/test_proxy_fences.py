"""A proxy fence must lie between threads' reads of shared memory and TMA's next write to it."""

import numpy as np
import pytest

import cute
from cute import Int32, arch, pipeline
from cute.nvgpu import cpasync, warp
from cute.pipeline import Agent, CooperativeGroup
from cute.utils import SmemAllocator
from tests.helpers import compile_kernel, fake, refused
from tests.language.case import aligned, launching

FENCE = "fence.proxy.async.shared::cta"
WARP = CooperativeGroup(Agent.Warp)


def load(source, target, barrier):
    atom = cute.make_copy_atom(cpasync.CopyBulkG2SOp(), Int32)
    with arch.elect_one():
        cute.copy(atom, source, target, mbar_ptr=barrier)


def by_loads(stage):
    return stage[arch.lane_idx()]


def by_ldmatrix(stage):
    atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(False, num_matrices=1), Int32)
    row, fragment = (
        cute.local_tile(stage, (4,), (arch.lane_idx() % 8,)),
        cute.make_rmem_tensor(1, Int32),
    )
    cute.copy(atom, row, fragment)
    return fragment[0]


def by_inline_ptx(stage):
    text, address = "ld.shared.b32 {$w0}, [{$r0}];", stage.iterator + arch.lane_idx()
    return arch.inline_ptx(text, write_only_types=[Int32], read_only_args=[address])


def sum_rows(body):
    x, out = np.arange(96, dtype=np.int32).reshape(3, 32), np.zeros(32, np.int32)
    launching(cute.kernel(body), 32)(aligned(x), out)
    assert np.array_equal(out, x.sum(0))


def with_raw_barriers(read, fencing_lanes):
    def body(x, out):
        smem, total = SmemAllocator(), Int32(0)
        stage, full = smem.allocate_tensor(Int32, 32, 128), smem.allocate_array(cute.Int64, 1)
        with arch.elect_one():
            arch.mbarrier_init(full, 1)
        arch.sync_threads()
        for row in range(3):
            with arch.elect_one():
                arch.mbarrier_arrive_and_expect_tx(full, 128)
            load(x[row, None], stage, full)
            arch.mbarrier_wait(full, row % 2)
            total += read(stage)
            if arch.lane_idx() < fencing_lanes:
                arch.fence_view_async_shared()
            arch.sync_threads()
        out[arch.lane_idx()] = total

    return body


@pytest.mark.parametrize("read", [by_loads, by_ldmatrix, by_inline_ptx])
def test_a_barrier_does_not_order_a_read_before_a_refill(checked, read):
    sum_rows(with_raw_barriers(read, 32))
    with refused(cute.RaceError, "proxy fence is missing", "reads it", "in the reading threads"):
        sum_rows(with_raw_barriers(read, 0))


def test_one_readers_fence_does_not_serve_the_others(checked):
    with refused(cute.RaceError, "proxy fence is missing", "thread (1,0,0)"):
        sum_rows(with_raw_barriers(by_loads, 1))


def make_pipeline():
    stage = SmemAllocator().allocate_tensor(Int32, 32, 128)
    pipe = pipeline.PipelineTmaAsync.create(
        num_stages=1, producer_group=WARP, consumer_group=WARP, tx_count=128
    )
    return stage, *pipe.make_participants()


@pytest.mark.parametrize("read", [by_loads, by_ldmatrix, by_inline_ptx])
def test_a_pipeline_fences_its_consumers_reads(checked, read):
    def body(x, out):
        (stage, producer, consumer), total = make_pipeline(), Int32(0)
        for row in range(3):
            load(x[row, None], stage, producer.acquire_and_advance().barrier)
            handle = consumer.wait_and_advance()
            total += read(stage)
            handle.release()
        out[arch.lane_idx()] = total

    sum_rows(body)


@pytest.mark.parametrize(
    ("reads", "fences"),
    [
        ("nothing", 0),
        ("other memory", 0),
        ("another pipeline", 1),
        ("afterwards", 0),
        ("the stage", 1),
    ],
)
def test_only_a_release_of_what_threads_have_read_is_fenced(reads, fences):
    def body(x, out):
        pipes, other = (
            [make_pipeline(), make_pipeline()],
            SmemAllocator().allocate_tensor(Int32, 32),
        )
        read = {"other memory": other, "another pipeline": pipes[1][0], "the stage": pipes[0][0]}
        for row in cute.range(out[0], unroll=1):
            for stage, producer, consumer in pipes:
                load(x[row, None], stage, producer.acquire_and_advance().barrier)
                consumer.wait_and_advance().release()
            if cute.const_expr(reads in read):
                out[row] = by_loads(read[reads])
        if cute.const_expr(reads == "afterwards"):
            out[0] = by_loads(pipes[0][0])

    ptx = compile_kernel(body, fake((3, 32), Int32), fake((32,), Int32), block=32).ptx
    assert ptx.count(FENCE) == fences
