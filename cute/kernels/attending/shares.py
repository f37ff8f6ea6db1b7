"""Sharing requests of any lengths evenly among workers. The GPU does it, as it has the lengths.

The requests' steps lie end to end on a line, with a gap before each for the cost of starting it.
Each worker takes an equal stretch. A request that crosses a border is cut into pieces.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import arch, tile
from cute.kernels.chaining import let_next_start
from cute.kernels.counting import CHUNK, sums_before

GAP = 2
_SHORTEST_STRETCH = 4


class Shares(NamedTuple):
    """`places` has where each request starts and ends on the line.

    `workers` has for each the first of its requests, their end, and the length of a stretch.
    """

    places: cute.Tensor
    workers: cute.Tensor

    def requests(self, worker: Any) -> tuple[Any, Any]:
        return self.workers[worker, 0], self.workers[worker, 1]

    def sharers(self, request: Any) -> tuple[Any, Any]:
        """The first and the last of the workers that have a piece of it."""
        stretch = self.workers[0, 2]
        return self.places[request, 0] // stretch, (self.places[request, 1] - 1) // stretch

    def steps(self, worker: Any, request: Any, count: Any) -> tuple[Any, Any]:
        """Those of the request's `count` that are the worker's."""
        stretch = self.workers[0, 2]
        first = worker * stretch - self.places[request, 0]
        return tile.maximum(first, 0), tile.minimum(first + stretch, count)


def slot(worker: Any, first_sharer: Any) -> Any:
    """Where a piece is kept. A worker goes on with at most one request, and starts one."""
    return 2 * worker + tile.where(worker == first_sharer, 1, 0)


@cute.kernel
def share_kernel(
    lengths: cute.Tensor, longest: Any, width: cute.Constexpr[int], shares: Shares
) -> None:
    """A block for each worker, whose steps take `width` keys."""
    worker, batch = arch.block_idx()[0], cute.Int32(lengths.shape[0])
    let_next_start()

    def costs(first: Any) -> Any:
        given = tile.minimum(tile.maximum(tile.load(lengths, first, CHUNK), 1), longest)
        steps = tile.maximum((given.to(cute.Int32) + width - 1) // width, 1)
        return tile.where(tile.iota(CHUNK) < batch - first, GAP + steps, 0)

    total = cute.Int32(0)
    for first in range(0, batch, CHUNK):
        total += costs(first).sum()
    stretch = max(cute.ceil_div(total, arch.grid_dim()[0]), _SHORTEST_STRETCH)

    done, passed, reached = (
        cute.Int32(0),
        tile.zeros(CHUNK, cute.Int32),
        tile.zeros(CHUNK, cute.Int32),
    )
    for first in range(0, batch, CHUNK):
        own = costs(first)
        before = done + sums_before(own)
        starts, ends = before + GAP, before + own
        passed += ((own > 0) & (ends <= worker * stretch)).to(cute.Int32)
        reached += ((own > 0) & (starts < (worker + 1) * stretch)).to(cute.Int32)
        done += own.sum()
        if worker == 0:
            tile.store(shares.places, starts, (first, 0), (CHUNK, None))
            tile.store(shares.places, ends, (first, 1), (CHUNK, None))
    for at, each in enumerate((passed.sum(), reached.sum(), stretch)):
        tile.store(shares.workers, each, (worker, at))
