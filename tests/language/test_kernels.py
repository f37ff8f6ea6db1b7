import pytest
import torch

import cute
from tests.language.case import CASES, make_case


def targets(needs):
    """The first architecture that has the case's instructions, Hopper, and the latest ones."""
    return {needs, "sm_90a"} | (set() if needs == "sm_90a" else {"sm_100a", "sm_120a"})


@pytest.mark.parametrize("name", CASES)
def test_compiles(name):
    needs, make = CASES[name]
    case = make()
    arguments = [case.wrap(array) for array in (*case.inputs, torch.zeros_like(case.expected))]
    for arch in targets(needs) | ({"sm_89"} if needs == "sm_80" else set()):
        compiled = cute.compile[cute.GPUArch(arch)](case.function, *arguments)
        assert f".target {arch}\n" in compiled.ptx
        assert compiled.cubin.startswith(b"\x7fELF")
        assert ".local" not in compiled.ptx


@pytest.mark.parametrize("name", CASES)
def test_runs(name, device):
    case = make_case(name)
    assert torch.equal(case.run(device), case.expected)
