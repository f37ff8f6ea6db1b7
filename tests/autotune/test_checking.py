"""What counts as right, and that the caller's arrays see exactly one run."""

import ml_dtypes
import numpy as np
import pytest
import torch

import cute
from cute.autotune.tolerance import Tolerance
from tests.autotune.support import THREADS, arrays, double, tuned, twice, verdicts
from tests.helpers import refused

pytestmark = pytest.mark.filterwarnings("ignore:tuning dropped")


def accumulate(x, y):
    y += 2 * x


@pytest.mark.parametrize("reference", [None, accumulate, lambda x, y: {"y": y + 2 * x}])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_call_has_the_effect_of_one_run(reference, convert):
    candidates = {"how": ["adds"], "threads": [32, 64]}
    function = cute.autotune(candidates, reference=reference, executor=THREADS)(double)
    x, y = map(convert, arrays())
    y += 1
    assert verdicts(function.tune(x, y)) == [None, None] and (y == 1).all()
    function(x, y)
    assert (y == 1 + 2 * x).all()
    function(x, x)
    assert x.tolist() == list(range(3, 303, 3))


def test_views_keep_their_strides_and_neighbours():
    matrix = np.arange(30, dtype=np.float32).reshape(10, 3)
    expected = matrix.copy()
    expected[::-1, 2] = 2 * matrix[:, 0]
    tuned("works")(matrix[:, 0], matrix[::-1, 2])
    assert np.array_equal(matrix, expected)


def test_an_out_of_bounds_write_is_wrong():
    memset = cute.ffi(name="memset", params_types=[cute.Int64, cute.Int32, cute.Int64])

    @cute.autotune({"offset": [0, -1, 1, 4]}, reference=lambda y: np.ones(2), executor=THREADS)
    @cute.jit
    def fill(y, offset: cute.Constexpr):
        # A C function's stores are not checked against the arrays, as a GPU's are not.
        memset((y.iterator + offset).toint(), 1, 8)
        y[0], y[1] = 1.0, 1.0

    memory = np.zeros(8)
    fill(memory[2:6:2])
    assert memory.nonzero()[0].tolist() == [2, 4]
    reasons = [trial.reason for trial in fill.tune(memory[2:6:2]).trials]
    assert reasons == ["", *["it writes outside `y`"] * 3]


@pytest.mark.parametrize("dtype", [np.float32, np.int32, ml_dtypes.bfloat16])
def test_a_candidate_that_leaves_a_correct_output_unwritten_is_wrong(dtype):
    x, _ = arrays(dtype=dtype)
    report = tuned("idles", "skips", "works").tune(x, x + x)
    assert verdicts(report) == ["wrong", "wrong", None]
    assert "already hold" in report.trials[1].reason


def test_a_sum_may_rely_on_zeros_and_a_reference_may_skip_elements():
    x, y = arrays()
    x[::2] = 0
    assert verdicts(tuned("adds", "works").tune(x, y)) == [None, None]

    def half(x, y):
        y[:50] = 2 * x[:50]

    assert verdicts(tuned("skips", "works", reference=half).tune(x, 2 * x)) == [None, "wrong"]


def test_with_no_reference_the_first_is_right_if_most_agree():
    x, y = arrays()
    report = tuned("hoards", "works", "errs", "dawdles", reference=None).tune(x, y)
    assert verdicts(report) == ["unfit", None, "wrong", None]
    assert "but how='works' gives 2.0" in report.trials[2].reason
    for first, start in {"errs": y, "idles": 2 * x}.items():
        with refused(cute.ArgumentError, "disagree", "`reference`"):
            tuned(first, "works", reference=None)(x, start)


def test_results_that_are_all_nan_are_not_kept(folder):
    x, y = arrays()
    with pytest.warns(UserWarning, match="are NaN"):
        tuned("works")(x * np.nan, y)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("reference", "phrase"),
    [
        (lambda x: x, "the reference takes (x)"),
        (lambda x, y: (x, y), "returns 2 of them"),
        (lambda x, y: {"z": x}, "the names ['z']"),
        (lambda x, y: x[:1], "the shape (1,)"),
        (lambda x, y: "2x", "must be an array"),
    ],
)
def test_bad_references(reference, phrase):
    with refused(cute.ArgumentError, phrase):
        tuned("works", reference=reference)(*arrays())


def test_what_cannot_be_checked_is_refused():
    @cute.jit
    def odd(x, pointer, returns: cute.Constexpr):
        if returns:
            return x[0]
        cute.make_tensor(pointer, 1)[0] = x[0]

    x, y = arrays()
    with refused(cute.ArgumentError, "returns a run-time value"):
        cute.autotune({"returns": [True]})(odd)(x, None)
    with pytest.MonkeyPatch.context() as patch, refused(cute.ArgumentError, "raw pointer"):
        patch.setattr(cute.runtime.driver, "_hidden", True)
        pointer = cute.runtime.make_ptr(cute.Float32, y.ctypes.data)
        cute.autotune({"returns": [False]})(odd)(x, pointer)


def test_tolerances_can_be_given():
    assert verdicts(tuned("errs", reference=twice, rtol=0.6).tune(*arrays())) == [None]


@pytest.mark.parametrize(
    ("dtype", "got", "expected", "agree"),
    [
        ("float32", [1.00001, 1.01, 1e-6], [1, 1, 0], [True, False, True]),
        ("float32", [0, 1e-12], [1e-12, 1e-12], [False, True]),
        ("float32", [-1e30, 2, 1], [-1e30, 1, 1], [True, False, True]),
        ("float32", [np.nan, np.nan, 1], [np.nan, 1, np.nan], [True, False, False]),
        ("float16", [np.inf, np.inf, 6e4], [np.inf, -np.inf, np.inf], [True, False, False]),
        ("bfloat16", [1.0078125, 1.1], [1, 1], [True, False]),
        ("float8_e4m3fn", [1.125, 1.5], [1, 1], [True, False]),
        ("int64", [2**60 + 1, 3], [2**60, 3], [False, True]),
    ],
)
def test_default_tolerances(dtype, got, expected, agree):
    got, expected = np.array(got, dtype), np.array(expected, dtype)
    assert Tolerance(None, None).agree(got, expected).tolist() == agree
