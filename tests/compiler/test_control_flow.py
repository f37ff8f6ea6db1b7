"""Traced functions run natively on the host, and must give what the same Python gives."""

import argparse
import copy
import dataclasses
import math
import types
import weakref
from collections import UserDict, defaultdict, deque
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest

import cute

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


class Counter:
    def __init__(self):
        self.count, self.history = 0, [0, 0]

    def bump(self, by):
        self.count += by
        self.history[0], self.history[1] = self.count, self.history[0]


class Pair(NamedTuple):
    low: int
    high: int


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: int
    name: str = "same"


@program
def ranges(a, b):
    total = 0
    for i in range(a):
        total += i
    for i in range(a, b):
        total += 3 * i
    for i in range(a, 0, -4):
        total += 5 * i
    for i in range(b, 20, 3):
        total += 7 * i
    if b != 0:
        for i in range(a, -a, b):
            total += 11 * i + 1
    return total


@program
def reversed_ranges(a, b):
    total = sum(i * i for i in reversed(range(a)))
    for i in reversed(range(a)):
        total = (total * 3 + i) % 1009
    for i in reversed(range(b, -a, -2)):
        total = (total * 5 + i) % 1009
        if i > 1:
            break
    for i in reversed(range(3)):
        total = total * (2, 3, 5)[i] + 1
    return total


@program
def ranges_at_the_limits(a, b):
    iterations = 0
    for _ in range(2**31 - 20 + a, 2**31 - 1, 7):
        iterations += 1
    for _ in range(-(2**31) + 20 + b, 2**31 - 1, 2**30):
        iterations += 100
    return iterations


@program
def branches(a, b):
    if a > b:
        x, y = a, 1
    elif a == b:
        x, y = 0, 2
    else:
        x, y = b, a
    return x * 100 + y


@program
def boolean_operators(a, b):
    safe = b != 0 and a // b > 1
    return (safe + 2 * (a or b) + 32 * (a and b) + 500 * (not a)) + 1000 * (-5 < a <= b < 6)


@program
def builtins(a, b):
    flags = any(x > 3 for x in (a, b)) + 2 * all([a, b, True]) + 4 * bool(a)
    return min(a, b, 3) + 20 * max([a, b]) + 400 * flags + 4000 * abs(a) + sum(divmod(a, 3))


@program
def lazy_conditional(a, b):
    return a % b if b else -1


@program
def early_exits(a, b):
    total = 0
    for i in range(10):
        if i == a:
            continue
        if i == b:
            break
        for j in range(i):
            if j * i == 12 and a > 0:
                return -total
            total += j
    else:
        total += 1000
    return total


@program
def exits_from_an_unrolled_loop(a, b):
    seen = 0
    for weight in (1, 10, 100, 1000):
        if weight > a * b * 3:
            break
        if a == 4:
            continue
        seen += weight
    return seen


@program
def defined_after_an_exit(a, b):
    if a < 0:
        return 7
    else:
        y = a + b
    return y


@program
def while_loops(a, b):
    steps, n = 0, abs(a * b) + 1
    while (n := n // 2 if n % 2 == 0 else 3 * n + 1) != 1:
        steps += 1
    while True:
        steps += 100
        if steps > a * 100:
            break
    return steps


@program
def mutation_through_methods_and_aliases(a, b):
    counter = Counter()
    alias, holder = counter, {"inner": [counter]}
    for i in range(a):
        if i % 2 == 0:
            counter.bump(i)
        else:
            holder["inner"][0].bump(b)
    assert alias is counter
    return alias.count * 1000 + alias.history[1]


@program
def immutable_containers(a, b):
    pair, frozen = Pair(0, 1), Frozen(1)
    for _ in range(a):
        pair = Pair(pair.high, pair.low + pair.high)
        frozen = Frozen(frozen.value + b)
    return pair.low + 100 * frozen.value


@program
def fresh_objects_in_each_branch(a, b):
    if a > 0:
        chosen = Counter()
        chosen.bump(a)
    else:
        chosen = Counter()
    chosen.bump(b)
    return chosen.count


@program
def closures(a, b):
    total = 0

    def add(x):
        nonlocal total
        if x > b:
            total += x

    for i in range(a):
        add(i)
    return total


@program
def constant_loops_that_need_constants(a, b):
    weights, made, size = [a, b, 3], [], 1
    for i in range(3):
        for j in range(i + 1):
            made.append(weights[j] * i)
    for _ in range(3):
        size *= 2
    while size < 100:
        size += 7
    return sum(made) + len([0] * size)


@program
def deep_nesting(a, b):
    counter = Counter()
    for _ in range(2):
        for _ in range(a % 3):
            for _ in range(b % 3):
                for _ in range(a % 2 + 1):
                    for i in range(b % 2 + 1):
                        counter.bump(i + 1)
    return counter.count


@program
def other_statements(a, b):
    total: int = 0
    try:
        if a > b:
            return 1
    except KeyError:
        total = -1
    else:
        total = 5
    match "x":
        case "x":
            for i in range(a):
                total += i
    return total


class Private:
    __slots__ = ("__count",)

    def __init__(self):
        self.__count = 0

    def bump(self):
        self.__count += 1
        return self.__count


@program
def state_that_only_methods_and_defaults_reach(a, b):
    calls, private = 0, Private()

    class Tally:
        def note(self):
            nonlocal calls
            calls += 1

    def remember(value, kept=[0]):  # noqa: B006
        kept[0] += value
        return kept[0]

    tally = Tally()
    if a > b:
        tally.note()
        private.bump()
        remember(a)
    return calls + 10 * private.bump() + 100 * remember(0)


@program
def constant_loops_that_only_python_ints_can_run(a, b):
    total, last, table = cute.Int64(a), None, {"w0": 1, "w1": 5, "w2": 7}
    for i in range(5):
        total += i * 10**9
    for i in range(40):
        total += 1 << i
    for i in range(3):
        total += 2**i * table[f"w{i}"] * b
    for i in range(3):
        last = i + a if last is None else last * 2
    return total + last


@program
def a_loop_whose_only_exit_returns(a, b):
    while True:
        a += 3
        if a > b:
            return a


@program
def a_jump_on_every_path_is_a_jump(a, b):
    total = 0
    for i in range(b):
        if i < a:
            if i == 2:
                continue
            break
        else:
            step = i + 1
        total += step
    if a > 0:
        if b > 0:
            return 1
        return 2
    else:
        last = total
    return last


@program
def variables_that_each_way_out_of_a_loop_sets(a, b):
    for weight in (1, 4, 5):
        if weight == a:
            found = 10 * weight
            break
    else:
        found = -1
    for i in range(b):
        for j in range(i):
            if j == 2:
                break
        if i * i > a:
            break
    else:
        i = 50
    while True:
        half = b // 2
        b -= 3
        if half < 1:
            break
    return found + 100 * i + 10_000 * half


@program
def jumps_in_a_finally_block(a, b):
    seen = [0]

    def leave():
        try:
            if a > 0:
                return 1
        finally:
            for i in range(4):
                if i == b:
                    break
                seen[0] += 1
            if a == b:
                return 2  # noqa: B012
            seen[0] += 10
        return 3

    return leave() + 10 * seen[0]


@program
def an_object_changed_on_one_path_and_replaced_on_the_other(a, b):
    counter, items = Counter(), [[1], 2]
    if a > b:
        counter.bump(a)
        items[0][0] = b
    else:
        counter, items = Counter(), [[7], 8]
    return counter.count + 100 * items[0][0]


@program
def rounding(a, b):
    x = a / 2
    return round(x) + 20 * math.floor(x) + 400 * math.ceil(x) + 8000 * math.trunc(x) + round(b)


@program
def membership_and_tuples(a, b):
    tests = [a in (1, 4), 5 not in [a, b], a in {0: 1, 9: 2}, b in range(9, -3, -4)]
    tests += [(a, b) in [(0, 1), (4, 4)], (a, b) == Pair(1, 4), [a] != [b], (a, b) == [a, b]]
    tests += [(a, (b, 0)) < (b, (4, 1)), (a, b) >= (a,), (1, a) <= (2, "never compared")]
    return sum(test * 2**index for index, test in enumerate(tests))


@program
def a_flag_is_true(a, b):
    found = False
    for i in range(a):
        if i == b:
            found = True
    return (found is True) + 2 * (found is not False) + 4 * (found is None)


@program
def matching(a, b):
    y = -5
    match a, b:
        case (0, _) | (_, 0):
            kind = 1
        case (1, y):
            kind = 2
        case (x, 4 | 5 as other) if x < other:
            kind = other
        case _:
            kind = 9
    match {"mode": 3}:
        case {"mode": int(mode)} if mode < 5 and not mode % 3:
            kind += 10
    return kind + 100 * y


@program
def generator_expressions(a, b):
    counter = Counter()

    def noted(x):
        counter.bump(1)
        return x

    total = sum((i * j for i in range(a) for j, _ in ((1, 0), (b, 0)) if i != j), 7)
    some = any(noted(x > 3) for x in (a, b, 4))
    each = all(noted(i < b) for i in range(a))
    return total + 1000 * some + 2000 * each + 4000 * counter.count


@program
def builtins_that_are_shadowed(a, b):
    def sum(items):
        return next(items)

    return sum(x for x in (a, b))


@program
def assignments_in_operands_that_may_be_skipped(a, b):
    last = 0
    if a > 0 and (last := b * 2) > 3:
        last += 100
    return last + ((other := 1) if b else (other := 2)) + 10 * other


SETTINGS = types.ModuleType("settings")


@program
def state_in_classes_and_modules(a, b):
    class Base:
        made, own, lists = 0, 0, [0]

        @classmethod
        def note(cls):
            Base.made += 1

        @property
        def noted(self):
            SETTINGS.reads += 1

        @cached_property
        def cached(self):
            return b * 2

    class Derived(Base, list):
        pass

    SETTINGS.reads, plain, listed = 0, Base(), Derived()
    listed.top = 0
    for i in range(a):
        plain.own += plain.cached
        if i > b:
            listed.note()
            listed.lists[0] += plain.noted or 2
            listed.top += 1
    counts = (Base.made, Base.own, Base.lists[0], SETTINGS.reads, listed.top)
    return sum(each * 20**k for k, each in enumerate(counts)) + plain.own + plain.cached


@program
def state_behind_standard_wrappers(a, b):
    def count():
        count.calls += 1

    options, table, key, module = argparse.Namespace(n=0), UserDict(n=0), Counter(), SETTINGS
    weak, keyed, views = weakref.ref(seen := Counter()), {key: 1}, {"k": (item := [0])}.values()
    count.calls = module.iterations = 0
    for i in range(a):
        if i > b:
            count()
            options.n += 1
            table["n"] += 1
            module.iterations += 1
            weak().bump(1)
            next(iter(keyed)).bump(1)
            next(iter(views))[0] += 1
    counts = (count.calls, options.n, table["n"], module.iterations, seen.count, key.count, item[0])
    return sum(each * 10**k for k, each in enumerate(counts))


@dataclasses.dataclass(frozen=True)
class Doubling:
    value: int
    doubled = 0

    def __post_init__(self):
        object.__setattr__(self, "doubled", self.value * 2)


@program
def chosen_objects_keep_all_that_they_have(a, b):
    recent = deque([a, b], maxlen=2) if a > b else deque([b, a], maxlen=2)
    counts = defaultdict(int, x=a) if a > b else defaultdict(int, x=b)
    chosen = copy.deepcopy(Doubling(a) if a > b else Doubling(b))
    recent.append(7)
    return recent[0] + 10 * (counts["x"] + counts["y"]) + 1000 * chosen.doubled


@program
def objects_of_one_name_in_an_inner_loop(a, b):
    def counting(size):
        def step(by):
            nonlocal size
            size = size + by if by else size
            return size

        return step

    grows, stays = counting(0), counting(2)
    for _ in range(a):
        for _ in range(b):
            grows(len([0] * stays(0)))
    return grows(0)


@program
def delay_lines(a, b):
    line, recent, pairs = [0] * 200, deque([0.0] * 40, maxlen=40), ((0, 0),) * 20
    for i in range(a + 200):
        line = [i, *line[:-1]]
        recent.append(i / 2)
    for i in range(b + 20):
        pairs = ((i, b), *pairs[:-1])
    return line[-1] + 10 * recent[0] + 100 * sum(pairs[-1])


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_matches_python(function):
    compiled = cute.compile(cute.jit(function), 0, 0)
    for a, b in product([-9, -1, 0, 1, 4, 5, 9], repeat=2):
        assert compiled(a, b) == function(a, b), (a, b)


def test_methods_private_names_and_super():
    class Base:
        def offset(self):
            return 100

    class Scaled(Base):
        def __init__(self):
            self.__factor = 3

        @cute.jit
        def __call__(self, n):
            if n > 0:
                return n * self.__factor + super().offset()
            return 0

    assert [Scaled()(2), cute.compile(Scaled(), 1)(-2)] == [106, 0]


def test_tensors_and_pointers_are_carried():
    @cute.jit
    def walk(x, y, n):
        chosen = x[None, 0] if n % 2 else y[None, 1]
        view, registers = chosen, cute.make_rmem_tensor(2, cute.Float32)
        registers.fill(0)
        total = registers.load()
        for _ in range(n):
            total = total + cute.make_tensor(view.iterator, 2).load()
            view = cute.domain_offset((1,), view)
        return total[0] * 100 + total[1]

    x, y = np.arange(16, dtype=np.float32).reshape(8, 2), np.ones((8, 4), np.float32)
    assert [walk(x, y, 3), walk(x, y, 2)] == [6 * 100 + 9, 202]


def test_a_carried_type_widens():
    @cute.jit
    def mean(x):
        total = 0
        for i in range(x.shape[0]):
            total += x[i]
        return total / x.shape[0]

    assert mean(np.array([0.25, 0.5, 3.0])) == 1.25


def test_constant_loops_stay_rolled_unless_they_index_registers():
    @cute.jit
    def rolled(x):
        for i in range(100):
            x[i] = i

    @cute.jit
    def unrolled(x):
        registers = cute.make_rmem_tensor(4, cute.Int32)
        for i in range(4):
            registers[i] = x[i]

    x = np.zeros(100, np.int32)
    assert cute.compile(rolled, x).mlir.count('"cute.store"') == 1
    assert cute.compile(unrolled, x).mlir.count('"cute.store"') == 4


def test_print_shows_a_loops_body_once(capsys):
    @cute.jit
    def count(n):
        total = 0
        for i in range(n):
            for _ in range(i):
                print("total is", total)
                total += 1
        return total

    assert count(4) == 6
    assert capsys.readouterr().out == "total is ?\n"
