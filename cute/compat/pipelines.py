"""The parts of CuTe DSL's pipelines that programs' own subclasses build on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cute import arch
from cute.core.numeric import Int64
from cute.dialects.ir.handles import Pointer
from cute.errors import ArgumentError
from cute.nvgpu import tcgen05
from cute.pipeline import (
    CooperativeGroup,
    PipelineAsync,
    PipelineAsyncUmma,
    PipelineClcFetchAsync,
    PipelineConsumer,
    PipelineOp,
    PipelineProducer,
    PipelineState,
    PipelineTmaAsync,
    PipelineTmaUmma,
    PipelineUmmaAsync,
)
from cute.pipeline.agents import threads_in
from cute.pipeline.pipelines import fence_stage, set_up_barriers
from cute.utils import SmemAllocator

__all__ = ["alloc_reserved_mbarrier"]


@dataclass(frozen=True)
class Barriers:
    """One mbarrier per stage. With a `tx_count`, one lane arrives and expects that many bytes."""

    first: Pointer
    tx_count: Any = None

    def get_barrier(self, index: Any) -> Pointer:
        barrier: Pointer = self.first + index
        return barrier

    def wait(self, index: Any, phase: Any) -> None:
        arch.mbarrier_wait(self.first + index, phase)

    def try_wait(self, index: Any, phase: Any) -> Any:
        return arch.mbarrier_try_wait(self.first + index, phase)

    def arrive(self, index: Any, dst: Any = None) -> None:
        if self.tx_count is None:
            fence_stage(self.first)
            arch.mbarrier_arrive(self.first + index, dst)
        elif dst is None:
            self.arrive_and_expect_tx(index, self.tx_count)
        else:
            raise ArgumentError("bytes are expected only in one's own block", fix="pass None.")

    def arrive_cp_async_mbarrier(self, index: Any) -> None:
        arch.cp_async_mbarrier_arrive_noinc(self.first + index)

    def arrive_and_expect_tx(self, index: Any, tx_count: Any) -> None:
        with arch.elect_one():
            arch.mbarrier_arrive_and_expect_tx(self.first + index, tx_count)


@dataclass(frozen=True)
class TmemBarriers(Barriers):
    """Barriers that also order tensor memory. With a `cta_group`, an MMA's commit arrives."""

    cta_group: Any = None

    def wait(self, index: Any, phase: Any) -> None:
        super().wait(index, phase)
        arch.fence_tmem_after_thread_sync()

    def arrive(self, index: Any, dst: Any = None, cta_group: Any = None) -> None:
        if self.cta_group:
            with arch.elect_one():
                return tcgen05.commit(self.first + index, dst, cta_group or self.cta_group)
        arch.fence_tmem_before_thread_sync()
        return super().arrive(index, dst)


def alloc_reserved_mbarrier(num_stages: int) -> Pointer:
    """Allocate the two barriers of each stage."""
    return SmemAllocator().allocate_array(Int64, 2 * num_stages)


def _make_sync_object(
    storage: Pointer, num_stages: int, agent: tuple[PipelineOp, CooperativeGroup], tx_count: int = 0
) -> Barriers:
    op, group = agent
    is_tma = PipelineOp(op) is PipelineOp.TmaLoad
    counts = [group.size if is_tma else threads_in(group)] * num_stages
    return Barriers(set_up_barriers(storage, counts, None, True), tx_count if is_tma else None)


def _barriers(barriers: Pointer | Barriers, tx_count: Any = None) -> Barriers:
    """A subclass may have been constructed from what `_make_sync_object` gave."""
    return barriers if isinstance(barriers, Barriers) else Barriers(barriers, tx_count)


def _alias(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, new: setattr(self, name, new))


_PIPELINE_MEMBERS = {
    "_make_sync_object": staticmethod(_make_sync_object),
    "sync_object_full": property(
        lambda self: _barriers(self.full, getattr(self, "tx_count", None))
    ),
    "sync_object_empty": property(lambda self: _barriers(self.empty)),
}


def _umma_members(commits: str) -> dict[str, Any]:
    """`commits` names the barriers at which the MMAs arrive."""

    def member(side: str) -> property:
        def barriers(self: Any) -> Barriers:
            tx_count = getattr(self, "tx_count", None) if side == "full" else None
            return TmemBarriers(getattr(self, side), tx_count, side == commits and self.cta_group)

        return property(barriers)

    return _PIPELINE_MEMBERS | {f"sync_object_{side}": member(side) for side in ("full", "empty")}


MEMBERS: dict[type, dict[str, Any]] = {
    PipelineAsync: _PIPELINE_MEMBERS,
    PipelineTmaAsync: {
        **_PIPELINE_MEMBERS,
        "producer_mask": None,
        "consumer_mask": property(lambda self: self.signalled_block),
        "is_signalling_thread": property(lambda self: self.signals),
    },
    PipelineTmaUmma: _umma_members(commits="empty"),
    PipelineAsyncUmma: _umma_members(commits="empty"),
    PipelineUmmaAsync: _umma_members(commits="full"),
    PipelineClcFetchAsync: _PIPELINE_MEMBERS,
    **{
        side: {f"_{side.__name__}_{name}": _alias(name) for name in ("_state", "_pipeline")}
        for side in (PipelineProducer, PipelineConsumer)
    },
    PipelineState: {f"_{name}": _alias(name) for name in ("count", "index", "phase")},
}
