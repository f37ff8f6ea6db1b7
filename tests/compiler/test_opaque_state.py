"""State that cannot be carried: a loop that changes it is unrolled, or else refused."""

import array
import configparser
import contextvars
import ctypes
import functools
import io
import itertools
import queue
import random
import sys
import threading
from collections import deque

import numpy as np
import pytest

import cute
from cute.frontend.state.snapshot import Snapshot
from tests.helpers import refused


def counting(buffer):
    def step():
        buffer[0] += 1
        return int(buffer[0])

    return step


def drawing(source):
    return lambda: int(next(source))


def squares():
    number = 0
    while True:
        number += 1
        yield number * number


def from_queue(kind):
    items = kind()
    for number in range(9):
        items.put(number)
    return items.get


def from_context():
    variable = contextvars.ContextVar("variable", default=0)
    return lambda: (variable.set(variable.get() + 1), variable.get())[1]


def from_parser():
    parser = configparser.ConfigParser()
    parser["a"] = {"n": "1"}

    def step():
        parser["a"]["n"] += "1"
        return int(parser["a"]["n"])

    return step


def from_class():
    class On:
        number = 1

    class Off:
        number = 2

    switch = On()

    def step():
        switch.__class__ = Off if type(switch) is On else On
        return switch.number

    return step


def from_method():
    class Box:
        def get(self):
            return 1

    def step():
        number = Box().get()
        Box.get = lambda self: number + 1
        return number

    return step


def from_cached_list(decorator):
    @decorator
    def counter(name, *, start):
        return [start]

    def step():
        counter("a", start=3)[0] += 1
        return counter("a", start=3)[0]

    return step


def from_cached_side_effect():
    calls = [0]

    @functools.cache
    def once():
        calls[0] += 1

    return lambda: (once(), calls[0])[1]


def from_global_random():
    random.seed(1)
    return lambda: random.randrange(100)


def from_global_numpy_random():
    np.random.seed(1)
    return lambda: int(np.random.randint(100))


def from_torch(use):
    return use(pytest.importorskip("torch"))


def from_torch_generator(torch):
    source = torch.Generator().manual_seed(1)
    return lambda: int(torch.randint(100, (), generator=source))


def from_attribute(owner):
    owner.number = 0

    def step():
        owner.number += 1
        return owner.number

    return step


def from_gradient(torch):
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.zeros(1)
    return lambda: int(weight.grad.add_(1))


SOURCES = {
    "tensor's attribute": lambda: from_torch(lambda torch: from_attribute(torch.zeros(1))),
    "gradient": lambda: from_torch(from_gradient),
    "exception": lambda: from_attribute(ValueError()),
    "count": lambda: drawing(itertools.count(1)),
    "cycle": lambda: drawing(itertools.cycle([1, 2, 3])),
    "list iterator": lambda: drawing(iter([3, 1, 4, 1, 5, 9])),
    "dict iterator": lambda: drawing(iter(dict.fromkeys(range(9)))),
    "map": lambda: drawing(map(abs, range(9))),
    "generator": lambda: drawing(squares()),
    "generator expression": lambda: drawing(2 * n for n in range(9)),
    "bound __next__": lambda: iter(range(9)).__next__,
    "flat": lambda: drawing(np.arange(9).flat),
    "nditer": lambda: drawing(np.nditer(np.arange(9))),
    "array": lambda: counting(np.zeros(1, np.int32)),
    "strided array": lambda: counting(np.zeros(8)[::2]),
    "bytearray": lambda: counting(bytearray(1)),
    "growing bytearray": lambda: (lambda b: lambda: b.append(1) or len(b))(bytearray()),
    "memoryview": lambda: counting(memoryview(bytearray(4)).cast("i")),
    "array.array": lambda: counting(array.array("i", [0])),
    "ctypes": lambda: counting((ctypes.c_int * 1)()),
    "torch": lambda: from_torch(lambda torch: counting(torch.zeros(1))),
    "torch generator": lambda: from_torch(from_torch_generator),
    "Random": lambda: functools.partial(random.Random(1).randrange, 100),
    "random": from_global_random,
    "Generator": lambda: (lambda rng: lambda: int(rng.integers(99)))(np.random.default_rng(1)),
    "np.random": from_global_numpy_random,
    "BytesIO": lambda: (lambda file: lambda: file.read(1)[0])(io.BytesIO(b"abcdefg")),
    "deque": lambda: deque(range(9)).popleft,
    "Queue": lambda: from_queue(queue.Queue),
    "SimpleQueue": lambda: from_queue(queue.SimpleQueue),
    "ConfigParser": from_parser,
    "context variable": from_context,
    "class": from_class,
    "method": from_method,
    "cache": lambda: from_cached_list(functools.cache),
    "lru_cache": lambda: from_cached_list(functools.lru_cache(4, typed=True)),
    "cached side effect": from_cached_side_effect,
}


def test_a_constant_loop_is_unrolled():
    def weighted(step, x):
        total = x
        for _ in range(2):
            for _ in range(2):
                total = total * 3 + step() * x
        return total + step()

    traced = cute.jit(weighted)

    @cute.jit
    def each(results, x):
        for index, make in enumerate(SOURCES.values()):
            results[index] = traced(make(), x)

    results = np.zeros(len(SOURCES), np.int64)
    cute.compile(each, results, 2)(results, 2)
    wanted = {name: weighted(make(), 2) for name, make in SOURCES.items()}
    assert dict(zip(SOURCES, results.tolist(), strict=True)) == wanted


@pytest.mark.parametrize("name", SOURCES)
def test_a_run_time_branch_is_refused(name):
    step = SOURCES[name]()

    @cute.jit
    def function(n):
        if n > 0:
            n += step()
        return n + step()

    with refused(cute.TraceError, at="if n > 0"):
        cute.compile(function, 0)


def test_a_setting_is_not_changed_in_a_branch():
    torch = pytest.importorskip("torch")

    @cute.jit
    def function(n):
        if n > 0:
            torch.set_grad_enabled(False)

    with refused(cute.TraceError, "setting `grad_enabled`"):
        cute.compile(function, 0)
    assert torch.is_grad_enabled()


def test_a_run_time_loop_over_an_iterator_is_refused():
    @cute.jit
    def until(n):
        items, total = iter(range(100)), cute.Int32(0)
        while total < n:
            total += next(items)
        return total

    with refused(cute.TraceError, "iterator `items`", at="while total < n"):
        until(5)


def test_state_that_is_only_read_keeps_a_loop_rolled():
    table, large, calls = np.arange(4), np.ones(1 << 18), []

    @functools.cache
    def factors(count):
        return [*range(count)]

    @cute.jit
    def function(x):
        for i in range(100):
            if i > 0:
                x[i] = int(table[2] * large[7]) + factors(4)[3] + len(calls) + next(iter([1]))

    x = np.zeros(100, np.int32)
    assert cute.compile(function, x).mlir.count('"cute.store"') == 1
    function(x)
    assert x.tolist() == [0] + [6] * 99


def test_a_large_array_that_a_loop_changes_is_refused():
    @cute.jit
    def function(n):
        counts = np.zeros(1 << 18)
        for _ in range(n):
            counts[-1] += 1
        return n + int(counts[-1])

    with refused(cute.TraceError, "large array `counts`", at="range(n)"):
        function(3)


@pytest.mark.parametrize("kind", [threading.local, type("Local", (threading.local,), {})])
def test_a_thread_local_variable_is_carried(kind):
    @cute.jit
    def function(n):
        local = kind()
        local.count = 0
        for i in range(n):
            if i % 2:
                local.count += i
        return local.count

    assert function(6) == 9


def test_a_run_time_break_cannot_leave_an_iterator_half_used():
    @cute.jit
    def used_again(n):
        items = iter([1, 2, 3, 4])
        for item in items:
            if item > n:
                break
        return next(items, 0)

    @cute.jit
    def used_once(n):
        pairs, total = zip([1, 2, 3], [4, 5, 6], strict=True), 0
        for a, b in pairs:
            if a > n:
                break
            total += b
        return total

    @cute.jit
    def storing(x, n):
        def marks():
            for at in range(3):
                x[at] = 1
                yield at

        for at in marks():
            if at >= n:
                break

    assert used_once(2) == 9
    with refused(cute.TraceError, "`break`", at="in items"):
        used_again(1)
    with refused(cute.TraceError, "`break`", at="in marks()"):
        storing(np.zeros(3, np.int32), 0)


class Shared:
    def __init__(self):
        self.done, self.factor, self.items, self.log = 0, 3, {"done": 0, "factor": 3}, []

    def tick(self):
        self.done += 1
        self.items["done"] += 1
        self.log.append(1)


def test_another_threads_writes_are_left_alone():
    shared, entered, written = Shared(), threading.Event(), threading.Event()

    def other():
        entered.wait(10)
        shared.tick()
        written.set()

    @cute.jit
    def function(n):
        steps = 0
        if n > 0:
            entered.set(), written.wait(10)
            n, steps = n * shared.factor * shared.items["factor"], 1
        return n + steps

    (thread := threading.Thread(target=other)).start()
    assert [function(2), function(-2)] == [19, -2]
    thread.join()
    assert repr((shared.done, shared.items["done"], shared.log)) == "(1, 1, [1])"


def test_a_place_that_two_threads_write_is_refused():
    shared, entered, written = Shared(), threading.Event(), threading.Event()

    def other():
        entered.wait(10)
        shared.done += 1
        written.set()

    @cute.jit
    def function(n):
        if n > 0:
            entered.set(), written.wait(10)
            shared.done += 1

    (thread := threading.Thread(target=other)).start()
    with refused(cute.TraceError, "`shared.done`", "another thread", at="if n > 0"):
        function(1)
    thread.join()


@pytest.mark.parametrize("wrap", [lambda x: x, type, lambda x: type(type(x)), lambda x: [x]])
def test_a_loop_may_reach_a_cython_function(wrap):
    """The `__module__` of Cython's metaclass is not a string."""
    reached = wrap(np.random.default_rng)

    @cute.jit
    def fill(x):
        for i in range(x.shape[0]):
            x[i] = int(reached is not None)

    fill(x := np.zeros(3, np.int32))
    assert x.tolist() == [1] * 3


def test_a_snapshot_does_not_go_through_all_modules():
    assert not Snapshot([("modules", sys.modules)]).owners
