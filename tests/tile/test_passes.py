"""Each pass alone, through `cute opt` and FileCheck; and that its printed output loses nothing."""

import re
import shlex
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

import cute
from cute import cli, tile
from cute.isa.target import named
from cute.tile.compiler import pass_summaries, run_through
from tests.tile.support import compiled, numbers

FILES = sorted(Path(__file__).with_name("passes").glob("*.mlir"))
AMD_FILES = sorted(Path(__file__).with_name("passes").glob("amd/*.mlir"))
RUNS = [
    pytest.param(file, *found, id=f"{file.stem} {found[1].split()[-1]}")
    for file in FILES + AMD_FILES
    for found in re.findall(r"// RUN: cute (.*) \| FileCheck (.*)", file.read_text())
]


def opt(capfd, *arguments):
    status = cli.main([str(each) for each in arguments])
    return status, *capfd.readouterr()


@pytest.mark.parametrize(("file", "command", "options"), RUNS)
def test_a_pass_with_filecheck(capfd, file, command, options):
    filecheck = Path(find_spec("llvm").submodule_search_locations[0], "bin", "FileCheck")
    if not filecheck.exists():
        pytest.skip("this LLVM has no FileCheck")
    words, checks = ([file if x == "%s" else x for x in shlex.split(y)] for y in (command, options))
    status, printed, errors = opt(capfd, *words)
    assert not status, errors
    printed = re.sub(r" loc\([^()]*\)", "", printed)
    result = subprocess.run(
        [filecheck, "--dump-input=never", *checks], input=printed, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_every_pass_is_listed_and_has_a_file(capfd):
    printed = "".join(
        opt(capfd, "opt", "--list-passes", "--arch", x)[1] for x in ("sm_90a", "sm_100a")
    )
    assert {x.split()[0] for x in printed.splitlines()} == {x.name.split(".")[0] for x in FILES}
    of_amd = pass_summaries(named("gfx942")).keys() - pass_summaries(named("sm_90a")).keys()
    assert of_amd == {x.stem for x in AMD_FILES}


def attends(q, k, out):
    queries, acc = tile.load(q, (0, 0), (128, 64)), tile.zeros((128, 64))
    for step in tile.pipelined(k.shape[0] // 64, stages=2, overlap=True, alternate=True):
        scores = queries @ tile.load(k, (step * 64, 0), (64, 64)).T
        weights = (scores - scores.max(0, keepdims=True)).to(cute.Float16)
        acc = tile.gemm(weights, tile.load(k, (step * 64, 64), (64, 64)), acc)
    tile.store(out, acc.to(cute.Float16), (cute.arch.block_idx()[0] * 128, 0))


@pytest.mark.parametrize(
    "arch", ["sm_80", "sm_90a", pytest.param("sm_100a", marks=pytest.mark.slow)]
)
def test_printing_and_parsing_after_every_pass_gives_the_same_ptx(capfd, tmp_path, arch):
    arrays = [numbers(256, 128) for _ in range(3)]
    function = compiled(attends, *arrays, arch=arch, block=256, grid=2, persistent=2)
    (file := tmp_path / "traced.mlir").write_text(function.tile_mlir)
    _, ptx, dumps = opt(capfd, "opt", file, "--arch", arch, "--print-after-all")
    assert ptx == function.ptx
    assert re.findall(r"IR Dump After (\S+)", dumps) == list(pass_summaries(named(arch)))
    file.write_text(run_through(function.tile_mlir, named(arch), "specialize-warps"))
    assert opt(capfd, "opt", file, "--arch", arch)[1] == function.ptx


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("fuse", "no pass named 'fuse'"),
        ("", "no pass named ''"),
        ("select-mma,canonicalize", "--passes canonicalize,select-mma"),
    ],
)
def test_bad_pass_lists_are_refused(capfd, passes, message):
    status, _, errors = opt(capfd, "opt", FILES[0], "--passes", passes)
    assert status and message in errors


@pytest.mark.parametrize(("first", "second"), [("gfx942", "sm_90a"), ("sm_90a", "gfx942")])
def test_a_module_that_was_printed_for_another_target_is_refused(capfd, tmp_path, first, second):
    text = run_through(
        FILES[0].with_name("select-mma.mlir").read_text(), named(first), "insert-conversions"
    )
    (file := tmp_path / "printed.mlir").write_text(text)
    status, _, errors = opt(capfd, "opt", file, "--arch", second)
    assert status and f"passes for '{first}'" in errors and "the same --arch" in errors


def test_a_pass_does_not_run_twice():
    text = run_through(FILES[0].read_text(), target := named("sm_90a"), "select-mma")
    with pytest.raises(cute.ArgumentError, match="through canonicalize already"):
        run_through(text, target, "canonicalize")
