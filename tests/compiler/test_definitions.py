"""A function's source, its annotations, and copies of it."""

import copy
import importlib
import linecache
import pickle
import sys
import typing
import zipfile
from typing import Annotated, NewType, Optional

import numpy as np
import pytest

import cute
from tests.fuzz.semantics import run_cell
from tests.helpers import refused

FACTORY = """import cute
def make():
    @cute.jit
    def f(n):
        total = n + 1
        if False:
            total += 5
        for i in (1, 2):
            total += i
            total *= 2
        return total
    return f
"""
EDITS = [
    ("n + 1", "n * 1000"),
    ("n + 1", "n - 1"),
    ("n + 1", "n + 1.5"),
    ("False", "True"),
    ("    total *= 2", "total *= 2"),
    ("import cute\n", "import cute\n\n\n"),
    (FACTORY, "def ("),
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a text as a module, and gives that and its file."""

    def load(text):
        (file := tmp_path / "edited.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("edited"), file

    yield load
    sys.modules.pop("edited", None)


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_an_edit_after_the_import_changes_nothing(load, old, new):
    module, file = load(FACTORY)
    file.write_text(FACTORY.replace(old, new))
    assert module.make()(5) == 32


def test_a_cell_that_was_replaced_changes_nothing():
    make = run_cell(FACTORY, "<cell>", {"__name__": "cell"})["make"]
    run_cell(FACTORY.replace("n + 1", "n * 1000"), "<cell>", {})
    assert make()(5) == 32


def test_the_text_that_was_imported_is_still_used_if_it_was_seen(load):
    module, file = load(text := FACTORY.replace("False", "n > 0"))
    module.make()
    file.write_text(text.replace("n + 1", "n * 1000"))
    assert [module.make()(5), module.make()(-5)] == [52, -8]


def test_a_run_time_branch_whose_text_is_gone_is_refused(load):
    module, file = load(text := FACTORY.replace("False", "n > 0"))
    file.write_text(text.replace("n + 1", "n * 1000"))
    with pytest.raises(cute.TraceError):
        module.make()(5)


def test_a_zipped_module_in_latin_1(tmp_path, monkeypatch):
    text = "# coding: latin-1\nimport cute\n@cute.jit\ndef f(n):\n    return 1 if n else 2\n"
    text += "@cute.jit\ndef g(n):\n    return int(n)  # \xe9\n"
    with zipfile.ZipFile(archive := tmp_path / "code.zip", "w") as file:
        file.writestr("zipped_latin.py", text.encode("latin-1"))
    monkeypatch.syspath_prepend(archive)
    module = importlib.import_module("zipped_latin")
    del sys.modules["zipped_latin"]
    assert module.f(0) == 2
    with pytest.raises(cute.TraceError, match="int\\(n\\)  # \xe9"):
        module.g(1)


@pytest.mark.parametrize("line", [lambda: b"\xe9".decode(), lambda: "\udce9 = 1"])
def test_an_error_can_be_shown_whatever_its_source_is(monkeypatch, line):
    monkeypatch.setitem(linecache.cache, "nowhere.py", (line,))
    error = cute.CuteError("it failed", where=cute.errors.SourceLine("nowhere.py", 1))
    assert str(error).startswith("nowhere.py:1: it failed")


@cute.kernel
def set_one(x):
    x[0] = 1


@cute.autotune({"block": [1]})
@cute.jit
def tuned(x, block: cute.Constexpr):
    set_one(x).launch(block=block)


class Holder:
    @cute.jit
    def method(self, n):
        return n + 1


def plain(n):
    return n + 1


@pytest.mark.parametrize("function", [set_one, tuned, tuned.function, Holder.method])
def test_a_copy_of_a_function_is_that_function(function):
    assert pickle.loads(pickle.dumps(function)) is function
    assert copy.copy(function) is function and copy.deepcopy(function) is function


@pytest.mark.parametrize("function", [cute.jit(plain), Holder().method])
def test_a_function_with_no_name_of_its_own_is_pickled(function):
    assert function(1) == 2 and pickle.loads(pickle.dumps(function))(1) == 2


def test_what_cannot_be_pickled_says_so():
    local = cute.jit(lambda n: n + 1)
    compiled = cute.compile(local, 1)
    assert copy.copy(compiled)(1) == copy.deepcopy(compiled)(1) == 2
    for function in (local, compiled):
        with refused(pickle.PicklingError, "cannot be pickled"):
            pickle.dumps(function)


Wide = Annotated[cute.Int64, "a count"]


@pytest.mark.parametrize(
    "annotation",
    [
        Wide,
        Wide | None,
        Annotated[Optional["cute.Int64"], 1],
        NewType("Count", cute.Int64),
        "Wide",
        "Annotated[cute.Int64, Undefined]",
        "typing.Optional[Wide]",
        "typing.Union[None, 'Wide']",
    ],
    ids=str,
)
def test_a_wrapped_annotation_counts(annotation):
    @cute.jit
    def square(n: annotation):
        return n * n

    assert square(2**20) == 2**40


def test_a_wrapped_constexpr_counts():
    @cute.jit
    def kind(n: typing.Annotated[cute.Constexpr[int], "a size"]):
        return type(n)

    assert kind(1) is int


NEWER = {
    "alias": ((3, 12), "type Wide = cute.Int64\n@cute.jit\ndef f(n: Wide): return n * n"),
    "generic alias": ((3, 12), "type A[T] = T\n@cute.jit\ndef f(n: A[cute.Int64]): return n * n"),
    "generic": ((3, 12), "@cute.jit\ndef f[T](n: T): return 2**40 if T and n else n"),
    "generic class": (
        (3, 12),
        "class C[T]:\n @cute.jit\n def f[U](self, n: U): return 2**40 if n else n\nf = C().f",
    ),
    "deferred": ((3, 14), "@cute.jit\ndef f(n: cute.Int64, t: Unknown = None): return n * n"),
}


@pytest.mark.parametrize(("version", "text"), NEWER.values(), ids=NEWER)
def test_newer_syntax(version, text):
    if sys.version_info < version:
        pytest.skip(f"needs Python {version}")
    assert run_cell(text, "<newer>", {"cute": cute, "__name__": "cell"})["f"](2**20) == 2**40


class Scalar(np.float32):
    """As all of NumPy's scalars are since version 2.6."""

    def __dlpack__(self, **options):
        return np.asarray(self).__dlpack__(**options)


@pytest.mark.parametrize("scalar", [np.float32(2), Scalar(2)])
def test_a_numpy_scalar_is_a_number(scalar):
    double = cute.jit(lambda s: s * 2)
    assert double(scalar) == (compiled := cute.compile(double, np.float32(1)))(scalar) == 4
    assert [compiled(1.0), compiled(scalar)] == [2, 4]
