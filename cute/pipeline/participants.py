"""One side of a pipeline together with its state, and the stages that it hands out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

from cute.atom.base import expect
from cute.core.numeric import Boolean, Int32
from cute.dialects.ir.handles import Pointer
from cute.pipeline.state import PipelineState


@dataclass(frozen=True)
class _Handle:
    """A reference to one stage, which does not change when the participant advances."""

    _pipeline: Any
    count: Int32
    index: Int32
    phase: Int32

    @property
    def _state(self) -> PipelineState:
        return PipelineState(self._pipeline.num_stages, self.count, self.index, self.phase)


class ProducerHandle(_Handle):
    """An empty stage: its `index`, and the `count` of those before it."""

    @property
    def barrier(self) -> Pointer:
        """The barrier that says the stage is full, for a TMA load's `tma_bar_ptr`."""
        full: Pointer = self._pipeline.producer_get_barrier(self._state)
        return full

    def commit(self) -> None:
        """`producer_commit` for this stage."""
        self._pipeline.producer_commit(self._state)


class ConsumerHandle(_Handle):
    """A full stage: its `index`, and the `count` of those before it."""

    @property
    def barrier(self) -> Pointer:
        """The barrier that says the stage is empty."""
        empty: Pointer = self._pipeline.consumer_get_barrier(self._state)
        return empty

    def release(self) -> None:
        """`consumer_release` for this stage."""
        self._pipeline.consumer_release(self._state)


class _Participant:
    def __init__(self, pipeline: Any, state: PipelineState) -> None:
        self._pipeline, self._state = pipeline, expect(state, PipelineState, "make_pipeline_state")

    def _position(self) -> tuple[Any, Int32, Int32, Int32]:
        return self._pipeline, self._state.count, self._state.index, self._state.phase

    def advance(self) -> None:
        """Move to the next stage."""
        self._state.advance()

    def reset(self) -> None:
        """Start the handles' `count` from 0 again. The stage stays."""
        self._state.reset_count()

    def clone(self) -> Self:
        """A copy that starts on this stage, and advances independently."""
        return type(self)(self._pipeline, self._state.clone())


class PipelineProducer(_Participant):
    """The side that fills a pipeline, from `make_participants` or `make_producer`."""

    ImmutableResourceHandle = ProducerHandle

    def try_acquire(self) -> Boolean:
        """Whether the stage is empty now: a token that lets `acquire` skip its wait."""
        is_empty: Boolean = self._pipeline.producer_try_acquire(self._state)
        return is_empty

    def acquire(self, try_acquire_token: Boolean | bool | None = None) -> ProducerHandle:
        """Wait until the current stage is empty.

        Args:
            try_acquire_token: The result of `try_acquire`. If it is true, the wait is skipped.

        Returns:
            A handle with the stage's `index`, the `count` of stages before it, its full `barrier`,
            and a method ``commit()``.
        """
        self._pipeline.producer_acquire(self._state, try_acquire_token)
        return ProducerHandle(*self._position())

    def acquire_and_advance(
        self, try_acquire_token: Boolean | bool | None = None
    ) -> ProducerHandle:
        """Wait until the current stage is empty, and move on to the next.

        Args:
            try_acquire_token: The result of `try_acquire`. If it is true, the wait is skipped.

        Returns:
            The handle of the empty stage, as `acquire` returns it.
        """
        handle = self.acquire(try_acquire_token)
        self.advance()
        return handle

    def commit(self, handle: ProducerHandle | None = None) -> None:
        """Signal that a stage is full.

        Args:
            handle: The stage. By default it is the current one.
        """
        stage = ProducerHandle(*self._position()) if handle is None else handle
        expect(stage, ProducerHandle, "acquire").commit()

    def tail(self) -> None:
        """Wait until every stage is empty. Call it last, after advancing past the last one."""
        self._pipeline.producer_tail(self._state)


class PipelineConsumer(_Participant):
    """The side that empties a pipeline, from `make_participants` or `make_consumer`."""

    ImmutableResourceHandle = ConsumerHandle

    def try_wait(self) -> Boolean:
        """Whether the stage is full now: a token that lets `wait` skip its wait."""
        is_full: Boolean = self._pipeline.consumer_try_wait(self._state)
        return is_full

    def wait(self, try_wait_token: Boolean | bool | None = None) -> ConsumerHandle:
        """Wait until the current stage is full.

        Args:
            try_wait_token: The result of `try_wait`. If it is true, the wait is skipped.

        Returns:
            A handle with the stage's `index`, the `count` of stages before it, its empty `barrier`,
            and a method ``release()``.
        """
        self._pipeline.consumer_wait(self._state, try_wait_token)
        return ConsumerHandle(*self._position())

    def wait_and_advance(self, try_wait_token: Boolean | bool | None = None) -> ConsumerHandle:
        """Wait until the current stage is full, and move on to the next.

        Args:
            try_wait_token: The result of `try_wait`. If it is true, the wait is skipped.

        Returns:
            The handle of the full stage, as `wait` returns it.
        """
        handle = self.wait(try_wait_token)
        self.advance()
        return handle

    def release(self, handle: ConsumerHandle | None = None) -> None:
        """Signal that this consumer is done with a stage.

        Args:
            handle: The stage. By default it is the current one.
        """
        stage = ConsumerHandle(*self._position()) if handle is None else handle
        expect(stage, ConsumerHandle, "wait").release()
