"""The algebra on run-time leaves must give what it gives on ints."""

from itertools import product

import numpy as np
import pytest

import cute
from cute.runtime import from_dlpack
from tests.core.random_layouts import values

L = cute.make_layout
OPERATIONS = {
    "coalesce": lambda m, n: cute.coalesce(L((m, 2, n))),
    "compose": lambda m, n: cute.composition(L((m, n), stride=(50, 1)), L((2, 2), stride=(2, 1))),
    "compose_with_run_time": lambda m, n: cute.composition(
        L((4, 3), stride=(1, 50)), L(m, stride=n)
    ),
    "complement": lambda m, n: cute.complement(L(m, stride=2), 4 * m * n),
    "right_inverse": lambda m, n: cute.right_inverse(L((m, 4), stride=(4, 1))),
    "zipped_divide": lambda m, n: cute.zipped_divide(L((m, n), stride=(n, 1)), (4, 3)),
    "divide_by_run_time": lambda m, n: cute.logical_divide(L(12, stride=3), m),
    "divide_across_modes": lambda m, n: cute.logical_divide(L((m, n), stride=(50, 1)), 4),
    "blocked_product": lambda m, n: cute.blocked_product(L((2, 2)), L((m, n))),
    "tile_to_shape": lambda m, n: cute.tile_to_shape(L((2, 1)), (2 * m, n), (1, 0)),
    "ordered": lambda m, n: cute.make_ordered_layout((m, 2, n), (2, 0, 1)),
    "recast": lambda m, n: cute.recast_layout(16, 32, L((m, n))),
    "swizzle": lambda m, n: cute.composition(cute.make_swizzle(2, 0, 2), L((m, n))),
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_agrees_with_the_static_algebra(operation):
    @cute.jit
    def tabulate(out, m, n):
        layout = operation(m, n)
        for i in range(cute.size(layout)):
            out[i] = layout(i)
        return cute.size(layout)

    out, agreed = np.zeros(512, np.int64), 0
    for m, n in product([2, 3, 4, 6, 8], [2, 4, 5]):
        try:
            count = tabulate(out, m, n)
        except cute.LayoutError:
            continue
        assert list(out[:count]) == values(operation(m, n)), (m, n)
        agreed += 1
    assert agreed >= 5


def test_run_time_leaves_print_what_is_known_of_them():
    @cute.jit
    def show(n):
        inverse = cute.right_inverse(L((n, 4), stride=(4, 1)))
        return str(inverse), str(L((cute.assume(n, divby=8), 4, 2)))

    assert show(8) == ("(4,?):(?,1)", "(?{div=8},4,2):(1,?{div=8},?{i64 div=32})")
    with pytest.raises(cute.RunTimeCheckError, match="3 was assumed to be a multiple of 8"):
        show(3)


@pytest.mark.parametrize("wrap", [np.asarray, from_dlpack], ids=["dynamic", "static"])
def test_offsets_do_not_wrap(wrap):
    @cute.jit
    def poke(x, i, j):
        x[i, j] = 1
        return cute.size(x) + cute.Int64(0)

    huge = np.zeros((70_000, 40_000), np.uint8)  # Untouched pages take no memory.
    assert poke(wrap(huge), 69_999, 39_999) == 2_800_000_000
    assert huge[-1, -1] == 1


def test_coalesce_merges_modes_that_merge_for_every_extent():
    ranks = []

    @cute.jit
    def last_offset(n, m):
        layouts = [
            L((4, n), (1, 4)),
            L((n, m), (1, n)),
            L((3, n, 2, m)),
            L((4, n), (1, 8)),
            L((n, m), (1, m)),
        ]
        ranks[:] = [cute.rank(cute.coalesce(each)) for each in layouts]
        merged = cute.coalesce(layouts[0])
        return merged(cute.size(merged) - 1)

    assert last_offset(2**31 - 1, 2) == 4 * (2**31 - 1) - 1
    assert ranks == [1, 1, 1, 2, 2]
    assert str(cute.coalesce(L((4, cute.sym_int()), (1, 4)))) == "?{i64 div=4}:1"
