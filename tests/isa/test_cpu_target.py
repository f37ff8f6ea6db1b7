"""`CUTE_ARCH` chooses the GPU that the CPU stands for."""

import numpy as np
import pytest

import cute
from cute.kernels.variants import machine_of
from cute.runtime import dlpack


def traced_for():
    @cute.jit
    def host(out):
        out[0] = cute.arch.target().generation
        out[1] = cute.utils.HardwareInfo().get_arch() == cute.arch.target().name

    host(out := np.zeros(2, np.int32))
    return out.tolist()


@pytest.mark.parametrize(("name", "generation"), [("", 90), ("sm_100f", 100), ("sm_80", 80)])
def test_jit_functions_and_the_library_follow_it(monkeypatch, name, generation):
    monkeypatch.setenv("CUTE_ARCH", name)
    assert traced_for() == [generation, 1]
    assert machine_of((dlpack.CPU, 0)).target.generation == generation


def test_an_unknown_name_is_refused(monkeypatch):
    monkeypatch.setenv("CUTE_ARCH", "sm_1000")
    with pytest.raises(cute.ArchitectureError, match="CUTE_ARCH is 'sm_1000'"):
        traced_for()
