"""The shorter list of LLVM's passes gives the instructions that its default list does."""

import re
from collections import Counter

import pytest

import cute
from cute import kernels
from cute.dialects.targets.nvidia import codegen, nvptx
from cute.isa.target import named


def matrix(dtype):
    make = cute.runtime.make_fake_compact_tensor
    return make(dtype, (512, 512), stride_order=(1, 0), assumed_align=16)


@pytest.mark.parametrize(
    "function, dtypes",
    [
        (kernels.softmax, [cute.BFloat16]),  # It has packed arithmetic.
        (kernels.softmax, [cute.Float64]),  # It calls libdevice.
        pytest.param(kernels.gemm, [cute.Float16] * 2, marks=pytest.mark.slow),
    ],
)
def test_the_same_instructions_as_the_default_passes(monkeypatch, function, dtypes):
    text = kernels.compile(function, *map(matrix, dtypes), arch="sm_80").mlir

    def instructions():
        ptx = nvptx.to_ptx(text, named("sm_80"))
        return Counter(re.findall(r"^\t(?:@\S+ )?([a-z][\w.]+)", ptx, re.MULTILINE))

    own = instructions()
    monkeypatch.setattr(codegen, "pipeline", lambda *_, **__: "default<O3>")
    assert own == instructions() and own.total() > 100
