"""The manual's code runs, its pictures are current, and it covers every public name."""

import doctest
import importlib
import inspect
import pkgutil
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import cute
from cute.cli import main
from cute.isa.target import TARGETS

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
PAGES = sorted(str(path.relative_to(DOCS)) for path in DOCS.rglob("*.md"))


def examples(text):
    return doctest.DocTestParser().get_examples(text or "")


def run_page(page, names, capfd):
    class Checker(doctest.OutputChecker):
        def check_output(self, want, got, flags):
            """Native code prints past `sys.stdout`."""
            native = capfd.readouterr().out
            report.append(native)
            return super().check_output(want, got + native, flags)

    text, report = (DOCS / page).read_text(), []
    test = doctest.DocTestParser().get_doctest(text, names, page, str(DOCS / page), 0)
    runner = doctest.DocTestRunner(Checker(), optionflags=doctest.ELLIPSIS)
    if runner.run(test, out=report.append, clear_globs=False).failed:
        pytest.fail("".join(report), pytrace=False)
    return test.globs


@pytest.mark.parametrize("page", [page for page in PAGES if examples((DOCS / page).read_text())])
def test_page(page, tmp_path, monkeypatch, capfd):
    """To renew the pictures, run ``python -m doctest`` on the page from `docs/images`."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    if page.startswith("reference/"):
        names = run_page("reference.md", names, capfd)
    run_page(page, names, capfd)
    for picture in tmp_path.glob("*.svg"):
        assert picture.read_text() == (DOCS / "images" / picture.name).read_text()


def test_the_commands_that_draw(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = [path.read_text() for path in (ROOT / "README.md", *(DOCS / page for page in PAGES))]
    for command in re.findall(r"^cute (show .*)", "\n".join(texts), re.M):
        assert main(shlex.split(command, comments=True)) == 0, command
    assert Path("swizzle.svg").read_text() == (DOCS / "images/swizzle.svg").read_text()


def test_the_kernel_that_opens_the_tile_page(tmp_path):
    script = tmp_path / "tiles.py"
    script.write_text(re.search(r"```python\n(.*?)```", (DOCS / "tiles.md").read_text(), re.S)[1])
    matmul = runpy.run_path(str(script), {"cute": cute, "tile": cute.tile})["matmul"]
    a, b, c = np.random.default_rng(0).integers(-3, 3, (3, 72, 72)).astype(np.float16)
    matmul(a, b, c)
    assert np.array_equal(c, a @ b)


def test_the_hardware_page_gives_each_target_its_shared_memory():
    rows = re.findall(
        r"^\| ((?:sm_|gfx).*?) \|.*\| (\d+) KiB \|", (DOCS / "hardware.md").read_text(), re.M
    )
    listed = {name: int(size) * 1024 for names, size in rows for name in names.split(", ")}
    assert listed == {name: arch.shared_bytes for name, arch in TARGETS.items()}


def public_names(module):
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.ismodule(value) or callable(value):
            yield f"{module.__name__}.{name}", value
        if inspect.ismodule(value):
            yield from public_names(value)


def identity(path, value):
    """One thing can be public under the same name in several modules."""
    return path.rpartition(".")[2], id(inspect.unwrap(value))


def entries():
    """Each name that the reference lists, with the code of the examples in its section."""
    for page in DOCS.glob("reference/*.md"):
        for section in page.read_text().split("\n## "):
            linked = re.findall(r"\((\S+\.md)\) has the example", section)
            text = section + "".join((page.parent / link).read_text() for link in linked)
            code = "".join(example.source for example in examples(text))
            for module, names in re.findall(r"names:: (\S+)\n\n((?:   .*\n)+)", section):
                yield from ((f"{module}.{name}", code, False) for name in names.split())
            for paths in re.findall(r"(?:data|function):: ((?:cute\S*\s+)+)", section):
                yield from ((path.partition("(")[0], code, True) for path in paths.split())


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("cute")]
    for name in {name for base in ours for name in vars(base) if not name.startswith("_")}:
        member = inspect.getattr_static(cls, name)
        if inspect.isroutine(member) or isinstance(member, property):
            yield name, getattr(cls, name)


def test_every_public_name_has_a_contract_and_an_example():
    unlisted = {identity(*each): each[0] for x in (cute, cute.jax) for each in public_names(x)}
    faults = []
    for path, code, is_described in entries():
        module, _, name = path.rpartition(".")
        value = getattr(importlib.import_module(module), name)
        if not unlisted.pop(identity(path, value), None):
            faults.append(f"{path} is listed twice, or is not public")
        # A dataclass with no docstring is given its signature as one.
        if not is_described and (value.__doc__ or f"{name}(").startswith(f"{name}("):
            faults.append(f"{path} has no docstring")
        code += "".join(example.source for example in examples(value.__doc__))
        if not re.search(rf"\b{name}\b", code):
            faults.append(f"{path} is in no example, of its docstring or of its section")
        for member, function in members(value) if inspect.isclass(value) else ():
            if not inspect.getdoc(function):
                faults.append(f"{path}.{member} has no docstring")
    faults += [f"{path} is in no section of docs/reference" for path in unlisted.values()]
    assert not faults, "\n".join(faults)


def described_parameters(function):
    section = re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(function) or "", re.M)
    names = re.findall(r"^    ([\w*][\w*, ]*):", section[1], re.M) if section else []
    return {name.strip("* ") for line in names for name in line.split(",")}


def callables():
    """The functions and methods that the reference shows, and the constructors with `Args`."""
    hidden = runpy.run_path(str(DOCS / "conf.py"))["autodoc_default_options"]["exclude-members"]
    for path, _, is_described in entries():
        value = pkgutil.resolve_name(path)
        value = value.__call__ if inspect.ismodule(value) and callable(value) else value
        if inspect.isclass(value):
            for name, member in members(value):
                if callable(member) and name not in hidden.split(", "):
                    yield f"{path}.{name}", member
        if not is_described and (not inspect.isclass(value) or "Args:" in value.__doc__):
            yield path, value


def test_every_parameter_is_described(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])  # conf.py extends it.
    faults = []
    for path, function in callables():
        taken, described = inspect.signature(function).parameters, described_parameters(function)
        if ":meta private:" in (inspect.getdoc(function) or ""):
            continue
        # The keywords that ``**options`` stands for may be described one by one instead.
        rest = {name for name, each in taken.items() if each.kind is each.VAR_KEYWORD}
        unknown = described - {*taken}
        if missing := {*taken} - described - {"self", "cls"} - (rest if unknown else set()):
            faults.append(f"{path} has no entry in Args for {sorted(missing)}")
        if unknown and not rest:
            faults.append(f"{path} describes {sorted(unknown)}, which it does not take")
    assert not faults, "\n".join(faults)
