"""Results on disk, and compiling in other processes."""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cute
from cute import cli
from cute.autotune import storage
from cute.autotune.workers import Workers
from cute.compiler import program
from tests.autotune.support import arrays, tuned

SCRIPT = """
import cute, numpy as np
print("started")

def gain(n):
    return {gains}[n]

@cute.autotune({{"n": {candidates}}})
@cute.jit
def fill(y, n: cute.Constexpr):
    assert n < 2
    y[0] = gain(n) // 10

fill(y := np.zeros(1, np.int32))
print(y[0])
"""


def test_a_winner_is_kept_until_what_it_depends_on_changes(searches, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("cute.autotune.candidates.cores", lambda: 1)
    steps = [
        ("", [10, 10], [0, 1], 1),
        ("# Moved.\n", [10, 10], [0, 1], 1),
        ("", [20, 20], [0, 1], 2),
        ("", [20, 20], [0, 1, 2], 3),
    ]
    for number, (prefix, gains, candidates, count) in enumerate(steps):
        script = tmp_path / f"script{number}.py"
        script.write_text(prefix + SCRIPT.format(gains=gains, candidates=candidates))
        runpy.run_path(str(script))
        assert len(searches) == count and capsys.readouterr().out.split()[1] == str(gains[0] // 10)
    for options, count in [({}, 4), ({}, 4), ({"rtol": 0}, 5), ({"reference": None}, 6)]:
        tuned("works", **options)(*arrays())
        assert len(searches) == count


def test_clearing_the_cache_keeps_the_results(folder, monkeypatch):
    tuned("works")(*arrays())
    monkeypatch.setenv("CUTE_CACHE_DIR", str(folder))
    cli.main(["cache", "clear"])
    assert len(list(folder.glob("v1/*"))) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:50],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"microseconds": null', '"microseconds": 0'),
        lambda text: json.dumps(json.loads(text) | {"trials": []}),
    ],
)
def test_a_damaged_file_is_replaced(damage, folder, searches):
    tuned("works", "hoards")(*arrays())
    [file] = folder.glob("v1/*")
    file.write_text(damage(file.read_text()))
    with pytest.warns(UserWarning, match="tuning again"):
        tuned("works", "hoards")(*arrays())
    assert tuned("works", "hoards").tune(*arrays()).best == {"how": "works"} and len(searches) == 2


def test_a_folder_that_cannot_be_written_gives_a_warning(folder):
    folder.touch()
    x, y = arrays()
    with pytest.warns(UserWarning, match="CUTE_TUNING_DIR"):
        tuned("works")(x, y)
    assert np.array_equal(y, 2 * x)


def test_version_1_is_read_and_written(folder, monkeypatch):
    pinned = Path(__file__).with_name("version_1")
    key = storage.Key("double", "NVIDIA H200", "x f32 (100,):(1,); y f32 (100,):(1,)", "c0de" * 16)
    with monkeypatch.context() as patch:
        patch.setenv("CUTE_TUNING_DIR", str(pinned))
        report = storage.load(key, [{"threads": n} for n in (32, 256, 2048)])
        text = storage.file_of(key).read_text()
    assert report.best == {"threads": 256} and report.trials[2].dropped == "unfit"
    storage.save(key, report)
    assert storage.file_of(key).read_text() == text


def test_the_default_workers_do_not_run_the_script_again(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.format(gains=[10, 10], candidates=[0, 1]))
    root = str(Path(cute.__file__).parents[1])
    done = subprocess.run(
        [sys.executable, script], env=os.environ | {"PYTHONPATH": root}, capture_output=True
    )
    assert (done.stdout, done.stderr) == (b"started\n1\n", b"")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_process_pool_compiles_with_no_disk_cache(method, monkeypatch):
    tuned("works")(*arrays(3))  # This links the CPU executor while there is a cache.
    monkeypatch.setenv("CUTE_CACHE_MB", "0")
    x, y = arrays()
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        pool.submit(int).result()
        monkeypatch.setattr(program, "compile_host", None)
        tuned("works", executor=pool)(x, y)
    assert np.array_equal(y, 2 * x)


def test_workers_survive_a_crash_and_stop_at_once():
    with Workers() as workers:
        with pytest.raises(cute.ToolchainError, match="status 3"):
            workers.submit(os._exit, 3).result()
        with pytest.raises(ValueError):
            workers.submit(int, "x").result()
        worker = workers.submit(os.getpid).result()
        workers.submit(time.sleep, 60)
        start = time.monotonic()
    assert time.monotonic() - start < 30
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)
