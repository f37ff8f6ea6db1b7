import pytest
import torch

import cute
from tests.language.case import CASES, make_case

LATER = ("sm_89", "sm_100a", "sm_120a")


def targets(name):
    """The first architecture that has the case's instructions, Hopper, and later ones.

    The cases of a family rotate through those, so that the family is compiled for all.
    """
    needs, maker = CASES[name][0], name.partition("-")[0]
    family = [x for x in CASES if x.partition("-")[0] == maker and CASES[x][0] == needs]
    later = {"sm_80": LATER, "sm_90a": ()}.get(needs, LATER[1:])
    if 0 < len(later) <= len(family):
        later = [later[family.index(name) % len(later)]]
    return {needs, "sm_90a", *later}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_compiles(name):
    case = CASES[name][1]()
    arguments = [case.wrap(array) for array in (*case.inputs, torch.zeros_like(case.expected))]
    for arch in targets(name):
        compiled = cute.compile[cute.GPUArch(arch)](case.function, *arguments)
        assert f".target {arch}\n" in compiled.ptx
        assert compiled.cubin.startswith(b"\x7fELF")
        assert ".local" not in compiled.ptx


@pytest.mark.parametrize("name", CASES)
def test_runs(name, device):
    case = make_case(name)
    assert torch.equal(case.run(device), case.expected)
