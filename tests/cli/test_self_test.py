"""`cute doctor --self-test`."""

import getpass
import os
import socket
import time
from pathlib import Path

import numpy as np
import pytest

import cute
from cute.cli import main, self_test
from cute.cli.self_test import checks, instructions, library
from cute.cli.self_test.checks import Check, Machine, compare
from cute.cli.self_test.privacy import redacted
from cute.runtime import gpus

without_gpu = pytest.mark.skipif(gpus.current() is not None, reason="there is a GPU")


def test_paths_and_names_are_left_out(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada Lovelace")
    monkeypatch.setattr(socket, "gethostname", lambda: "rack7.example.org")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    text = (
        f"{Path(cute.__file__).parent}/tile/memory.py:12: '/home/Ada Lovelace/secret/x.so', "
        "(/opt/acme/lib.so), ~/work, ../up, ada@rack7, rack7.example.org, tmp_ada; 9 GB/s, a / b"
    )
    assert redacted(text) == (
        "cute/tile/memory.py:12: '<path>', (<path>), <path>, <path>, <name>@<name>, <name>, "
        "tmp_<name>; 9 GB/s, a / b"
    )


@pytest.mark.parametrize("wrong", [1.1, np.nan, np.inf])
def test_one_wrong_element_fails_a_comparison(wrong):
    expected = np.array([1, np.nan, np.inf, 2])
    assert compare(expected + 0.02, expected, 0.02, "x") == "x: 1e-02"
    with pytest.raises(cute.RunTimeCheckError, match=r"1 of 4 elements differ, first at \(0,\)"):
        compare(np.array([wrong, *expected[1:]]), expected, 0.02, "x")


def test_large_integers_are_compared_exactly():
    with pytest.raises(cute.RunTimeCheckError):
        compare(np.array([2**62 + 1]), np.array([2**62]), 0, "x")


@pytest.mark.slow
def test_a_gpu_that_disagrees_with_the_model_fails(monkeypatch):
    """The CPU takes the GPU's place, and then has one bit of its result changed."""
    import torch

    monkeypatch.setattr(torch.Tensor, "cuda", lambda self: self)
    machine = Machine("sm_90a", True, {})
    check = next(instructions.checks(machine))
    assert check.function(machine).endswith("GPU and model: equal")
    monkeypatch.setattr(instructions, "from_gpu", lambda x: checks.from_gpu(x) ^ 1)
    with pytest.raises(cute.RunTimeCheckError, match="GPU and model"):
        check.function(machine)


@pytest.mark.slow
@without_gpu
def test_with_no_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.delenv("CUTE_ARCH", raising=False)
    assert main(["doctor", "--self-test"]) == 1
    assert "there is no GPU to test" in capsys.readouterr().err


def crashes(machine):
    os.abort()


def hangs(machine):
    time.sleep(600)


def fails(machine):
    raise OSError(f"cannot read {Path.home() / 'private'}")


def passes(machine):
    return machine.arch


@pytest.mark.slow
@without_gpu
def test_a_crash_or_a_hang_ends_only_its_own_check(monkeypatch, capsys):
    listed = [Check(each.__name__, each) for each in (hangs, crashes, fails, passes)]
    monkeypatch.setenv("CUTE_ARCH", "sm_80")
    monkeypatch.setattr(self_test, "CHECK_SECONDS", 30)
    monkeypatch.setattr(instructions, "checks", lambda machine: listed)
    monkeypatch.setattr(library, "checks", lambda machine: listed[-1:])
    assert main(["doctor", "--self-test"]) == 1
    report = " ".join(capsys.readouterr().out.split())
    assert (
        "HUNG hangs no answer in 30 s CRASHED crashes its process ended with -6 "
        "FAILED fails OSError: cannot read <path> passed passes sm_80 "
        "Library passed passes sm_80 1 hung, 1 crashed, 1 failed, 2 passed"
    ) in report


@pytest.mark.slow
@without_gpu
@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
def test_the_quick_checks_pass_on_the_cpu(monkeypatch, capsys, arch):
    monkeypatch.setenv("CUTE_ARCH", arch)
    status, report = main(["doctor", "--self-test", "--quick"]), capsys.readouterr().out
    assert status == 0, report
    assert f"Target      {arch}" in report and report.count("model and NumPy") >= 8
    assert "Timings" not in report


@pytest.mark.gpu
def test_the_quick_checks_pass_on_the_gpu(capsys):
    status, report = main(["doctor", "--self-test", "--quick"]), capsys.readouterr().out
    assert status == 0, report
    assert "GPU and model" in report and "TFLOP/s" in report
