"""What tuning found out about each candidate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

UNFIT, WRONG, FAILED = DROPPED = ("unfit", "wrong", "failed")


def format_config(config: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r:.100}" for name, value in config.items()) or "the defaults"


@dataclass(frozen=True)
class Trial:
    """The outcome of tuning for one candidate.

    Attributes:
        config: The values of the tuned parameters.
        microseconds: The median time, unless it was dropped.
        dropped: "unfit" if the GPU or an ``assert`` rules it out, "wrong" for a wrong result,
            "failed" for any other `CuteError`, and otherwise None.
        reason: The details of why it was dropped.
    """

    config: Mapping[str, Any]
    microseconds: float | None = None
    dropped: str | None = None
    reason: str = ""

    def __str__(self) -> str:
        if self.dropped:
            return f"{self.dropped:>13}  {format_config(self.config)}: {self.reason}"
        return f"{self.microseconds:10.2f} us  {format_config(self.config)}"


@dataclass(frozen=True)
class Report:
    """The outcome of tuning for one shape on one device. It prints the fastest candidate first.

    Attributes:
        device: The name of the GPU or the CPU.
        trials: A `Trial` for each candidate, in the candidates' order.
    """

    device: str
    trials: tuple[Trial, ...]

    def _ranking(self) -> list[int]:
        places = [(bool(each.dropped), each.microseconds or 0) for each in self.trials]
        return sorted(range(len(places)), key=places.__getitem__)

    @property
    def best(self) -> dict[str, Any]:
        """The winner, as keyword arguments for the jit function."""
        return dict(self.trials[self._ranking()[0]].config)

    def __str__(self) -> str:
        return "\n".join([f"On {self.device}:", *(str(self.trials[i]) for i in self._ranking())])


def summary(trials: Sequence[Trial]) -> str:
    """One line for each kind of failure, with its first case."""
    kinds: dict[tuple[str | None, str], list[Trial]] = {}
    for trial in trials:
        error = "" if trial.dropped == WRONG else trial.reason.partition(": ")[0]
        kinds.setdefault((trial.dropped, error), []).append(trial)
    return "\n".join(
        f"{1 + len(rest)} {first.dropped}, as with {format_config(first.config)}: {first.reason}"
        for first, *rest in kinds.values()
    )
