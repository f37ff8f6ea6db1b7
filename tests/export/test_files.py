"""A bundle on disk: how it is written, and what is refused when it is read."""

import json
import os
import platform
import re
import shutil
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import cute
from cute.export import load, save
from cute.export.manifest import digest
from cute.export.storage import BundleStore
from cute.runtime import cache
from tests.export.support import contents, fill, for_gpus, needs_cc, python, run
from tests.helpers import fake, refused

PINNED = Path(__file__).with_name("version_1")


def constant(number):
    return cute.compile(cute.jit(lambda n: n + number), 1)


def saved(compiled, folder):
    return json.loads(save(compiled, folder, "f", shared_library=False).read_text())


def test_what_was_compiled_decides_the_device_and_the_files(tmp_path):
    x = np.zeros(4, np.float32)
    for_hopper = cute.compile[cute.GPUArch("sm_90a")](fill, x)
    for_hopper(x)
    assert saved(for_hopper, tmp_path)["device"] == "cuda"
    assert contents(tmp_path).keys() == {"f.cubin", "f.ptx", "f.o", "f.h", "f.json"}
    assert (tmp_path / "f.cubin").read_bytes() == for_hopper.cubin
    saved(for_gpus("sm_90a", "sm_80"), tmp_path)
    assert sorted(tmp_path.glob("*.cubin")) == [tmp_path / f"f.sm_{n}.cubin" for n in (80, "90a")]
    assert saved(cute.compile(fill, fake((4,), cute.Float32)), tmp_path)["device"] == "cuda"
    assert saved(constant(1), tmp_path)["device"] == "cpu"
    assert contents(tmp_path).keys() == {"f.o", "f.h", "f.json"}


@needs_cc
def test_an_export_is_the_same_from_any_folder(tmp_path):
    script = """if True:
        import cute, numpy as np
        from support import fill
        x = np.zeros(4, np.float32)
        options = cute.GPUArch("sm_90a"), cute.GenerateLineInfo(), cute.EnableAssertions()
        cute.export.save(cute.compile[options](fill, x), "out", "gpu")
        cute.export.save(cute.compile(fill, x), "out", "cpu")
    """
    for seed, folder in enumerate(folders := [tmp_path / "one", tmp_path / 'an "other" é']):
        folder.mkdir()
        shutil.copy(Path(__file__).with_name("support.py"), folder)
        # The second must not find the first one's CUBIN, but may reuse the executor.
        for entry in cache.entries() if seed else ():
            if entry.kind in ("ptx", "cubin") and b"support.py" in entry.file.read_bytes():
                entry.file.unlink(missing_ok=True)
        python(script, cwd=folder, PYTHONHASHSEED=seed)
    first, second = (contents(folder / "out") for folder in folders)
    assert first == second and b"support.py" in first["gpu.cubin"]
    for store in (tmp_path.parent, Path(cute.__file__).parent):
        assert not any(bytes(store) in each for each in first.values())


@needs_cc
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it looks for x86's extensions")
def test_exported_code_is_for_any_processor_and_shows_three_symbols(tmp_path):
    saved(cute.compile(fill, np.zeros(4, np.float32)), tmp_path)
    code = run("objdump", "-d", "--no-show-raw-insn", tmp_path / "f.o")
    assert "mulss" in code and not re.search(r"\t(v[a-z]{3,}|popcnt|s[ha][lr]x)", code)
    symbols = run("nm", "-g", "--defined-only", tmp_path / "f.o").split()[2::3]
    assert sorted(symbols) == ["__tvm_ffi_f", "f_last_error", "f_launch"]


@needs_cc
def test_exporting_again_loads_anew(tmp_path):
    loaded = [load(save(constant(n), tmp_path, "f").parent, "f") for n in (1, 2)]
    assert [each(10) for each in loaded] == [11, 12]


@needs_cc
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_step_leaves_the_old_bundle_or_the_new(tmp_path):
    old, new = (contents(save(constant(n), tmp_path / str(n), "f").parent) for n in (1, 2))
    store, seen = BundleStore(tmp_path / "shared", "f"), []

    def die_at(last):
        steps = count()

        def step(real, *args, **kwargs):
            return os._exit(1) if next(steps) == last else real(*args, **kwargs)

        for name in ("rename", "replace", "unlink", "mkdir", "rmdir", "fsync"):
            setattr(os, name, partial(step, getattr(os, name)))

    for last in count():
        store.write(old)
        assert contents(store.folder) == old
        if not (child := os.fork()):
            try:
                die_at(last)
                store.write(new)
            finally:
                os._exit(0)
        was_killed = os.waitpid(child, 0)[1]
        seen.append(load(store.folder, "f")(0))
        visible = {each.name: each.read_bytes() for each in store.folder.glob("f.*")}
        if visible.keys() & {"f.h", "f.json"}:
            assert visible.items() <= old.items() or visible.items() <= new.items()
        if not was_killed:
            break
    assert seen == sorted(seen) and seen.count(1) > 3 < seen.count(2)
    assert contents(store.folder) == new


def test_files_that_are_not_the_bundles_are_kept(tmp_path):
    (tmp_path / "f.h").write_text("mine")
    with refused(cute.ArgumentError, "would replace f.h"):
        saved(constant(1), tmp_path)
    assert contents(tmp_path) == {"f.h": b"mine"}
    (tmp_path / "f.h").rename(tmp_path / "f.c")
    manifest = saved(for_gpus("sm_80"), tmp_path)
    (tmp_path / "f.ptx").write_text("edited")
    (tmp_path / "notes").write_text("mine")
    manifest["files"]["notes"] = digest(b"mine")
    (tmp_path / "f.json").write_text(json.dumps(manifest))
    saved(constant(1), tmp_path)
    assert contents(tmp_path).keys() == {"f.c", "f.ptx", "notes", "f.o", "f.h", "f.json"}


@needs_cc
def test_a_damaged_bundle_is_refused_and_can_be_exported_again(tmp_path):
    (compiled,) = for_gpus("sm_90a")
    good = contents(save(compiled, tmp_path, "f").parent)
    for name, whole in good.items():
        for broken in (whole[: len(whole) // 2], whole.replace(b"f", b"g", 3), None):
            (tmp_path / name).unlink() if broken is None else (tmp_path / name).write_bytes(broken)
            with refused(cute.ArgumentError, name, at="load("):
                load(tmp_path, "f")
        (tmp_path / name).write_bytes(whole)
    (tmp_path / "f.json").write_bytes(good["f.json"][:100])
    assert contents(save(compiled, tmp_path, "f").parent) == good


def test_bundles_that_are_not_for_this_reader(tmp_path, monkeypatch):
    manifest = saved(constant(1), tmp_path)
    with refused(cute.ArgumentError, "has no f.so"):
        load(tmp_path, "f")
    shutil.copy(tmp_path / "f.json", tmp_path / "g.json")
    with refused(cute.ArgumentError, "of the bundle 'f'"):
        load(tmp_path, "g")
    with refused(cute.ArgumentError, "cannot read"):
        load(tmp_path / "nowhere", "f")
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with refused(cute.ArchitectureError, "this machine is linux-riscv64"):
        load(tmp_path, "f")
    for change, phrase in [({"format_version": 3}, "version 3"), ({"device": "cuda"}, "checksum")]:
        (tmp_path / "f.json").write_text(json.dumps(manifest | change))
        with refused(cute.ArgumentError, phrase):
            load(tmp_path, "f")


@pytest.mark.parametrize("name", ["", "../f", "a.b", "1f", "f\n", "é", "f" * 101, None])
def test_names_are_validated(tmp_path, name):
    with refused(cute.ArgumentError, "cannot be named"):
        save(None, tmp_path, name)
    with refused(cute.ArgumentError, "cannot be named"):
        load(tmp_path, name)


def test_what_cannot_be_exported_writes_nothing(tmp_path, monkeypatch):
    other = cute.compile[cute.GPUArch("sm_86")](fill, fake((4,), cute.Float32))
    for compiled, phrase in [
        (fill, "cannot export"),
        ([], "cannot export"),
        (for_gpus("sm_80", "sm_80"), "sm_80, sm_80"),
        ([constant(1), other], "differ in their arguments"),
        (cute.compile(cute.jit(lambda: cute.Int32)), "no bundle can hold"),
    ]:
        with refused(cute.ArgumentError, phrase):
            saved(compiled, tmp_path)
    for command, phrase in [("no-such-cc", "no C compiler"), ("false", "could not link")]:
        monkeypatch.setenv("CC", command)
        with refused(cute.ToolchainError, phrase, "shared_library=False"):
            save(constant(1), tmp_path, "f")
    assert not contents(tmp_path)
    (tmp_path / "file").touch()
    with refused(cute.ArgumentError, "cannot write"):
        saved(constant(1), tmp_path / "file")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundle is for x86-64")
def test_a_bundle_of_format_version_1_still_runs():
    """It was exported once, and must never be replaced. Its function was::

    def scale(x, y, terms, bias=None, *, factor: Float32 = 2.0, sign: Constexpr = -1):
        y[i] = sign * factor * x[i] + terms[0] + terms[1]  # out_idx=[1]
    """
    scale, x = load(PINNED, "scale"), np.arange(3, dtype=np.float32)
    assert scale(x, (1, 10)).tolist() == [11, 9, 7]
    assert scale(x, [0, 0], None, factor=3, sign=-1).tolist() == [0, -3, -6]
    with refused(cute.ArgumentError, "must hold Float32"):
        scale(x.astype(np.int32), (1, 10))


def test_a_manifest_that_cannot_be_read_vouches_for_no_file(tmp_path):
    saved(constant(1), tmp_path)
    (tmp_path / "f.json").write_bytes((tmp_path / "f.json").read_bytes()[:100])
    (tmp_path / "f.h").write_text("mine")
    with refused(cute.ArgumentError, "would replace f.h"):
        saved(constant(1), tmp_path)
    assert (tmp_path / "f.h").read_text() == "mine"
