"""An ordered barrier: groups of threads run each section one after another, as in ping-pong."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cute import arch
from cute.arch.operands import immediate
from cute.core.numeric import Int32
from cute.dialects.ir.handles import Pointer
from cute.pipeline.agents import CooperativeGroup, threads_in
from cute.pipeline.pipelines import set_up_barriers
from cute.pipeline.state import STAGE_COUNTS, PipelineState
from cute.typing import Int


@dataclass(frozen=True)
class PipelineOrder:
    """`length` groups pass through each of `depth` sections in order, starting with group 0.

    Every thread of a group calls `wait` before a section and `arrive` after it. After the last
    section comes the first again, where group 0 follows the last group.
    """

    barriers: Pointer
    depth: int
    length: int
    group_id: Int32
    state: PipelineState

    @classmethod
    def create(
        cls,
        *,
        depth: int,
        length: int,
        group_id: Int,
        producer_group: CooperativeGroup,
        barrier_storage: Pointer | None = None,
        defer_sync: bool = False,
    ) -> PipelineOrder:
        """Set up the barriers. Every thread calls this.

        Args:
            depth: How many sections there are.
            length: How many groups there are.
            group_id: This thread's group. A thread that is in none may pass any number.
            producer_group: The threads of one group.
            barrier_storage: ``depth * length`` `Int64` of shared memory. By default they are
                allocated here.
            defer_sync: Leave the barrier that publishes the pipeline to `pipeline_init_arrive` and
                `pipeline_init_wait`.

        Returns:
            The ordered barrier.
        """
        depth = immediate(depth, "depth", STAGE_COUNTS)
        length = immediate(length, "length", STAGE_COUNTS)
        arrivals = [threads_in(producer_group)] * (depth * length)
        barriers = set_up_barriers(barrier_storage, arrivals, None, defer_sync)
        group = Int32(group_id)
        # Group 0 starts with phase 1, as a producer does, so that its first wait passes.
        return cls(barriers, depth, length, group, PipelineState(depth, 0, 0, group == 0))

    def _barrier(self, group: Any, state: PipelineState) -> Pointer:
        if self.group_id.is_constant:
            immediate(self.group_id, "the group_id of a participating thread", range(self.length))
        barrier: Pointer = self.barriers + (state.index * self.length + group)
        return barrier

    def wait(self, state: PipelineState | None = None) -> None:
        """Wait until the group before this one has left the next section.

        Args:
            state: The thread's position, if it keeps that in a variable, which starts as this
                object's `state`. By default this object's own is used.
        """
        state = state or self.state
        arch.mbarrier_wait(self._barrier(self.group_id, state), state.phase)

    def arrive(self, state: PipelineState | None = None) -> PipelineState:
        """Leave the section, and let the next group in.

        Args:
            state: As for `wait`.

        Returns:
            That state, which has advanced to the next section.
        """
        state = state or self.state
        arch.mbarrier_arrive(self._barrier((self.group_id + 1) % self.length, state))
        state.advance()
        return state
