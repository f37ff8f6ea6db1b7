"""The worked examples of docs/architecture.md: an op, a pass and a back end."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import cute
from cute import tile
from cute.dialects.ir.definitions import OPS
from cute.tile import compiler
from cute.tile.ir.definition import DEFINITIONS
from cute.tile.ir.editing import InsertionPoint
from tests.tile.support import instructions, numbers, run

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.setenv("CUTE_CACHE_MB", "0")
    names = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        exec(code, names)
    yield names
    del OPS["tile.square"], DEFINITIONS["tile.square"]


@pytest.mark.parametrize("is_checked", [False, True], ids=["as loops", "on the executor"])
def test_a_new_op_needs_only_its_own_file(examples, is_checked):
    square = examples["square"]

    def kernel(x, out):
        tile.store(out, square(tile.load(x, shape=(64, 64)).T))

    x, out = numbers(64, 64), torch.zeros(64, 64).half()
    with cute.testing.checked() if is_checked else nullcontext():
        run(kernel, x, out)
    assert torch.equal(out, x.T * x.T)


def test_a_minimal_back_end_and_a_new_pass(examples, monkeypatch):
    def double_barriers(kernel, backend):
        for node in kernel.ops("tile.barrier"):
            InsertionPoint.before(node).add("tile.barrier")

    def kernel(a, out):
        acc = tile.zeros((32, 32))
        for k in tile.pipelined(2):
            part = tile.load(a, (0, 32 * k), (32, 32))
            acc = tile.gemm(part, part.T, acc)
        tile.store(out, acc)

    def barriers(*more):
        class Backend(examples["Minimal"]):
            def passes(self):
                return [*super().passes(), *more]

        monkeypatch.setattr(compiler, "backend_for", Backend)
        a, out = numbers(32, 64), torch.zeros(32, 32)
        with cute.testing.checked():
            function = run(kernel, a, out)
        assert torch.equal(out, a.float() @ a.float().T) and not instructions(function)["mma"]
        return function.mlir.count("isa.barrier_sync")

    assert barriers() == barriers(double_barriers, examples["merge_barriers"]) > 0
    assert barriers(double_barriers) == 2 * barriers()
