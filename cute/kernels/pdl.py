"""Programmatic dependent launch (PDL): a kernel may start before the previous one has ended.

The kernel must be launched with `use_pdl`. On a target without PDL these functions emit nothing.
"""

from __future__ import annotations

from cute import arch
from cute.isa.target import Feature


def has_pdl() -> bool:
    return arch.target().has(Feature.PDL)


def launch_dependents() -> None:
    if has_pdl():
        arch.griddepcontrol_launch_dependents()


def wait_for_previous_kernel() -> None:
    if has_pdl():
        arch.griddepcontrol_wait()


def overlap_launches() -> None:
    """For a kernel's first line: the next may be launched meanwhile, and the last must end."""
    launch_dependents()
    wait_for_previous_kernel()
