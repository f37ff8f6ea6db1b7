"""Control flow that cannot mean what it does in Python is refused, at its line."""

import threading
from enum import IntEnum
from itertools import count

import numpy as np
import pytest

import cute
from tests.compiler.test_control_flow import Counter, Frozen
from tests.helpers import refused


def test_a_variable_set_on_one_path_is_refused_where_it_is_read():
    @cute.jit
    def partial(n):
        if n > 0:
            y = 1
        return y + 1

    with refused(cute.TraceError, "`y`", "only some paths", at="y + 1"):
        partial(1)


def test_a_variable_that_a_jump_skips_is_undefined_at_its_target():
    @cute.jit
    def after_break(n):
        for weight in (1, 2, 3):
            if weight > n:
                break
            last = weight
        return last

    @cute.jit
    def after_return(n):
        if n > 5:
            last = 1

        def update():
            nonlocal last
            if n > 0:
                return
            last = 2

        update()
        return last

    for function in (after_break, after_return):
        with refused(cute.TraceError, "`last`", "only some paths", at="return last"):
            function(7)


def test_a_variable_of_two_kinds_is_refused_only_if_read():
    @cute.jit
    def reuse(n, read: cute.Constexpr):
        scratch = "text"
        for i in range(n):
            scratch = i
        return scratch if read else 1

    assert reuse(3, False) == 1
    with refused(cute.TraceError, "`scratch`", "'text'"):
        reuse(3, True)


def test_a_list_cannot_grow_at_run_time():
    @cute.jit
    def grow(n):
        items = []
        for i in range(n):
            items.append(i)

    with refused(cute.TraceError, "items[0]", at="range(n)"):
        grow(3)


def test_changing_an_object_chosen_at_run_time_is_refused():
    @cute.jit
    def change(n):
        first, second = Counter(), Counter()
        chosen = first if n else second
        chosen.bump(1)
        return first.count

    with refused(cute.TraceError, "decided at run time", at="first if n"):
        change(1)


SHARED = Counter()


def test_changing_a_global_object_chosen_at_run_time_is_refused():
    def choose(n, first, second):
        return first if n else second

    @cute.jit
    def change(n):
        cute.jit(choose)(n, SHARED, Counter()).bump(1)
        return SHARED.count

    with refused(cute.TraceError, "decided at run time"):
        change(1)


def test_the_identity_of_an_object_chosen_at_run_time_is_refused():
    @cute.jit
    def is_first(n):
        first = Frozen(1)
        chosen = first if n else Frozen(2)
        assert chosen is not None
        return chosen is first

    with refused(cute.TraceError, "same Frozen", at="chosen is first"):
        is_first(1)


def test_a_value_cannot_escape_its_branch_or_its_compile():
    hidden = threading.Event()  # Tracing does not look into one.

    @cute.jit
    def leak(n):
        if n > 0:
            hidden.value = n + 1
        return hidden.value * 2

    @cute.jit
    def reuse(n):
        return hidden.value + n

    with refused(cute.TraceError, "outside the run-time branch", at="hidden.value * 2"):
        leak(1)
    with refused(cute.TraceError, "earlier compile", at="hidden.value + n"):
        reuse(1)


@pytest.mark.parametrize(
    "read",
    [lambda each: each.flag + 1, lambda each: cute.Int32(getattr(each, "flag", 0))],
    ids=["plainly", "with a default"],
)
def test_an_attribute_set_on_one_path_is_refused_where_it_is_read(read):
    @cute.jit
    def after_a_branch(n):
        counter = Counter()
        if n > 0:
            counter.flag = 1
        return read(counter)

    @cute.jit
    def in_the_next_turn(n):
        counter = Counter()
        for _ in range(n):
            if hasattr(counter, "flag"):
                n = read(counter)
            counter.flag = 1

    for function in (after_a_branch, in_the_next_turn):
        with refused(cute.TraceError, "`counter.flag`", "only some paths", at="lambda each"):
            function(1)


def test_run_time_values_where_python_needs_its_own():
    def plain(n):
        return 1 if n else 2

    with refused(cute.TraceError, "truth value", "@cute.jit", at="1 if n"):
        cute.jit(lambda n: plain(n))(1)
    with refused(cute.TraceError, "compile-time integer"):
        cute.jit(lambda n: [1, 2][n])(1)
    with refused(cute.TraceError, "const_expr"):
        cute.jit(lambda n: cute.const_expr(n > 0))(1)


def test_a_function_without_source_works_until_it_branches():
    scope = {"cute": cute}
    exec("@cute.jit\ndef f(n): return n + 1\n@cute.jit\ndef g(n): return 1 if n else 2", scope)
    assert scope["f"](1) == 2
    with pytest.raises(cute.TraceError, match="source is in a file"):
        scope["g"](1)


def test_run_time_checks():
    @cute.jit
    def checked(a, b):
        assert a != 3
        for _ in range(0, 4, a):
            pass
        return a // b

    with refused(cute.RunTimeCheckError, "a != 3"):
        checked(3, 1)
    with refused(cute.RunTimeCheckError, "step of a range is 0"):
        checked(0, 1)
    with refused(cute.RunTimeCheckError, "division by zero"):
        checked(1, 0)
    assert checked(-(2**31), -1) == -(2**31)


def test_an_exception_cannot_decide_a_run_time_path():
    @cute.jit
    def guarded(n, catch: cute.Constexpr):
        try:
            if n > 0:
                raise KeyError(n)
        except catch:
            return 1
        return 2

    with refused(cute.TraceError, "KeyError", "caught outside", at="raise KeyError"):
        guarded(0, Exception)
    with pytest.raises(KeyError, match="whatever the condition"):
        guarded(0, ValueError)


def test_assert_false_marks_a_path_as_unreachable():
    @cute.jit
    def sign(n):
        if n == 0:
            assert False, "zero has no sign"  # noqa: B011
        return n // abs(n)

    assert sign(-5) == -1
    with refused(cute.RunTimeCheckError, "zero has no sign"):
        sign(0)


def test_what_a_carried_value_would_lose_is_refused():
    class Scaled(list):
        def __init__(self, items, scale):
            super().__init__(items)
            self.scale = scale

    side = IntEnum("Side", "LEFT RIGHT")

    @cute.jit
    def moved(n):
        table = {"x": 1, "y": 2}
        if n:
            table["x"] = table.pop("x")

    with refused(cute.TraceError, "order of the keys of `table`", at="if n"):
        moved(1)
    for phrase, function in {
        "this expression": lambda n: {"x": 1, "y": 2} if n else {"y": 3, "x": 4},
        "{'scale': 3}": lambda n: Scaled([n], 2) if n else Scaled([n], 3),
        "`==`": lambda n: (side.LEFT if n else side.RIGHT) is side.LEFT,
        "truth value": lambda n: Frozen(n) == Frozen(1),
    }.items():
        with refused(cute.TraceError, phrase, at="lambda n"):
            cute.jit(function)(1)


def test_an_endless_iterator_is_refused():
    @cute.jit
    def search(n):
        for i in count():
            if i > n:
                break

    with refused(cute.TraceError, "1024 iterations", at="count()"):
        search(3)


def test_a_merged_float_widens_rather_than_overflow():
    @cute.jit
    def limit(x: cute.Float16):
        return x if x > 0 else 1e6

    assert [limit(2.0), limit(-1.0)] == [2.0, 1e6]


@pytest.mark.parametrize(
    "use", [lambda x: 1 if x else 0, lambda x: not x, lambda x: x[None] or 1, bool]
)
def test_a_tensor_has_no_truth_value(use):
    with pytest.raises(cute.TraceError, match="no truth value"):
        cute.jit(lambda x: use(x))(np.zeros(1, np.int32))


@pytest.mark.parametrize(
    "use",
    [
        lambda table, i: table[i],
        lambda table, i: table[i, 0],
        lambda table, i: table[i > 0],
        lambda table, i: table[:i],
        lambda table, i: table.take(i),
        lambda table, i: table.__setitem__((0, 0), i),
        lambda table, i: table.__setitem__(i, 0),
        lambda table, i: np.zeros(i),
        lambda table, i: np.float32(i),
        lambda table, i: pytest.importorskip("torch").from_numpy(table)[i],
    ],
)
def test_numpy_and_torch_cannot_take_a_run_time_value(use):
    table = np.ones((3, 3))
    with refused(cute.TraceError, "a run-time", at="lambda table, i"):
        cute.jit(lambda i: use(table, i))(1)


def test_comparisons_do_not_fall_back_on_identity():
    @cute.jit
    def compare(a, b, index: cute.Constexpr):
        return (
            lambda: a[0] in table,
            lambda: a == b,
            lambda: a.iterator != b.iterator,
            lambda: a[0] == table,
            lambda: not a.iterator,
        )[index]()

    table = np.array([1, 5])
    assert [compare(np.array([x]), table, 0) for x in (5, 2)] == [True, False]
    for index, phrase in enumerate(["compared"] * 3 + ["truth value"], 1):
        with refused(cute.TraceError, phrase):
            compare(table, table, index)


def test_layouts_are_compared_by_their_run_time_values():
    @cute.jit
    def is_square(n):
        return cute.make_layout((n, 4)) == cute.make_layout((4, 4))

    assert [is_square(4), is_square(5)] == [True, False]
