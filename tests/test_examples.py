"""Each example checks its own result."""

import runpy
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).resolve().parents[1] / "examples"
NAMES = sorted(path.name for path in FOLDER.glob("*.py"))


@pytest.mark.parametrize("name", NAMES)
def test_example(name, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    assert f"[{name}]({name})" in (FOLDER / "README.md").read_text()
    runpy.run_path(str(FOLDER / name), run_name="__main__")
