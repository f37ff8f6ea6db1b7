"""A traceback shows the user's frames, and a mistake comes out as one of our errors."""

import pickle
import traceback

import numpy as np
import pytest

import cute


def shown_by(action, kind):
    with pytest.raises(kind) as caught:
        action()
    text = "".join(traceback.format_exception(caught.value))
    return [(each.name, each.line) for each in traceback.extract_tb(caught.tb)[1:]], text


def helper(x, mistake):
    return mistake(x)


@cute.kernel
def kernel(x, mistake):
    for i in range(x.shape[0]):
        if x[i] > 0:
            helper(x, mistake)


@cute.jit
def host(x, mistake: cute.Constexpr):
    kernel(x, mistake).launch()


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda x: x[0, 0], cute.LayoutError),
        (lambda x: {}["missing"], KeyError),
        (lambda x: x.layout.restructured(None), cute.TraceError),
    ],
)
@pytest.mark.parametrize("start", [lambda *given: host(*given), lambda *x: cute.compile(host, *x)])
def test_each_function_of_the_users_shows_once(start, mistake, kind):
    frames, text = shown_by(lambda: start(np.ones(2), mistake), kind)
    assert frames[2:5] == [
        ("host", "kernel(x, mistake).launch()"),
        ("kernel", "helper(x, mistake)"),
        ("helper", "return mistake(x)"),
    ]
    assert len(frames) == 6 == text.count('File "') - 1


@pytest.mark.parametrize(
    "action",
    [
        lambda: cute.composition(cute.make_layout((4, 3), stride=(1, 10)), 6),
        lambda: cute.transform_leaf(None, (1, 2)),
        lambda: cute.make_tiled_mma(None),
        lambda: cute.compile(cute.jit(lambda n: n), 1)("text"),
        lambda: cute.compile(cute.jit(lambda n: n), 1)(),
        lambda: cute.jit(lambda n: 1 // n)(0),
    ],
)
def test_errors_outside_a_trace_show_only_the_call(action):
    frames, text = shown_by(action, cute.CuteError)
    assert len(frames) == 1 == text.count('File "') - 1


def test_every_frame_can_be_kept(monkeypatch):
    monkeypatch.setenv("CUTE_TRACEBACK", "full")
    frames, text = shown_by(lambda: host(np.ones(2), lambda x: cute.find_if(1, 2)), cute.CuteError)
    assert "build_launch" in dict(frames) and "direct cause" in text


def test_a_replaced_builtin_raises_what_the_builtin_would():
    @cute.jit
    def compare(n):
        return min([]) if n is None else "a" < 1

    with pytest.raises(TypeError, match="not supported between"):
        compare(1)
    with pytest.raises(ValueError, match="empty"):
        compare(None)


def test_public_functions_can_be_pickled():
    assert pickle.loads(pickle.dumps(cute.size)) is cute.size
