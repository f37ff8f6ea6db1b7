"""Each fault is one edit to the source of a GEMM kernel, or of the pipeline that it uses."""

import importlib.util
import inspect
import sys

import numpy as np
import pytest

import cute
from cute import BarrierError, DeadlockError, MemoryAccessError, RaceError
from cute.kernels import ampere_gemm, hopper_gemm
from cute.kernels.thread_gemms import choose_variant, fake_operands
from cute.pipeline import pipelines
from cute.runtime import dlpack

WAITS, FENCE = "is not waited for", "proxy fence is missing"
STORE_BARRIER = "        group.arrive_and_wait()\n"

# The text, what replaces it, the error, what that says, and what the lines that it names hold.
HOPPER = {
    "no wait for a stage": (
        "mainloop.consumer_wait(state)",
        "pass",
        MemoryAccessError,
        "nothing has written",
        ["cute.gemm("],
    ),
    "no wait for an empty stage": (
        "mainloop.producer_acquire(state)",
        "mainloop.producer_acquire(state, True)",
        BarrierError,
        "has all its 1 arrivals",
        ["producer_acquire"],
    ),
    "a stage is not released": (
        "            mainloop.consumer_release(oldest)\n",
        "",
        DeadlockError,
        "on the mbarrier",
        ["producer_acquire", "consumer_wait"],
    ),
    "a stage is released early": (
        "warpgroup.wait_group(1)",
        "warpgroup.wait_group(2)",
        RaceError,
        WAITS,
        ["cute.copy(", "cute.gemm("],
    ),
    "the last stage is released before its wait": (
        "    warpgroup.wait_group(0)\n    mainloop.consumer_release(oldest)",
        "    mainloop.consumer_release(oldest)\n    warpgroup.wait_group(0)",
        RaceError,
        WAITS,
        ["cute.copy(", "cute.gemm("],
    ),
    "no wait for the accumulator": (
        "    warpgroup.wait_group(0)\n",
        "",
        RaceError,
        "accumulator is used before its wait",
        [".load()", "cute.gemm("],
    ),
    "no commit of the wgmmas": (
        "warpgroup.commit_group()",
        "pass",
        RaceError,
        WAITS,
        ["cute.copy(", "cute.gemm("],
    ),
    "no wgmma fence": (
        "warpgroup.fence()",
        "pass",
        RaceError,
        "wgmma fence is missing",
        ["cute.gemm("],
    ),
    "the producer starts in the wrong phase": (
        "PipelineUserType.Producer",
        "PipelineUserType.Consumer",
        DeadlockError,
        "phase 0 (parity 0)",
        ["producer_acquire", "consumer_wait"],
    ),
    "the consumer starts in the wrong phase": (
        "PipelineUserType.Consumer",
        "PipelineUserType.Producer",
        MemoryAccessError,
        "nothing has written",
        ["cute.gemm("],
    ),
    "too many bytes are expected": (
        "tx_count=sum",
        "tx_count=16 + sum",
        DeadlockError,
        "and 16 bytes",
        ["consumer_wait"],
    ),
    "too few bytes are expected": (
        "for tile in (sA, sB))",
        "for tile in (sA,))",
        RaceError,
        WAITS,
        ["cute.gemm(", "cute.copy("],
    ),
    "too many releases are expected": (
        "Agent.Thread, releases)",
        "Agent.Thread, releases + 1)",
        DeadlockError,
        "lacks 1 of 17 arrivals",
        ["producer_acquire"],
    ),
    "too few releases are expected": (
        "Agent.Thread, releases)",
        "Agent.Thread, releases // 2)",
        RaceError,
        WAITS,
        ["cute.copy("],
    ),
    "a block is left out of a multicast": (
        "mcast_mask=mask",
        "mcast_mask=mask & 1",
        DeadlockError,
        "bytes",
        ["consumer_wait"],
    ),
    "a block exits while it is signalled": (
        "mainloop.producer_tail(state)",
        "pass",
        RaceError,
        "may have exited",
        ["consumer_release"],
    ),
    "no proxy fence before a store": (
        'arch.fence_proxy("async.shared", space="cta")',
        "pass",
        RaceError,
        FENCE,
        ["cute.copy(atom", "cute.copy(to_shared"],
    ),
    "no barrier before a store": (
        STORE_BARRIER + "        if is_issuer",
        "        if is_issuer",
        RaceError,
        "a race on",
        ["cute.copy(atom", "cute.copy(to_shared"],
    ),
    "no barrier after a store's wait": (
        STORE_BARRIER + "        cute.copy(to",
        "        cute.copy(to",
        RaceError,
        WAITS,
        ["cute.copy(to_shared", "cute.copy(atom"],
    ),
    "no wait for a store": (
        "stores.producer_acquire()",
        "pass",
        RaceError,
        WAITS,
        ["cute.copy(to_shared", "cute.copy(atom"],
    ),
    "no commit of a store": (
        "stores.producer_commit()",
        "pass",
        RaceError,
        WAITS,
        ["cute.copy(to_shared", "cute.copy(atom"],
    ),
    "a block exits during a store": (
        ".producer_tail()",
        "",
        RaceError,
        "may still be reading",
        ["cute.copy(atom"],
    ),
    "two warpgroups share a barrier": (
        "NamedBarrier(warp_index // WARPS_PER_GROUP, WARPGROUP)",
        "NamedBarrier(warp_index % 2 + 1, WARPGROUP)",
        RaceError,
        "a race on",
        ["cute.copy(atom", "cute.copy(to_shared"],
    ),
    "a barrier counts too many": (
        "WARPS_PER_GROUP, WARPGROUP)",
        "WARPS_PER_GROUP, 2 * WARPGROUP)",
        DeadlockError,
        "128 of 256 threads",
        ["arrive_and_wait"],
    ),
    "two warpgroups share a buffer": (
        "sC[None, None, None, group]",
        "sC[None, None, None, 0]",
        RaceError,
        "element",
        ["cute.copy(to_shared"],
    ),
    "too many registers are asked for": (
        "= 40, 232",
        "= 64, 232",
        DeadlockError,
        "232 registers",
        ["setmaxregister_increase"],
    ),
    "barriers overrun their array": (
        "2 * config.stages)",
        "config.stages)",
        MemoryAccessError,
        "out of bounds",
        ["PipelineTmaAsync.create"],
    ),
}
PIPELINE = {
    "barriers are used before they are set up": (
        "if not defer_sync:",
        "if False:",
        (BarrierError, RaceError),
        "mbarrier",
        [],
    ),
    "no fence after barriers are set up": (
        "pipeline_init_arrive(cluster, is_relaxed=True)",
        "arch.cluster_arrive_relaxed()",
        RaceError,
        "mbarrier",
        [],
    ),
    "every lane expects the bytes": (
        "with arch.elect_one():",
        "if True:",
        BarrierError,
        "has all its 1 arrivals",
        [],
    ),
}
AMPERE = {
    "no barrier between stages": (
        "arch.sync_threads()",
        "pass",
        RaceError,
        "a race on",
        ["cute.copy(copy", "cute.copy(self.copy"],
    ),
    "no wait for a copy": (
        "arch.cp_async_wait_group(STAGES - 2)",
        "pass",
        RaceError,
        WAITS,
        ["cute.copy(copy", "cute.copy(self.copy"],
    ),
    "one group too few is waited for": (
        "(STAGES - 2)",
        "(STAGES - 1)",
        RaceError,
        WAITS,
        ["cute.copy(copy", "cute.copy(self.copy"],
    ),
    "no commit of a copy": (
        "arch.cp_async_commit_group()",
        "pass",
        RaceError,
        WAITS,
        ["cute.copy(copy", "cute.copy(self.copy"],
    ),
    "a stage is refilled while it is read": (
        "b.load(tile_n, ahead, ahead % STAGES)",
        "b.load(tile_n, ahead, ahead % 2)",
        RaceError,
        "element",
        ["cute.copy(copy", "cute.copy(self.copy"],
    ),
    "a stage past the last": (
        "a.load(tile_m, ahead, ahead % STAGES)",
        "a.load(tile_m, ahead, ahead)",
        MemoryAccessError,
        "out of bounds",
        ["cute.copy(self.copy"],
    ),
    "no predicate on a load": (
        "tXgX, tXsX, pred=pred)",
        "tXgX, tXsX)",
        MemoryAccessError,
        "out of bounds",
        ["cute.copy(self.copy"],
    ),
    "a predicate is off by one": (
        "return matrix.shape[0] -",
        "return matrix.shape[0] + 1 -",
        MemoryAccessError,
        "out of bounds",
        ["cute.copy("],
    ),
    "no predicate on a store": (
        ", pred=predicate(copy, tile, remaining_at(mC, tile, at)))",
        ")",
        MemoryAccessError,
        "of `c`",
        ["cute.copy(copy"],
    ),
    "a barrier in a branch": (
        "arch.sync_threads()",
        "if thread < 250: arch.sync_threads()",
        DeadlockError,
        "(threads 250 to 255)",
        ["sync_threads"],
    ),
    "a warp returns early": (
        "    k_tiles = cute",
        "    if thread >= 224:\n        return\n    k_tiles = cute",
        BarrierError,
        "has exited",
        ["sync_threads"],
    ),
}
# These break no rule of the hardware. They give a wrong product, here as they would there.
WRONG_RESULTS = {
    "ldmatrix reads with another swizzle": (
        ampere_gemm,
        "partition_S(shared)",
        "partition_S(cute.make_tensor("
        "cute.recast_ptr(shared.iterator, cute.make_swizzle(2, 4, 3)), shared.layout))",
    ),
    "stmatrix writes without the swizzle": (
        hopper_gemm,
        ".partition_D(sC)",
        ".partition_D(cute.make_tensor(cute.recast_ptr(sC.iterator), sC.layout))",
    ),
    "the accumulator is never cleared": (hopper_gemm, "ACCUMULATE, k > 0", "ACCUMULATE, True"),
}


@pytest.fixture
def edited(tmp_path, monkeypatch):
    def edit(module, text, replacement):
        source, file = inspect.getsource(module), tmp_path / "edited.py"
        assert source.count(text) == 1
        file.write_text(source.replace(text, replacement))
        spec = importlib.util.spec_from_file_location("edited", file)
        monkeypatch.setitem(sys.modules, "edited", made := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(made)
        return made

    return edit


def error_of(module):
    """Multiply ragged matrices on two multiprocessors, so that each block has several tiles."""
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(np.float16) for shape in ((200, 392), (392, 264)))
    c = np.zeros((200, 264), np.float16)
    if is_hopper := hasattr(module, "hopper_gemm"):
        function, config = module.hopper_gemm, [module.HopperConfig()]
    else:
        function, config = module.ampere_gemm, []
    arrays = (dlpack.describe(x, "x") for x in (a, b, c))
    operands = fake_operands(choose_variant("sm_90a" if is_hopper else "sm_80", *arrays))
    cute.compile(function, *operands, 2, *config)(a, b, c, 2 if is_hopper else 1)
    exact = a.astype(float) @ b.astype(float)
    return np.linalg.norm(c - exact) / np.linalg.norm(exact)


def assert_caught(module, kind, phrase, lines):
    with pytest.raises(kind) as caught:
        error_of(module)
    assert phrase in caught.value.message and caught.value.fix
    named = [line.quote()[0] for line in caught.value.lines]
    assert all(any(text in line for line in named) for text in lines), caught.value


@pytest.mark.parametrize("module", [hopper_gemm, ampere_gemm])
def test_no_false_alarm(checked, edited, module):
    assert error_of(edited(module, "import cute\n", "import cute\n")) < 4e-4


@pytest.mark.parametrize("fault", [*HOPPER, *AMPERE])
def test_in_a_kernel(checked, edited, fault):
    text, replacement, *expected = (HOPPER | AMPERE)[fault]
    assert_caught(
        edited(hopper_gemm if fault in HOPPER else ampere_gemm, text, replacement), *expected
    )


@pytest.mark.parametrize("fault", PIPELINE)
def test_in_the_pipeline(checked, edited, monkeypatch, fault):
    text, replacement, *expected = PIPELINE[fault]
    monkeypatch.setattr(
        cute.pipeline, "PipelineTmaAsync", edited(pipelines, text, replacement).PipelineTmaAsync
    )
    assert_caught(hopper_gemm, *expected)


@pytest.mark.parametrize("fault", WRONG_RESULTS)
def test_in_a_layout(edited, fault):
    assert not error_of(edited(*WRONG_RESULTS[fault])) < 0.1
