"""The disk cache: never stale, and safe among processes that come and go."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import cute
from cute.dialects.targets.nvidia import nvptx, ptxas
from cute.runtime import cache, objects, versions
from tests.helpers import compile_kernel, fake, refused


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_CACHE_DIR", str(tmp_path / "my cache"))
    return tmp_path / "my cache"


def test_what_is_damaged_is_built_again(folder):
    assert [cache.cached("x", ["key"], lambda new=new: new) for new in (b"a", b"b")] == [b"a", b"a"]
    (entry,) = cache.entries()
    for number, damage in enumerate([b"", entry.file.read_bytes()[:-1] + b"z"]):
        entry.file.write_bytes(damage)
        assert cache.cached("x", ["key"], lambda number=number: b"%d" % number) == b"%d" % number


def test_a_folder_that_cannot_be_written_only_warns(folder, monkeypatch):
    def full(self, contents):
        self.touch()
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(match="No space left"):
        patch.setattr(Path, "write_bytes", full)
        assert cache.cached("x", [1], lambda: b"a") == b"a"
    assert cache.entries() == []
    monkeypatch.setenv("CUTE_CACHE_DIR", __file__)
    with pytest.warns(match="CUTE_CACHE_DIR"):
        assert cache.cached("x", [1], lambda: b"b") == b"b"


def test_the_size_is_bounded_and_other_files_are_left_alone(folder, monkeypatch):
    monkeypatch.setenv("CUTE_CACHE_MB", "1")
    (folder / "a").mkdir(parents=True)
    (notes := folder / "a" / "notes.txt").write_bytes(bytes(1 << 20))
    for number in range(300):
        cache.cached("x", [number], lambda: bytes(10_000))
    assert 1 << 19 < sum(entry.size for entry in cache.entries()) <= 1 << 20
    assert cache.cached("x", [299], bytes) and notes.exists()
    monkeypatch.setenv("CUTE_CACHE_MB", "lots")
    with refused(cute.ArgumentError, "CUTE_CACHE_MB is 'lots'"):
        cache.cached("x", [0], bytes)


@pytest.fixture
def builds(folder, monkeypatch):
    """Compiles a kernel, and says which back ends ran."""
    ran = []
    for module, name in [(nvptx, "to_ptx"), (ptxas, "assemble")]:
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=original, n=name: (ran.append(n), f(*a))[1])

    def build(value=1, arch="sm_90a", options=()):
        ran.clear()
        kernel = cute.kernel(lambda x: x.fill(value))
        host = cute.jit(lambda x: kernel(x).launch())
        assert cute.compile[(cute.GPUArch(arch), *options)](host, fake((4,))).cubin
        return ran.copy()

    return build


def test_whatever_changes_builds_again(builds, monkeypatch, tmp_path):
    both = ["to_ptx", "assemble"]
    assert (builds(), builds()) == (both, [])
    assert builds(value=2) == builds(arch="sm_80") == builds(options=[cute.OptLevel(1)]) == both
    assert builds(options=[cute.PtxasOptions("-dlcm=cg")]) == ["assemble"]
    (other := tmp_path / "ptxas").write_text(f'#!/bin/sh\nexec "{ptxas.find_ptxas()}" "$@"')
    other.chmod(0o755)
    monkeypatch.setattr(ptxas, "find_ptxas", lambda: str(other))
    assert (builds(), builds()) == (["assemble"], [])
    monkeypatch.setattr(versions, "of_compiler", lambda: "another")
    assert builds() == both


def test_host_code_is_for_one_processor(folder, monkeypatch):
    def hosts():
        assert cute.compile(cute.jit(lambda n: n + 1), 1)(2) == 3
        return [entry.kind for entry in cache.entries() if entry.kind != "trace"]

    assert hosts() == hosts() == ["host"]
    monkeypatch.setattr(objects, "processor", lambda: "another")
    assert hosts() == ["host", "host"]


def test_a_package_that_was_edited_while_it_ran_shares_nothing(monkeypatch):
    fresh = versions.of_compiler.__wrapped__
    monkeypatch.setattr(cute.errors, "IMPORTED_AT", time.time())
    assert fresh() == fresh()
    monkeypatch.setattr(cute.errors, "IMPORTED_AT", 0)
    assert fresh() != fresh()


def test_a_linked_file_is_part_of_the_key(folder, tmp_path):
    file = tmp_path / "code.ll"
    value = cute.ffi(name="value", return_type=cute.Int32, source=file)
    for number in (12345, 54321):
        file.write_text(f"define i32 @value() {{ ret i32 {number} }}")
        assert str(number) in compile_kernel(lambda x: x.fill(value()), fake((1,), cute.Int32)).ptx


SCRIPT = """
import sys, numpy as np, cute
from gain import gain

@cute.jit
def fill(x, width: cute.Constexpr):
    x[0] = gain() * width

for width in map(int, sys.argv[1:]):
    fill(x := np.zeros(1, np.int32), width)
    print(x[0], flush=True)
"""


@pytest.fixture
def start(folder, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "gain.py").write_text("GAIN = 2\ndef gain(): return GAIN")
    environment = os.environ | {"PYTHONPATH": str(Path(cute.__file__).parents[1])}
    return lambda *widths: subprocess.Popen(
        [sys.executable, "-B", tmp_path / "script.py", *map(str, widths)],
        stdout=subprocess.PIPE,
        env=environment,
    )


def results(process):
    return list(map(int, process.communicate()[0].split()))


def test_a_second_process_is_served_from_disk_unless_a_callees_global_changed(start, tmp_path):
    assert results(start(48, 80)) == [96, 160]
    files = {entry.file.stat().st_ino for entry in cache.entries()}
    assert results(start(80, 48, 80)) == [160, 96, 160]
    assert len(files) == 4 and files == {entry.file.stat().st_ino for entry in cache.entries()}
    (tmp_path / "gain.py").write_text("GAIN = 5\ndef gain(): return GAIN")
    assert results(start(48)) == [240]


def widths_filled(widths, progress):
    fill = cute.jit(lambda x, width: x.__setitem__(0, width.start))
    for width in widths:
        fill(x := np.zeros(1, np.int32), range(width, 0))
        assert x[0] == width
        progress.send(width)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_many_processes_of_which_some_are_killed(folder):
    fork, pipes = multiprocessing.get_context("fork"), [multiprocessing.Pipe() for _ in range(17)]
    processes = [
        fork.Process(target=widths_filled, args=([*range(8), 100 + rank], pipes[rank][1]))
        for rank in range(16)
    ]
    for process in processes:
        process.start()
    for rank in range(0, 16, 3):
        pipes[rank][0].recv()
        processes[rank].kill()
    for rank, process in enumerate(processes):
        process.join()
        assert process.exitcode == 0 or rank % 3 == 0
    assert len(cache.entries()) >= 8 + 10
    widths_filled([*range(8), *range(100, 116)], pipes[16][1])


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@pytest.mark.slow
def test_compiles_leave_no_threads_or_memory_behind(folder):
    def compile_and_drop(numbers):
        for number in numbers:
            compiled = cute.compile(cute.jit(lambda n: n + number), 1)  # noqa: B023
            assert compiled(1) == number + 1
            dropped.append(weakref.ref(compiled))
        gc.collect()
        return len(os.listdir("/proc/self/task")), resident_megabytes()

    dropped = []
    before, after = compile_and_drop(range(100)), compile_and_drop(range(100, 400))
    assert after[0] == before[0] and after[1] < before[1] + 20
    assert not any(each() for each in dropped[:-1])


def test_memory_is_flat_over_a_million_calls():
    torch = pytest.importorskip("torch")
    first, x = cute.jit(lambda x, n: x[0] + n), torch.ones(1)
    compiled, sizes = cute.compile(first, x, 1), []
    for count in (1000, 500_000):
        assert sum(first(x, 1) + compiled(x, 2) for _ in range(count)) == 5 * count
        sizes.append(resident_megabytes())
    assert sizes[1] < sizes[0] + 1


def test_threads_make_the_first_call_at_once(folder):
    compiled = cute.compile(cute.jit(lambda x, n: x.__setitem__(0, n)), np.zeros(1), 1)
    arrays, gate = np.zeros((8, 1)), threading.Barrier(8)
    threads = [
        threading.Thread(target=lambda n=n: (gate.wait(), compiled(arrays[n], n))) for n in range(8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert arrays[:, 0].tolist() == list(range(8))


def test_a_forked_child_compiles_and_nothing_starts_cuda(folder):
    script = """
import os, cute
from tests.helpers import compile_kernel, fake
from cute.runtime import driver
driver.library = None
assert compile_kernel(lambda x: x.fill(1), fake((4,))).cubin
if (child := os.fork()) == 0:
    assert compile_kernel(lambda x: x.fill(2), fake((4,))).cubin
    os._exit(cute.compile[cute.GPUArch("sm_80")](cute.jit(lambda n: n - 1), 1)(8))
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_the_module_does_not_depend_on_who_asks_for_it():
    function = cute.jit(lambda n: n + 1)
    first = cute.compile(function, 1).mlir
    assert cute.compile(function, 2).mlir == first
