"""MLA for many heads on Hopper, as a relay: one warpgroup weighs the keys, and two add the values.

A block takes 64 heads. Their queries stay in the first warpgroup's registers, which leaves shared
memory to three pages: one that arrives, one that is weighed, and one that is added. A request's
queries pass through the same ring, ahead of its pages. Once a page's rotary columns have been
used, the weights take their place. Two blocks with the same pages each load half for both.

Tiles cannot say this, as all of a tile kernel's warps run the same program.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cute
from cute import Float32, Int32, arch, pipeline, tile, utils
from cute.kernels.attending.online import LOWEST, Exponent, Scale, reciprocal
from cute.kernels.attending.paging import KEY_SIZE, PAGE, VALUE_SIZE, Cache, Pieces, Tiles
from cute.kernels.attending.shares import Shares, slot
from cute.nvgpu import cpasync, warp, warpgroup
from cute.nvgpu.warpgroup import OperandMajorMode, OperandSource
from cute.utils import hopper_helpers

HEADS = 64
_STAGES, _GROUP, _ADDERS = 3, 128, 2
_ADDED, _ROTARY = VALUE_SIZE // _ADDERS, KEY_SIZE - VALUE_SIZE
_GROUP_WARPS = _GROUP // arch.WARP_SIZE
_WEIGHING_REGISTERS, _ADDING_REGISTERS = 184, 160
_THREADS = (1 + _ADDERS) * _GROUP
_WEIGHERS, _FACTORS_READ, _INVERSES_READY, _FIRST_ADDERS = range(1, 5)
"""Named barriers."""
_DEPTH = 16
_HELD_STEPS, _OTHER_STEPS = 31, 5
"""Of `_DEPTH` columns of the queries. ptxas lets wgmma use 156 of 184; scores take 32."""
_HANDOVER_STEP = 24
"""A page goes to the adders this far into the next one's scores, to be added during its softmax."""


class Source(NamedTuple):
    """Tiles of (64, 576) as TMA loads them, shared by so many `blocks`."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor
    blocks: int
    is_read_once: bool

    @classmethod
    def of(cls, x: cute.Tensor, blocks: int, is_read_once: bool) -> Source:
        alone, shared = cpasync.CopyBulkTensorTileG2SOp, cpasync.CopyBulkTensorTileG2SMulticastOp
        op = shared() if blocks > 1 else alone()
        atom, coordinates = _describe(op, x, KEY_SIZE, blocks)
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


class Target(NamedTuple):
    """Where TMA stores a warpgroup's sums."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor

    @classmethod
    def of(cls, x: cute.Tensor) -> Target:
        return cls(*_describe(cpasync.CopyBulkTensorTileS2GOp(), x, _ADDED))

    def store(self, matrix: Any, half: Any, source: cute.Tensor) -> None:
        at = arch.block_idx()[0] * HEADS, half * _ADDED, matrix
        cute.copy(self.atom, *_partition(self.atom, self.coordinates, at, source))


def _describe(op: Any, x: cute.Tensor, columns: int, blocks: int = 1) -> Any:
    """`x` is (matrices, rows, columns)."""
    matrices = cute.make_tensor(x.iterator, cute.select(x.layout, (1, 2, 0)))
    layout = _swizzled(x.element_type, PAGE, columns)
    return cpasync.make_tiled_tma_atom(op, matrices, layout, (PAGE, columns), blocks)


def _partition(
    atom: cute.CopyAtom,
    whole: cute.Tensor,
    at: Any,
    shared: cute.Tensor,
    rank: Any = 0,
    blocks: int = 1,
) -> Any:
    part = cute.local_tile(
        cute.domain_offset(at, whole), cute.product_each(shared.shape), (0, 0, 0)
    )
    sides = (cute.group_modes(each, 0, 2) for each in (shared, part))
    return cpasync.tma_partition(atom, rank, cute.make_layout(blocks), *sides)


def _swizzled(dtype: Any, *shape: int) -> Any:
    kind = hopper_helpers.get_smem_layout_atom(utils.LayoutEnum.ROW_MAJOR, dtype, shape[1])
    return cute.tile_to_shape(warpgroup.make_smem_layout_atom(kind, dtype), shape)


class Ring:
    """A stage is `full` when it has arrived, `weighed` next, and `empty` once it has been added.

    `counts` has a page's number of keys, or the number of pages that follow some queries.
    For those, `slots` has where their piece goes, or -1 if it is the whole result.
    `factors` has what each head's sums shrink by before a page is added. After a request's last
    page it gets the inverses of their totals, for which there is no other room.
    """

    def __init__(self, dtype: Any, blocks: int) -> None:
        smem = utils.SmemAllocator()
        self.tiles = smem.allocate_tensor(dtype, _swizzled(dtype, PAGE, KEY_SIZE, _STAGES))
        self.rest = smem.allocate_tensor(dtype, _swizzled(dtype, HEADS, _OTHER_STEPS * _DEPTH))
        self.factors = smem.allocate_tensor(Float32, cute.make_layout((2, HEADS // 2, _STAGES)))
        self.counts = smem.allocate_tensor(Int32, cute.make_layout(_STAGES))
        self.slots = smem.allocate_tensor(Int32, cute.make_layout(_STAGES))
        self.full, self.weighed, self.empty = (
            smem.allocate_array(cute.Int64, _STAGES) for _ in range(3)
        )
        self.blocks = blocks

    @cute.jit
    def set_up(self) -> None:
        if (stage := arch.thread_idx()[0]) < _STAGES:
            arch.mbarrier_init(self.full + stage, 1)
            arch.mbarrier_init(self.weighed + stage, _GROUP)
            arch.mbarrier_init(self.empty + stage, self.blocks * _ADDERS * _GROUP_WARPS)
        pipeline.pipeline_init_arrive((self.blocks, 1, 1), is_relaxed=True)
        pipeline.pipeline_init_wait((self.blocks, 1, 1))

    def columns(self, stage: Any, width: int, number: Any) -> Any:
        return cute.local_tile(self.tiles[None, None, stage], (PAGE, width), (0, number))

    def last_columns(self, stage: Any) -> Any:
        return self.columns(stage, _ROTARY, VALUE_SIZE // _ROTARY)


class Feeder:
    """Goes through a worker's queries and pages, a ring ahead of the warp that runs it."""

    def __init__(self, q: Source, keys: Source, cache: Cache, shares: Shares) -> None:
        self._q, self._keys, self._cache, self._shares = q, keys, cache, shares
        self._state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Producer, _STAGES)
        first, self._last = shares.requests(arch.block_idx()[1])
        self._request, self._step, self._end = first - 1, Int32(0), Int32(0)
        self._length, self._page = Int32(0), cache.table.element_type(0)

    @cute.jit
    def fill(self, ring: Ring) -> None:
        """The next stage, once it is empty. After the last page it only waits."""
        stage = self._state.index
        arch.mbarrier_wait(ring.empty + stage, self._state.phase)
        self._state.advance()
        if self._step < self._end:
            row, count = self._cache.window(self._step * PAGE, self._length, PAGE)
            self._cache.check(self._page, count)
            page = Int32(tile.where(count > 0, self._page, -1))
            self._start(ring, stage, count, self._keys, page, row)
            self._step += 1
        elif self._request + 1 < self._last:
            self._request += 1
            part, worker, _ = arch.block_idx()
            self._length = self._cache.length(self._request)
            steps = max(cute.ceil_div(self._length, PAGE), 1)
            self._step, self._end = self._shares.steps(worker, self._request, steps)
            starter, finisher = self._shares.sharers(self._request)
            with arch.elect_one():
                ring.slots[stage] = tile.where(starter == finisher, -1, slot(worker, starter))
            self._start(ring, stage, self._end - self._step, self._q, self._request, part * HEADS)
        if self._step * PAGE < self._length:  # Asked for now, so that it is there in time.
            self._page = self._cache.table[self._request, self._step]

    def _start(
        self, ring: Ring, stage: Any, count: Any, source: Source, matrix: Any, row: Any
    ) -> None:
        with arch.elect_one():
            ring.counts[stage] = count
            arch.mbarrier_arrive_and_expect_tx(ring.full + stage, 2 * PAGE * KEY_SIZE)
        source.load(matrix, row, ring.tiles[None, None, stage], ring.full + stage)


def _mma(dtype: Any, columns: int, a: OperandSource, b: OperandMajorMode) -> cute.TiledMma:
    op = warpgroup.MmaF16BF16Op(dtype, Float32, (HEADS, columns, _DEPTH), a, OperandMajorMode.K, b)
    return cute.make_tiled_mma(op)


def _in_shared(mma: cute.TiledMma, a: cute.Tensor, b: cute.Tensor) -> tuple[Any, Any]:
    share = mma.get_slice(0)  # Every thread gives wgmma the same descriptors.
    return mma.make_fragment_A(share.partition_A(a)), mma.make_fragment_B(share.partition_B(b))


def _by_rows(x: cute.Tensor) -> list[cute.Tensor]:
    """A thread's part of a product lies in two rows."""
    return [x[(None, row, None), 0, 0] for row in range(2)]


def _row(thread: Any, which: int) -> Any:
    return thread // arch.WARP_SIZE * 16 + thread % arch.WARP_SIZE // 4 + 8 * which


def _take_queries(ring: Ring, stage: Any, mma: cute.TiledMma, thread: Any) -> cute.Tensor:
    """Into registers, but for the last columns, which go to `ring.rest`."""
    dtype = ring.tiles.element_type
    atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(False, num_matrices=4), dtype)
    copy = cute.make_tiled_copy_A(atom, mma)
    own, rest = copy.get_slice(thread), mma.get_slice(thread).partition_A(ring.rest)
    source = own.partition_S(ring.tiles[None, None, stage])
    queries = cute.make_rmem_tensor(mma.partition_shape_A((HEADS, KEY_SIZE)), dtype)
    for k in reversed(range(_HELD_STEPS + _OTHER_STEPS)):
        cute.copy(copy, source[None, None, k], own.retile(queries)[None, None, k])
        if k >= _HELD_STEPS:
            cute.autovec_copy(queries[None, None, k], rest[None, None, k - _HELD_STEPS])
    arch.fence_view_async_shared()
    _meet(_WEIGHERS)
    return queries


def _meet(barrier: Any) -> None:
    arch.barrier(barrier_id=barrier, number_of_threads=_GROUP)


def _scores(
    ring: Ring, stage: Any, mma: cute.TiledMma, queries: cute.Tensor, last: Any
) -> cute.Tensor:
    shared = _mma(queries.element_type, PAGE, OperandSource.SMEM, OperandMajorMode.K)
    rest, keys = _in_shared(shared, ring.rest, ring.tiles[None, None, stage])
    scores = mma.make_fragment_C(mma.partition_shape_C((HEADS, PAGE)))
    warpgroup.fence()
    for k in range(_HELD_STEPS + _OTHER_STEPS):
        atom, a, at = (mma, queries, k) if k < _HELD_STEPS else (shared, rest, k - _HELD_STEPS)
        atom.set(warpgroup.Field.ACCUMULATE, k > 0)
        cute.gemm(atom, scores, a[None, None, at], keys[None, None, k], scores)
        if k == _HANDOVER_STEP:
            arch.mbarrier_arrive(ring.weighed + last)
    warpgroup.commit_group()
    warpgroup.wait_group(0)
    return scores


@cute.jit
def _pass_factors(ring: Ring, stage: Any, factors: cute.Tensor, thread: Any) -> None:
    if thread % 4 == 0:
        ring.factors[None, thread // 4, stage].store(factors.load())


def _apply_factors(ring: Ring, stage: Any, sums: cute.Tensor, thread: Any) -> None:
    factors = ring.factors[None, thread // 4, stage].load()
    for at, row in enumerate(_by_rows(sums)):
        row.store(row.load() * factors[at])


@cute.jit
def _weigh(ring: Ring, scale: Scale, shares: Shares, pieces: Pieces) -> None:
    (part, worker, _), thread = arch.block_idx(), arch.thread_idx()[0]
    dtype = ring.tiles.element_type
    mma = _mma(dtype, PAGE, OperandSource.RMEM, OperandMajorMode.K)
    state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, _STAGES)
    for _ in range(*shares.requests(worker)):
        arch.mbarrier_wait(ring.full + state.index, state.phase)
        steps, piece = ring.counts[state.index], ring.slots[state.index]
        queries = _take_queries(ring, state.index, mma, thread)
        last = state.index
        state.advance()
        peaks, totals = [Float32(LOWEST)] * 2, [Float32(0)] * 2
        for _step in cute.range(steps, unroll=1):
            arch.mbarrier_wait(ring.full + state.index, state.phase)
            scores = _scores(ring, state.index, mma, queries, last)
            scores.store(scale.prepared(scores.load()))
            if (count := ring.counts[state.index]) < PAGE:
                first_seen = PAGE - count - thread % 4 * 2
                for at in cute.range_constexpr(cute.size(scores)):
                    is_seen = at // 4 * 8 + at % 2 >= first_seen
                    scores[at] = tile.where(is_seen, scores[at], -math.inf)
            shrinks = cute.make_rmem_tensor(2, Float32)
            for at, row in enumerate(_by_rows(scores)):
                highest = row.load().reduce(cute.ReductionOp.MAX, -math.inf, 0)
                highest = arch.warp_reduction_max(highest, threads_in_group=4)
                exponent = Exponent.of(arch.fmax(peaks[at], highest), scale)
                row.store(exponent.weights(row.load()))
                peaks[at], shrinks[at] = exponent.peak, exponent.correction(peaks[at])
                totals[at] = row.load().reduce(cute.ReductionOp.ADD, totals[at] * shrinks[at], 0)
            _pass_factors(ring, state.index, shrinks, thread)
            _write(mma, scores, ring.last_columns(state.index), _WEIGHERS)
            last = state.index
            state.advance()
        arch.mbarrier_arrive(ring.weighed + last)
        inverses = cute.make_rmem_tensor(2, Float32)
        for at in cute.range_constexpr(2):
            totals[at] = arch.warp_reduction_sum(totals[at], threads_in_group=4)
            inverses[at] = reciprocal(totals[at])
        arch.barrier(barrier_id=_FACTORS_READ, number_of_threads=_THREADS)
        _pass_factors(ring, last, inverses, thread)
        arch.barrier_arrive(barrier_id=_INVERSES_READY, number_of_threads=_THREADS)
        for at in cute.range_constexpr(2):
            head = part * HEADS + _row(thread, at)
            if (piece >= 0) & (thread % 4 == 0) & (head < pieces.results.shape[1]):
                total = Exponent.of(peaks[at], scale).without_error(totals[at])
                pieces.statistics[0, piece, head] = peaks[at]
                pieces.statistics[1, piece, head] = total


def _write(mma: cute.TiledMma, values: cute.Tensor, target: cute.Tensor, barrier: Any) -> None:
    """A product goes to shared memory, where wgmmas have been reading."""
    dtype = target.element_type
    atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(False, num_matrices=4), dtype)
    copy = cute.make_tiled_copy_C(atom, mma)
    own = copy.get_slice(arch.thread_idx()[0] % _GROUP)
    narrow = cute.make_fragment_like(values, dtype)
    _meet(barrier)
    narrow.store(values.load().to(dtype))
    cute.copy(copy, own.retile(narrow), own.partition_D(target))
    arch.fence_view_async_shared()


@cute.jit
def _add(ring: Ring, feeder: Feeder, shares: Shares, pieces: Target, out: Target) -> None:
    worker, thread = arch.block_idx()[1], arch.thread_idx()[0] % _GROUP
    own_warp = arch.make_warp_uniform(arch.warp_idx())
    half, feeds = own_warp // _GROUP_WARPS - 1, own_warp == _GROUP_WARPS
    mma = _mma(ring.tiles.element_type, _ADDED, OperandSource.SMEM, OperandMajorMode.MN)
    mma.set(warpgroup.Field.ACCUMULATE, True)
    state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, _STAGES)

    def release() -> None:
        arch.sync_warp()
        if (lane := arch.lane_idx()) < ring.blocks:
            arch.mbarrier_arrive(ring.empty + state.index, lane if ring.blocks > 1 else None)
        state.advance()
        if feeds:
            feeder.fill(ring)

    if feeds:
        for _ in cute.range(_STAGES, unroll=1):
            feeder.fill(ring)
    for request in range(*shares.requests(worker)):
        arch.mbarrier_wait(ring.weighed + state.index, state.phase)
        steps, piece = ring.counts[state.index], ring.slots[state.index]
        release()
        sums = mma.make_fragment_C(mma.partition_shape_C((HEADS, _ADDED)))
        sums.fill(0)
        for left in cute.range(steps, 0, -1, unroll=1):
            arch.mbarrier_wait(ring.weighed + state.index, state.phase)
            _apply_factors(ring, state.index, sums, thread)
            if left == 1:
                arch.barrier_arrive(barrier_id=_FACTORS_READ, number_of_threads=_THREADS)
            own = ring.columns(state.index, _ADDED, half)
            values = cute.make_tensor(own.iterator, cute.select(own.layout, (1, 0)))
            warpgroup.fence()
            cute.gemm(mma, sums, *_in_shared(mma, ring.last_columns(state.index), values), sums)
            warpgroup.commit_group()
            warpgroup.wait_group(0)
            if left == 1:  # The result leaves from where the last values were.
                arch.barrier(barrier_id=_INVERSES_READY, number_of_threads=_THREADS)
                _apply_factors(ring, state.index, sums, thread)
                _write(mma, sums, own, _FIRST_ADDERS + half)
                _meet(_FIRST_ADDERS + half)
                if own_warp % _GROUP_WARPS == 1:
                    if piece < 0:
                        out.store(request, half, own)
                    else:
                        pieces.store(piece, half, own)
                    arch.cp_async_bulk_commit_group()
                    arch.cp_async_bulk_wait_group(0, read=True)
            release()


@cute.kernel
def relay_kernel(
    sources: tuple[Source, Source],
    targets: tuple[Target, Target],
    cache: Cache,
    scale: Scale,
    shares: Shares,
    pieces: Pieces,
) -> None:
    if arch.thread_idx()[0] == 0:
        for each in (*sources, *targets):
            cpasync.prefetch_descriptor(each.atom)
    ring = Ring(cache.pages.element_type, sources[1].blocks)
    ring.set_up()
    arch.griddepcontrol_wait()
    if arch.make_warp_uniform(arch.warp_idx()) < _GROUP_WARPS:
        arch.setmaxregister_increase(_WEIGHING_REGISTERS)
        _weigh(ring, scale, shares, pieces)
    else:
        arch.setmaxregister_decrease(_ADDING_REGISTERS)
        _add(ring, Feeder(*sources, cache, shares), shares, *targets)


def relay(
    tiles: Tiles,
    q: cute.Tensor,
    cache: Cache,
    scale: Scale,
    shares: Shares,
    pieces: Pieces,
    out: cute.Tensor,
) -> None:
    sources = Source.of(q, 1, True), Source.of(cache.pages, tiles.relayed, tiles.is_read_once)
    targets = Target.of(pieces.results), Target.of(out)
    relay_kernel(sources, targets, cache, scale, shares, pieces).launch(
        grid=(cute.ceil_div(q.shape[1], HEADS), shares.workers.shape[0]),
        block=_THREADS,
        cluster=(tiles.relayed, 1),
        use_pdl=True,
    )
