"""The algebra and tensors in functions without a kernel, which run on the CPU."""

from itertools import product

import numpy as np
import pytest

import cute
from cute.runtime import from_dlpack
from tests.core.random_layouts import values
from tests.helpers import refused


@pytest.mark.parametrize("stride", [2, 4, 5])
def test_a_run_time_extent_whose_digits_repeat_for_ever(stride):
    outer = cute.make_layout((3, 2, 4), stride=(1, 10, 100))

    @cute.jit
    def tabulate(out, n):
        layout = cute.composition(outer, cute.make_layout(n, stride=stride))
        for i in range(cute.size(layout)):
            out[i] = layout(i)
        return cute.size(layout)

    out = np.zeros(32, np.int64)
    for n in range(20):
        try:
            expected = values(cute.composition(outer, cute.make_layout(n, stride=stride)))
        except cute.LayoutError:
            with pytest.raises(cute.LayoutError):
                tabulate(out, n)
        else:
            assert list(out[: tabulate(out, n)]) == expected


def test_a_constant_index_past_a_static_shape():
    with refused(cute.LayoutError, "100 is outside the shape (4)", at="x[100]"):
        cute.jit(lambda x: x[100])(from_dlpack(np.zeros(4, np.float32)))


def test_ragged_and_masked_tiles_stay_legal():
    @cute.jit
    def double(x, n):
        tiles = cute.zipped_divide(x, (4,))
        for tile, i in product(range(3), range(4)):
            if tile * 4 + i < n:
                tiles[None, tile][i] *= 2

    x = np.arange(5, dtype=np.int32)
    double(from_dlpack(x), 5)
    assert list(x) == [0, 2, 4, 6, 8]


def test_a_copy_of_rank_zero():
    @cute.jit
    def move(x):
        cute.autovec_copy(cute.slice_(x, 0), cute.slice_(x, 1))

    x = np.array([7, 0], np.int32)
    move(x)
    assert list(x) == [7, 7]


def test_a_common_vector_ends_at_a_pointers_swizzle():
    @cute.jit
    def width():
        pointer = cute.make_ptr(cute.Float16, 0, cute.AddressSpace.smem, assumed_align=1024)
        tile = cute.make_tensor(cute.recast_ptr(pointer, cute.make_swizzle(3, 4, 3)), 512)
        return cute.max_common_vector(tile, cute.make_layout(512))

    assert width() == 8
