"""The static tile scheduler for persistent kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from cute.core import leaves, modes, tuples
from cute.core.facts import Facts
from cute.core.layout import Layout
from cute.core.numeric import Int32, require
from cute.errors import ArgumentError
from cute.typing import Int

_LIMIT = 1 << 30
_COUNTS = Facts(0, _LIMIT)


@dataclass(frozen=True)
class WorkTileInfo:
    """The tile that a scheduler has given to a block.

    Attributes:
        tile_idx: The tile's (m, n, batch).
        is_valid_tile: False once there are no tiles left for the block.
    """

    tile_idx: tuple[Any, Any, Any]
    is_valid_tile: Any


class PersistentTileSchedulerParams:
    """How many tiles there are in M, N and the batch, and in which order clusters take them.

    Clusters sweep along M (or N, unless `raster_along_m`) in groups `swizzle_size` clusters wide,
    so that those running at one time share operands in L2. Where the cluster's shape does not
    divide the counts, some blocks get a tile past the edge.

    Args:
        problem_shape_ntile_mnl: The number of tiles in M, N and the batch.
        cluster_shape_mnk: A cluster's extents in blocks, as compile-time (m, n, 1).
        swizzle_size: How many clusters wide each group is.
        raster_along_m: Whether the sweeps run along M, or else along N.

    Raises:
        ArgumentError: If a shape does not have three modes, or there are 2^30 cluster tiles or
            more.
    """

    def __init__(
        self,
        problem_shape_ntile_mnl: tuple[Any, ...],
        cluster_shape_mnk: tuple[int, int, int],
        swizzle_size: int = 1,
        raster_along_m: bool = True,
    ) -> None:
        cluster = modes.static(tuples.as_int_tuple(cluster_shape_mnk, "cluster shape"))
        ranks = (modes.rank(problem_shape_ntile_mnl), modes.rank(cluster), modes.depth(cluster))
        if ranks != (3, 3, 1) or cluster[2] != 1 or min(cluster) < 1:
            raise ArgumentError(
                f"cannot schedule {problem_shape_ntile_mnl} tiles on clusters of {cluster}",
                fix="pass the tile counts (m, n, batch) and the cluster shape (m, n, 1).",
            )
        swizzle_size = tuples.as_int_tuple(swizzle_size, "swizzle size")
        message = "the swizzle_size {} is not positive"
        require(swizzle_size > 0, ArgumentError, message, swizzle_size, fix="use 1 or more.")
        tiles = tuples.product_each(problem_shape_ntile_mnl)
        for count in tiles:
            require(
                count >= 0, ArgumentError, "there cannot be {} tiles", count, fix="pass counts."
            )
        counts = tuples.ceil_div(tiles, cluster)
        total = tuples.product(counts)
        message = f"{{}} tiles are more than the scheduler's limit of {_LIMIT}"
        require(total < _LIMIT, ArgumentError, message, total, fix="use larger tiles.")
        self.cluster_shape_mn = cluster[:2]
        self.swizzle_size, self.raster_along_m = swizzle_size, raster_along_m
        self.problem_shape_ncluster_mnl = tuple(Int32(count) for count in counts)
        self.cluster_count = Int32(total)

    @property
    def cluster_shape_mnk(self) -> tuple[int, int, int]:
        """A cluster's extents, in blocks."""
        m, n = self.cluster_shape_mn
        return m, n, 1

    @property
    def problem_layout_ncluster_mnl(self) -> Layout:
        """The column-major layout of the clusters that cover the tiles."""
        return Layout(self.problem_shape_ncluster_mnl)

    def get_grid_shape(self, max_active_clusters: Int) -> tuple[Any, Any, Any]:
        """Compute the grid to launch on.

        Args:
            max_active_clusters: How many clusters can run at once, as `HardwareInfo` reports.

        Returns:
            A grid of as many clusters as can run at once, or as there is work for if that is fewer.
        """
        require(
            max_active_clusters > 0,
            ArgumentError,
            "with max_active_clusters={}, no tile would be computed",
            max_active_clusters,
            fix="pass 1 or more.",
        )
        return (*self.cluster_shape_mn, leaves.minimum(self.cluster_count, max_active_clusters))


class StaticPersistentTileScheduler:
    """Gives cluster `i` of `n` the tiles `i`, `i + n`, `i + 2n`, ... Launch on `get_grid_shape`.

    Args:
        params: The tiles and their order.
        block_idx: `cute.arch.block_idx()`.
        grid_dim: `cute.arch.grid_dim()`.
    """

    def __init__(
        self,
        params: PersistentTileSchedulerParams,
        block_idx: Sequence[Int],
        grid_dim: Sequence[Int],
    ) -> None:
        if modes.rank(block_idx) != 3 or modes.rank(grid_dim) != 3:
            raise ArgumentError(
                f"{block_idx} and {grid_dim} are not a block index and grid of three modes",
                fix="pass cute.arch.block_idx() and cute.arch.grid_dim().",
            )
        self.params, self.position, self.step = params, block_idx[2], grid_dim[2]
        self.cta_id_in_cluster = tuple(
            b % c for b, c in zip(block_idx, params.cluster_shape_mn, strict=False)
        )
        self.num_tiles_executed = Int32(0)

    @classmethod
    def create(
        cls,
        params: PersistentTileSchedulerParams,
        block_idx: Sequence[Int],
        grid_dim: Sequence[Int],
        *more: Any,
        **named: Any,
    ) -> Self:
        """Make the scheduler of one block, as the constructor does.

        Args:
            params: The tiles and their order.
            block_idx: `cute.arch.block_idx()`.
            grid_dim: `cute.arch.grid_dim()`.
            *more: The further arguments of a subclass's constructor.
            **named: Its keywords.

        Returns:
            The scheduler.
        """
        return cls(params, block_idx, grid_dim, *more, **named)

    @staticmethod
    def get_grid_shape(
        params: PersistentTileSchedulerParams, max_active_clusters: Int
    ) -> tuple[Any, Any, Any]:
        """Compute the grid to launch on.

        Args:
            params: The tiles and their order.
            max_active_clusters: How many clusters can run at once, as `HardwareInfo` reports.

        Returns:
            A grid of as many clusters as can run at once, or as there is work for if that is fewer.
        """
        return params.get_grid_shape(max_active_clusters)

    def get_current_work(self) -> WorkTileInfo:
        """Return this block's current tile."""
        params = self.params
        *cluster, batch = cluster_at(params, self.position)
        tile_m, tile_n = (
            leaves.natural(Int32(at * extent + place))
            for at, extent, place in zip(
                cluster, params.cluster_shape_mn, self.cta_id_in_cluster, strict=True
            )
        )
        return WorkTileInfo((tile_m, tile_n, batch), self.position < params.cluster_count)

    def initial_work_tile_info(self) -> WorkTileInfo:
        """The same as `get_current_work`."""
        return self.get_current_work()

    def advance_to_next_work(self, *, advance_count: int = 1) -> None:
        """Move on to this block's next tile, and add 1 to `num_tiles_executed`.

        Args:
            advance_count: How many of this block's tiles to move on by.
        """
        self.position += self.step * advance_count
        self.num_tiles_executed += 1


def cluster_at(params: PersistentTileSchedulerParams, position: Any) -> tuple[Any, Any, Any]:
    """The cluster's (m, n, batch) that comes at `position` in the order of `params`."""
    m, n, _ = (
        leaves.with_facts(leaves.at_least_one(count), _COUNTS)
        for count in params.problem_shape_ncluster_mnl
    )
    length, breadth = (m, n) if params.raster_along_m else (n, m)
    batch, index = _split(position, m * n)
    group_width = leaves.minimum(params.swizzle_size, breadth)
    group, index = _split(index, length * group_width)
    along, across = _split(index, leaves.minimum(group_width, breadth - group * group_width))
    across += group * group_width
    return (along, across, batch) if params.raster_along_m else (across, along, batch)


def _split(index: Any, extent: Any) -> tuple[Any, Any]:
    """Quotient and remainder of counts, for which an unsigned division is enough."""
    dividend, divisor = (
        leaves.with_facts(index, _COUNTS),
        leaves.with_facts(extent, Facts(1, _LIMIT)),
    )
    quotient = dividend // divisor
    return quotient, dividend - quotient * divisor
