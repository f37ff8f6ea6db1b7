"""The persistent tile scheduler for grouped GEMM, whose problem sizes are in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cute import arch
from cute.arch.operands import immediate
from cute.atom.base import expect
from cute.core import leaves, modes, tuples
from cute.core.numeric import Boolean, Int32, require, select
from cute.core.tensor import Tensor, check_tensor
from cute.errors import ArgumentError
from cute.frontend.control.loops import while_loop
from cute.typing import Int
from cute.utils.scheduler import (
    PersistentTileSchedulerParams,
    StaticPersistentTileScheduler,
    WorkTileInfo,
)


@dataclass
class GroupedGemmGroupSearchState:
    """Where the next search for a tile's group starts.

    Args:
        start_group_idx: The first group to look at.
        tile_count_prev_group: How many cluster tiles come before that group.
    """

    start_group_idx: Any
    tile_count_prev_group: Any


def create_initial_search_state() -> GroupedGemmGroupSearchState:
    """The state of a search that starts at the first group."""
    return GroupedGemmGroupSearchState(Int32(0), Int32(0))


@dataclass(frozen=True)
class GroupSearchResult:
    """Where a block's tile is among the groups.

    Attributes:
        group_idx: The group.
        cta_tile_idx_m: The index of the block's tile along the group's M.
        cta_tile_idx_n: The same along N.
        problem_shape_m: The group's M.
        problem_shape_n: Its N.
        problem_shape_k: Its K.
        cta_tile_count_k: How many tiles cover its K.
    """

    group_idx: Any
    cta_tile_idx_m: Any
    cta_tile_idx_n: Any
    problem_shape_m: Any
    problem_shape_n: Any
    problem_shape_k: Any
    cta_tile_count_k: Any


class GroupedGemmTileSchedulerHelper:
    """Numbers the cluster tiles group by group, and within a group M first.

    Args:
        group_count: How many groups there are, at least 1.
        tile_sched_params: The scheduler's parameters, which give the cluster's shape.
        cluster_tile_shape_mnk: The (M, N, K) of one cluster's tile.
        search_state: Where the search starts, from `create_initial_search_state`.
    """

    def __init__(
        self,
        group_count: Int,
        tile_sched_params: PersistentTileSchedulerParams,
        cluster_tile_shape_mnk: tuple[int, int, int],
        search_state: GroupedGemmGroupSearchState,
    ) -> None:
        require(
            group_count > 0,
            ArgumentError,
            "there are {} groups",
            group_count,
            fix="pass 1 or more.",
        )
        if modes.rank(cluster_tile_shape_mnk) != 3:
            raise ArgumentError(
                f"{cluster_tile_shape_mnk} is not a cluster tile shape", fix="pass its (M, N, K)."
            )
        self.group_count, self.tile_sched_params = group_count, tile_sched_params
        self.cluster_tile_shape_mnk = tuples.product_each(cluster_tile_shape_mnk)
        self.search_state = replace(
            expect(search_state, GroupedGemmGroupSearchState, "create_initial_search_state")
        )

    def _problem(self, group: Any, problems: Tensor) -> tuple[list[Any], list[Any]]:
        """Its M, N and K, and how many cluster tiles each takes."""
        sizes = [leaves.natural(Int32(problems[group, mode])) for mode in range(3)]
        return sizes, [*map(tuples.ceil_div, sizes, self.cluster_tile_shape_mnk)]

    def _search(self, index: Any, problems: Tensor) -> None:
        """Each lane counts the tiles of one group, so an iteration skips up to 32 groups."""
        state, lane, last = self.search_state, arch.lane_idx(), self.group_count - 1
        is_ahead = index >= state.tile_count_prev_group
        state.start_group_idx = select(is_ahead, state.start_group_idx, 0)
        state.tile_count_prev_group = select(is_ahead, state.tile_count_prev_group, 0)
        searching = [Boolean(True)]

        def step() -> None:
            group = state.start_group_idx + lane
            _, (m, n, _) = self._problem(leaves.minimum(group, last), problems)
            end = select(group <= last, m * n, 0)
            for level in range(arch.WARP_SIZE.bit_length() - 1):
                end += select(lane >= 1 << level, arch.shuffle_sync_up(end, 1 << level), 0)
            is_passed = (group <= last) & (state.tile_count_prev_group + end <= index)
            passed = arch.popc(arch.vote_ballot_sync(is_passed))
            tiles = arch.shuffle_sync(end, (passed - 1) % arch.WARP_SIZE)
            state.tile_count_prev_group += select(passed > 0, tiles, 0)
            state.start_group_idx += passed
            searching[0] = passed == arch.WARP_SIZE

        while_loop(lambda: searching[0], step)

    def delinearize_z(self, cta_tile_coord: Any, problem_shape_mnkl: Tensor) -> GroupSearchResult:
        """Find the group and the position of a block's tile. A whole warp calls this.

        Args:
            cta_tile_coord: The block's (m, n) in its cluster, followed by the number of the
                cluster's tile.
            problem_shape_mnkl: A tensor with a row for each group, which starts with its M, N and
                K.

        Returns:
            The group and the tile. A number past the last tile gives the last group, and a tile
            outside it.
        """
        problems, (*place, index) = check_tensor(problem_shape_mnkl, "the sizes"), cta_tile_coord
        self._search(index, problems)
        state = self.search_state
        group = leaves.minimum(state.start_group_idx, self.group_count - 1)
        sizes, (m, n, k) = self._problem(group, problems)
        own = index - state.tile_count_prev_group + select(state.start_group_idx > group, m * n, 0)
        column, row = divmod(leaves.natural(own), leaves.at_least_one(m))
        cluster = self.tile_sched_params.cluster_shape_mn
        tile_m, tile_n = (
            leaves.natural(Int32(at * extent + inside))
            for at, extent, inside in zip((row, column), cluster, place, strict=True)
        )
        return GroupSearchResult(group, tile_m, tile_n, sizes[0], sizes[1], sizes[2], k)


@dataclass(frozen=True)
class GroupedWorkTileInfo(WorkTileInfo):
    """A `WorkTileInfo` that also says where the tile is among the groups.

    Attributes:
        group_search_result: The group, its sizes, and the tile's position in it.
    """

    group_search_result: GroupSearchResult


class StaticPersistentGroupTileScheduler(StaticPersistentTileScheduler):
    """Gives out the tiles of all the groups. Whole warps call it.

    Args:
        params: Counts (cluster m, cluster n, all the cluster tiles), which sizes only the grid.
        block_idx: `cute.arch.block_idx()`.
        grid_dim: `cute.arch.grid_dim()`.
        cluster_tile_shape_mnk: The (M, N, K) of one cluster's tile.
        initial_search_state: Where the search starts, from `create_initial_search_state`.
        group_count: How many groups there are, at least 1.
        problem_shape_mnkl: A tensor with a row for each group, which starts with its M, N and K.
    """

    def __init__(
        self,
        params: PersistentTileSchedulerParams,
        block_idx: Sequence[Int],
        grid_dim: Sequence[Int],
        cluster_tile_shape_mnk: tuple[int, int, int],
        initial_search_state: GroupedGemmGroupSearchState,
        group_count: Int,
        problem_shape_mnkl: Tensor,
    ) -> None:
        super().__init__(params, block_idx, grid_dim)
        self.problem_shape_mnkl = problem_shape_mnkl
        self.groups = GroupedGemmTileSchedulerHelper(
            group_count, params, cluster_tile_shape_mnk, initial_search_state
        )

    def get_current_work(self) -> GroupedWorkTileInfo:
        """This block's tile now."""
        (m, n), groups = self.cta_id_in_cluster, self.groups
        found = groups.delinearize_z((m, n, self.position), self.problem_shape_mnkl)
        is_valid = groups.search_state.start_group_idx < groups.group_count
        return GroupedWorkTileInfo((m, n, self.position), is_valid, found)


class StaticPersistentRuntimeTileScheduler(StaticPersistentTileScheduler):
    """Gives out cluster tiles without end, for a kernel that finds out itself when to stop.

    Args:
        params: The tiles and their order.
        block_idx: `cute.arch.block_idx()`.
        grid_dim: `cute.arch.grid_dim()`.
        inner_mode: The mode that runs fastest: 0 for M or 1 for N. The other has no bound.
    """

    def __init__(
        self,
        params: PersistentTileSchedulerParams,
        block_idx: Sequence[Int],
        grid_dim: Sequence[Int],
        inner_mode: int = 1,
    ) -> None:
        super().__init__(params, block_idx, grid_dim)
        self.inner_mode = immediate(inner_mode, "inner_mode", range(2))

    def get_current_work(self) -> WorkTileInfo:
        """This cluster's tile now, in units of clusters. It is always valid."""
        extent = leaves.at_least_one(self.params.problem_shape_ncluster_mnl[self.inner_mode])
        outer, inner = divmod(self.position, extent)
        m, n = (outer, inner) if self.inner_mode else (inner, outer)
        return WorkTileInfo((m, n, Int32(0)), Boolean(True))
