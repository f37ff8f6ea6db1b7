"""The examples in docstrings and the README run, public names exist, and the package installs."""

import doctest
import importlib
import pkgutil
import re
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import cute

ROOT = Path(__file__).resolve().parents[1]
MISSING_EXTRAS = tuple(f"cute.{name}" for name in ("jax", "transformers") if not find_spec(name))
MODULES = [
    each.name
    for each in pkgutil.walk_packages(cute.__path__, "cute.", onerror=lambda _: None)
    if each.name != "cute.__main__" and not each.name.startswith(MISSING_EXTRAS)
]
COMPILE_KERNELS = "cute.autotune", "cute.compiler", "cute.kernels", "cute.testing", "cute.tile"


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_docstring_examples(compiles):
    names = {"cute": cute, "np": np, "tile": cute.tile, "torch": torch}
    results = [
        doctest.testmod(module, extraglobs=names, optionflags=doctest.ELLIPSIS)
        for module in map(importlib.import_module, MODULES)
        if module.__name__.startswith(COMPILE_KERNELS) == compiles
    ]
    assert sum(each.attempted for each in results) > 40 and not any(each.failed for each in results)


def test_readme_example(tmp_path, capsys):
    script = tmp_path / "example.py"
    script.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
    runpy.run_path(str(script))
    assert capsys.readouterr().out == "True True\n"


def test_every_public_name_is_exported():
    for name in ("algorithm", "atom", "compiler", "foreign", "math", "pictures", "tensor"):
        assert set(cute._DEFERRED[name]) == set(importlib.import_module(f"cute.{name}").__all__)
    assert all(hasattr(cute, name) for name in cute.__all__)


def test_the_demo_runs_when_installed_from_a_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    unwanted = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "docs")
    shutil.copytree(ROOT, source, symlinks=True, ignore=unwanted)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source]
    subprocess.run(install, check=True)
    shutil.rmtree(source)
    script = (
        "import cute.cli, cute.dialects; print(cute.dialects.__file__); cute.cli.main(['demo'])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=site, text=True)
    assert output.startswith(str(site)) and "CUBIN" in output


def test_every_promised_name_exists_and_is_documented():
    if not (file := ROOT.parent / "shared/api/names.txt").exists():
        pytest.skip("the list of names is not beside this checkout")
    things = {name: getattr(cute, name) for name in file.read_text().split()}
    assert things.keys() <= set(cute.__all__)
    assert [name for name, thing in things.items() if not thing.__doc__] == []
