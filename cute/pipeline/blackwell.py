"""Blackwell's pipelines: those that a tcgen05 MMA ("UMMA") fills or empties, and that of CLC.

`cta_layout_vmnk` numbers a cluster's blocks as (block of a pair, M, N, K). The first block of a
pair, its leader, issues the MMAs for both. So only the leader's barriers tell an MMA to start, and
the MMA's commit arrives in both blocks.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any, Self

from cute import arch
from cute.atom.base import expect
from cute.core import make_layout_image_mask, modes
from cute.core.inverses import right_inverse
from cute.core.layout import Layout, as_layout
from cute.core.numeric import Boolean, Int32, Uint16
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import only_if
from cute.dialects.ir.handles import Pointer
from cute.errors import ArgumentError, LayoutError
from cute.nvgpu import tcgen05
from cute.nvgpu.tcgen05 import CtaGroup
from cute.pipeline.agents import CooperativeGroup, counts_warps, threads_in
from cute.pipeline.pipelines import MbarrierPipeline, fence_stage, set_up_stages
from cute.pipeline.state import PipelineState


class PipelineOp(Enum):
    """What arrives at a barrier: threads, TMA's bytes, or the commit of a tcgen05 MMA."""

    AsyncThread = "thread"
    TmaLoad = "tma"
    TCGen05Mma = "tcgen05"


class _Cluster:
    """This block's place in `cta_layout_vmnk`."""

    def __init__(self, cta_layout_vmnk: Layout | None) -> None:
        self.layout = blocks = as_layout(
            (1, 1, 1, 1) if cta_layout_vmnk is None else cta_layout_vmnk
        )
        self.size, launched = (
            modes.size(modes.static(blocks)),
            modes.size(arch.block_in_cluster_dim()),
        )
        if (
            modes.rank(blocks) != 4
            or self.size not in (1, launched)
            or modes.size(right_inverse(blocks)) != self.size
            or (modes.size(blocks, 0), blocks[0](modes.size(blocks, 0) - 1)) not in ((1, 0), (2, 1))
        ):
            raise LayoutError(
                f"`cta_layout_vmnk` is {blocks}, but must number the cluster's {launched} blocks "
                "with each pair side by side",
                fix="pass tiled_divide(make_layout((m, n, 1)), (tiled_mma.thr_id.shape,)).",
            )
        self.group = CtaGroup(modes.size(blocks, 0))
        self.rank = arch.block_idx_in_cluster() if self.size > 1 else Int32(0)
        is_pair = self.group is CtaGroup.TWO
        self.leader = self.rank & -2 if is_pair else None
        self.is_leader = self.rank % 2 == 0 if is_pair else Boolean(True)
        self.pair_mask = None if self.leader is None else Uint16(3 << self.leader)

    def sharing(self, mcast_mode_mn: tuple[int, int]) -> tuple[Any, int]:
        """The blocks that load for this pair's MMA, and how many MMAs this block loads for."""
        if mcast_mode_mn not in ((1, 1), (1, 0), (0, 1)):
            raise ArgumentError(
                f"mcast_mode_mn cannot be {mcast_mode_mn!r}",
                fix="pass (1, 0) if only A is multicast, (0, 1) for only B, or (1, 1).",
            )
        if self.size == 1:
            return None, 1
        shared = [mode for mode, on in zip((2, 1), mcast_mode_mn, strict=True) if on]
        _, *place = self.layout.get_flat_coord(self.rank)
        mask = Uint16(0)
        for mode in shared:
            for block in range(self.group.value):
                mask |= Uint16(make_layout_image_mask(self.layout, (block, *place), mode))
        return mask, 1 + sum(modes.size(self.layout, mode) - 1 for mode in shared)


def _size(group: CooperativeGroup) -> Any:
    """The arrivals of a group in which one lane of each warp arrives."""
    return expect(group, CooperativeGroup, "CooperativeGroup").size


@dataclass(frozen=True)
class _UmmaPipeline(MbarrierPipeline):
    cta_group: CtaGroup
    is_leader_cta: Boolean
    producer_mask: Any
    consumer_mask: Any

    def _wait(self, barriers: Pointer, state: PipelineState, token: Any) -> None:
        super()._wait(barriers, state, token)
        arch.fence_tmem_after_thread_sync()

    def _commit_mmas(self, barriers: Pointer, state: PipelineState, blocks: Any) -> None:
        with arch.elect_one():
            tcgen05.commit(self._barrier(barriers, state), blocks, self.cta_group)

    def _arrive(self, barriers: Pointer, state: PipelineState, block: Any) -> None:
        arch.fence_tmem_before_thread_sync()
        arch.mbarrier_arrive(self._barrier(barriers, state), block)


@dataclass(frozen=True)
class PipelineTmaUmma(_UmmaPipeline):
    """One warp of each block fills the stages with TMA loads, and tcgen05 MMAs empty them."""

    tx_count: int

    @classmethod
    def create(
        cls,
        *,
        num_stages: int,
        producer_group: CooperativeGroup,
        consumer_group: CooperativeGroup,
        tx_count: int,
        barrier_storage: Pointer | None = None,
        cta_layout_vmnk: Layout | None = None,
        mcast_mode_mn: tuple[int, int] = (1, 1),
        defer_sync: bool = False,
    ) -> Self:
        """Set up the barriers. Every thread calls this.

        Args:
            num_stages: How many stages there are.
            producer_group: The loading warps of a block, usually 1.
            consumer_group: As `Agent.Warp`, the warps that issue a pair's MMAs, usually 1. As
                `Agent.Thread`, that times the MMAs of the cluster that a block loads for.
            tx_count: The bytes of one stage, in both blocks of a pair together.
            barrier_storage: Two `Int64` for each stage. By default they are allocated here.
            cta_layout_vmnk: The cluster. By default it is one block.
            mcast_mode_mn: (1, 0) if only A is multicast, (0, 1) if only B is, or (1, 1).
            defer_sync: Leave the barrier that publishes them to `pipeline_init_arrive` and
                `pipeline_init_wait`.

        Returns:
            The pipeline.
        """
        cluster = _Cluster(cta_layout_vmnk)
        mask, mmas = cluster.sharing(mcast_mode_mn)
        releases = _size(consumer_group) * (mmas if counts_warps(consumer_group) else 1)
        arrivals = _size(producer_group), releases
        barriers = set_up_stages(barrier_storage, num_stages, arrivals, cluster.layout, defer_sync)
        return cls(*barriers, cluster.group, cluster.is_leader, None, mask, tx_count)

    def producer_acquire(
        self, state: PipelineState, try_acquire_token: Boolean | bool | None = None
    ) -> None:
        """Wait until the stage is empty; the leader then expects its bytes. A warp calls this.

        Args:
            state: The caller's position among the stages.
            try_acquire_token: The result of `producer_try_acquire`. If it is true, the wait is
                skipped.
        """
        super().producer_acquire(state, try_acquire_token)
        with only_if(self.is_leader_cta), arch.elect_one():
            arch.mbarrier_arrive_and_expect_tx(self._barrier(self.full, state), self.tx_count)

    def producer_commit(self, state: PipelineState) -> None:
        """Does nothing: the stage is full when its bytes have arrived.

        Args:
            state: The caller's position among the stages.
        """

    def consumer_release(self, state: PipelineState) -> None:
        """Empty the stage once this warp's MMAs so far have ended. The leader's warp calls this.

        Args:
            state: The caller's position among the stages.
        """
        self._commit_mmas(self.empty, state, self.consumer_mask)


@dataclass(frozen=True)
class PipelineTmaMultiConsumersAsync(PipelineTmaUmma):
    """TMA fills the stages of one block, and both tcgen05 MMAs and threads read each of them."""

    @classmethod
    def create(  # type: ignore[override]
        cls,
        *,
        num_stages: int,
        producer_group: CooperativeGroup,
        consumer_group_umma: CooperativeGroup,
        consumer_group_async: CooperativeGroup,
        tx_count: int,
        barrier_storage: Pointer | None = None,
        defer_sync: bool = False,
    ) -> Self:
        """Set up the barriers. Every thread calls this.

        Args:
            num_stages: How many stages there are.
            producer_group: The loading warps of a block, usually 1.
            consumer_group_umma: The warps that issue MMAs.
            consumer_group_async: The threads that read a stage, each of which releases it.
            tx_count: The bytes of one stage.
            barrier_storage: Two `Int64` of shared memory for each stage. By default they are
                allocated here.
            defer_sync: Leave the barrier that publishes the pipeline to `pipeline_init_arrive` and
                `pipeline_init_wait`.

        Returns:
            The pipeline.
        """
        arrivals = (
            _size(producer_group),
            _size(consumer_group_umma) + threads_in(consumer_group_async),
        )
        barriers = set_up_stages(barrier_storage, num_stages, arrivals, None, defer_sync)
        return cls(*barriers, CtaGroup.ONE, Boolean(True), None, None, tx_count)

    def consumer_release(
        self, state: PipelineState, op_type: PipelineOp = PipelineOp.TCGen05Mma
    ) -> None:
        """Release the stage, for one of the two kinds of consumer.

        Args:
            state: The caller's position among the stages.
            op_type: `PipelineOp.TCGen05Mma` for a warp's MMAs, or `PipelineOp.AsyncThread` for a
                thread.
        """
        if expect(op_type, PipelineOp, "PipelineOp") is PipelineOp.TCGen05Mma:
            return super().consumer_release(state)
        fence_stage(self.full)
        return self._arrive(self.empty, state, None)


@dataclass(frozen=True)
class PipelineUmmaAsync(_UmmaPipeline):
    """tcgen05 MMAs fill the stages, which are accumulators, and threads empty them."""

    @classmethod
    def create(
        cls,
        *,
        num_stages: int,
        producer_group: CooperativeGroup,
        consumer_group: CooperativeGroup,
        barrier_storage: Pointer | None = None,
        cta_layout_vmnk: Layout | None = None,
        defer_sync: bool = False,
    ) -> Self:
        """Set up the barriers. Every thread calls this.

        Args:
            num_stages: How many stages there are.
            producer_group: The warps that issue MMAs.
            consumer_group: The threads that call `consumer_release`, in both blocks of a pair.
            barrier_storage: Two `Int64` of shared memory for each stage. By default they are
                allocated here.
            cta_layout_vmnk: The cluster. By default it is one block.
            defer_sync: Leave the barrier that publishes the pipeline to `pipeline_init_arrive` and
                `pipeline_init_wait`.

        Returns:
            The pipeline.
        """
        cluster = _Cluster(cta_layout_vmnk)
        arrivals = _size(producer_group), threads_in(consumer_group)
        barriers = set_up_stages(barrier_storage, num_stages, arrivals, cluster.layout, defer_sync)
        return cls(*barriers, cluster.group, cluster.is_leader, cluster.pair_mask, cluster.leader)

    def producer_commit(self, state: PipelineState) -> None:
        """Fill the stage once this warp's MMAs so far have ended. The leader's warp calls this.

        Args:
            state: The caller's position among the stages.
        """
        self._commit_mmas(self.full, state, self.producer_mask)

    def consumer_release(self, state: PipelineState) -> None:
        """Signal the leader that this thread is done with the stage.

        Args:
            state: The caller's position among the stages.
        """
        self._arrive(self.empty, state, self.consumer_mask)

    def producer_tail(self, state: PipelineState) -> None:
        """In the leader, wait until the last stage that was filled is empty.

        Args:
            state: The caller's position among the stages.
        """
        for _ in range(self.num_stages - 1):
            state.advance()
        with only_if(self.is_leader_cta):
            self._wait(self.empty, state, None)


@dataclass(frozen=True)
class PipelineAsyncUmma(_UmmaPipeline):
    """Threads fill the stages, in shared or tensor memory, and tcgen05 MMAs empty them."""

    @classmethod
    def create(
        cls,
        *,
        num_stages: int,
        producer_group: CooperativeGroup,
        consumer_group: CooperativeGroup,
        barrier_storage: Pointer | None = None,
        cta_layout_vmnk: Layout | None = None,
        defer_sync: bool = False,
    ) -> Self:
        """Set up the barriers. Every thread calls this.

        Args:
            num_stages: How many stages there are.
            producer_group: The threads that call `producer_commit`, in both blocks of a pair.
            consumer_group: The warps that issue MMAs.
            barrier_storage: Two `Int64` of shared memory for each stage. By default they are
                allocated here.
            cta_layout_vmnk: The cluster. By default it is one block.
            defer_sync: Leave the barrier that publishes the pipeline to `pipeline_init_arrive` and
                `pipeline_init_wait`.

        Returns:
            The pipeline.
        """
        cluster = _Cluster(cta_layout_vmnk)
        arrivals = threads_in(producer_group), _size(consumer_group)
        barriers = set_up_stages(barrier_storage, num_stages, arrivals, cluster.layout, defer_sync)
        return cls(*barriers, cluster.group, cluster.is_leader, cluster.leader, cluster.pair_mask)

    def producer_commit(self, state: PipelineState) -> None:
        """Signal the leader that this thread has filled its part of the stage.

        First call `cute.arch.fence_view_async_shared`, or `fence_view_async_tmem_store`.

        Args:
            state: The caller's position among the stages.
        """
        self._arrive(self.full, state, self.producer_mask)

    def consumer_release(self, state: PipelineState) -> None:
        """Empty the stage once this warp's MMAs so far have ended. The leader's warp calls this.

        Args:
            state: The caller's position among the stages.
        """
        self._commit_mmas(self.empty, state, self.consumer_mask)


@dataclass(frozen=True)
class PipelineClcFetchAsync(MbarrierPipeline):
    """Hands the responses of cluster launch control to every block of the cluster.

    The producer is one warp of the cluster's first block, where all the consumers release.
    """

    tx_count: int
    blocks: int

    @classmethod
    def create(
        cls,
        *,
        num_stages: int,
        producer_group: CooperativeGroup,
        consumer_group: CooperativeGroup,
        tx_count: int = 16,
        barrier_storage: Pointer | None = None,
        cta_layout_vmnk: Layout | None = None,
        defer_sync: bool = False,
    ) -> Self:
        """Set up the barriers. Every thread calls this.

        Args:
            num_stages: How many stages there are.
            producer_group: The warps that make queries, usually 1.
            consumer_group: The threads of the whole cluster that read each response.
            tx_count: The bytes of a response.
            barrier_storage: Two `Int64` of shared memory for each stage. By default they are
                allocated here.
            cta_layout_vmnk: The cluster. By default it is one block.
            defer_sync: Leave the barrier that publishes the pipeline to `pipeline_init_arrive` and
                `pipeline_init_wait`.

        Returns:
            The pipeline.
        """
        cluster = _Cluster(cta_layout_vmnk)
        arrivals = _size(producer_group), threads_in(consumer_group)
        barriers = set_up_stages(barrier_storage, num_stages, arrivals, cluster.layout, defer_sync)
        return cls(*barriers, tx_count, cluster.size)

    def producer_acquire(
        self, state: PipelineState, try_acquire_token: Boolean | bool | None = None
    ) -> None:
        """Wait until the stage is empty, and expect a response in each block. A warp calls this.

        Args:
            state: The caller's position among the stages.
            try_acquire_token: The result of `producer_try_acquire`. If it is true, the wait is
                skipped.
        """
        super().producer_acquire(state, try_acquire_token)
        lane, barrier = arch.lane_idx(), self._barrier(self.full, state)
        with only_if(lane < self.blocks):
            block = lane if self.blocks > 1 else None
            arch.mbarrier_arrive_and_expect_tx(barrier, self.tx_count, block)
        if not current().scope.one_lane:
            arch.sync_warp()

    def producer_commit(self, state: PipelineState) -> None:
        """Does nothing: the stage is full when the response has arrived.

        Args:
            state: The caller's position among the stages.
        """

    def consumer_release(self, state: PipelineState) -> None:
        """Signal the first block that this thread has read the response.

        Args:
            state: The caller's position among the stages.
        """
        arch.fence_view_async_shared()  # The next response is written through the async proxy.
        arch.mbarrier_arrive(self._barrier(self.empty, state), 0 if self.blocks > 1 else None)
