"""A repeated call skips most work, but must notice whatever has changed."""

import copy
import dataclasses
import enum
import functools
import sys
import types
import weakref
from typing import ClassVar, NamedTuple

import numpy as np
import pytest
import torch

import cute
from cute.compiler import decorators
from tests.helpers import refused

GAIN = 2
TABLE = {"gains": [2]}
HELPERS = types.ModuleType("helpers")
HELPERS.__file__, HELPERS.gain = __file__, 2


class Holder:
    gain = 2

    @cute.jit
    def method(self, x):
        return x[0] * self.gain


def global_gain(extra=1):
    return GAIN * extra


def gain_of(owner):
    return owner.gain


class Mode(enum.Enum):
    PLAIN = 0

    def gain(self):
        return GAIN


class Listed(list):
    pass


@dataclasses.dataclass(frozen=True)
class Derived:
    def __post_init__(self):
        object.__setattr__(self, "gains", [2])


def closing():
    gain = 2

    def change():
        nonlocal gain
        gain = 5

    return lambda: gain, change


def changes(patch):
    holder, module = Holder(), sys.modules[__name__]
    table, listed, derived, weak = {"gain": 2}, Listed(), Derived(), weakref.ref(holder)
    get, values, uncached, mode = table.get, table.values(), functools.lru_cache(0), Mode.PLAIN
    listed.gain = 2
    return {
        "handed module": (lambda: gain_of(HELPERS), lambda: patch.setattr(HELPERS, "gain", 5)),
        "by string": (lambda: globals()["GAIN"], lambda: patch.setattr(module, "GAIN", 5)),
        "enum": (lambda: mode.gain(), lambda: patch.setattr(module, "GAIN", 5)),
        "wrapped": (uncached(global_gain), lambda: patch.setattr(module, "GAIN", 5)),
        "bound": (lambda: get("gain"), lambda: table.update(gain=5)),
        "view": (lambda: sum(values), lambda: table.update(gain=5)),
        "weak": (lambda: weak().gain, lambda: setattr(holder, "gain", 5)),
        "list": (lambda: listed.gain, lambda: setattr(listed, "gain", 5)),
        "no field": (lambda: derived.gains[0], lambda: derived.gains.insert(0, 5)),
        "global": (global_gain, lambda: patch.setattr(module, "GAIN", 5)),
        "code": (
            global_gain,
            lambda: patch.setattr(global_gain, "__code__", (lambda extra=1: 5).__code__),
        ),
        "default": (global_gain, lambda: patch.setattr(global_gain, "__defaults__", (2.5,))),
        "item": (lambda: TABLE["gains"][0], lambda: patch.setitem(TABLE, "gains", [5])),
        "module": (lambda: HELPERS.gain, lambda: patch.setattr(HELPERS, "gain", 5)),
        "class": (lambda: holder.gain, lambda: patch.setattr(Holder, "gain", 5)),
        "attribute": (lambda: holder.gain, lambda: setattr(holder, "gain", 5)),
        "built-in": (lambda: len("ab"), lambda: patch.setitem(globals(), "len", lambda x: 5)),
        "cell": closing(),
    }


@pytest.fixture
def slow_calls(monkeypatch):
    calls, original = [], decorators.classify_all
    monkeypatch.setattr(decorators, "classify_all", lambda x: (calls.append(1), original(x))[1])
    return calls


@pytest.mark.parametrize("what", list(changes(None)))
def test_a_change_is_noticed(monkeypatch, slow_calls, what):
    (gain, change), x = changes(monkeypatch)[what], torch.ones(1)
    function = cute.jit(lambda x: x[0] * gain())
    assert [function(x) for _ in range(3)] == [2] * 3 and slow_calls == [1]
    change()
    assert function(x) == 5


def test_the_methods_of_an_argument_are_followed(monkeypatch):
    @dataclasses.dataclass
    class Fields:
        x: int

        def scaled(self):
            return self.x * GAIN

    class Named(NamedTuple):
        x: int
        scaled = Fields.scaled

    function = cute.jit(lambda given: given.scaled())
    assert [function(Fields(3)), function(Named(3))] == [6, 6]
    monkeypatch.setitem(globals(), "GAIN", 5)
    assert [function(Fields(3)), function(Named(3))] == [15, 15]


def test_a_method_follows_its_own_object(slow_calls):
    first, second, x = Holder(), Holder(), np.ones(1)
    second.gain = 3
    assert [each.method(x) for each in (first, second) * 2] == [2, 3, 2, 3]
    assert slow_calls == [1, 1]
    first.gain = 4
    assert first.method(x) == 4


def test_each_argument_is_part_of_the_key():
    @cute.jit
    def describe(x, n=1, *, scale: cute.Constexpr = 1, shift=0):
        return f"{x.element_type} {x.stride} {type(n)} {scale!r} {type(shift)}"

    x = torch.ones(2, 2)
    calls = [
        lambda: describe(x),
        lambda: describe(x.T),
        lambda: describe(x.int()),
        lambda: describe(x, 2**31),
        lambda: describe(x, 1.0),
        lambda: describe(x, None),
        lambda: describe(x, scale=2),
        lambda: describe(x, scale=-0.0),
        lambda: describe(x, scale=0.0),
        lambda: describe(x, shift=True),
    ]
    first = [call() for call in calls]
    assert len(set(first)) == len(calls) and [call() for call in calls] == first


def test_keywords_and_defaults_reach_their_parameters():
    function = cute.jit(lambda a, b=20, c=300: a + 2 * b + 3 * c)
    for _ in range(2):
        assert [function(1), function(c=1, a=2), function(1, c=2, b=3)] == [941, 45, 13]


def test_an_ambiguous_call_is_accepted_if_both_bindings_agree():
    function = cute.jit(lambda x, stream, bias=None: x[0] + 1)
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    assert cute.compile(function, x := torch.ones(1), stream, None)(x, None) == 2


def test_a_class_may_keep_its_compiled_functions():
    """Each holds a fingerprint of the class, which must not go into the next."""

    class Adder:
        compiled: ClassVar[dict] = {}

        @cute.jit
        def __call__(self, x, step: cute.Constexpr):
            return x + step

    for step in range(60):
        Adder.compiled[step] = cute.compile(Adder(), 1, step)
    assert Adder.compiled[59](1) == 60


def test_a_call_that_may_or_may_not_repeat_a_constant_is_refused():
    @cute.jit
    def function(x, tile: cute.Constexpr, bias=0):
        return x[0] * tile * 100 + bias

    compiled = cute.compile(function, x := torch.ones(1), 4)
    for _ in range(2):
        assert [compiled(x), compiled(x, 7), compiled(x, bias=4), compiled(x, 4, 1)] == [
            400,
            407,
            404,
            401,
        ]
        with refused(cute.ArgumentError, "may repeat `tile`"):
            compiled(x, 4)


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_call_that_succeeds_shows_no_array(monkeypatch, tmp_path, is_exported):
    @cute.jit
    def function(gain: cute.Constexpr, *arrays):
        return arrays[0][0] * gain + arrays[1][0]

    compiled = cute.compile(function, 4, x := torch.ones(1), x)
    if is_exported:
        cute.export.save(compiled, tmp_path, "function")
        compiled = cute.export.load(tmp_path, "function")
    shown = []
    monkeypatch.setattr(torch.Tensor, "__repr__", lambda _: shown.append(1) or "an array")
    assert compiled(x, x) == 5 and not shown
    with refused(cute.ArgumentError, "an array"):
        compiled(x)


def test_a_repeated_constant_is_compared_with_what_was_compiled():
    @cute.jit
    def function(n, gains: cute.Constexpr):
        return n * gains[0]

    compiled = cute.compile(function, 1, gains := [2])
    assert compiled(3, gains) == 6
    gains[0] = 5
    with refused(cute.ArgumentError, "`gains` was compiled as"):
        compiled(3, gains)


def test_a_view_of_a_dict_is_watched_and_a_result_is_not_shared():
    view = types.MappingProxyType(table := {"gain": 2})
    function = cute.jit(lambda: [view["gain"]])
    for _ in range(2):
        function().append(0)
    assert function() == [2]
    table["gain"] = 5
    assert copy.deepcopy(function)() == [5]


def test_containers_are_cached_by_their_structure_and_items(slow_calls):
    class Pair(NamedTuple):
        x: object
        y: object

    def weigh(given):
        items = given.values() if isinstance(given, dict) else given
        total = 0
        for at, each in enumerate(items):
            if isinstance(each, tuple | list):
                total += 7 * weigh(each)
            elif each is not None:
                value = len(each) if isinstance(each, str) else each
                total += (at + 1) * (value[0] if getattr(value, "shape", None) else value)
        return total + (100 * ord(next(iter(given))[0]) if isinstance(given, dict) else 0)

    function, x, y = cute.jit(lambda given: weigh(given)), torch.ones(1), np.full(2, 3.0)
    cases = [
        *((x, 2), (2, x), (x, 2, 3), (x.double(), 2), (y, 2), (x, 0.5), (x, None), (x, "ab")),
        *([x, 2], [[x, 2], 3], [(x,), 3], [], Pair(x, 2)),
        *({"a": x, "b": 2}, {"b": x, "a": 2}, {"it's": x}),
    ]
    for _ in range(3):
        assert [function(each) for each in cases] == [float(weigh(each)) for each in cases]
    assert len(slow_calls) == len(cases)
    assert function((x + 1, 5)) == 12 and len(slow_calls) == len(cases)
    assert function((x, "abc")) == 7


def test_wrapped_arrays_are_cached_by_what_they_promise(slow_calls):
    def describe(x):
        x[0] += 1
        return 100 * x.iterator.alignment + 10 * cute.is_static(x.shape) + cute.size(x)

    function, x, wrap = cute.jit(describe), torch.zeros(8), cute.runtime.from_dlpack
    for _ in range(3):
        marked = wrap(x)
        found = [function(marked), function(marked.mark_layout_dynamic()), function(wrap(x, 16))]
        found += [function(wrap(x[:4]).mark_layout_dynamic()), function(wrap(x.numpy()))]
        assert found == [418, 408, 1618, 404, 418]
    assert len(slow_calls) == 5 and x[0] == 15 and x._version == 12


def test_a_compiled_function_unwraps_arrays_on_its_fast_path():
    def increment(x):
        x[0] += 1

    x, wrap = torch.zeros(4), cute.runtime.from_dlpack
    compiled = cute.compile(cute.jit(increment), wrap(x))
    for given in (wrap(x), wrap(x), x, wrap(x.numpy())):
        compiled(given)
    assert x[0] == 4 and x._version == 3
    with refused(cute.ArgumentError, "has no memory"):
        compiled(cute.runtime.make_fake_compact_tensor(cute.Float32, (4,)))


def test_dataclasses_are_cached_by_their_attributes(monkeypatch, slow_calls):
    @dataclasses.dataclass
    class Arguments:
        x: object
        times: cute.Constexpr
        plus: object = 0

        def total(self):
            return self.x[0] * self.times * GAIN + self.plus + getattr(self, "extra", 0)

    function, given = cute.jit(lambda given: given.total()), Arguments(torch.ones(1), 3)
    assert [function(given), function(Arguments(torch.full((1,), 2.0), 3, 1))] == [6, 13]
    assert slow_calls == [1]
    for name, value in {"times": 4, "plus": 0.5, "extra": 7, "x": np.full(1, 2.0)}.items():
        setattr(given, name, value)
        assert function(given) == function(given) == given.total()
    monkeypatch.setitem(globals(), "GAIN", 5)
    assert function(given) == given.total() and len(slow_calls) == 6
