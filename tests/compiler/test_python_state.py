"""A jit function reads and changes Python's state at every call, as a plain function does."""

import array
import configparser
import contextvars
import ctypes
import dataclasses
import datetime
import decimal
import enum
import functools
import io
import itertools
import logging
import math
import os
import queue
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch

import cute
from cute.compiler import program
from cute.frontend.dependencies import origins
from cute.kernels import gemm, register_activation
from tests.helpers import refused

COUNT = 0
SETTING = contextvars.ContextVar("setting", default=2)


def counting():
    global COUNT
    COUNT += 1
    return COUNT


def steppers():
    """Functions that give another number at each call. Each call of this makes them anew."""
    global COUNT
    COUNT = 0
    log, state, counts = [], types.SimpleNamespace(phase=0), np.zeros(1, np.int64)
    items, squares = itertools.count(), (i * i for i in range(99))
    python, numpy = random.Random(1), np.random.default_rng(1)
    random.seed(2), np.random.seed(2), torch.manual_seed(2)
    local, buffer, tensor, text = threading.local(), bytearray(1), torch.zeros(1), io.StringIO()
    variable, waiting = contextvars.ContextVar("count", default=0), queue.SimpleQueue()
    ring, take, large = [3, 1, 2], functools.partial(next, iter(range(99))), np.zeros(1 << 18)

    def flip():
        state.phase ^= 1
        return state.phase

    def bump(elements):
        elements[0] += 1
        return int(elements[0])

    def count_in_thread():
        local.count = getattr(local, "count", 0) + 1
        return local.count

    return {
        "attribute": flip,
        "global": counting,
        "append": lambda: log.append(0) or len(log),
        "rotation": lambda: ring.append(ring.pop(0)) or ring[0],
        "iterator": lambda: next(items),
        "generator": lambda: next(squares),
        "partial": take,
        "Random": lambda: python.randrange(1000),
        "random": lambda: random.randrange(1000),
        "Generator": lambda: int(numpy.integers(1000)),
        "np.random": lambda: int(np.random.randint(1000)),
        "torch.rand": lambda: int(torch.rand(()) * 1000),
        "array": lambda: bump(counts),
        "large array": lambda: bump(large),
        "bytearray": lambda: bump(buffer),
        "tensor": lambda: int(tensor.add_(1)),
        "thread-local": count_in_thread,
        "context": lambda: (variable.set(variable.get() + 1), variable.get())[1],
        "stream": lambda: text.write("a") + text.tell(),
        "queue": lambda: waiting.put(0) or waiting.qsize(),
    }


@pytest.mark.parametrize("what", list(steppers()))
def test_state_changes_at_every_call(what):
    step = steppers()[what]
    wanted = [step() for _ in range(5)]
    step = steppers()[what]
    function = cute.jit(lambda: step())
    assert [function() for _ in range(5)] == wanted and len(set(wanted)) > 1


class Mode(enum.Enum):
    PLAIN = 0


class Two:
    gain = 2


class Five:
    gain = 5


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: int = 2


def settings(patch):
    """For each kind of state, what reads 2 from it, and what makes that 5."""
    weights, tensor, half = np.full(3, 2), torch.full((3,), 2), torch.full((), 2.0).bfloat16()
    buffer, numbers, word = bytearray([2]), array.array("i", [2]), ctypes.c_int(2)
    view, objects, table = memoryview(buffer), np.array([2], object), {"weights": [weights]}
    local, parser, event = threading.local(), configparser.ConfigParser(), threading.Event()
    model, logger, owner = torch.nn.Linear(1, 1, bias=False), logging.Logger("own", 2), Two()
    record = np.array([(2,)], [("gain", "i4")])[0]
    helper, context = cute.jit(lambda: 0), decimal.getcontext()
    local.gain = helper.gain = parser["DEFAULT"]["gain"] = "2"
    model.weight.data.fill_(2)
    model.weight.grad, tensor.gain = torch.full((1, 1), 2.0), 2
    local.held, fields = Slotted(), np.array([(2,)], [("gain", "i4")])
    weak, module, name = weakref.WeakKeyDictionary({owner: 2}), types.ModuleType("own"), "gain"
    module.__file__, module.gain, held = __file__, 2, local.held

    def environment(read):
        return lambda: int(read() or 2), lambda: patch.setenv("GAIN", "5")

    def imports():
        import os as system

        return system.environ.get("GAIN")

    def through_alias():
        alias = weights
        return int(alias[0])

    def member(read, owner, name, value=5):
        return read, lambda: patch.setattr(owner, name, value, raising=False)

    return {
        "array": (lambda: int(weights[0]), lambda: weights.fill(5)),
        "array's method": (lambda: int(weights.max()), lambda: weights.fill(5)),
        "alias": (through_alias, lambda: weights.fill(5)),
        "default": (lambda given=weights: int(given[0]), lambda: weights.fill(5)),
        "array in a dict": (lambda: int(table["weights"][0][0]), lambda: weights.fill(5)),
        "values": (lambda: int(sum(*table.values())[0]), lambda: weights.fill(5)),
        "shape": (lambda: 3 * weights.ndim - 1, lambda: weights.resize(3, 1, refcheck=False)),
        "record": (lambda: int(record["gain"]), lambda: record.__setitem__("gain", 5)),
        "objects": (lambda: objects[0], lambda: objects.fill(5)),
        "tensor": (lambda: tensor[0].item(), lambda: tensor.numpy().fill(5)),
        "field": (lambda: int(fields["gain"][0]), lambda: fields.fill(5)),
        "gradient": (lambda: int(model.weight.grad), lambda: model.weight.grad.fill_(5)),
        "tensor's attribute": member(lambda: tensor.gain, tensor, "gain"),
        "held by a thread-local": member(lambda: local.held.gain, held, "gain"),
        "weak dict": (lambda: weak[owner], lambda: weak.update({owner: 5})),
        "computed name": member(lambda: getattr(module, name), module, "gain"),
        "loaded module": (
            lambda: 5 if "own" in sys.modules else 2,
            lambda: patch.setitem(sys.modules, "own", module),
        ),
        "named logger": (
            lambda: logging.getLogger("own").level or 2,
            lambda: patch.setattr(logging.getLogger("own"), "level", 5),
        ),
        "bfloat16": (lambda: int(half), lambda: half.fill_(5)),
        "parameter": (lambda: int(model.weight.item()), lambda: model.weight.data.fill_(5)),
        "parameters": (
            lambda: int(next(model.parameters()).item()),
            lambda: model.weight.data.fill_(5),
        ),
        "bytearray": (lambda: buffer[0], lambda: buffer.insert(0, 5) if not view.release() else 0),
        "memoryview": (lambda: view[0], lambda: view.__setitem__(0, 5)),
        "array.array": (lambda: numbers[0], lambda: numbers.insert(0, 5)),
        "ctypes": member(lambda: word.value, word, "value"),
        "context variable": (lambda: SETTING.get(), lambda: SETTING.set(5)),
        "thread-local": member(lambda: int(local.gain), local, "gain"),
        "parser": (lambda: parser.getint("DEFAULT", "gain"), lambda: parser.set("", "gain", "5")),
        "event": (lambda: 5 if event.is_set() else 2, event.set),
        "logger": (lambda: logger.level, lambda: logger.setLevel(5)),
        "environ": environment(lambda: os.environ.get("GAIN")),
        "getenv": environment(lambda: os.getenv("GAIN")),
        "local import": environment(imports),
        "expandvars": environment(lambda: os.path.expandvars("$GAIN").strip("$GAIN")),
        "default dtype": (
            lambda: 2 if torch.get_default_dtype() is torch.float32 else 5,
            lambda: torch.set_default_dtype(torch.float64),
        ),
        "implicit dtype": (
            lambda: 2 if torch.ones(1).dtype is torch.float32 else 5,
            lambda: torch.set_default_dtype(torch.float64),
        ),
        "grad mode": (
            lambda: 2 if torch.is_grad_enabled() else 5,
            lambda: torch.set_grad_enabled(False),
        ),
        "backend": member(
            lambda: 5 if torch.backends.cudnn.benchmark else 2,
            torch.backends.cudnn,
            "benchmark",
            True,
        ),
        "geterr": (
            lambda: 5 if np.geterr()["over"] == "raise" else 2,
            lambda: np.seterr(over="raise"),
        ),
        "decimal": member(lambda: 2 if decimal.getcontext().prec > 5 else 5, context, "prec"),
        "precision": member(
            lambda: 2 if len(str(decimal.Decimal(1) / 3)) > 7 else 5, context, "prec"
        ),
        "installed module": member(lambda: int(math.e), math, "e"),
        "new attribute": member(lambda: getattr(np, "own_gain", 2), np, "own_gain"),
        "sys.argv": member(lambda: 5 if sys.argv == 5 else 2, sys, "argv"),
        "class": member(lambda: owner.gain, owner, "__class__", Five),
        "enum member": member(lambda: getattr(Mode.PLAIN, "gain", 2), Mode.PLAIN, "gain"),
        "jit function": member(lambda: int(helper.gain), helper, "gain"),
    }


@pytest.fixture
def own_settings():
    with torch.enable_grad(), np.errstate(over="warn"):
        token = SETTING.set(2)
        yield
        SETTING.reset(token)
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("what", list(settings(None)))
def test_what_was_read_is_checked_without_a_trace(monkeypatch, own_settings, traces, what):
    read, change = settings(monkeypatch)[what]
    function = cute.jit(lambda: read())
    assert [function() for _ in range(2)] == [2, 2]
    traces.clear()
    assert function() == 2 and not traces
    change()
    assert function() == 5


def test_clocks_and_files_are_read_at_every_call(tmp_path):
    file = tmp_path / "gain"
    for read in (lambda: time.perf_counter_ns(), lambda: datetime.datetime.now().isoformat()):
        function = cute.jit(read)
        assert len({function() for _ in range(3)}) == 3
    function = cute.jit(lambda: file.read_text())
    assert [file.write_text(text) and function() for text in "aab"] == ["a", "a", "b"]


def test_a_setting_that_is_read_with_an_argument():
    function = cute.jit(lambda: torch.is_autocast_enabled("cpu"))
    assert [function(), function()] == [False, False]
    with torch.autocast("cpu"):
        assert function() is True


def test_a_package_may_be_installed_outside_this_environment():
    """Following all of such a package's code, as if it were the user's, overflows the stack."""
    assert not origins.is_users("scipy", "/home/me/.local/lib/python3.11/site-packages/scipy/a.py")
    assert not origins.is_users("torch.nn", "/home/me/pytorch/torch/nn/__init__.py")
    assert origins.is_users("kernels", "/home/me/project/kernels.py")


def test_the_globals_of_an_installed_function_are_followed(monkeypatch):
    installed = types.ModuleType("installed")
    text = "GAIN, calls = 2, 0\ndef gain(): return GAIN\n"
    text += "def count():\n global calls\n calls += 1\n return calls"
    exec(compile(text, "/elsewhere/site-packages/installed.py", "exec"), vars(installed))
    gain, count = cute.jit(lambda: installed.gain()), cute.jit(lambda: installed.count())
    assert [gain(), gain(), count(), count(), count()] == [2, 2, 1, 2, 3]
    installed.GAIN = 5
    assert gain() == 5


@cute.kernel
def bump(x, at):
    x[at] += 1


@pytest.mark.slow
def test_tracing_again_reuses_the_machine_code(monkeypatch):
    class PingPong:
        phase = 0

        @cute.jit
        def step(self, x):
            bump(x, self.phase).launch(block=1)
            self.phase ^= 1

    linked, link = [], program.Program.host_function
    monkeypatch.setattr(program.Program, "host_function", lambda *x: linked.append(1) or link(*x))
    buffers, x = PingPong(), np.zeros(2, np.int32)
    for _ in range(10):
        buffers.step(x)
    assert x.tolist() == [5, 5] and len(linked) == 2


def test_writing_the_same_values_again_is_cached(traces):
    class Operator:
        @cute.jit
        def __call__(self, x):
            @cute.struct
            class Storage:
                tile: cute.struct.Align[cute.struct.MemRange[x.element_type, 8], 16]

            self.storage, self.layout = Storage, cute.make_layout((4, 2))
            self.shape, self.extent, self.scale = [128, 64], x.shape[0], lambda v: 2 * v
            self.atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), x.element_type)
            return self.scale(x[0])

    operator, x = Operator(), np.ones(1, np.float32)
    assert [operator(x) for _ in range(5)] == [2] * 5 and len(traces) == 2
    operator.shape = None
    assert operator(x) == 2 and operator.shape == [128, 64]


def test_state_that_is_not_read_causes_no_trace(traces):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1 << 20))
            self.tables = {"large": np.zeros(1 << 20), "width": 1}
            self.output, self.generator = np.zeros(1), np.random.default_rng()

        def benchmark(self):
            return time.time() + self.generator.random() + self.output[0]

        @cute.jit
        def forward(self, n: cute.Constexpr):
            table = self.tables["large"]
            if n < 0:
                return time.time()
            if self.weight is not None:
                return (
                    self.weight.shape[0] + len(table) + self.tables["width"] + np.prod([n]).item()
                )

    layer = Layer()
    for _ in range(4):
        layer.output += 1
        assert layer(1) == (1 << 21) + 2
    assert len(traces) == 1


def test_a_kernel_and_a_constant_argument_read_the_present_values():
    weights, x = np.ones(1), np.zeros(1, np.float32)

    @cute.kernel
    def kernel(x):
        x[0] = float(weights[0]) * SETTING.get()

    host = cute.jit(lambda x: kernel(x).launch())
    assert [(host(x), weights.fill(3), x[0])[2] for _ in range(2)] == [2, 6]

    @cute.jit
    def first(table: cute.Constexpr):
        return float(table[0])

    compiled = cute.compile(first, weights)
    assert [first(weights), first(weights), weights.fill(7), first(weights)] == [3, 3, None, 7]
    with refused(cute.ArgumentError, "`table` was compiled as"):
        compiled(weights)


def test_each_thread_has_its_own_values(traces):
    local, results = threading.local(), []
    function = cute.jit(lambda: local.gain)

    def work(gain):
        local.gain = gain
        results.append(function())

    for gain in (2, 5, 2, 5):
        (thread := threading.Thread(target=work, args=(gain,))).start()
        thread.join()
    assert results == [2, 5, 2, 5] and len(traces) == 2


def test_new_defaults_and_new_code_count():
    def function(gain: cute.Constexpr = 2):
        return gain

    traced = cute.jit(function)
    assert [traced(), traced()] == [2, 2]
    function.__defaults__ = (5,)
    assert traced() == 5
    function.__code__ = (lambda gain: -gain).__code__
    assert traced() == -5


def test_a_profiler_is_put_back():
    def profiler(*_):
        pass

    sys.setprofile(profiler)
    try:
        assert cute.jit(lambda: SETTING.get())() == 2 and sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


def test_changes_to_an_argument_reach_the_caller(traces):
    @dataclasses.dataclass
    class Buffers:
        front: object
        back: object
        name: str = ""

    @cute.jit
    def swap(buffers, log):
        buffers.front, buffers.back, buffers.name = buffers.back, buffers.front, "swapped"
        log["calls"].append("swap")

    buffers = Buffers(front := np.zeros(1), back := np.ones(1))
    for order in [(back, front), (front, back)] * 2:
        swap(buffers, log := {"calls": []})
        assert buffers.front is order[0] and buffers.back is order[1]
        assert buffers.name == "swapped" and log == {"calls": ["swap"]}
    assert len(traces) == 2

    @cute.jit
    def increment(counts):
        counts[0] += 1

    with refused(cute.TraceError, "run-time number in its argument `counts`"):
        increment([0])


@pytest.mark.parametrize("is_registered", [False, True])
def test_an_activation_reads_the_present_values(is_registered):
    small, large, a = np.ones(1), np.ones(1 << 18), np.ones((8, 8), np.float32)
    for table in (small, large):

        def scaled(x, table=table):
            return x * float(table[0])

        activation = register_activation(scaled) if is_registered else scaled
        for gain in (1, 1, 3, 1):
            table[0] = gain
            assert gemm(a, a, activation=activation)[0, 0] == 8 * gain


def test_an_activation_is_not_traced_through_another_that_was_once_like_it():
    def scaling(table):
        return lambda x: x * float(table[0])

    table, a = np.full(1, 7.0), np.ones((8, 8), np.float32)
    first, second = scaling(table.copy()), scaling(table)
    assert gemm(a, a, activation=first)[0, 0] == gemm(a, a, activation=second)[0, 0] == 56
    table[0] = 2
    assert gemm(a, a, activation=first, bias=a)[0, 0] == 63


@pytest.mark.parametrize("what", ["global", "append", "iterator", "random", "array"])
def test_an_activation_that_changes_state_is_refused(what):
    step, a = steppers()[what], np.ones((8, 8), np.float32)
    with refused(cute.TraceError, "the activation changes"):
        gemm(a, a, activation=lambda x: x * step())


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    """Makes a tuned function that stores what `read` returns."""
    from concurrent.futures import ThreadPoolExecutor

    monkeypatch.setenv("CUTE_TUNING_DIR", str(tmp_path))
    with ThreadPoolExecutor(1) as executor:

        def make(read):
            @cute.autotune({"unused": [1, 2]}, executor=executor)
            @cute.jit
            def store(x, unused: cute.Constexpr):
                x[0] = read()

            return store

        yield make


def test_a_tuned_function_changes_state_once_for_each_call(tuned):
    function, x = tuned(steppers()["attribute"]), np.zeros(1, np.int32)
    assert [function(x) or x[0] for _ in range(5)] == [1, 0, 1, 0, 1]
    with refused(cute.TraceError, "once for each candidate"):
        tuned(steppers()["iterator"])(x)


@pytest.mark.parametrize("size", [1, 1 << 18])
def test_a_tuned_function_reads_the_present_values(tuned, size):
    table, x = np.zeros(size), np.zeros(1, np.int32)
    function = tuned(lambda: int(table[0]))
    assert [table.fill(n) or function(x) or x[0] for n in (0, 0, 1, 0)] == [0, 0, 1, 0]
