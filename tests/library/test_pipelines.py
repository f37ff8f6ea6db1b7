import numpy as np
import pytest
import torch

import cute
from cute import Int32, arch, pipeline
from cute.nvgpu import cpasync
from cute.pipeline import Agent, CooperativeGroup
from cute.utils import SmemAllocator
from tests.helpers import compile_kernel, fake, refused
from tests.language.case import aligned, launching

WARP, THREAD = CooperativeGroup(Agent.Warp), CooperativeGroup(Agent.Thread)


def need_hopper(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs clusters")


def numbers(*shape, device):
    return torch.arange(cute.size(shape), dtype=torch.int32, device=device).reshape(shape)


@pytest.mark.parametrize("stages", [2, 3])
def test_participants_and_handles(device, stages):
    """The consumer holds each stage until it has the next, to add neighbouring rows."""

    @cute.kernel
    def add_neighbours(x, out):
        lane, rows = arch.lane_idx(), x.shape[0]
        buffers = SmemAllocator().allocate_tensor(Int32, (32, stages))
        producer, consumer = pipeline.PipelineAsync.create(
            num_stages=stages,
            producer_group=WARP,
            consumer_group=CooperativeGroup(Agent.Thread, 32),
        ).make_participants()
        if arch.warp_idx() == 0:
            for _ in range(rows):
                empty = producer.acquire_and_advance(producer.try_acquire())
                buffers[31 - lane, empty.index] = x[empty.count, lane]
                empty.commit()
            producer.tail()
        else:
            older = consumer.wait_and_advance()
            consumer.reset()
            for _ in range(rows - 1):
                newer = consumer.wait_and_advance(consumer.try_wait())
                out[newer.count, lane] = buffers[lane, older.index] + buffers[lane, newer.index]
                consumer.release(older)
                older = newer
            older.release()

    x, out = numbers(8, 32, device=device), numbers(7, 32, device=device)
    launching(add_neighbours, 64)(x, out)
    assert torch.equal(out, (x[:-1] + x[1:]).flip(1))


def reverse_rows(kind):
    @cute.kernel
    def reverse(x, out):
        lane, buffers = arch.lane_idx(), SmemAllocator().allocate_tensor(Int32, (1, 32, 3))
        atom, rows = cute.make_copy_atom(cpasync.CopyG2SOp(), Int32), x.shape[0]
        made = kind.create(num_stages=3, producer_group=WARP, consumer_group=WARP)
        producer, consumer = made.make_participants()
        for row in range(rows):
            if arch.warp_idx() == 0:
                stage = producer.acquire_and_advance()
                source = cute.local_tile(x[row, None], (1,), (lane,))
                cute.copy(atom, source, buffers[None, lane, stage.index])
                stage.commit()
            else:
                stage = consumer.wait_and_advance()
                out[row, lane] = buffers[0, 31 - lane, stage.index]
                stage.release()
        if arch.warp_idx() == 0:
            producer.tail()

    return launching(reverse, 64)


def test_cp_async_fills_the_stages(device):
    x, out = numbers(10, 32, device=device), numbers(10, 32, device=device)
    reverse_rows(pipeline.PipelineCpAsync)(x, out)
    assert torch.equal(out, x.flip(1))


def test_pipelines_without_tma_compile_for_ampere():
    for_ampere, rows = cute.compile[cute.GPUArch("sm_80")], fake((4, 32), Int32)
    copying = for_ampere(reverse_rows(pipeline.PipelineCpAsync), rows, rows)
    assert "cp.async.mbarrier.arrive.noinc" in copying.ptx and copying.cubin
    assert for_ampere(ordered_groups(2, 3), fake((4, 3, 2), Int32)).cubin


def test_an_ordinary_commit_does_not_cover_cp_async(checked):
    with refused(cute.RaceError, "cute.copy(atom"):
        reverse_rows(pipeline.PipelineAsync)(*numbers(2, 10, 32, device="cpu"))


def test_cp_async_cannot_signal_another_block():
    def body():
        make_pipeline(pipeline.PipelineCpAsync, producer_mask=1).make_producer().commit()

    with refused(cute.ArgumentError, "only its own block"):
        compile_kernel(body, grid=2, cluster=2)


def test_a_clone_releases_what_its_original_waited_for(device):
    @cute.kernel
    def staged_copy(x):
        lane, buffers = arch.lane_idx(), SmemAllocator().allocate_tensor(Int32, (32, 2))
        made = pipeline.PipelineAsync.create(num_stages=2, producer_group=WARP, consumer_group=WARP)
        producer, consumer = made.make_producer(), made.make_consumer()
        releaser = consumer.clone()
        for row in range(x.shape[0]):
            buffers[lane, producer.acquire().index] = x[row, lane]
            producer.commit()
            producer.advance()
            x[row, lane] = buffers[31 - lane, consumer.wait_and_advance().index]
            releaser.release()
            releaser.advance()

    x = numbers(5, 32, device=device)
    launching(staged_copy, 32)(x)
    assert torch.equal(x, numbers(5, 32, device=device).flip(1))


@pytest.mark.parametrize("side", ["producer", "consumer"])
def test_a_mask_sends_arrivals_to_one_block(device, side):
    """Each block writes a word, and block 0 may read both once both have signalled."""
    need_hopper(device)
    both = CooperativeGroup(Agent.Warp, 2)
    groups = {"producer_group": WARP, "consumer_group": WARP, f"{side}_group": both}

    @cute.kernel
    def gather(out):
        pipe = pipeline.PipelineAsync.create(num_stages=1, **groups, **{f"{side}_mask": 0})
        state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, 1)
        rank = arch.block_idx_in_cluster()
        pipe.producer_commit(state) if side == "producer" else pipe.consumer_release(state)
        barrier = getattr(pipe, f"{side}_get_barrier")(state)
        if rank == 0:
            arch.mbarrier_wait(barrier, 0)
        pipeline.agent_sync(Agent.ThreadBlockCluster)
        out[rank, arch.lane_idx()] = Int32(arch.mbarrier_try_wait(barrier, 0))

    out = numbers(2, 32, device=device)
    launching(gather, 32, grid=2, cluster=2)(out)
    assert out.tolist() == [[1] * 32, [0] * 32]


@pytest.mark.parametrize("counted_in", [Agent.Warp, Agent.Thread])
@pytest.mark.parametrize("mode", [(1, 0), (0, 1)])
def test_tma_multicast_along_one_mode(device, mode, counted_in):
    """In a cluster of 2 x 4, the blocks that share a coordinate sum the same matrix's tiles."""
    need_hopper(device)
    cluster, along = (2, 4), mode.index(0)
    sharers, tile = cluster[along], cute.make_layout((8, 32), stride=(32, 1))
    consumers = CooperativeGroup(counted_in, 2 * (sharers if counted_in is Agent.Thread else 1))

    @cute.kernel
    def total(atom, coordinates, out):
        blocks, thread = cute.make_layout(cluster), arch.thread_idx()[0]
        place = blocks.get_flat_coord(arch.block_idx_in_cluster())
        buffers = SmemAllocator().allocate_tensor(
            Int32, cute.append(tile, cute.Layout(2, 256)), 128
        )
        producer, consumer = pipeline.PipelineTmaAsync.create(
            num_stages=2,
            producer_group=THREAD,
            consumer_group=consumers,
            tx_count=1024,
            cta_layout_vmnk=cute.make_layout((1, *cluster, 1)),
            tidx=thread - 32,
            mcast_mode_mn=mode,
        ).make_participants()
        tiles = cute.local_tile(coordinates, tile.shape, (place[1 - along], None))
        to, source = cpasync.tma_partition(
            atom,
            place[along],
            cute.make_layout(sharers),
            cute.group_modes(buffers, 0, 2),
            cute.group_modes(tiles, 0, 2),
        )
        if thread < 32:
            mask = cute.make_layout_image_mask(blocks, place, along)
            for k in range(5):
                stage = producer.acquire_and_advance()
                slot = to[None, stage.index]
                cute.copy(atom, source[None, k], slot, tma_bar_ptr=stage.barrier, mcast_mask=mask)
                stage.commit()
            producer.tail()
        else:
            value = Int32(0)
            for _ in range(5):
                stage = consumer.wait_and_advance()
                value += buffers[7 * (arch.warp_idx() - 1), arch.lane_idx(), stage.index]
                stage.release()
            out[(*place, thread - 32)] = value

    @cute.jit
    def host(x, out):
        op = cpasync.CopyBulkTensorTileG2SMulticastOp()
        described = cpasync.make_tiled_tma_atom(op, x, tile, tile.shape, sharers)
        total(*described, out).launch(grid=cluster, cluster=cluster, block=96)

    x, out = numbers(cluster[1 - along] * 8, 160, device=device), numbers(2, 4, 64, device=device)
    host(aligned(x), out)
    sums = x.reshape(-1, 8, 5, 32).sum(2)[:, [0, 7]].flatten(1)
    assert torch.equal(out.long(), sums.unsqueeze(along).expand(2, 4, 64))


def ordered_groups(depth, length, skip_wait=False):
    @cute.kernel
    def log_turns(log):
        """In each section, a warp writes down how many have been there before it."""
        group, visits = arch.warp_idx() - 1, SmemAllocator().allocate_tensor(Int32, depth)
        if arch.thread_idx()[0] == 0:
            visits.fill(0)
        order = pipeline.PipelineOrder.create(
            depth=depth, length=length, group_id=group, producer_group=WARP
        )
        if group >= 0:
            for iteration in range(log.shape[0]):
                for section in range(depth):
                    if not skip_wait:
                        order.wait()
                    if arch.lane_idx() == 5:
                        log[iteration, group, section] = visits[section]
                        visits[section] += 1
                    order.arrive()

    return launching(log_turns, 32 * (length + 1))


@pytest.mark.parametrize(("depth", "length"), [(1, 2), (2, 3)])
def test_groups_run_in_order(device, depth, length):
    log = numbers(4, length, depth, device=device)
    ordered_groups(depth, length)(log)
    assert torch.equal(log, numbers(4, length, 1, device=device).expand_as(log))


def test_groups_race_without_the_wait(checked):
    with refused(cute.RaceError, "visits[section]"):
        ordered_groups(1, 2, skip_wait=True)(np.zeros((1, 2, 1), np.int32))


def test_reverse_undoes_advance():
    @cute.jit
    def position(forwards, backwards):
        state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, 3)
        for _ in range(forwards):
            state.advance()
        for _ in range(backwards):
            state.reverse()
        return state.count * 100 + state.index * 10 + state.phase

    for steps in range(8):
        assert position(7, 7 - steps) == steps * 100 + steps % 3 * 10 + steps // 3 % 2


SYNCS = {
    "warp": (31, lambda: pipeline.agent_sync(Agent.Warp)),
    "block": (63, lambda: pipeline.agent_sync(Agent.ThreadBlock)),
    "cluster of one": (63, lambda: pipeline.agent_sync(Agent.ThreadBlockCluster, True)),
    "sync": (63, lambda: pipeline.sync(3)),
    "arrive_and_wait": (63, lambda: pipeline.arrive_and_wait(barrier_id=3, num_threads=64)),
    "NamedBarrier.sync": (31, lambda: pipeline.NamedBarrier(1 + arch.warp_idx(), 32).sync()),
}


@pytest.mark.parametrize("name", SYNCS)
def test_barriers_order_an_exchange(device, name):
    partner, barrier = SYNCS[name]

    @cute.kernel
    def exchange(x):
        i, shared = arch.thread_idx()[0], SmemAllocator().allocate_tensor(Int32, 64)
        shared[i] = x[i]
        barrier()
        x[i] = shared[i ^ partner]

    launching(exchange, 64)(x := numbers(64, device=device))
    assert x.tolist() == [i ^ partner for i in range(64)]


def test_one_warp_arrives_and_another_waits(device):
    @cute.kernel
    def hand_over(x):
        lane, shared = arch.lane_idx(), SmemAllocator().allocate_tensor(Int32, 32)
        if arch.warp_idx() == 1:
            shared[lane] = -lane
            pipeline.arrive(2, 64)
        else:
            pipeline.NamedBarrier(2, 64).wait()
            x[lane] = shared[lane]

    launching(hand_over, 64)(x := numbers(32, device=device))
    assert torch.equal(x, -numbers(32, device=device))


def make_pipeline(kind=pipeline.PipelineAsync, **options):
    return kind.create(num_stages=2, **{"producer_group": WARP, "consumer_group": WARP, **options})


def order(**options):
    return pipeline.PipelineOrder.create(length=2, producer_group=WARP, **options)


MISTAKES = {
    "units of <Agent.ThreadBlock": lambda: CooperativeGroup(Agent.ThreadBlock),
    "expected a CooperativeGroup": lambda: make_pipeline(producer_group=32),
    "one of 1 blocks, cannot be 1": lambda: make_pipeline(consumer_mask=1),
    "cannot be (0, 0)": lambda: make_pipeline(
        pipeline.PipelineTmaAsync, tx_count=8, mcast_mode_mn=(0, 0)
    ),
    "expected a ConsumerHandle": lambda: (
        make_pipeline().make_consumer().release(make_pipeline().make_producer().acquire())
    ),
    "depth cannot be 0": lambda: order(depth=0, group_id=0),
    "participating thread cannot be 2": lambda: order(depth=1, group_id=2).wait(),
    "expected a Agent": lambda: pipeline.agent_sync(WARP),
}


@pytest.mark.parametrize("phrase", MISTAKES)
def test_mistakes(phrase):
    def body():
        MISTAKES[phrase]()

    with refused(cute.ArgumentError, phrase):
        compile_kernel(body)
