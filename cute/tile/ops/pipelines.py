"""Pipelines between warp roles: a ring of stages that a producer fills and consumers empty.

Each stage has a barrier that says that it is full, and one that says that it is empty. The back
end lowers these ops. An op's `engine` arrives at the barrier once its work so far is complete.
"""

from __future__ import annotations

from cute.tile.ir.definition import TileOp, define

_STATE = {"state": "state"}


class PipelineOp(TileOp):
    has_other_effects = overlaps_mma = True


@define(
    "tile.make_pipeline",
    {"barriers": "tile"},
    "pipeline",
    {"stages": int, "blocks": int, "releases": int},
    decisions={"cta_group": int, "commits": int, "may_double": bool},
)
class Pipeline(TileOp):
    """A pipeline whose stages are empty after that many `releases`, from that many `blocks`.

    If threads fill the stages, and no engine, each is full after the `commits` of that many warps.
    One that `may_double` gets a second stage from allocate-memory, if that fits.
    With a `cta_group` of 2, a pair of blocks shares it, and the first one runs its MMAs.
    """


@define("tile.init_pipelines", {"pipelines": "pipeline*", "descriptors": "state*"})
class InitPipelines(PipelineOp):
    """Initialize the pipelines' barriers, and prefetch the descriptors meanwhile."""


@define("tile.pipeline_state", {"pipeline": "pipeline"}, "state", {"is_producer": bool})
class PipelineState(TileOp):
    """The stage and phase that one role has reached in a pipeline."""


@define("tile.pipeline_acquire", _STATE, "i32")
class PipelineAcquire(PipelineOp):
    """Wait until the next stage is empty, and give its index."""


@define("tile.pipeline_commit", _STATE, decisions={"stage": int})
class PipelineCommit(PipelineOp):
    """The copies into the acquired stage have all been issued. Move on to the next."""


@define("tile.pipeline_drain", _STATE)
class PipelineDrain(PipelineOp):
    """Wait until every stage is empty. A block must not end while another may still release one."""


@define("tile.pipeline_wait", _STATE, "i32", decisions={"stage": int})
class PipelineWait(PipelineOp):
    """Wait until the current stage is full, and give its index."""


@define("tile.pipeline_release", {**_STATE, "index": "i32?"}, decisions={"distance": int})
class PipelineRelease(PipelineOp):
    """Give the stage `index` back to the producer.

    With a `distance` of 1, it gives back the stage that the release before it named, if any.
    """


@define("tile.pipeline_advance", _STATE)
class PipelineAdvance(PipelineOp):
    """Move a consumer on to the next stage."""
