"""Multi-stage producer-consumer pipelines in shared memory, synchronized by mbarriers."""

from cute.pipeline.agents import (
    Agent,
    CooperativeGroup,
    NamedBarrier,
    agent_sync,
    arrive,
    arrive_and_wait,
    pipeline_init_arrive,
    pipeline_init_wait,
    sync,
)
from cute.pipeline.blackwell import (
    PipelineAsyncUmma,
    PipelineClcFetchAsync,
    PipelineOp,
    PipelineTmaMultiConsumersAsync,
    PipelineTmaUmma,
    PipelineUmmaAsync,
)
from cute.pipeline.order import PipelineOrder
from cute.pipeline.participants import PipelineConsumer, PipelineProducer
from cute.pipeline.pipelines import (
    PipelineAsync,
    PipelineCpAsync,
    PipelineTmaAsync,
    PipelineTmaStore,
)
from cute.pipeline.state import PipelineState, PipelineUserType, make_pipeline_state

__all__ = [
    "Agent",
    "CooperativeGroup",
    "NamedBarrier",
    "PipelineAsync",
    "PipelineAsyncUmma",
    "PipelineClcFetchAsync",
    "PipelineConsumer",
    "PipelineCpAsync",
    "PipelineOp",
    "PipelineOrder",
    "PipelineProducer",
    "PipelineState",
    "PipelineTmaAsync",
    "PipelineTmaMultiConsumersAsync",
    "PipelineTmaStore",
    "PipelineTmaUmma",
    "PipelineUmmaAsync",
    "PipelineUserType",
    "agent_sync",
    "arrive",
    "arrive_and_wait",
    "make_pipeline_state",
    "pipeline_init_arrive",
    "pipeline_init_wait",
    "sync",
]
