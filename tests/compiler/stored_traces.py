"""A trace is kept on disk for a later process, and is never stale.

Each run of a program is in a new namespace, so that it shares only the disk with the last.
"""

import builtins
import linecache
import os
import sys
import textwrap
from functools import partial
from types import ModuleType

import pytest

import cute
from cute.runtime import cache
from tests.helpers import fake

HEAD = """
import dataclasses, enum, math, os, cute
from typing import NamedTuple
"""
TAIL = """
@cute.jit
def host(x):
    kernel(x, 1).launch()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Compiles a program, and gives its module and whether that came from the disk."""
    monkeypatch.setenv("CUTE_CACHE_DIR", str(tmp_path / "cache"))

    def run(source, given=None, x=None, **options):
        file, module = tmp_path / "program.py", ModuleType("program")
        file.write_text(text := HEAD + textwrap.dedent(source) + TAIL)
        linecache.clearcache()
        cute.frontend.rewriting.source._versions.clear()
        vars(module).update(GIVEN=given, __file__=str(file))
        monkeypatch.setitem(sys.modules, "program", module)
        exec(compile(text, file, "exec"), vars(module))
        before = {entry.file: entry.used for entry in cache.entries()}
        x = fake((8,), cute.Float32) if x is None else x
        compiled = cute.compile[cute.GPUArch("sm_90a")](module.host, x, **options)
        was_read = any(before.get(each.file, each.used) != each.used for each in cache.entries())
        return compiled.mlir, was_read

    def aged(*args, **kwargs):
        for entry in cache.entries():
            os.utime(entry.file, (1, 1))
        return run(*args, **kwargs)

    return aged


def kernel(*lines, before="", annotation="cute.Int32"):
    body = "".join(f"    {line}\n" for line in lines)
    return f"{textwrap.dedent(before)}\n@cute.kernel\ndef kernel(x, n: {annotation}):\n{body}"


STORED = {
    "global": kernel("x[0] = GIVEN"),
    "default": kernel("x[0] = f()", before="def f(a=GIVEN): return math.sqrt(a)"),
    "closure": kernel("x[0] = f()", before="f = (lambda a: lambda: a)(GIVEN)"),
    "list": kernel("x[0] = table['a'][0]", before="table = {'a': [GIVEN]}"),
    "layout": kernel("x[0] = cute.size(shape)", before="shape = cute.make_layout((2, GIVEN))"),
    "dtype": kernel("x[0] = T.width", before="T = [cute.Int8, cute.Int16][GIVEN - 3]"),
    "annotation": kernel("x[0] = n.width", annotation="[cute.Int64, cute.Int8][GIVEN - 3]"),
    "class attribute": kernel("x[0] = C().a", before="class C: a = GIVEN"),
    "slots": kernel("x[0] = len(C.__slots__)", before="class C: __slots__ = tuple('abcd')[:GIVEN]"),
    "named tuple": kernel("x[0] = c.a", before="class C(NamedTuple): a: int\nc = C(GIVEN)"),
    "dataclass": kernel("x[0] = C().a", before="@dataclasses.dataclass\nclass C: a: int = GIVEN"),
    "scalar": kernel("x[0] = (a - 1) * 2**52", before="a = cute.Float64(1 + GIVEN * 2**-52)"),
    "special attribute": kernel("x[0] = C.__table__[0]", before="class C: __table__ = [GIVEN]"),
    "special method": kernel(
        "x[0] = C()[0]", before="class F: __call__ = lambda *_: GIVEN\nclass C: __getitem__ = F()"
    ),
    "number with a name": kernel(
        "x[0] = int(a)", before="class C(int): __repr__ = lambda _: 'C'\na = C(GIVEN)"
    ),
    "deque": kernel(
        "x[0] = q.maxlen", before="from collections import deque\nq = deque([], GIVEN)"
    ),
    "name": kernel("x[0] = 1") + "kernel.__name__ = f'kernel{GIVEN}'",
    "struct": kernel(
        "x[0] = S.size_in_bytes()",
        before="@cute.struct\nclass S: a: cute.struct.MemRange[cute.Int32, GIVEN]",
    ),
    "annotation in a string": kernel(
        "class S: a: 'cute.struct.MemRange[cute.Int32, GIVEN]'",
        "x[0] = cute.struct(S).size_in_bytes()",
    ),
}
NOT_STORED = {
    "print": kernel("print(GIVEN)", "x[0] = GIVEN"),
    "write": kernel("x[0] = GIVEN")
    + "seen = []\nkernel = (lambda k: lambda *a: seen.append(1) or k(*a))(kernel)",
    "environment": kernel("x[0] = int(os.environ.get('UNSET', GIVEN))"),
    "hardware": kernel("x[0] = cute.utils.HardwareInfo().get_l2_cache_size_in_bytes() * GIVEN"),
    "eval": kernel("x[0] = eval('GIV' + 'EN')"),
    "globals": kernel("x[0] = globals()[''.join(['GIV', 'EN'])]"),
    "print by another name": kernel("log(1)", "x[0] = GIVEN", before="log = print"),
    "eval by another name": kernel("x[0] = f('GIV' + 'EN')", before="f = eval"),
    "a function's globals": kernel("x[0] = f.__globals__['GIV' + 'EN']", before="f = lambda: 0"),
    "subclasses": kernel(
        "x[0] = C.__subclasses__()[0].a", before="class C: pass\nclass D(C): a = GIVEN"
    ),
    "field's metadata": kernel(
        "x[0] = fields(C)[0].metadata[0]",
        before="from dataclasses import dataclass, field, fields\n"
        "@dataclass\nclass C: a: int = field(metadata={0: GIVEN})",
    ),
    "class in a type": kernel(
        "x[0] = T.__args__[0].a",
        before="from typing import Optional\nclass C: a = GIVEN\nT = Optional[C]",
    ),
    "ufunc": kernel(
        "x[0] = f(0)", before="import numpy\nf = numpy.frompyfunc(lambda _: GIVEN, 1, 1)"
    ),
    "private attribute": kernel("x[0] = kernel._a") + "kernel._a = GIVEN",
}


@pytest.mark.parametrize("name", [*STORED, *NOT_STORED])
def test_a_changed_value_is_seen(run, name):
    source = (STORED | NOT_STORED)[name]
    first, again, changed = (run(source, given) for given in (3, 3, 4))
    assert again == (first[0], name in STORED)
    assert changed[0] != first[0] and not changed[1]


def test_edits_options_and_arguments_are_seen(run):
    source, n = kernel("x[0] = f()", before="def f(): return 1"), cute.sym_int(symbol="n")
    runs = [
        run(source),
        run(source.replace("return 1", "return 2")),
        run("\n" + source),
        run(source, options="--opt-level 1"),
        run(source, x=fake((n,), cute.Float32)),
        run(source, x=fake((n, n), cute.Float32)),
        run(source, x=fake((n, cute.sym_int()), cute.Float32)),
        run(source, x=fake((n, n // 2), cute.Float32)),
        run(source, x=fake((n, n // 4), cute.Float32)),
    ]
    assert len({text for text, _ in runs}) == len(runs) and run(source) == (runs[0][0], True)


@pytest.mark.parametrize("owner, name", [(cute, "size"), (cute.Tensor, "fill")])
def test_a_patch_of_this_package_is_seen(run, monkeypatch, owner, name):
    source = kernel("x.fill(cute.size(x))")
    first, _ = run(source)
    monkeypatch.setattr(owner, name, lambda *_: 5)
    assert run(source)[0] != first


@pytest.mark.parametrize(
    "owner, name, values, expression",
    [
        (cute, "exp", (cute.exp, cute.exp2), "cute.exp(x[0])"),
        (cute.math, "exp", (cute.exp, partial(cute.exp, fastmath=True)), "cute.math.exp(x[0])"),
        (cute, "setting", (1, 2), "cute.setting"),
        (cute.Tensor, "setting", ([1], [2]), "cute.Tensor.setting[0]"),
        (builtins, "SETTING", (1, 2), "SETTING"),
    ],
)
def test_a_patch_with_no_code_of_its_own_is_seen(run, monkeypatch, owner, name, values, expression):
    texts = set()
    for value in values:
        monkeypatch.setattr(owner, name, value, raising=False)
        texts.add(run(kernel(f"x[0] = {expression}"))[0])
    assert len(texts) == 2
