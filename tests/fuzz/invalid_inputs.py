"""Feeds cute ill-formed calls, programs, layouts and modules. Only `CuteError`s may come out.

python -m tests.fuzz.invalid_inputs --count 10000 --seed 0
"""

import argparse
import ast
import contextlib
import inspect
import io
import os
import re
import signal
import sys
import tempfile
from enum import Enum
from functools import cache
from itertools import filterfalse
from pathlib import Path
from random import Random
from time import process_time

import numpy as np

import cute
from cute import cli
from cute.core.notation import parse
from cute.nvgpu import cpasync, warp, warpgroup
from tests.fuzz import semantics
from tests.fuzz.statements import Program
from tests.helpers import compile_kernel, fake

PATIENCE = 20
"""Seconds of CPU time after which a case counts as a hang."""

LAYOUTS = ["(4,8):(8,1)", "8:1", "((2,2),3):((1,8),2)", "(4,8):(1@0,1@1)", "(0,3):(1,0)", "4:-1"]
LAYOUTS += [
    "(?,8):(1,?{i64 div=8})",
    "S<3,3,3> o 0 o (8,64):(64,1)",
    "(4:1,_)",
    "():()",
    "S<2,0,2>",
]
STATIC = [
    *["0", "1", "2", "4", "8", "-1", "128", "2**31", "10**30", "1.5", "nan", "True", "None", "..."],
    *["()", "(4, 8)", "(2, (2, 3))", "[0, 1]", "(None, 0)", "(1,)", "(-1, 0)", "(2.5, 'a')"],
    *[
        "'text'",
        "b''",
        "{}",
        "{1}",
        "slice(2)",
        "object()",
        "len",
        "int",
        "np.zeros(3)",
        "np.int8(2)",
    ],
    *[
        "cute.Float16",
        "cute.Float32",
        "cute.Int8",
        "cute.Boolean",
        "cute.Float8E5M2",
        "cute.Integer",
    ],
    *["cute.Int32(3)", "cute.Float32(2)", "cute.E(1)", "cute.sym_int()", "cute.AddressSpace.smem"],
    *["cute.make_identity_tensor((4, 8))", "nested(100)", "endless", "lambda *given: 1"],
    *["copy_atom", "copy_atom.op", "tiled_copy", "mma", "mma.op", "mma.get_slice(0)"],
    *[f"parse({text!r})" for text in LAYOUTS] * 2,
]
RUN_TIME = [
    *["n", "n > 0", "n / 2", "cute.Uint8(n)", "(n, 4)", "cute.make_layout((n, 2))"] * 2,
    *["x", "x[None, 0]", "x[0, 0]", "x.iterator", "ragged", "registers", "registers.load()"] * 4,
]
IN_KERNELS = ["shared", "shared.iterator", "cute.recast_ptr(shared.iterator, dtype=cute.Int64)"] * 3
MODULES = {"cute": cute, "cute.arch": cute.arch, "cute.nvgpu": cute.nvgpu, "cute.utils": cute.utils}
MODULES |= {"cute.pipeline": cute.pipeline, "cute.runtime": cute.runtime}
MODULES |= {"cpasync": cpasync, "warp": warp, "warpgroup": warpgroup}
INTERNAL = re.compile(
    r"_.*|(Thr|Tiled)(Copy|Mma)|(Copy|Mma)?Atom|KernelLauncher|CompiledFunction|Pointer|Tensor(SSA)?"
    r"|restructured|sliced|slice_at|with_domain|cast|(read|write)_all"
)
"""Classes that only cute's own functions make, and methods that only they call."""
OPERATORS = ["+", "-", "*", "/", "//", "%", "<<", "&", "<", "==", "in", "and", "@"]
MISUSES = [
    *["v = v[0]", "del v", "v = [v]", "v = None", "v = 'text'", "v = wholes", "v += 0.5", "v()"],
    *["v = v << 1.5", "v = 2**70", "v = int(v)", "v = (1, 2)[v]", "v = {1: 2}[v]", "v = v ** v"],
    *["return", "return v, v", "return log", "raise KeyError(v)", "assert v", "assert not log"],
    *["for w in v: pass", "for w in range(v, v, 0): pass", "for w in range(0.5): pass"],
    *["for w in range_constexpr(v): pass", "for w in range_constexpr(10**9): pass"],
    *["log.new = v", "del log.count", "log.count = []", "Log.leak = v", "v = Log.leak"],
    *["log = Log(wholes, reals)", "v = sorted([v, 1])", "v = cute.const_expr(v)", "wholes[9] = v"],
    *[
        "program(log, wholes, reals)",
        "with v: pass",
        "v, w = v",
        "v = round(v, 1)",
        "v = Int8(log)",
    ],
]


def nested(depth):
    tree = 1
    for _ in range(depth):
        tree = (tree,)
    return tree


@cache
def _names():
    copy_atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), cute.Float16)
    endless = []
    endless.append(endless)
    tiled = cute.make_tiled_copy_tv(copy_atom, cute.make_layout((4, 8)), cute.make_layout((1, 2)))
    return MODULES | {
        "__name__": "case",
        "np": np,
        "nan": np.nan,
        "parse": parse,
        "nested": nested,
        "endless": endless,
        "copy_atom": copy_atom,
        "tiled_copy": tiled,
        "mma": cute.make_tiled_mma(warp.MmaF16BF16Op(cute.Float16, cute.Float32, (16, 8, 16))),
    }


@cache
def _public(prefix):
    """The functions and classes that a user calls."""
    names = filterfalse(INTERNAL.fullmatch, MODULES[prefix].__all__)
    found = {f"{prefix}.{name}": getattr(MODULES[prefix], name) for name in names}
    return {
        name: each
        for name, each in found.items()
        if inspect.isfunction(each)
        or (inspect.isclass(each) and not issubclass(each, Exception | Enum))
    }


def _call(random, name, function, values):
    """Mostly with a count of arguments that `function` takes, so as to get inside it."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        parameters = ()
    positional, named = [], []
    for each in parameters:
        value = random.choice(values)
        if each.kind is each.VAR_POSITIONAL:
            positional += random.sample(values, random.randrange(4))
        elif each.kind is each.VAR_KEYWORD or each.name == "self":
            continue
        elif each.default is each.empty and each.kind is not each.KEYWORD_ONLY:
            positional.append(value)
        elif each.default is each.empty or random.random() < 0.3:
            named.append(f"{each.name}={value}")
    return f"{name}({', '.join(positional + named)})"


def _expression(random, values, owners):
    first, second = (f"({random.choice(values)})" for _ in range(2))
    owner, kind = random.choice(list(owners.items()))
    match random.choice(["function"] * 5 + ["method"] * 2 + ["operator"]):
        case "function":
            prefix = random.choice([*MODULES, *["cute"] * 14, "cute.arch", "cute.arch"])
            return _call(random, *random.choice(list(_public(prefix).items())), values)
        case "method":
            methods = inspect.getmembers(kind, inspect.isfunction)
            name, method = random.choice(
                [each for each in methods if not INTERNAL.fullmatch(each[0])]
            )
            return _call(random, f"{owner}.{name}", method, values)
    symbol = random.choice(OPERATORS)
    forms = [f"{owner} {symbol} {first}", f"{first} {symbol} {owner}", f"{owner}[{first}]"]
    return random.choice([*forms, f"{owner}({first})", f"{owner}[{first}, {second}]"])


_STATIC_OWNERS = {
    "parse('(4,8):(8,1)')": cute.Layout,
    "cute.make_identity_tensor((4, 8))": cute.Tensor,
    "cute.Int32(3)": cute.Int32,
    "mma": cute.TiledMma,
    "tiled_copy": cute.TiledCopy,
}


def call_outside_a_trace(random):
    source = _expression(random, STATIC, _STATIC_OWNERS)
    return source, lambda: semantics.run_cell(source, "<case>", dict(_names()))


def call_in_a_trace(random):
    in_kernel = random.random() < 0.7
    owners = {
        "x": cute.Tensor,
        "registers": cute.Tensor,
        "x.iterator": cute.Pointer,
        "n": cute.Int32,
    }
    owners |= {"registers.load()": cute.TensorSSA, "mma.get_slice(n)": cute.ThrMma}
    owners |= {"tiled_copy.get_slice(n)": cute.ThrCopy}
    values = STATIC + RUN_TIME + IN_KERNELS * in_kernel
    lines = [
        "def body(x, ragged, n):",
        "registers = cute.make_rmem_tensor((4, 2), cute.Float16)",
        "shared = cute.utils.SmemAllocator().allocate_tensor(cute.Float16, (8, 8))" * in_kernel,
        _expression(random, values, _STATIC_OWNERS | owners),
    ]
    source = "\n    ".join(lines) + "\n"

    def run():
        body = semantics.run_cell(source, "<case>", dict(_names()))["body"]
        x, ragged = np.zeros((16, 16), np.float16), np.zeros((3, 5), np.float32)
        arguments = cute.runtime.from_dlpack(x, assumed_align=16), ragged, 1
        if in_kernel:
            return compile_kernel(body, *arguments).ptx
        return cute.compile(cute.jit(body), *arguments).tvm_ffi

    return source, run


def misused_control_flow(random):
    """A well-formed program with a line or two that do not belong."""
    tree = ast.parse(Program(random.getrandbits(32)).source("program"))
    blocks = [node.body for node in ast.walk(tree) if isinstance(getattr(node, "body", 0), list)]
    for _ in range(random.choice([1, 2])):
        block, line = random.choice(blocks[1:]), random.choice(MISUSES)
        statement = ast.parse(re.sub(r"\bv\b", f"v{random.randrange(4)}", line)).body[0]
        block.insert(random.randint(1, len(block)), statement)
    source = ast.unparse(tree) + "\n"
    return source, lambda: semantics.compile_traced([source], as_kernel=random.random() < 0.3)


def _garbled(random, text):
    for _ in range(random.choice([1, 1, 2, 3])):
        start = random.randrange(len(text) + 1)
        end = start + random.choice([0, 0, 1, 1, 3])
        pieces = [*"(),:@?_-o0179{}<> ", "", "", "\0", "\N{ARABIC-INDIC DIGIT THREE}", "9" * 19]
        pieces += [
            "S<9,40,-33>",
            "?{div=0}",
            "@99",
            "(" * 100,
            ",1" * 20_000,
            random.choice(LAYOUTS),
        ]
        text = text[:start] + random.choice(pieces) + text[end:]
    return text


def layout_string(random):
    text = _garbled(random, random.choice(LAYOUTS))

    def run():
        printed = cute.pretty_str(parse(text))
        assert cute.pretty_str(parse(printed)) == printed

    return repr(text), run


@cache
def _module():
    def body(src, dst):
        shared = cute.utils.SmemAllocator().allocate_tensor(cute.Float16, parse(LAYOUTS[7]))
        row = cute.arch.thread_idx()[0]
        cute.autovec_copy(
            cute.local_tile(src, (1, 8), (row, 0)), cute.local_tile(shared, (1, 8), row)
        )
        dst[row, None].store(shared[row, None].load())

    return compile_kernel(body, *[fake((cute.sym_int(), 64))] * 2, block=8).mlir


def module_text(random):
    """`cute opt` on a module in which one layout is garbled, in one place or in all."""
    old = random.choice(re.findall(r'!cute\.layout<"(.*?)">', _module()))
    new, places = _garbled(random, old), random.choice([1, -1, -1])

    def run():
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "module.mlir")
            file.write_text(_module().replace(f'"{old}"', f'"{new}"', places))
            if cli.main(["opt", str(file), "-o", str(file)]):
                raise cute.CuteError("reported by the command")

    return f"{old!r} -> {new!r}", run


KINDS = {
    call_outside_a_trace: 40,
    call_in_a_trace: 30,
    layout_string: 20,
    misused_control_flow: 5,
    module_text: 2,
}


class Hang(BaseException):
    pass


@contextlib.contextmanager
def _watched():
    """Tracebacks are left whole, to tell who raised."""

    def give_up(*_):
        raise Hang

    handler = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
    setting, os.environ["CUTE_TRACEBACK"] = os.environ.get("CUTE_TRACEBACK", ""), "full"
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        os.environ["CUTE_TRACEBACK"] = setting
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def _is_the_users_own(error):
    """Whether the case's own line raised it, or our replacement for a Python construct there."""
    frames = [
        each.frame.f_globals["__name__"] for each in inspect.getinnerframes(error.__traceback__, 0)
    ]
    while frames[-1].startswith(("cute.frontend.rewriting.", "numpy")):
        frames.pop()
    return frames[-1] in ("case", semantics.__name__) and not isinstance(error, Hang)


def _outcome(run):
    try:
        with _watched():
            run()
    except cute.CuteError as error:
        if isinstance(error, cute.ToolchainError) and "bug" in error.fix:
            raise
        return "refused in general terms" if error.__cause__ else "refused"
    except (Exception, Hang) as error:
        if not _is_the_users_own(error):
            raise
        return "the user's own exception"
    return "accepted"


def check(seeds, *, announce=False):
    report = semantics.Report()
    for seed in seeds:
        random = Random(seed)
        source, run = random.choices(list(KINDS), list(KINDS.values()))[0](random)
        if announce:
            print(f"--seed {seed}", flush=True)
        try:
            report.add(seed, source, _outcome(run))
        except (Exception, Hang) as error:
            report.add(seed, source[:3000], "failed", f"{type(error).__name__}: {error!s:.300}")
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="that of the first case")
    parser.add_argument("--announce", action="store_true", help="name each case, to find an abort")
    options = parser.parse_args()
    report = check(range(options.seed, options.seed + options.count), announce=options.announce)
    print(*report.failures, f"{dict(report.outcomes)} in {process_time():.0f} s of CPU", sep="\n")
    return bool(report.failures)


if __name__ == "__main__":
    sys.exit(main())
