"""Split-KV: balancing requests of any lengths among workers, on the GPU, which has the lengths.

The iterations of all requests are laid end to end, with a gap before each request for the cost of
starting it. Each worker takes a chunk of equal length. A request that crosses the boundary of a
chunk is split, and its partial results are merged afterwards.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import arch, tile
from cute.kernels.pdl import launch_dependents
from cute.kernels.scan import SCAN_WIDTH, exclusive_sum
from cute.testing import assert_

STARTUP_COST = 2
_MIN_CHUNK = 2


class SplitKV(NamedTuple):
    """`offsets` has where each request's iterations start and end in that sequence.

    `workers` has each worker's first request, the end of its requests, and the chunk length.
    """

    offsets: cute.Tensor
    workers: cute.Tensor

    def requests(self, worker: Any) -> tuple[Any, Any]:
        return self.workers[worker, 0], self.workers[worker, 1]

    def worker_range(self, request: Any) -> tuple[Any, Any]:
        """The first and the last of the workers that compute part of `request`."""
        chunk = self.workers[0, 2]
        return self.offsets[request, 0] // chunk, (self.offsets[request, 1] - 1) // chunk

    def steps(self, worker: Any, request: Any, count: Any) -> tuple[Any, Any]:
        """The range of the request's `count` iterations that `worker` computes."""
        chunk = self.workers[0, 2]
        first = worker * chunk - self.offsets[request, 0]
        return tile.maximum(first, 0), tile.minimum(first + chunk, count)


def slot(worker: Any, first_worker: Any) -> Any:
    """Where a partial result is kept. A worker continues at most one request, and starts one."""
    return 2 * worker + tile.where(worker == first_worker, 1, 0)


@cute.kernel
def plan_splits_kernel(
    lengths: cute.Tensor, longest: Any, width: cute.Constexpr[int], splits: SplitKV
) -> None:
    """Compute the splits, with one block for each worker. An iteration takes `width` keys."""
    worker, batch = arch.block_idx()[0], cute.Int32(lengths.shape[0])
    launch_dependents()

    def costs(first: Any) -> Any:
        given = tile.minimum(tile.maximum(tile.load(lengths, first, SCAN_WIDTH), 1), longest)
        steps = tile.maximum((given.to(cute.Int32) + width - 1) // width, 1)
        return tile.where(tile.iota(SCAN_WIDTH) < batch - first, STARTUP_COST + steps, 0)

    total = cute.Int32(0)
    for first in range(0, batch, SCAN_WIDTH):
        total += costs(first).sum()
        if worker == 0:
            assert_(
                tile.load(lengths, first, SCAN_WIDTH).max() <= longest,
                "a length in `seq_lens` is more than its row of `block_table` can hold",
            )
    chunk = max(cute.ceil_div(total, arch.grid_dim()[0]), _MIN_CHUNK)

    done, finished, started = (
        cute.Int32(0),
        tile.zeros(SCAN_WIDTH, cute.Int32),
        tile.zeros(SCAN_WIDTH, cute.Int32),
    )
    for first in range(0, batch, SCAN_WIDTH):
        cost = costs(first)
        before = done + exclusive_sum(cost)
        starts, ends = before + STARTUP_COST, before + cost
        finished += ((cost > 0) & (ends <= worker * chunk)).to(cute.Int32)
        started += ((cost > 0) & (starts < (worker + 1) * chunk)).to(cute.Int32)
        done += cost.sum()
        if worker == 0:
            tile.store(splits.offsets, starts, (first, 0), (SCAN_WIDTH, None))
            tile.store(splits.offsets, ends, (first, 1), (SCAN_WIDTH, None))
    for at, each in enumerate((finished.sum(), started.sum(), chunk)):
        tile.store(splits.workers, each, (worker, at))
