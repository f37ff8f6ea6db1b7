"""How large and how deep a traced function may be. The manual's "Limits" states each."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from typing import NoReturn

from cute.errors import TraceError

MAX_OPERATIONS = 100_000
MAX_LOWERED_OPERATIONS = 500_000
"""The limit once copies, MMAs and operations on whole tensors are expanded."""
MAX_STEPS = 500_000
"""Conditions decided and loop iterations run at compile time, in one compile."""
MAX_STATIC_ITERATIONS = 1 << 16
"""How long one `while` loop or ``range_constexpr`` may go on at compile time."""
MAX_UNROLLED_ITERATIONS = 1024
"""The longest ``range`` that is unrolled without being asked."""
MAX_NESTING = 128
MAX_LOOP_NESTING = 32

USE_RUN_TIME_LOOP = "use a run-time loop, `for i in range(...)`, that indexes tensors in memory."


@dataclass
class Budget:
    """What one stage of a compile may use. Work that is thrown away counts, so it bounds time."""

    max_operations: float = inf
    max_steps: float = inf
    max_nesting: float = inf
    operations: int = 0
    steps: int = 0

    @classmethod
    def for_tracing(cls) -> Budget:
        return cls(MAX_OPERATIONS, MAX_STEPS, MAX_NESTING)

    @classmethod
    def for_lowering(cls) -> Budget:
        return cls(MAX_LOWERED_OPERATIONS)

    def spend_operation(self) -> None:
        self.operations += 1
        if self.operations > self.max_operations:
            raise TraceError(
                f"this function has grown to over {self.max_operations:,} operations",
                fix=f"unroll and inline less: {USE_RUN_TIME_LOOP}",
            )

    def spend_step(self) -> None:
        self.steps += 1
        if self.steps > self.max_steps:
            raise TraceError(
                f"this function has taken over {MAX_STEPS:,} branches and iterations "
                "at compile time",
                fix="make sure that it ends; compute large tables in an undecorated function.",
            )

    def check_nesting(self, depth: int) -> None:
        if depth > self.max_nesting:
            refuse_nesting("branches and loops", MAX_NESTING)


def refuse_nesting(what: str, limit: int) -> NoReturn:
    raise TraceError(
        f"run-time {what} are nested over {limit} deep",
        fix="write recursion on run-time values as a loop; for a long chain of `elif`s or early "
        "exits, each of which nests what follows, index a tensor.",
    )
