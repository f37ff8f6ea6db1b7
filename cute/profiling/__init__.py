"""A timeline of each warp's waits, copies and MMAs, recorded while a kernel runs."""

from cute.profiling.recording import profile
from cute.profiling.timeline import Timeline, TimelineEvent

__all__ = ["Timeline", "TimelineEvent", "profile"]
