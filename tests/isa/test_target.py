"""Targets: which have each feature, and that shared code reads its limits from them."""

import pickle
from dataclasses import replace

import pytest

import cute
from cute import arch
from cute.isa.target import TARGETS, Feature, named, targets_with
from tests.helpers import compile_kernel, fake, refused


@pytest.mark.parametrize(
    ("feature", "name", "needed", "example"),
    [
        (Feature.FP8, "sm_86", "sm_89 or later", "sm_89"),
        (Feature.TMA, "sm_89", "sm_90 or later", "sm_90a"),
        (Feature.WGMMA, "sm_90", "sm_90a,", "sm_90a"),
        (Feature.WGMMA, "sm_100a", "sm_90a,", "sm_90a"),
        (Feature.SETMAXNREG, "sm_100", "sm_90a, sm_100f, sm_100a", "sm_90a"),
    ],
)
def test_a_refusal_names_the_targets_that_have_the_feature(feature, name, needed, example):
    with pytest.raises(cute.ArchitectureError, match=f"it needs {needed}") as caught:
        named(name).check("it", feature)
    assert f'GPUArch("{example}")' in caught.value.fix


def test_every_feature_is_some_target_s():
    assert [each for each in Feature if not targets_with(each)] == []


def test_a_target_survives_being_sent_to_another_process():
    assert {pickle.loads(pickle.dumps(each)) for each in TARGETS.values()} == {*TARGETS.values()}


@pytest.fixture
def wide(monkeypatch):
    """A made-up target with warps of 64, small blocks and no features."""
    changes = {"warp_size": 64, "max_block_threads": 256, "features": frozenset()}
    monkeypatch.setitem(TARGETS, "wide", replace(named("sm_80"), name="wide", **changes))


@pytest.mark.parametrize(("name", "steps"), [("sm_80", 5), ("wide", 6)])
def test_a_warp_reduction_spans_the_target_s_warp(wide, name, steps):
    def body(x):
        x[0] = arch.warp_reduction_sum(x[arch.thread_idx()[0]])

    assert compile_kernel(body, fake((256,)), arch=name).mlir.count('"isa.shuffle"') == steps


def test_limits_and_instructions_are_the_target_s(wide):
    kernel = cute.kernel(lambda x: x.fill(1))
    with refused(cute.LaunchError, "at most 256"):
        cute.compile[cute.GPUArch("wide")](
            cute.jit(lambda x: kernel(x).launch(block=512)), fake((1,))
        )
    with refused(cute.ArchitectureError, "`cp_async_commit` needs sm_80", "the target is wide"):
        compile_kernel(lambda x: arch.cp_async_commit_group(), fake((1,)), arch="wide")
