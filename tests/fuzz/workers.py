"""Running a function on seeds in processes of its own, which may hang or die."""

import multiprocessing
from multiprocessing.connection import wait
from time import monotonic


def _serve(function, pipe):
    while True:
        pipe.send(function(pipe.recv()))


class _Worker:
    def __init__(self, function):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(function, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def give(self, seed):
        self.seed, self.since = seed, monotonic()
        self.pipe.send(seed)

    def stop(self):
        self.process.kill()
        self.process.join(5)


def results(function, seeds, *, jobs, seconds, patience, spoils):
    """Each seed with its result, or with a `ChildProcessError` if there was none.

    A worker is replaced then, and after a result for which `spoils` is true. When the `seconds` are
    over, a seed that is still running gives None.
    """
    seeds, end, busy = iter(seeds), monotonic() + seconds, []

    def employ(worker=None):
        if (seed := next(seeds, None)) is not None:
            busy.append(worker := worker or _Worker(function))
            worker.give(seed)
        elif worker:
            worker.stop()

    try:
        for _ in range(jobs):
            employ()
        while busy and monotonic() < end:
            ready = wait([each.pipe for each in busy], timeout=0.2)
            for worker in [x for x in busy if x.pipe in ready or monotonic() > x.since + patience]:
                result = ChildProcessError(f"it hung for {patience} s")
                if worker.pipe in ready:
                    try:
                        result = worker.pipe.recv()
                    except (EOFError, ConnectionError):
                        worker.process.join(5)
                        result = ChildProcessError(
                            f"it died with the code {worker.process.exitcode}"
                        )
                yield worker.seed, result
                busy.remove(worker)
                if isinstance(result, ChildProcessError) or spoils(result):
                    worker = worker.stop()
                employ(worker)
        yield from ((each.seed, None) for each in busy)
    finally:
        for each in busy:
            each.process.kill()
        for each in busy:
            each.stop()
