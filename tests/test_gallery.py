"""Each program of the gallery checks its own result."""

import runpy
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).resolve().parents[1] / "examples" / "gallery"


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.py")))
def test_program(name, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    assert f"(gallery/{name})" in (FOLDER.parent / "README.md").read_text()
    runpy.run_path(str(FOLDER / name), run_name="__main__")
