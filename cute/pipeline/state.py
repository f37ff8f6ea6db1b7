"""The position of a producer or a consumer in a pipeline's circular buffer of stages."""

from __future__ import annotations

from enum import Enum
from typing import Any

from cute.arch.operands import immediate
from cute.atom.base import expect
from cute.core.numeric import Int32, select
from cute.frontend.control.loops import LoopCounters
from cute.typing import Int

STAGE_COUNTS = range(1, 1025)
ANY_STAGES = 1 << 30
"""Stored instead of 0 stages, since subclasses divide by the count even for an unused pipeline."""


class PipelineUserType(Enum):
    """Which side of a pipeline a state is for. `ProducerConsumer` starts as a producer's does."""

    ProducerConsumer = "both"
    Producer = "producer"
    Consumer = "consumer"


def _checked_stages(stages: int) -> int:
    count = 0 if type(stages) is int and stages == ANY_STAGES else stages
    return immediate(count, "the number of stages", STAGE_COUNTS)


class PipelineState(LoopCounters):
    """The position of a producer or a consumer among the stages of a pipeline.

    Args:
        stages: How many stages there are. With 0, the state names a stage of any pipeline, and
            cannot advance.
        count: How many times it has advanced.
        index: The current stage.
        phase: The parity to wait for, which flips when `index` wraps around.
    """

    def __init__(self, stages: int, count: Any, index: Any, phase: Int) -> None:
        is_unsized = type(stages) is int and stages in (0, ANY_STAGES)
        self.stages = ANY_STAGES if is_unsized else _checked_stages(stages)
        self.count, self.index, self.phase = Int32(count), Int32(index), Int32(phase)
        if self.index.is_constant:
            immediate(self.index, "the stage's index", range(self.stages))
        if self.phase.is_constant:
            immediate(self.phase, "the phase", range(2))

    def advance(self) -> None:
        """Move to the next stage."""
        following = self.index + 1
        wraps = following == _checked_stages(self.stages)
        self.index = Int32(select(wraps, 0, following))
        self.phase ^= wraps
        self.count += 1

    def reverse(self) -> None:
        """Move to the stage before."""
        wraps = self.index == 0
        self.index = Int32(select(wraps, _checked_stages(self.stages), self.index) - 1)
        self.phase ^= wraps
        self.count -= 1

    def reset_count(self) -> None:
        """Count from 0 again. The stage and the phase stay."""
        self.count = Int32(0)

    def clone(self) -> PipelineState:
        """A copy that advances on its own."""
        return PipelineState(self.stages, self.count, self.index, self.phase)


def make_pipeline_state(type: PipelineUserType, stages: int) -> PipelineState:
    """Make the state in which one side of a pipeline starts.

    Args:
        type: The side.
        stages: How many stages there are, from 1 to 1024.

    Returns:
        A state on stage 0. A producer's has phase 1, so that it finds every stage empty.

    Example:
        >>> state = cute.pipeline.make_pipeline_state(cute.pipeline.PipelineUserType.Consumer, 2)
        >>> state.advance(); state.advance()
        >>> print(state.index, state.phase, state.count)
        0 1 2
    """
    is_producer = (
        expect(type, PipelineUserType, "PipelineUserType") is not PipelineUserType.Consumer
    )
    return PipelineState(stages, count=0, index=0, phase=is_producer)
