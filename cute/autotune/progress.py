"""Progress bars, for terminals only."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def bar(title: str, steps: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. Only it redraws, so timings are not disturbed."""
    if not (steps and sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console, auto_refresh=False, transient=True, redirect_stdout=False
    ) as shown:
        yield partial(shown.update, shown.add_task(title, total=steps), advance=1, refresh=True)
