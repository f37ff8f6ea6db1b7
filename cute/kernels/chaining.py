"""From Hopper on, a kernel that is launched with `use_pdl` starts before the last one has ended."""

from __future__ import annotations

from cute import arch
from cute.isa.target import Feature


def overlaps_launches() -> bool:
    return arch.target().has(Feature.PDL)


def let_next_start() -> None:
    if overlaps_launches():
        arch.griddepcontrol_launch_dependents()


def wait_for_last() -> None:
    if overlaps_launches():
        arch.griddepcontrol_wait()
