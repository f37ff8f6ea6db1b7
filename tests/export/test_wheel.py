"""The example package: its wheel is built, audited, and run where opencute is not installed."""

import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.export.support import ROOT, needs_cc, run

pytestmark = [needs_cc, pytest.mark.slow]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = shutil.copytree(ROOT / "examples/wheel", tmp_path_factory.mktemp("wheel") / "source")
    run(
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--skip-dependency-check",
        source,
    )
    (built,) = source.glob("dist/*.whl")
    return built


def link_with_dependencies(name, site, extras=()):
    """Installing torch again would take minutes, so this environment's copy is linked instead."""
    distribution = metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(distribution.locate_file(top))
    for each in map(Requirement, distribution.requires or ()):
        if not each.marker or any(each.marker.evaluate({"extra": x}) for x in ("", *extras)):
            link_with_dependencies(each.name, site, each.extras)


def test_auditwheel_accepts_it(wheel):
    said = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).split())
    consistent = re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)', said)
    assert "py3-none-manylinux_2_28" in wheel.name and int(consistent[1]) <= 28


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_runs_with_only_torch_and_tvm_ffi(wheel, device, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path}))
    for name in ("torch", "apache-tvm-ffi"):
        link_with_dependencies(name, site)
    python = tmp_path / "bin/python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-index",
        wheel,
        PYTHONPATH="",
    )
    check = ROOT / "examples/wheel/check.py"
    assert "are right" in run(python, check, device, cwd=tmp_path, PYTHONPATH="")
    assert subprocess.run([python, "-Ic", "import cute"]).returncode
