"""A short run of each generator. Their modules say how to make a long one."""

import pytest

from cute.frontend.dependencies.guards import Guards
from cute.frontend.dependencies.observation import Observation
from cute.frontend.rewriting import comparisons
from cute.tile.lowering.emitter import Emitter
from tests.fuzz import invalid_inputs, semantics, state, tiles


def slow(*values):
    return [pytest.param(each, marks=pytest.mark.slow) for each in values]


def test_random_programs_match_python():
    report = semantics.check(range(150))
    assert not report.failures, "\n".join(report.failures)
    assert report.outcomes["refused"] <= 10 and report.outcomes["agreed as a kernel"] >= 26


def test_the_comparison_finds_a_seeded_fault(monkeypatch):
    monkeypatch.setitem(comparisons._RELATIONS, "Lt", comparisons._RELATIONS["GtE"])
    failures = semantics.check(
        range(semantics.BATCH)
    ).failures  # On the host: no executor is built.
    assert any(": logged value " in failure for failure in failures)


def test_random_functions_read_and_change_state_as_in_python():
    report = state.check(range(25))
    assert not report.failures, "\n".join(report.failures)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [(Observation, "is_reusable", True), (Guards, "add_equal", lambda *_: None)],
    ids=["a lost write", "a stale read"],
)
def test_the_state_programs_find_a_seeded_fault(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    assert any(": the log is " in x for seed in range(40) for x in state.check([seed]).failures)


def test_invalid_inputs_raise_only_our_errors():
    report = invalid_inputs.check(range(600))
    assert not report.failures, "\n".join(report.failures)
    assert report.outcomes["refused"] > 10 * report.outcomes["refused in general terms"]


@pytest.mark.parametrize("first", [0, *slow(4, 8, 12)])
def test_random_tile_programs_agree_with_numpy(first):
    report = tiles.check(range(first, first + 4))
    assert not report.failures, "\n".join(report.failures)
    assert report.outcomes["agreed"] >= 3


@pytest.mark.parametrize("first", [16, *slow(20, 24, 28)])
def test_random_tile_programs_agree_with_numpy_as_loops(first):
    report = tiles.check(range(first, first + 4), "loops")
    assert not report.failures, "\n".join(report.failures)
    assert report.paths["loops"] >= 3


def test_the_tile_programs_find_a_missing_barrier(monkeypatch):
    monkeypatch.setenv("CUTE_CACHE_MB", "0")
    monkeypatch.setattr(Emitter, "barrier", lambda gpu: None)
    assert any(tiles.run(seed).outcome == "failed" for seed in range(10))
