"""Single mbarriers, and pipelines on them. A full barrier counts the bytes that TMA brings."""

from __future__ import annotations

from typing import Any, NamedTuple

from cute import arch
from cute.core.numeric import Int32, Int64, select
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.control import only_if
from cute.dialects.ir.handles import Pointer
from cute.isa.nvidia.targets import WARP_SIZE
from cute.tile.backend import Rules
from cute.tile.backends.nvidia import tma_loads
from cute.tile.backends.nvidia.cp_async import ProducerCpAsync
from cute.tile.backends.nvidia.tma import Tma
from cute.tile.ir.editing import InsertionPoint
from cute.tile.ir.graph import Node, Var
from cute.tile.ir.shared_layout import SharedLayout
from cute.tile.ir.types import STATE, buffer
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.helpers import MutableScalar, when
from cute.tile.lowering.shared_memory import SharedArray

MBARRIER_BYTES = 8
_NO_STAGE = -1


def add_mbarrier(at: InsertionPoint) -> Var:
    kind = buffer(Int64, SharedLayout.row_major((1,), MBARRIER_BYTES))
    memory = at.add("tile.alloc", kind, use="barriers", permanent=True)
    return at.add("tile.mbarrier", STATE, memory=memory.result).result


class Mbarrier:
    """What a `tile.mbarrier` is lowered to."""

    def __init__(self, node: Node, gpu: Emitter) -> None:
        self.pointer, self._phase = gpu[node["memory"]].pointer(0, MBARRIER_BYTES), MutableScalar(0)
        with only_if(gpu.thread == 0):
            arch.mbarrier_init(self.pointer, 1)

    def wait(self) -> None:
        arch.mbarrier_wait(self.pointer, phase := self._phase.value)
        self._phase.value = phase ^ 1


class Barriers(NamedTuple):
    """What a `tile.make_pipeline` is lowered to."""

    array: SharedArray
    stages: int
    blocks: int
    cta_group: int
    commits: int

    def full(self, stage: Any) -> Pointer:
        return self.array.pointer(MBARRIER_BYTES * stage, MBARRIER_BYTES)

    def empty(self, stage: Any) -> Pointer:
        return self.full(stage + self.stages)


class State:
    """What a `tile.pipeline_state` is lowered to. `held` is the stage that is still to release."""

    def __init__(self, node: Node, gpu: Emitter) -> None:
        self.barriers: Barriers = gpu[node["pipeline"]]
        self._stage, self._phase = MutableScalar(0), MutableScalar(int(node["is_producer"]))
        self.held = MutableScalar(_NO_STAGE)

    @property
    def stage(self) -> Any:
        return self._stage.value if self.barriers.stages > 1 else Int32(0)

    def wait(self, barrier: Any) -> None:
        arch.mbarrier_wait(barrier(self.stage), self._phase.value & 1)

    def advance(self) -> None:
        wraps = self.stage == self.barriers.stages - 1
        self._stage.value = select(wraps, 0, self.stage + 1)
        self._phase.value ^= Int32(wraps)


def _copies(state: Var, engine: str) -> list[Node]:
    return [x for x in state.users if x.name == "tile.async_copy" and x["engine"] == engine]


def _arrivals(pipeline: Var) -> int:
    """At a full barrier. After cp.async, each thread of the producer warp arrives too."""
    states = (x.result for x in pipeline.users if x.name == "tile.pipeline_state")
    has_cp_async = any(_copies(each, ProducerCpAsync.name) for each in states)
    return int(pipeline.node.get("commits") or 1 + WARP_SIZE * has_cp_async)


def _initialize(node: Node, gpu: Emitter) -> None:
    with only_if(gpu.thread == 0):
        for pipeline, barriers in ((x, gpu[x]) for x in node["pipelines"]):
            for stage in range(barriers.stages):
                arch.mbarrier_init(barriers.full(stage), _arrivals(pipeline))
                arch.mbarrier_init(barriers.empty(stage), pipeline.node["releases"])
        for each in node["descriptors"]:
            current().operation("isa.tma_prefetch_map", (), [gpu[each].map])
        current().operation("isa.mbarrier_init_fence")


def _acquire(node: Node, gpu: Emitter) -> Value:
    state = gpu[node["state"]]
    copies = [x for x in _copies(node["state"], Tma.name) if x["dst"].node["index"] is node.result]
    for copy in (each for each in copies if each.get("prefetch")):
        tma_loads.prefetch(copy, gpu)
    state.wait(state.barriers.empty)
    if state.barriers.commits:
        return value_of(state.stage, Int32)
    total = sum(tma_loads.loaded_bytes(each, gpu) for each in copies)
    group = state.barriers.cta_group  # In a pair, the first block's barrier counts for both.
    with when(group == 1 or arch.block_idx_in_cluster() == 0), arch.elect_one():
        arch.mbarrier_arrive_and_expect_tx(state.barriers.full(state.stage), total * group)
    return value_of(state.stage, Int32)


def _commit(node: Node, gpu: Emitter) -> None:
    state = gpu[node["state"]]
    if state.barriers.commits:
        arch.sync_warp()
        with only_if(gpu.thread % WARP_SIZE == 0):
            first_of_pair = 0 if state.barriers.cta_group > 1 else None
            arch.mbarrier_arrive(state.barriers.full(state.stage), first_of_pair)
    elif _copies(node["state"], ProducerCpAsync.name):
        arch.cp_async_mbarrier_arrive_noinc(state.barriers.full(state.stage))
    state.advance()


def _drain(node: Node, gpu: Emitter) -> None:
    state = gpu[node["state"]]
    for _ in range(state.barriers.stages):
        state.wait(state.barriers.empty)
        state.advance()


def _wait(node: Node, gpu: Emitter) -> Value:
    state = gpu[node["state"]]
    state.wait(state.barriers.full)
    return value_of(state.stage, Int32)


def _release(node: Node, gpu: Emitter) -> None:
    """Each warp arrives once at the empty barrier of every block that loaded a part."""
    state, is_held = gpu[node["state"]], True
    stage = gpu.number(node["index"], Int32) if node["index"] else _NO_STAGE
    if node.get("distance"):
        stage, state.held.value = state.held.value, stage
        is_held = stage != _NO_STAGE
    lane, blocks = gpu.thread % WARP_SIZE, state.barriers.blocks
    arch.sync_warp()
    with only_if((lane < blocks) & is_held):
        is_remote = blocks > 1 or state.barriers.cta_group > 1
        arch.mbarrier_arrive(state.barriers.empty(stage), lane % blocks if is_remote else None)


RULES: Rules = {
    "tile.make_pipeline": lambda x, gpu: Barriers(
        gpu[x["barriers"]], x["stages"], x["blocks"], x.get("cta_group", 1), x.get("commits", 0)
    ),
    "tile.mbarrier": Mbarrier,
    "tile.mbarrier_wait": lambda node, gpu: gpu[node["mbarrier"]].wait(),
    "tile.init_pipelines": _initialize,
    "tile.pipeline_state": State,
    "tile.pipeline_acquire": _acquire,
    "tile.pipeline_commit": _commit,
    "tile.pipeline_drain": _drain,
    "tile.pipeline_wait": _wait,
    "tile.pipeline_release": _release,
    "tile.pipeline_advance": lambda node, gpu: gpu[node["state"]].advance(),
}
