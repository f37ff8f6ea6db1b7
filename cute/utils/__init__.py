"""Shared-memory allocation, tile scheduling, Hopper's usual layouts, and facts about the GPU."""

from cute.utils import hopper_helpers
from cute.utils import hopper_helpers as sm90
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

__all__ = [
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
    "WorkTileInfo",
    "create_initial_search_state",
    "get_smem_capacity_in_bytes",
    "hopper_helpers",
    "sm90",
]
