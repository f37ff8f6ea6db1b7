"""Warp-specialized MLA for many heads on Hopper.

One warpgroup computes Q K^T and the softmax, while two others accumulate P V. A block takes 64
heads. Their queries stay in the softmax warpgroup's registers, which leaves shared memory for three
pipeline stages of one page: one being loaded, one in Q K^T, and one in P V. A request's queries go
through the same pipeline, ahead of its pages. Once a page's rotary columns have been used, P
overwrites them. Two blocks with the same pages each load half, and multicast it.

The tile language cannot express this, as all of a tile kernel's warps run the same program.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cute
from cute import Float32, Int32, arch, pipeline, tile, utils
from cute.isa.nvidia.targets import WARP_SIZE
from cute.kernels.fmha.online_softmax import LOWEST, Exponent, Scale, reciprocal
from cute.kernels.fmha.paged_cache import KEY_DIM, PAGE, VALUE_DIM, PagedCache, Partials, TileConfig
from cute.kernels.fmha.split_kv import SplitKV, slot
from cute.nvgpu import cpasync, warp, warpgroup
from cute.nvgpu.warpgroup import OperandMajorMode, OperandSource
from cute.utils import hopper_helpers

HEADS = 64
_STAGES, _GROUP, _PV_GROUPS = 3, 128, 2
_PV_COLUMNS, _ROTARY = VALUE_DIM // _PV_GROUPS, KEY_DIM - VALUE_DIM
_GROUP_WARPS = _GROUP // WARP_SIZE
_SOFTMAX_REGISTERS, _PV_REGISTERS = 184, 160
_THREADS = (1 + _PV_GROUPS) * _GROUP
_SOFTMAX_BARRIER, _FACTORS_READ, _INVERSES_READY, _FIRST_PV_BARRIER = range(1, 5)
"""Named barriers."""
_MMA_K = 16
_REGISTER_STEPS, _SHARED_STEPS = 31, 5
"""The MMA steps along K whose queries are in registers, and in shared memory.

ptxas lets wgmma use 156 of the 184 registers, and the scores take 32.
"""
_HANDOVER_STEP = 24
"""A page is handed to the P V warpgroups at this MMA step of the next page's Q K^T.

So its P V overlaps with the next page's softmax.
"""


class TmaLoad(NamedTuple):
    """Tiles of (64, 576) as TMA loads them, multicast to `blocks` blocks."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor
    blocks: int
    is_read_once: bool

    @classmethod
    def of(cls, x: cute.Tensor, blocks: int, is_read_once: bool) -> TmaLoad:
        alone, shared = cpasync.CopyBulkTensorTileG2SOp, cpasync.CopyBulkTensorTileG2SMulticastOp
        op = shared() if blocks > 1 else alone()
        atom, coordinates = _describe(op, x, KEY_DIM, blocks)
        return cls(atom, coordinates, blocks, is_read_once)

    def load(self, matrix: Any, row: Any, target: cute.Tensor, barrier: cute.Pointer) -> None:
        rank = arch.block_idx_in_cluster() if self.blocks > 1 else 0
        tXs, tXg = _partition(
            self.atom, self.coordinates, (row, 0, matrix), target, rank, self.blocks
        )
        cute.copy(
            self.atom,
            tXg,
            tXs,
            tma_bar_ptr=barrier,
            mcast_mask=(1 << self.blocks) - 1 if self.blocks > 1 else None,
            cache_policy=cute.CacheEvictionPriority.EVICT_FIRST if self.is_read_once else None,
        )


class TmaStore(NamedTuple):
    """Where TMA stores a warpgroup's accumulator."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor

    @classmethod
    def of(cls, x: cute.Tensor) -> TmaStore:
        return cls(*_describe(cpasync.CopyBulkTensorTileS2GOp(), x, _PV_COLUMNS))

    def store(self, matrix: Any, half: Any, source: cute.Tensor) -> None:
        at = arch.block_idx()[0] * HEADS, half * _PV_COLUMNS, matrix
        cute.copy(self.atom, *_partition(self.atom, self.coordinates, at, source))


def _describe(op: Any, x: cute.Tensor, columns: int, blocks: int = 1) -> Any:
    """`x` is (matrices, rows, columns)."""
    matrices = cute.make_tensor(x.iterator, cute.select(x.layout, (1, 2, 0)))
    layout = _swizzled(x.element_type, PAGE, columns)
    return cpasync.make_tiled_tma_atom(op, matrices, layout, (PAGE, columns), blocks)


def _partition(
    atom: cute.CopyAtom,
    integer: cute.Tensor,
    at: Any,
    shared: cute.Tensor,
    rank: Any = 0,
    blocks: int = 1,
) -> Any:
    box = cute.local_tile(
        cute.domain_offset(at, integer), cute.product_each(shared.shape), (0, 0, 0)
    )
    sides = (cute.group_modes(each, 0, 2) for each in (shared, box))
    return cpasync.tma_partition(atom, rank, cute.make_layout(blocks), *sides)


def _swizzled(dtype: Any, *shape: int) -> Any:
    kind = hopper_helpers.get_smem_layout_atom(utils.LayoutEnum.ROW_MAJOR, dtype, shape[1])
    return cute.tile_to_shape(warpgroup.make_smem_layout_atom(kind, dtype), shape)


class Pipeline:
    """The stages in shared memory, and their mbarriers.

    A stage is `full` once it is loaded, `p_ready` once P is written, and `empty` after P V.

    `counts` has a page's number of keys or, for a stage of queries, how many pages follow. For
    queries, `slots` has the slot of their partial result, or -1 if the request is not split.
    `factors` has the factors that rescale each head's accumulator before a page's P V. After a
    request's last page it holds the reciprocals of the row sums, for lack of other space.
    """

    def __init__(self, dtype: Any, blocks: int) -> None:
        smem = utils.SmemAllocator()
        self.tiles = smem.allocate_tensor(dtype, _swizzled(dtype, PAGE, KEY_DIM, _STAGES))
        self.query_tail = smem.allocate_tensor(
            dtype, _swizzled(dtype, HEADS, _SHARED_STEPS * _MMA_K)
        )
        self.factors = smem.allocate_tensor(Float32, cute.make_layout((2, HEADS // 2, _STAGES)))
        self.counts = smem.allocate_tensor(Int32, cute.make_layout(_STAGES))
        self.slots = smem.allocate_tensor(Int32, cute.make_layout(_STAGES))
        self.full, self.p_ready, self.empty = (
            smem.allocate_array(cute.Int64, _STAGES) for _ in range(3)
        )
        self.blocks = blocks

    @cute.jit
    def set_up(self) -> None:
        if (stage := arch.thread_idx()[0]) < _STAGES:
            arch.mbarrier_init(self.full + stage, 1)
            arch.mbarrier_init(self.p_ready + stage, _GROUP)
            arch.mbarrier_init(self.empty + stage, self.blocks * _PV_GROUPS * _GROUP_WARPS)
        pipeline.pipeline_init_arrive((self.blocks, 1, 1), is_relaxed=True)
        pipeline.pipeline_init_wait((self.blocks, 1, 1))

    def columns(self, stage: Any, width: int, number: Any) -> Any:
        return cute.local_tile(self.tiles[None, None, stage], (PAGE, width), (0, number))

    def last_columns(self, stage: Any) -> Any:
        return self.columns(stage, _ROTARY, VALUE_DIM // _ROTARY)


class Producer:
    """Loads a worker's queries and pages, a full pipeline ahead of the warp that runs it."""

    def __init__(self, q: TmaLoad, keys: TmaLoad, cache: PagedCache, splits: SplitKV) -> None:
        self._q, self._keys, self._cache, self._shares = q, keys, cache, splits
        self._state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Producer, _STAGES)
        first, self._last = splits.requests(arch.block_idx()[1])
        self._request, self._step, self._end = first - 1, Int32(0), Int32(0)
        self._length, self._page = Int32(0), cache.table.element_type(0)

    @cute.jit
    def fill(self, stages: Pipeline) -> None:
        """Load the next stage once it is empty. After the last page, only wait."""
        stage = self._state.index
        arch.mbarrier_wait(stages.empty + stage, self._state.phase)
        self._state.advance()
        if self._step < self._end:
            row, count = self._cache.window(self._step * PAGE, self._length, PAGE)
            self._cache.check(self._page, count)
            page = Int32(tile.where(count > 0, self._page, -1))
            self._start(stages, stage, count, self._keys, page, row)
            self._step += 1
        elif self._request + 1 < self._last:
            self._request += 1
            head_group, worker, _ = arch.block_idx()
            self._length = self._cache.length(self._request)
            steps = max(cute.ceil_div(self._length, PAGE), 1)
            self._step, self._end = self._shares.steps(worker, self._request, steps)
            first_worker, last_worker = self._shares.worker_range(self._request)
            with arch.elect_one():
                stages.slots[stage] = tile.where(
                    first_worker == last_worker, -1, slot(worker, first_worker)
                )
            self._start(
                stages, stage, self._end - self._step, self._q, self._request, head_group * HEADS
            )
        if self._step * PAGE < self._length:  # Prefetch the next page's index.
            self._page = self._cache.table[self._request, self._step]

    def _start(
        self, stages: Pipeline, stage: Any, count: Any, source: TmaLoad, matrix: Any, row: Any
    ) -> None:
        with arch.elect_one():
            stages.counts[stage] = count
            arch.mbarrier_arrive_and_expect_tx(stages.full + stage, 2 * PAGE * KEY_DIM)
        source.load(matrix, row, stages.tiles[None, None, stage], stages.full + stage)


def _mma(dtype: Any, columns: int, a: OperandSource, b: OperandMajorMode) -> cute.TiledMma:
    op = warpgroup.MmaF16BF16Op(dtype, Float32, (HEADS, columns, _MMA_K), a, OperandMajorMode.K, b)
    return cute.make_tiled_mma(op)


def _in_shared(mma: cute.TiledMma, a: cute.Tensor, b: cute.Tensor) -> tuple[Any, Any]:
    thr_mma = mma.get_slice(0)  # Every thread gives wgmma the same descriptors.
    return mma.make_fragment_A(thr_mma.partition_A(a)), mma.make_fragment_B(thr_mma.partition_B(b))


def _by_rows(x: cute.Tensor) -> list[cute.Tensor]:
    """A thread's fragment of an accumulator lies in two rows."""
    return [x[(None, row, None), 0, 0] for row in range(2)]


def _row(thread: Any, which: int) -> Any:
    return thread // arch.WARP_SIZE * 16 + thread % arch.WARP_SIZE // 4 + 8 * which


def _load_queries(stages: Pipeline, stage: Any, mma: cute.TiledMma, thread: Any) -> cute.Tensor:
    """Copy the queries to registers, and their last columns to `stages.query_tail`."""
    dtype = stages.tiles.element_type
    atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(False, num_matrices=4), dtype)
    copy = cute.make_tiled_copy_A(atom, mma)
    own, query_tail = copy.get_slice(thread), mma.get_slice(thread).partition_A(stages.query_tail)
    source = own.partition_S(stages.tiles[None, None, stage])
    queries = cute.make_rmem_tensor(mma.partition_shape_A((HEADS, KEY_DIM)), dtype)
    for k in reversed(range(_REGISTER_STEPS + _SHARED_STEPS)):
        cute.copy(copy, source[None, None, k], own.retile(queries)[None, None, k])
        if k >= _REGISTER_STEPS:
            cute.autovec_copy(queries[None, None, k], query_tail[None, None, k - _REGISTER_STEPS])
    arch.fence_view_async_shared()
    _sync_warpgroup(_SOFTMAX_BARRIER)
    return queries


def _sync_warpgroup(barrier: Any) -> None:
    arch.barrier(barrier_id=barrier, number_of_threads=_GROUP)


def _scores(
    stages: Pipeline, stage: Any, mma: cute.TiledMma, queries: cute.Tensor, last: Any
) -> cute.Tensor:
    shared = _mma(queries.element_type, PAGE, OperandSource.SMEM, OperandMajorMode.K)
    query_tail, keys = _in_shared(shared, stages.query_tail, stages.tiles[None, None, stage])
    scores = mma.make_fragment_C(mma.partition_shape_C((HEADS, PAGE)))
    warpgroup.fence()
    for k in range(_REGISTER_STEPS + _SHARED_STEPS):
        atom, a, at = (
            (mma, queries, k) if k < _REGISTER_STEPS else (shared, query_tail, k - _REGISTER_STEPS)
        )
        atom.set(warpgroup.Field.ACCUMULATE, k > 0)
        cute.gemm(atom, scores, a[None, None, at], keys[None, None, k], scores)
        if k == _HANDOVER_STEP:
            arch.mbarrier_arrive(stages.p_ready + last)
    warpgroup.commit_group()
    warpgroup.wait_group(0)
    return scores


@cute.jit
def _write_factors(stages: Pipeline, stage: Any, factors: cute.Tensor, thread: Any) -> None:
    if thread % 4 == 0:
        stages.factors[None, thread // 4, stage].store(factors.load())


def _apply_factors(stages: Pipeline, stage: Any, acc: cute.Tensor, thread: Any) -> None:
    factors = stages.factors[None, thread // 4, stage].load()
    for at, row in enumerate(_by_rows(acc)):
        row.store(row.load() * factors[at])


@cute.jit
def _softmax_warpgroup(stages: Pipeline, scale: Scale, splits: SplitKV, partials: Partials) -> None:
    (head_group, worker, _), thread = arch.block_idx(), arch.thread_idx()[0]
    dtype = stages.tiles.element_type
    mma = _mma(dtype, PAGE, OperandSource.RMEM, OperandMajorMode.K)
    state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, _STAGES)
    for _ in range(*splits.requests(worker)):
        arch.mbarrier_wait(stages.full + state.index, state.phase)
        steps, partial_slot = stages.counts[state.index], stages.slots[state.index]
        queries = _load_queries(stages, state.index, mma, thread)
        last = state.index
        state.advance()
        row_maxes, sum_exps = [Float32(LOWEST)] * 2, [Float32(0)] * 2
        for _step in cute.range(steps, unroll=1):
            arch.mbarrier_wait(stages.full + state.index, state.phase)
            scores = _scores(stages, state.index, mma, queries, last)
            scores.store(scale.prescale(scores.load()))
            if (count := stages.counts[state.index]) < PAGE:
                first_visible = PAGE - count - thread % 4 * 2
                for at in cute.range_constexpr(cute.size(scores)):
                    is_visible = at // 4 * 8 + at % 2 >= first_visible
                    scores[at] = tile.where(is_visible, scores[at], -math.inf)
            rescales = cute.make_rmem_tensor(2, Float32)
            for at, row in enumerate(_by_rows(scores)):
                highest = row.load().reduce(cute.ReductionOp.MAX, -math.inf, 0)
                highest = arch.warp_reduction_max(highest, threads_in_group=4)
                exponent = Exponent.of(arch.fmax(row_maxes[at], highest), scale)
                row.store(exponent.weights(row.load()))
                row_maxes[at], rescales[at] = exponent.row_max, exponent.correction(row_maxes[at])
                sum_exps[at] = row.load().reduce(
                    cute.ReductionOp.ADD, sum_exps[at] * rescales[at], 0
                )
            _write_factors(stages, state.index, rescales, thread)
            _write(mma, scores, stages.last_columns(state.index), _SOFTMAX_BARRIER)
            last = state.index
            state.advance()
        arch.mbarrier_arrive(stages.p_ready + last)
        inverses = cute.make_rmem_tensor(2, Float32)
        for at in cute.range_constexpr(2):
            sum_exps[at] = arch.warp_reduction_sum(sum_exps[at], threads_in_group=4)
            inverses[at] = reciprocal(sum_exps[at])
        arch.barrier(barrier_id=_FACTORS_READ, number_of_threads=_THREADS)
        _write_factors(stages, last, inverses, thread)
        arch.barrier_arrive(barrier_id=_INVERSES_READY, number_of_threads=_THREADS)
        for at in cute.range_constexpr(2):
            head = head_group * HEADS + _row(thread, at)
            if (partial_slot >= 0) & (thread % 4 == 0) & (head < partials.results.shape[1]):
                sum_exp = Exponent.of(row_maxes[at], scale).without_error(sum_exps[at])
                partials.statistics[0, partial_slot, head] = row_maxes[at]
                partials.statistics[1, partial_slot, head] = sum_exp


def _write(mma: cute.TiledMma, values: cute.Tensor, target: cute.Tensor, barrier: Any) -> None:
    """Write an accumulator to shared memory that wgmmas have been reading."""
    dtype = target.element_type
    atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(False, num_matrices=4), dtype)
    copy = cute.make_tiled_copy_C(atom, mma)
    own = copy.get_slice(arch.thread_idx()[0] % _GROUP)
    narrow = cute.make_fragment_like(values, dtype)
    _sync_warpgroup(barrier)
    narrow.store(values.load().to(dtype))
    cute.copy(copy, own.retile(narrow), own.partition_D(target))
    arch.fence_view_async_shared()


@cute.jit
def _pv_warpgroup(
    stages: Pipeline, producer: Producer, splits: SplitKV, partials: TmaStore, out: TmaStore
) -> None:
    worker, thread = arch.block_idx()[1], arch.thread_idx()[0] % _GROUP
    own_warp = arch.make_warp_uniform(arch.warp_idx())
    half, is_producer = own_warp // _GROUP_WARPS - 1, own_warp == _GROUP_WARPS
    mma = _mma(stages.tiles.element_type, _PV_COLUMNS, OperandSource.SMEM, OperandMajorMode.MN)
    mma.set(warpgroup.Field.ACCUMULATE, True)
    state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, _STAGES)

    def release() -> None:
        arch.sync_warp()
        if (lane := arch.lane_idx()) < stages.blocks:
            arch.mbarrier_arrive(stages.empty + state.index, lane if stages.blocks > 1 else None)
        state.advance()
        if is_producer:
            producer.fill(stages)

    if is_producer:
        for _ in cute.range(_STAGES, unroll=1):
            producer.fill(stages)
    for request in range(*splits.requests(worker)):
        arch.mbarrier_wait(stages.p_ready + state.index, state.phase)
        steps, partial_slot = stages.counts[state.index], stages.slots[state.index]
        release()
        acc = mma.make_fragment_C(mma.partition_shape_C((HEADS, _PV_COLUMNS)))
        acc.fill(0)
        for left in cute.range(steps, 0, -1, unroll=1):
            arch.mbarrier_wait(stages.p_ready + state.index, state.phase)
            _apply_factors(stages, state.index, acc, thread)
            if left == 1:
                arch.barrier_arrive(barrier_id=_FACTORS_READ, number_of_threads=_THREADS)
            own = stages.columns(state.index, _PV_COLUMNS, half)
            values = cute.make_tensor(own.iterator, cute.select(own.layout, (1, 0)))
            warpgroup.fence()
            cute.gemm(mma, acc, *_in_shared(mma, stages.last_columns(state.index), values), acc)
            warpgroup.commit_group()
            warpgroup.wait_group(0)
            if left == 1:  # The result is staged over the last page's values.
                arch.barrier(barrier_id=_INVERSES_READY, number_of_threads=_THREADS)
                _apply_factors(stages, state.index, acc, thread)
                _write(mma, acc, own, _FIRST_PV_BARRIER + half)
                _sync_warpgroup(_FIRST_PV_BARRIER + half)
                if own_warp % _GROUP_WARPS == 1:
                    if partial_slot < 0:
                        out.store(request, half, own)
                    else:
                        partials.store(partial_slot, half, own)
                    arch.cp_async_bulk_commit_group()
                    arch.cp_async_bulk_wait_group(0, read=True)
            release()


@cute.kernel
def warp_specialized_decode_kernel(
    sources: tuple[TmaLoad, TmaLoad],
    targets: tuple[TmaStore, TmaStore],
    cache: PagedCache,
    scale: Scale,
    splits: SplitKV,
    partials: Partials,
) -> None:
    if arch.thread_idx()[0] == 0:
        for each in (*sources, *targets):
            cpasync.prefetch_descriptor(each.atom)
    stages = Pipeline(cache.pages.element_type, sources[1].blocks)
    stages.set_up()
    arch.griddepcontrol_wait()
    if arch.make_warp_uniform(arch.warp_idx()) < _GROUP_WARPS:
        arch.setmaxregister_increase(_SOFTMAX_REGISTERS)
        _softmax_warpgroup(stages, scale, splits, partials)
    else:
        arch.setmaxregister_decrease(_PV_REGISTERS)
        _pv_warpgroup(stages, Producer(*sources, cache, splits), splits, *targets)


def launch(
    tiles: TileConfig,
    q: cute.Tensor,
    cache: PagedCache,
    scale: Scale,
    splits: SplitKV,
    partials: Partials,
    out: cute.Tensor,
) -> None:
    sources = (
        TmaLoad.of(q, 1, True),
        TmaLoad.of(cache.pages, tiles.cluster_blocks, tiles.is_read_once),
    )
    targets = TmaStore.of(partials.results), TmaStore.of(out)
    warp_specialized_decode_kernel(sources, targets, cache, scale, splits, partials).launch(
        grid=(cute.ceil_div(q.shape[1], HEADS), splits.workers.shape[0]),
        block=_THREADS,
        cluster=(tiles.cluster_blocks, 1),
        use_pdl=True,
    )
