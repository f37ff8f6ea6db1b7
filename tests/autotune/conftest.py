import pytest

from cute.autotune import decorator, search


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_TUNING_DIR", str(tmp_path / "tuning"))
    monkeypatch.setattr(search, "_SECONDS_FOR_MORE_ROUNDS", 0.01)
    return tmp_path / "tuning"


@pytest.fixture
def searches(monkeypatch):
    """Gets an item for each search."""
    made = []
    monkeypatch.setattr(decorator, "search", lambda *args: made.append(1) or search.search(*args))
    return made
