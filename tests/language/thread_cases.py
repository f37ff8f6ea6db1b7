"""Small kernels in which threads compute, and work together."""

from itertools import product

import torch

import cute
from cute import arch, pipeline, utils
from tests.language.case import TORCH_TYPES, Case, bare, case, distinct, launching, whole_numbers


@case(dtype=[torch.int8, torch.float16, torch.float32, torch.float64, torch.int64])
def shuffles(dtype):
    @cute.kernel
    def shuffle(src, dst):
        lane = arch.lane_idx()
        dst[0, lane] = arch.shuffle_sync(src[lane], 31 - lane)
        dst[1, lane] = arch.shuffle_sync_bfly(src[lane], 5)
        dst[2, lane] = arch.shuffle_sync_up(src[lane], 3)
        dst[3, lane] = arch.shuffle_sync_down(src[lane], 3)

    src, lane = (distinct((32,)) * -3).to(dtype), torch.arange(32)
    up, down = torch.where(lane < 3, lane, lane - 3), torch.where(lane > 28, lane, lane + 3)
    return Case(launching(shuffle, 32), [src], src[torch.stack([31 - lane, lane ^ 5, up, down])])


@case()
def pipeline_of_threads():
    @cute.kernel
    def staged_copy(src, dst):
        smem, lane = utils.SmemAllocator(), arch.lane_idx()
        stages = smem.allocate_tensor(cute.Int32, (32, 3))
        group = pipeline.CooperativeGroup(pipeline.Agent.Thread, 32)
        pipe = pipeline.PipelineAsync.create(
            num_stages=3,
            producer_group=group,
            consumer_group=group,
            barrier_storage=smem.allocate_array(cute.Int64, 6),
        )
        if arch.warp_idx() == 0:
            state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Producer, 3)
            for row in range(src.shape[0]):
                pipe.producer_acquire(state, pipe.producer_try_acquire(state))
                stages[lane, state.index] = src[row, lane]
                pipe.producer_commit(state)
                state.advance()
        else:
            state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, 3)
            while state.count < src.shape[0]:
                pipe.consumer_wait(state)
                dst[state.count, lane] = stages[31 - lane, state.index]
                pipe.consumer_release(state)
                state.advance()

    src = distinct((50, 32), torch.int32)
    return Case(launching(staged_copy, 64), [src], src.flip(1), bare)


@case(along_m=[True, False], swizzle_size=[1, 3, 100])
def scheduler_visits_each_tile_once(along_m, swizzle_size):
    @cute.kernel
    def visit(counts, params):
        scheduler = utils.StaticPersistentTileScheduler.create(
            params, arch.block_idx(), arch.grid_dim()
        )
        work = scheduler.initial_work_tile_info()
        while work.is_valid_tile:
            counts[work.tile_idx] += 1
            scheduler.advance_to_next_work()
            work = scheduler.get_current_work()

    @cute.jit
    def host(counts):
        params = utils.PersistentTileSchedulerParams(counts.shape, (1, 1, 1), swizzle_size, along_m)
        visit(counts, params).launch(
            grid=utils.StaticPersistentTileScheduler.get_grid_shape(params, 5)
        )

    return Case(host, [], torch.ones(7, 11, 2, dtype=torch.int32), bare)


@case()
def arithmetic_as_in_python():
    @cute.kernel
    def compute(pairs, dst):
        i = arch.thread_idx()[0]
        a, b = pairs[i, 0], pairs[i, 1]
        x, y = a / 4, cute.Float32(b)
        dst[i, 0], dst[i, 1], dst[i, 2], dst[i, 3] = a // b, a % b, x // y, x % y
        dst[i, 4] = min(a, b) if a > 0 and not b < 0 else abs(x)

    pairs = [(-9, 4), (9, -4), (-9, -4), (9, 4), (8, -1), (0, 3)]
    rows = [
        [a // b, a % b, a / 4 // b, a / 4 % b, min(a, b) if a > 0 <= b else abs(a / 4)]
        for a, b in pairs
    ]
    return Case(
        launching(compute, len(pairs)), [torch.tensor(pairs, dtype=torch.int32)], torch.tensor(rows)
    )


@case(width=[4, 16])
def shuffles_within_segments(width):
    segment = (32 - width) << 8

    @cute.kernel
    def shuffle(src, dst):
        lane = arch.lane_idx()
        dst[0, lane] = arch.shuffle_sync(src[lane], 2, mask_and_clamp=segment | 31)
        dst[1, lane] = arch.shuffle_sync_up(src[lane], 1, mask_and_clamp=segment)
        dst[2, lane] = arch.shuffle_sync_down(src[lane], 1, mask_and_clamp=segment | 31)
        if lane < width:
            dst[3, lane] = arch.shuffle_sync_bfly(src[lane], 1, mask=2**width - 1)

    src, lane = distinct((32,), torch.int32), torch.arange(32)
    first = lane // width * width
    rows = src[
        torch.stack(
            [first + 2, (lane - 1).maximum(first), (lane + 1).minimum(first + width - 1), lane ^ 1]
        )
    ]
    rows[3, width:] = 0
    return Case(launching(shuffle, 32), [src], rows)


@case()
def votes():
    @cute.kernel
    def vote(src, dst):
        warp, lane = arch.warp_idx(), arch.lane_idx()
        yes = src[warp, lane] > 0
        for index, ask in enumerate(questions):
            dst[warp, lane, index] = ask(yes)

    questions = arch.vote_ballot_sync, arch.vote_any_sync, arch.vote_all_sync, arch.vote_uni_sync
    src = torch.stack([torch.zeros(32), torch.ones(32), torch.arange(32) % 3]).int()
    ballots = ((src > 0) << torch.arange(32)).sum(1).int()
    answers = [ballots, ballots != 0, ballots == -1, (ballots == 0) | (ballots == -1)]
    expected = torch.stack([each.int() for each in answers], 1)[:, None].repeat(1, 32, 1)
    return Case(launching(vote, 96), [src], expected)


@case("sm_90")
def positions():
    grid, block, cluster = (4, 3, 2), (5, 3, 3), (2, 1, 2)

    @cute.kernel
    def locate(dst):
        fields = (
            *arch.block_in_cluster_idx(),
            *arch.cluster_idx(),
            *arch.cluster_dim(),
            *arch.grid_dim(),
            arch.block_idx_in_cluster(),
            arch.warp_idx(),
            arch.lane_idx(),
        )
        for index, field in enumerate(fields):
            dst[(*arch.block_idx(), *arch.thread_idx(), index)] = field

    rows = [
        [x % 2, 0, z, x // 2, y, 0, 2, 3, 1, *grid, x % 2 + 2 * z, *divmod(i + 5 * j + 15 * k, 32)]
        for x, y, z, i, j, k in product(*map(range, grid + block))
    ]
    expected = torch.tensor(rows, dtype=torch.int32).reshape(*grid, *block, -1)
    return Case(launching(locate, block, grid=grid, cluster=cluster), [], expected)


@case(dtype=[cute.Int32, cute.Uint32, cute.Int64, cute.Uint64, cute.Float32, cute.Float64])
def histogram(dtype):
    """Atomics in shared memory, and then in global memory from many blocks."""

    @cute.kernel
    def count(src, dst):
        thread, bins = arch.thread_idx()[0], utils.SmemAllocator().allocate_tensor(dtype, 8)
        if thread < 8:
            bins[thread] = 0
        arch.sync_threads()
        arch.atomic_add(bins.iterator + src[arch.block_idx()[0], thread], 3, scope="cta")
        arch.sync_threads()
        if thread < 8:
            arch.atomic_add(dst.iterator + thread, bins[thread])

    src = whole_numbers((300, 96), cute.Int32, low=0, high=8)
    expected = (3 * src.flatten().bincount()).to(TORCH_TYPES[dtype])
    return Case(launching(count, 96, grid=300), [src], expected)


@case(dtype=[cute.Int32, cute.Int64])
def atomics_return_the_old_value(dtype):
    updates = {
        arch.atomic_add: torch.add,
        arch.atomic_min: torch.minimum,
        arch.atomic_max: torch.maximum,
        arch.atomic_and: torch.bitwise_and,
        arch.atomic_or: torch.bitwise_or,
        arch.atomic_xor: torch.bitwise_xor,
        arch.atomic_exch: lambda old, new: new,
        lambda at, new: arch.atomic_cas(at, cmp=1, val=new): lambda old, new: new.where(
            old == 1, old
        ),
    }

    @cute.kernel
    def update(first, second, dst):
        i = arch.thread_idx()[0]
        for index, atomic in enumerate(updates):
            dst[index, i, 0] = first[i]
            dst[index, i, 1] = atomic(dst[index, i, None].iterator, second[i])

    a, b = (whole_numbers((64,), dtype, seed) for seed in (0, 1))
    expected = torch.stack([torch.stack([each(a, b), a], 1) for each in updates.values()])
    return Case(launching(update, 64), [a, b], expected)


@case()
def blocks_wait_for_later_ones():
    """A barrier over a grid that fits on the GPU."""

    @cute.kernel
    def rotate(dst):
        block, thread = arch.block_idx()[0], arch.thread_idx()[0]
        dst[1, block] = block
        arch.sync_threads()
        if thread == 0:
            arch.atomic_add(dst.iterator, 1, sem="release")
            while arch.load(dst.iterator, cute.Int32, sem="acquire") < 40:
                pass
        arch.sync_threads()
        dst[2, block] = dst[1, (block + 1) % 40]

    blocks = torch.arange(40)
    expected = torch.stack([40 * (blocks == 0), blocks, blocks.roll(-1)]).int()
    return Case(launching(rotate, 64, grid=40), [], expected)


@case()
def a_lock_in_shared_memory():
    """One lane of each warp takes it: ptxas may make the holder wait for its warp's other lanes."""

    @cute.kernel
    def count(dst):
        smem, thread = utils.SmemAllocator(), arch.thread_idx()[0]
        lock, total = smem.allocate_tensor(cute.Int32, 1), smem.allocate_tensor(cute.Int32, 1)
        if thread == 0:
            lock[0] = total[0] = 0
        arch.sync_threads()
        if arch.lane_idx() == 0:
            while arch.atomic_cas(lock.iterator, cmp=0, val=1, sem="acquire", scope="cta") != 0:
                pass
            total[0] += thread
            arch.store(lock.iterator, 0, sem="release", scope="cta")
        arch.sync_threads()
        dst[thread] = total[0]

    return Case(launching(count, 256), [], torch.full((256,), sum(range(0, 256, 32))).int())


@case()
def a_flag_between_fences():
    @cute.kernel
    def staged_copy(src, dst):
        smem, thread = utils.SmemAllocator(), arch.thread_idx()[0]
        flag, message = smem.allocate_tensor(cute.Int32, 1), smem.allocate_tensor(cute.Int32, 1)
        if thread == 0:
            flag[0] = 0
        arch.sync_threads()
        if thread == 32:
            message[0] = src[0]
            arch.fence_acq_rel_cta()
            arch.store(flag.iterator, 1)
        elif thread == 0:
            while arch.load(flag.iterator, cute.Int32) == 0:
                pass
            arch.fence_acq_rel_cta()
            dst[0] = message[0]

    src = torch.tensor([42], dtype=torch.int32)
    return Case(launching(staged_copy, 64), [src], src)


@case()
def one_warp_hands_over_at_a_named_barrier():
    @cute.kernel
    def staged_copy(src, dst):
        shared, lane = utils.SmemAllocator().allocate_tensor(cute.Int32, 32), arch.lane_idx()
        if arch.warp_idx() == 2:
            shared[lane] = src[lane]
            arch.barrier_arrive(barrier_id=3, number_of_threads=64)
        elif arch.warp_idx() == 0:
            arch.barrier(barrier_id=3, number_of_threads=64)
            dst[lane] = shared[31 - lane]

    src = distinct((32,), torch.int32)
    return Case(launching(staged_copy, 96), [src], src.flip(0))


@case("sm_90")
def blocks_share_their_memory():
    @cute.kernel
    def rotate(src, dst):
        smem, rank, thread = utils.SmemAllocator(), arch.block_idx_in_cluster(), arch.lane_idx()
        block, own = arch.block_idx()[0], smem.allocate_tensor(cute.Int32, 32)
        own[thread] = src[block, thread]
        arch.cluster_arrive()
        arch.cluster_wait()
        other = cute.make_tensor(arch.map_dsmem_ptr(own.iterator, (rank + 1) % 4), own.layout)
        dst[block, thread] = other[31 - thread]
        arch.cluster_arrive_relaxed()
        arch.cluster_wait()

    src = distinct((8, 32), torch.int32)
    expected = src.reshape(2, 4, 32).roll(-1, 1).flip(2).reshape(8, 32)
    return Case(launching(rotate, 32, grid=8, cluster=4), [src], expected)


@case(dtype=[cute.Float8E4M3FN, cute.Float8E5M2, cute.BFloat16, cute.Float16])
def narrow_floats_round_to_even(dtype):
    """On each of a sweep of values, halfway between neighbours, and just off that."""

    @cute.kernel
    def convert(src, dst):
        row = arch.block_idx()[0]
        dst[row, None].store(src[row, None].load().to(dtype).to(cute.Float32))

    narrow = TORCH_TYPES[dtype]
    codes = torch.arange(127, dtype=torch.uint8)
    if dtype.width == 16:
        codes = torch.cat([codes.short() + start for start in (0, 0x3B90, 0x7B00)])
    values = codes.view(narrow).double()
    values = values[values.isfinite()]
    middles = ((values[1:] + values[:-1]) / 2).float()
    src = torch.stack(
        [
            values[1:].float(),
            middles,
            middles.nextafter(middles * 0),
            -middles.nextafter(middles * 2),
        ],
        1,
    )
    return Case(launching(convert, 1, grid=len(src)), [src], src.to(narrow).float())


@case()
def counters_wrap():
    @cute.kernel
    def count(dst):
        counters = cute.recast_ptr(dst.iterator, dtype=cute.Uint32)
        arch.atomic_inc(counters, 6)
        arch.atomic_dec(counters + 1, 6)

    return Case(launching(count, 32), [], torch.tensor([32 % 7, -32 % 7], dtype=torch.int32))
