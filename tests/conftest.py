import gc
import os
import signal
from pathlib import Path

import pytest

import cute
from cute.frontend import tracing
from cute.kernels import variants
from cute.runtime import driver
from tests.fake_gpu import FakeDriver


def pytest_configure(config):
    """The tests keep compiled code and tuning results in the checkout, not among the user's."""
    os.environ["CUTE_CACHE_DIR"] = str(Path(config.rootpath, "build/cache"))
    os.environ["CUTE_TUNING_DIR"] = str(Path(config.rootpath, "build/tuning"))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take most of the GPU.


def pytest_collection_finish():
    """Each full collection would go through all of torch again."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not driver.has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def checked():
    with cute.testing.checked():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, checked):
    """Where a test's kernels run. On the CPU they must also pass every check."""
    return request.param


@pytest.fixture
def interruptible():
    """Makes SIGINT raise, even in a shell's background job, which starts with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def gpu(monkeypatch):
    """Puts a `FakeDriver` in place of the real one."""
    fake = FakeDriver()
    monkeypatch.setattr(driver, "library", lambda: fake.library)
    driver.device.cache_clear()
    variants.clear_caches()
    yield fake
    variants.clear_caches()
    driver.device.cache_clear()


@pytest.fixture
def traces(monkeypatch):
    """Has an item for each trace. A list in the traced function would itself be changing state."""
    made, original = [], tracing.trace

    def trace(*args, **kwargs):
        made.append(1)
        return original(*args, **kwargs)

    monkeypatch.setattr(tracing, "trace", trace)
    return made
