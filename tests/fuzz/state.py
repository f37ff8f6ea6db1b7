"""Calls random functions that read and change Python's state, traced and plain, and compares them.

python -m tests.fuzz.state --count 1000 --seed 0

Between the calls the caller changes the state too. Values are few, so that earlier states recur.
"""

import argparse
import sys
from contextvars import Context
from random import Random
from time import process_time

import cute
from tests.fuzz.semantics import Report, run_cell

CALLS, VALUES = 12, 3

PRELUDE = """
import array, collections, contextvars, itertools, random, threading, types
import numpy as np

class Holder:
    shared = 0
    def __init__(self):
        self.value, self.nested = 0, {"rows": [np.zeros(2, np.int64)]}
    @property
    def through_property(self):
        return self.value

class Slots:
    __slots__ = ("value",)

def closure():
    value = 0
    def get():
        return value
    def put(new):
        nonlocal value
        value = new
    return get, put

counter, holder, slots, (get, put) = 0, Holder(), Slots(), closure()
items, table, ring, flags = [0, 0], {"key": 0}, collections.deque([0, 1], 2), set()
small, large = np.zeros((2, 2), np.int32), np.zeros(1 << 18)
row, buffer, numbers = small[1], bytearray(1), array.array("i", [0])
local, variable = threading.local(), contextvars.ContextVar("variable", default=0)
namespace, module = types.SimpleNamespace(value=0), types.ModuleType("settings")
module.__file__ = "settings.py"
slots.value = local.value = module.value = 0
counting, squares, generator = itertools.count(), (i * i for i in range(999)), random.Random(1)
"""

_ASSIGNABLE = """counter holder.value Holder.shared slots.value items[1] table["key"] local.value
namespace.value module.value buffer[0] numbers[0]""".split()  # noqa: SIM905
_ELEMENTS = ["small[1, 0]", "row[0]", "large[5]", 'holder.nested["rows"][0][1]']

PLACES = [
    *((place, f"{place} = {{}}") for place in _ASSIGNABLE),
    *((f"int({place})", f"{place} = {{}}") for place in _ELEMENTS),
    ("int(small.sum())", "small.fill({})"),
    ("holder.through_property", "holder.value = {}"),
    ("holder.shared", "holder.shared = {}"),
    ('getattr(holder, "late", 0)', "holder.late = {}"),
    ("get()", "put({})"),
    ("ring[0]", "ring.append({})"),
    ("len(flags)", "flags.symmetric_difference_update([{}])"),
    ("variable.get()", "variable.set({})"),
]
"""An expression that reads each, and a statement that writes it."""

STREAMS = ["next(counting)", "next(squares)", "generator.randrange(9)"]


def _function(random, name, places, callees):
    def value():
        if random.random() < 0.04:
            return random.choice(STREAMS)
        return random.choice([*(read for read, _ in places), *callees, "1"])

    def statement():
        kind, (_, write) = random.random(), random.choice(places)
        if kind < 0.6:
            return f"total = total * 3 + {value()}"
        new = random.randrange(VALUES) if kind < 0.8 else f"({value()} + 1) % {VALUES}"
        return write.format(new)

    lines = [f"def {name}():", "    global counter", "    total = 0"]
    for _ in range(random.randint(1, 4)):
        is_conditional = random.random() < 0.25
        lines += [f"    if {value()} == {random.randrange(VALUES)}:"] * is_conditional
        lines.append("    " * (1 + is_conditional) + statement())
    return "\n".join([*lines, "    return total % 1000", ""])


def program(seed):
    """A module that leaves in `log` the result of each call, and the state after it."""
    random = Random(seed)
    places = random.sample(PLACES, random.randint(1, 3))
    parts = [
        "@jit\n" * random.randrange(2) + _function(random, "helper", places, []),
        "@jit\n" + _function(random, "function", places, ["helper()"]),
        "log = []",
    ]
    for _ in range(CALLS):
        if random.random() < 0.5:
            parts.append(random.choice(places)[1].format(random.randrange(VALUES)))
        parts.append(f"log.append((function(), {', '.join(read for read, _ in places)}))")
    return "\n".join([*parts, f"log.append(({', '.join(STREAMS)}))", ""])


def _log(source, seed, jit):
    names = {"__name__": __name__, "jit": jit}
    return Context().run(run_cell, PRELUDE + source, f"<state {seed}>", names)["log"]


def check(seeds):
    report = Report()
    for seed in seeds:
        source = program(seed)
        wanted = _log(source, seed, lambda function: function)
        try:
            got = _log(source, seed, cute.jit)
            problem = None if got == wanted else f"the log is {got}, not {wanted}"
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        report.add(seed, source, "failed" if problem else "agreed", problem)
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    options = parser.parse_args()
    report = check(range(options.seed, options.seed + options.count))
    print(*report.failures, f"{dict(report.outcomes)} in {process_time():.0f} s of CPU", sep="\n")
    return bool(report.failures)


if __name__ == "__main__":
    sys.exit(main())
