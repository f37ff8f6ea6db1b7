"""The default executor: fresh interpreters, as MLIR's passes hold the GIL.

`ProcessPoolExecutor` would either fork a process that has threads and CUDA, or run the user's
script again in each worker; and one worker's crash would fail all the tasks.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from cute.errors import ToolchainError

_MAX_WORKERS = 16


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def serve() -> None:
    """Run tasks until the pipe closes."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A task's output must not mix with the replies.
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            reply: Any = function(*args, **kwargs), None
        except Exception as error:
            reply = None, error
        replies.write(pickle.dumps(reply))
        replies.flush()


class Workers(ThreadPoolExecutor):
    """Each thread hands its tasks to a process of its own. Shutting down kills those at once."""

    def __init__(self) -> None:
        super().__init__(min(cores(), _MAX_WORKERS))
        self._processes: dict[int, Any] = {}
        self._starting, self._is_open = threading.Lock(), True

    def _process(self) -> Any:
        with self._starting:
            if self._is_open and threading.get_ident() not in self._processes:
                script = (
                    f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as w; w.serve()"
                )
                self._processes[threading.get_ident()] = subprocess.Popen(
                    [sys.executable, "-c", script, *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    process_group=0,  # Ctrl-C is for the parent to handle.
                )
            return self._processes[threading.get_ident()]

    def _run(self, *task: Any) -> Any:
        process = self._process()
        try:
            process.stdin.write(pickle.dumps(task))
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            with self._starting:
                del self._processes[threading.get_ident()]
            raise ToolchainError(
                f"the compiler's process ended with the status {_closed(process)}",
                fix="look above for what it printed, and check any inline PTX.",
            ) from None
        if error:
            raise error
        return result

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._run, fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._starting:
            self._is_open = False
            for process in self._processes.values():
                process.kill()
        super().shutdown(cancel_futures=True)
        for process in self._processes.values():
            _closed(process)


def _closed(process: Any) -> int:
    with suppress(BrokenPipeError), process:
        process.kill()
    return int(process.wait())
