"""Allocating memory, tile scheduling, each architecture's usual layouts, and GPU properties."""

from cute.utils import blackwell_helpers, blockscaled_layout, hopper_helpers
from cute.utils import blackwell_helpers as sm100
from cute.utils import hopper_helpers as sm90
from cute.utils.clc_scheduler import (
    ClcDynamicPersistentTileScheduler,
    ClcDynamicPersistentTileSchedulerParams,
)
from cute.utils.grouped_scheduler import (
    GroupedGemmGroupSearchState,
    GroupedGemmTileSchedulerHelper,
    GroupedWorkTileInfo,
    GroupSearchResult,
    StaticPersistentGroupTileScheduler,
    StaticPersistentRuntimeTileScheduler,
    create_initial_search_state,
)
from cute.utils.hardware import HardwareInfo, get_smem_capacity_in_bytes
from cute.utils.layout_enum import LayoutEnum
from cute.utils.scheduler import (
    PersistentTileSchedulerParams,
    StaticPersistentTileScheduler,
    WorkTileInfo,
)
from cute.utils.smem import SmemAllocator
from cute.utils.tensor_maps import TensorMapManager, TensorMapUpdateMode
from cute.utils.tmem import TmemAllocator, get_num_tmem_alloc_cols

__all__ = [
    "ClcDynamicPersistentTileScheduler",
    "ClcDynamicPersistentTileSchedulerParams",
    "GroupSearchResult",
    "GroupedGemmGroupSearchState",
    "GroupedGemmTileSchedulerHelper",
    "GroupedWorkTileInfo",
    "HardwareInfo",
    "LayoutEnum",
    "PersistentTileSchedulerParams",
    "SmemAllocator",
    "StaticPersistentGroupTileScheduler",
    "StaticPersistentRuntimeTileScheduler",
    "StaticPersistentTileScheduler",
    "TensorMapManager",
    "TensorMapUpdateMode",
    "TmemAllocator",
    "WorkTileInfo",
    "blackwell_helpers",
    "blockscaled_layout",
    "create_initial_search_state",
    "get_num_tmem_alloc_cols",
    "get_smem_capacity_in_bytes",
    "hopper_helpers",
    "sm90",
    "sm100",
]
