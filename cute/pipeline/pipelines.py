"""The pipelines. Each stage has a full barrier and an empty barrier."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

from cute import arch
from cute.arch.indices import linear_thread_idx
from cute.arch.operands import immediate, register
from cute.atom.base import expect
from cute.core import modes
from cute.core.conventions import NATIVE, current_conventions
from cute.core.inverses import right_inverse
from cute.core.layout import Layout, as_layout
from cute.core.numeric import Boolean, Int32, Int64
from cute.core.tensor import AddressSpace
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import only_if, unless
from cute.dialects.ir.handles import Pointer
from cute.errors import ArgumentError, LayoutError
from cute.isa.target import Feature
from cute.pipeline.agents import (
    CooperativeGroup,
    counts_warps,
    pipeline_init_arrive,
    pipeline_init_wait,
    threads_in,
)
from cute.pipeline.participants import PipelineConsumer, PipelineProducer
from cute.pipeline.state import (
    ANY_STAGES,
    STAGE_COUNTS,
    PipelineState,
    PipelineUserType,
    make_pipeline_state,
)
from cute.tensor import check_pointer, recast_ptr
from cute.typing import Int
from cute.utils.smem import SmemAllocator, lengthened


def set_up_barriers(
    storage: Pointer | None, arrivals: list[Any], cluster: Any, defer_sync: bool
) -> Pointer:
    """One barrier for each count in `arrivals`."""
    if storage is None:
        storage = SmemAllocator().allocate_array(Int64, len(arrivals))
    first = recast_ptr(check_pointer(storage, "`barrier_storage`", AddressSpace.smem), dtype=Int64)
    if (current_conventions.get() or NATIVE).barriers_span_fields:
        first = lengthened(first, len(arrivals))
    with only_if(linear_thread_idx() == 0):
        for index, count in enumerate(arrivals):
            arch.mbarrier_init(first + index, count)
    if not defer_sync:
        pipeline_init_arrive(cluster, is_relaxed=True)
        pipeline_init_wait(cluster)
    return first


def fence_stage(barriers: Pointer) -> None:
    """Order this thread's reads of a stage before TMA refills it. Call it before the release.

    `barriers` points into the pipeline's barrier storage. The fence is compiled only if TMA loads
    report there, and threads read the memory that those write.
    """
    current().emit("cute.fence_stage", barriers=barriers.value)


def set_up_stages(
    storage: Pointer | None, stages: int, arrivals: tuple[Any, Any], cluster: Any, defer_sync: bool
) -> tuple[Pointer, Pointer, int]:
    """`arrivals` holds the arrival counts of each full barrier and each empty barrier."""
    stages = immediate(stages, "num_stages", STAGE_COUNTS)
    counts = [count for count in arrivals for _ in range(stages)]
    full = set_up_barriers(storage, counts, cluster, defer_sync)
    return full, full + stages, stages


def _parity(state: Any) -> Any:
    """A program's own class of state may count its phases on past 1."""
    return state.phase if isinstance(state, PipelineState) else state.phase & 1


@dataclass(frozen=True)
class MbarrierPipeline:
    full: Pointer
    empty: Pointer
    num_stages: int

    def _barrier(self, barriers: Pointer, state: PipelineState) -> Pointer:
        if not all(hasattr(state, name) for name in ("stages", "index", "phase")):
            expect(state, PipelineState, "make_pipeline_state")  # A class like it will also do.
        if state.stages not in (ANY_STAGES, self.num_stages):
            raise LayoutError(
                f"the state counts {state.stages} stages, but the pipeline has {self.num_stages}",
                fix="make both with the same number of stages.",
            )
        return barriers + state.index

    def _wait(self, barriers: Pointer, state: PipelineState, token: Any) -> None:
        with nullcontext() if token is None else unless(token):
            arch.mbarrier_wait(self._barrier(barriers, state), _parity(state))

    def producer_try_acquire(self, state: PipelineState) -> Boolean:
        """Test whether the stage is empty now.

        Args:
            state: The caller's position among the stages.

        Returns:
            A token that, if true, lets `producer_acquire` skip its wait.
        """
        return arch.mbarrier_try_wait(self._barrier(self.empty, state), _parity(state))

    def consumer_try_wait(self, state: PipelineState) -> Boolean:
        """Test whether the stage is full now.

        Args:
            state: The caller's position among the stages.

        Returns:
            A token that, if true, lets `consumer_wait` skip its wait.
        """
        return arch.mbarrier_try_wait(self._barrier(self.full, state), _parity(state))

    def producer_acquire(
        self, state: PipelineState, try_acquire_token: Boolean | bool | None = None
    ) -> None:
        """Wait until the stage is empty.

        Args:
            state: The caller's position among the stages.
            try_acquire_token: The result of `producer_try_acquire`. If it is true, the wait is
                skipped.
        """
        self._wait(self.empty, state, try_acquire_token)

    def consumer_wait(
        self, state: PipelineState, try_wait_token: Boolean | bool | None = None
    ) -> None:
        """Wait until the stage is full.

        Args:
            state: The caller's position among the stages.
            try_wait_token: The result of `consumer_try_wait`. If it is true, the wait is skipped.
        """
        self._wait(self.full, state, try_wait_token)

    def producer_get_barrier(self, state: PipelineState) -> Pointer:
        """Return the mbarrier that signals that the stage is full.

        Args:
            state: The caller's position among the stages.

        Returns:
            A pointer, such as a TMA load takes as its `tma_bar_ptr`.
        """
        return self._barrier(self.full, state)

    def consumer_get_barrier(self, state: PipelineState) -> Pointer:
        """Return the mbarrier that signals that the stage is empty.

        Args:
            state: The caller's position among the stages.

        Returns:
            A pointer into shared memory.
        """
        return self._barrier(self.empty, state)

    def producer_tail(self, state: PipelineState) -> None:
        """Wait until every stage is empty, so that no block exits while another signals it.

        Args:
            state: The position after the last stage that was filled. This advances it.
        """
        for _ in range(self.num_stages):
            self._wait(self.empty, state, None)
            state.advance()

    def make_producer(self) -> PipelineProducer:
        """Make the producer's side of the pipeline, starting on the first stage."""
        state = make_pipeline_state(PipelineUserType.Producer, self.num_stages)
        return PipelineProducer(self, state)

    def make_consumer(self) -> PipelineConsumer:
        """Make the consumer's side of the pipeline, starting on the first stage."""
        state = make_pipeline_state(PipelineUserType.Consumer, self.num_stages)
        return PipelineConsumer(self, state)

    def make_participants(self) -> tuple[PipelineProducer, PipelineConsumer]:
        """Make both sides of the pipeline, as `make_producer` and `make_consumer` do."""
        return self.make_producer(), self.make_consumer()


def _target_block(mask: Any, role: str) -> Int32 | None:
    """The rank of the block to signal, or None for this block or if there is no cluster."""
    if mask is None:
        return None
    blocks = modes.size(arch.block_in_cluster_dim())
    register(mask, f"{role}, the rank of one of {blocks} blocks,", range(blocks))
    return Int32(mask) if blocks > 1 else None


@dataclass(frozen=True)
class PipelineAsync(MbarrierPipeline):
    """Threads fill the stages, and threads empty them. Each thread of a group arrives."""

    producer_mask: Int32 | None
    consumer_mask: Int32 | None

    @classmethod
    def create(
        cls,
        *,
        num_stages: int,
        producer_group: CooperativeGroup,
        consumer_group: CooperativeGroup,
        barrier_storage: Pointer | None = None,
        producer_mask: Any = None,
        consumer_mask: Any = None,
        defer_sync: bool = False,
    ) -> Self:
        """Set up the barriers. Every thread calls this.

        A side that is given a mask signals the barriers of another block instead of its own. Its
        group then counts the threads of all the blocks that signal there.

        Args:
            num_stages: How many stages there are.
            producer_group: The threads that call `producer_commit`.
            consumer_group: The threads that call `consumer_release`.
            barrier_storage: Two `Int64` of shared memory for each stage. By default they are
                allocated here.
            producer_mask: The rank in the cluster of the block that producers signal.
            consumer_mask: The rank of the block that consumers signal.
            defer_sync: Leave the barrier that publishes the pipeline to `pipeline_init_arrive` and
                `pipeline_init_wait`.

        Returns:
            The pipeline.
        """
        blocks = (
            _target_block(producer_mask, "producer_mask"),
            _target_block(consumer_mask, "consumer_mask"),
        )
        is_local = all(block is None for block in blocks)
        cluster = None if is_local else arch.block_in_cluster_dim()
        arrivals = threads_in(producer_group), threads_in(consumer_group)
        barriers = set_up_stages(barrier_storage, num_stages, arrivals, cluster, defer_sync)
        return cls(*barriers, *blocks)

    def producer_commit(self, state: PipelineState) -> None:
        """Signal that this thread has filled its part of the stage.

        Args:
            state: The caller's position among the stages.
        """
        arch.mbarrier_arrive(self._barrier(self.full, state), self.producer_mask)

    def consumer_release(self, state: PipelineState) -> None:
        """Signal that this thread is done with the stage.

        Args:
            state: The caller's position among the stages.
        """
        fence_stage(self.full)
        arch.mbarrier_arrive(self._barrier(self.empty, state), self.consumer_mask)


@dataclass(frozen=True)
class PipelineCpAsync(PipelineAsync):
    """Threads fill the stages with cp.async, and threads empty them."""

    def producer_commit(self, state: PipelineState) -> None:
        """Arrive once this thread's cp.async copies so far have ended, without waiting for them.

        This does not cover its ordinary stores.

        Args:
            state: The caller's position among the stages.
        """
        if self.producer_mask is not None:
            raise ArgumentError(
                "cp.async can signal only its own block, but the pipeline has a producer_mask",
                fix="leave it out; or wait for the copies, and commit to a PipelineAsync.",
            )
        arch.cp_async_mbarrier_arrive_noinc(self._barrier(self.full, state))


@dataclass(frozen=True)
class PipelineTmaAsync(MbarrierPipeline):
    """One warp fills the stages with TMA loads of `tx_count` bytes in all, and warps empty them.

    In a cluster, a stage is filled by the blocks of the same row and column, so each consuming
    warp signals all of those.
    """

    tx_count: int
    signals: Boolean
    signalled_block: Int32 | None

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
        tidx: Int | None = None,
        mcast_mode_mn: tuple[int, int] = (1, 1),
        defer_sync: bool = False,
    ) -> PipelineTmaAsync:
        """Set up the barriers. Every thread calls this.

        Args:
            num_stages: How many stages there are.
            producer_group: A group of size 1.
            consumer_group: As `Agent.Warp`, a block's consuming warps. As `Agent.Thread`, that
                count times the number of blocks that each warp signals.
            tx_count: The bytes of one stage.
            barrier_storage: Two `Int64` of shared memory for each stage. By default they are
                allocated here.
            cta_layout_vmnk: The cluster, as (1, m, n, 1). By default it is one block.
            tidx: This thread's index among the consuming threads, in place of its lane.
            mcast_mode_mn: Which blocks each consuming warp signals. (1, 1) is the ``m + n - 1`` of
                its row and column; (1, 0) the `n` that have its M coordinate, and so share A; and
                (0, 1) the `m` that share B.
            defer_sync: Leave the barrier that publishes the pipeline to `pipeline_init_arrive` and
                `pipeline_init_wait`.

        Returns:
            The pipeline.

        Raises:
            LayoutError: If `cta_layout_vmnk` does not number the blocks of the launched cluster.
        """
        blocks = as_layout((1, 1, 1, 1) if cta_layout_vmnk is None else cta_layout_vmnk)
        launched = modes.size(arch.block_in_cluster_dim())
        # With two blocks of one number, a barrier would get the wrong arrivals.
        if (
            modes.rank(blocks) != 4
            or modes.size(modes.static(blocks)) not in (1, launched)
            or modes.size(blocks, 3) != 1
            or (modes.size(blocks, 0) != 1 and not current().target.has(Feature.TCGEN05))
            or modes.size(right_inverse(blocks)) != modes.size(blocks)
        ):
            raise LayoutError(
                f"`cta_layout_vmnk` is {blocks}, but must number the cluster's {launched} blocks "
                "in M and N",
                fix="pass make_layout((1, m, n, 1)), and launch with cluster=(m, n, 1).",
            )
        if mcast_mode_mn not in ((1, 1), (1, 0), (0, 1)):
            raise ArgumentError(
                f"mcast_mode_mn cannot be {mcast_mode_mn!r}",
                fix="pass (1, 0) if only A is multicast, (0, 1) for only B, or (1, 1).",
            )
        shares_a, shares_b = map(bool, mcast_mode_mn)
        _, m, n, _ = map(modes.size, blocks)
        signalled = 1 + shares_a * (n - 1) + shares_b * (m - 1)
        releases = signalled if counts_warps(consumer_group) else 1
        loaders = expect(producer_group, CooperativeGroup, "CooperativeGroup").size
        arrivals = loaders, consumer_group.size * releases
        barriers = set_up_stages(barrier_storage, num_stages, arrivals, blocks, defer_sync)
        lane = arch.lane_idx() if tidx is None else Int32(tidx) % arch.WARP_SIZE
        if modes.size(blocks) == 1:
            return cls(*barriers, tx_count, lane == 0, None)
        # Lane i signals block i.
        (half, row, column, _), (other_half, other_row, other_column, _) = map(
            blocks.get_flat_coord, (arch.block_idx_in_cluster(), lane)
        )
        is_launched = (lane < launched) & (
            half == other_half
        )  # The blocks of a pair share nothing.
        in_row, in_column = row == other_row, column == other_column
        shares = in_row | in_column if shares_a and shares_b else in_row if shares_a else in_column
        return cls(*barriers, tx_count, is_launched & shares, lane)

    def producer_acquire(
        self, state: PipelineState, try_acquire_token: Boolean | bool | None = None
    ) -> None:
        """Wait until the stage is empty, and expect its bytes. The whole warp calls this.

        Args:
            state: The caller's position among the stages.
            try_acquire_token: The result of `producer_try_acquire`. If it is true, the wait is
                skipped.
        """
        super().producer_acquire(state, try_acquire_token)
        with arch.elect_one():
            arch.mbarrier_arrive_and_expect_tx(self._barrier(self.full, state), self.tx_count)

    def producer_commit(self, state: PipelineState) -> None:
        """Does nothing: the stage is full when its bytes have arrived.

        Args:
            state: The caller's position among the stages.
        """

    def consumer_release(self, state: PipelineState) -> None:
        """Signal that this warp is done with the stage. The whole warp calls this.

        Or its first lane does, under `elect_one`, after a `sync_warp`.

        Args:
            state: The caller's position among the stages.
        """
        fence_stage(self.full)
        if not current().scope.one_lane:
            arch.sync_warp()
        with only_if(self.signals):
            arch.mbarrier_arrive(self._barrier(self.empty, state), self.signalled_block)


@dataclass(frozen=True)
class PipelineTmaStore:
    """A pipeline drained by TMA stores. The warp that issues the stores calls each method."""

    num_stages: int

    @classmethod
    def create(
        cls, *, num_stages: int, producer_group: CooperativeGroup | None = None
    ) -> PipelineTmaStore:
        """Make the pipeline, which needs no barriers.

        Args:
            num_stages: How many stages there are.
            producer_group: Has no effect.

        Returns:
            The pipeline.
        """
        return cls(immediate(num_stages, "num_stages", STAGE_COUNTS))

    def producer_acquire(self) -> None:
        """Wait until the oldest stage has been read."""
        arch.cp_async_bulk_wait_group(self.num_stages - 1, read=True)

    def producer_commit(self) -> None:
        """Commit the stage whose stores were just issued."""
        arch.cp_async_bulk_commit_group()

    def producer_tail(self) -> None:
        """Wait until every stage has been read."""
        arch.cp_async_bulk_wait_group(0, read=True)
