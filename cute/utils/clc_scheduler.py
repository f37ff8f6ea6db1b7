"""The dynamic tile scheduler of Blackwell, on cluster launch control."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from cute import arch
from cute.core import leaves
from cute.core.numeric import Boolean, Int32
from cute.dialects.ir.handles import Pointer
from cute.typing import Int
from cute.utils.scheduler import PersistentTileSchedulerParams, WorkTileInfo, cluster_at


class ClcDynamicPersistentTileSchedulerParams(PersistentTileSchedulerParams):
    """How many tiles there are, and their order, for `ClcDynamicPersistentTileScheduler`.

    Args:
        problem_shape_ntile_mnl: The number of tiles in M, N and the batch.
        cluster_shape_mnk: A cluster's extents in blocks, as compile-time (m, n, 1).
        swizzle_size: How many clusters wide each sweep is.
        raster_along_m: Whether the sweeps run along M, or else along N.
    """

    def get_grid_shape(self, max_active_clusters: Int | None = None) -> tuple[Any, Any, Any]:
        """Compute the grid to launch on.

        Args:
            max_active_clusters: Has no effect.

        Returns:
            A grid with a block for every tile, rounded up to whole clusters.
        """
        m, n, batch = self.problem_shape_ncluster_mnl
        return m * self.cluster_shape_mn[0], n * self.cluster_shape_mn[1], batch


class ClcDynamicPersistentTileScheduler:
    """Starts on a block's own tile, and then takes those of clusters that have not started.

    One warp of the cluster's first block calls `advance_to_next_work`, as the producer of a
    `cute.pipeline.PipelineClcFetchAsync`. Each consumer then calls `get_current_work`.

    Args:
        params: The tiles. Launch on its `get_grid_shape`.
        block_idx: `cute.arch.block_idx()`.
        grid_dim: `cute.arch.grid_dim()`, which is unused.
        clc_response_ptr: 16 aligned bytes of shared memory, for the hardware's responses.
    """

    def __init__(
        self,
        params: ClcDynamicPersistentTileSchedulerParams,
        block_idx: Sequence[Int],
        grid_dim: Sequence[Int],
        clc_response_ptr: Pointer,
    ) -> None:
        self.params, self._block_idx, self._response = params, tuple(block_idx), clc_response_ptr
        self.cta_id_in_cluster = tuple(
            b % c for b, c in zip(block_idx, params.cluster_shape_mnk, strict=True)
        )
        self.num_tiles_executed = Int32(0)

    @classmethod
    def create(
        cls,
        params: ClcDynamicPersistentTileSchedulerParams,
        block_idx: Sequence[Int],
        grid_dim: Sequence[Int],
        clc_response_ptr: Pointer,
    ) -> Self:
        """Make the scheduler of one block, as the constructor does.

        Args:
            params: The tiles and their order.
            block_idx: `cute.arch.block_idx()`.
            grid_dim: `cute.arch.grid_dim()`.
            clc_response_ptr: 16 aligned bytes of shared memory, for the hardware's responses.

        Returns:
            The scheduler.
        """
        return cls(params, block_idx, grid_dim, clc_response_ptr)

    @staticmethod
    def get_grid_shape(params: ClcDynamicPersistentTileSchedulerParams) -> tuple[Any, Any, Any]:
        """Compute the grid to launch on.

        Args:
            params: The tiles and their order.

        Returns:
            A grid with a block for every tile, rounded up to whole clusters.
        """
        return params.get_grid_shape()

    def _tile_of(self, x: Any, y: Any, z: Any, is_valid: Any) -> WorkTileInfo:
        """This block's tile, in the cluster that has the block (x, y, z)."""
        params, (m, n) = self.params, self.params.cluster_shape_mn
        row, column = leaves.natural(x) // m, leaves.natural(y) // n
        if not (leaves.same(params.swizzle_size, 1) and params.raster_along_m):
            row, column, _ = cluster_at(params, row + column * params.problem_shape_ncluster_mnl[0])
        first, second, _ = self.cta_id_in_cluster
        tile = (Int32(row * m + first), Int32(column * n + second), Int32(z))
        return WorkTileInfo(tuple(map(leaves.natural, tile)), is_valid)

    def initial_work_tile_info(self) -> WorkTileInfo:
        """The tile that this block was launched for."""
        x, y, z = self._block_idx
        return self._tile_of(x, y, z, Boolean(True))

    def advance_to_next_work(self, mbarrier_addr: Pointer) -> None:
        """Ask for the tiles of a cluster that has not started. A whole warp calls this.

        Args:
            mbarrier_addr: The full barrier of the pipeline's current stage.
        """
        with arch.elect_one():
            arch.issue_clc_query(mbarrier_addr, self._response)

    def get_current_work(self) -> WorkTileInfo:
        """Read the response, once its stage is full, and count one in `num_tiles_executed`."""
        self.num_tiles_executed += 1
        return self._tile_of(*arch.clc_response(self._response))
