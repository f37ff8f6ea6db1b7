import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import cute
from cute.core.notation import parse as L
from tests.helpers import refused


def test_cases_that_are_easy_to_get_wrong():
    assert cute.composition(L("(5,4):(1,10)"), L("3:2")) == L("3:2")
    assert cute.composition(L("(2,3):(1,10)"), L("2:3")) == L("2:11")
    tiles = cute.zipped_divide(L("(6,(2,5)):(10,(5,1))"), (3, None))
    assert [tiles[0](i) for i in range(cute.size(tiles[0]))] == [0, 10, 20]
    assert tiles[1] == L("(2,(2,5)):(30,(5,1))")
    assert cute.size(cute.zipped_divide(cute.make_layout((0, 8)), (4, 4))) == 0
    assert cute.make_layout([np.int64(4), cute.Int32(8)]) == L("(4,8):(1,4)")


def test_a_remembered_result_is_given_only_for_the_same_nesting_and_order():
    layout = L("(4,8):(8,1)")
    for _ in range(2):
        assert cute.composition(layout, L("4:1")) == L("4:8")
        assert cute.composition(layout, L("(4):(1)")) == L("(4):(8)")
        assert cute.composition(L("32:2"), layout) == L("(4,8):(16,2)")
        assert cute.composition(layout, L("32:2")) == L("(2,16):(16,1)")


@pytest.mark.parametrize(
    ("action", "phrase"),
    [
        (lambda: cute.composition(L("(8,3):(1,20)"), L("4:3")), "0, 3, 6, 21"),
        (lambda: cute.composition(L("(4,3):(1,10)"), L("(3,2):(1,2)")), "0, 1, 2, 2, 3, 10"),
        (lambda: cute.composition(L("(4,3):(1,10)"), L("(2,2):(4,-1)")), "no layout"),
        (lambda: cute.composition((4, 8), 2), "expected a layout"),
        (lambda: cute.logical_divide(L("8:1"), (2, 2)), "only 1"),
        (lambda: cute.logical_divide(L("8:1"), 0), "empty"),
        (lambda: cute.make_layout((4, 8), stride=(1,)), "(1) is not nested like the shape (4,8)"),
        (lambda: cute.make_layout((4, 8 / 2)), "float 4.0"),
        (lambda: cute.make_layout((4, -1)), "negative"),
        (lambda: L("(4,8):(1,4)")(1, 2, 3), "(1,2,3)"),
        (lambda: cute.size(L("(4,8):(1,4)"), mode=[2]), "no mode 2"),
        (lambda: cute.complement(L("(2,2):(1,1)")), "overlap"),
        (lambda: cute.tile_to_shape(L("(8,8):(8,1)"), (12, 8)), "multiple of 8"),
        (lambda: cute.make_swizzle(3, 0, 2), "S<3,0,2>"),
        (lambda: cute.make_layout_tv(L("4:2"), L("1:1")), "4:2"),
        (lambda: L("(4,8):(1,4"), "its end"),
        (lambda: cute.logical_divide(L("12:1"), L("(2,2):(1,3)")), "would miss elements"),
        (lambda: cute.logical_divide(L("12:1"), L("?:1")), "no value before a call"),
        (lambda: cute.group_modes(L("(4,8):(1,4)"), None), "cannot be None"),
        (lambda: cute.append((1, 2), 1, up_to_rank=2.5), "cannot be 2.5"),
        (lambda: cute.repeat(1, (2, 2)), "cannot be (2, 2)"),
    ],
)
def test_bad_input_is_explained(action, phrase):
    with refused(cute.LayoutError, phrase, at="lambda"):
        action()


def test_copies_of_a_block_with_gaps_do_not_overlap():
    assert cute.logical_product(L("(3,4):(3,12)"), 3)[1] == L("3:1")
    assert cute.logical_product(L("(2,2,2):(1,3,11)"), 2)[1] == L("2:22")
    with pytest.raises(cute.LayoutError, match="0, 1, 2, 48"):
        cute.logical_product(L("(3,4):(3,12)"), 4)


def test_tuple_functions():
    nested = (2, (3, 4))
    assert cute.get_leaves(nested) == [2, 3, 4] and cute.front(((5, 6), 7)) == 5
    assert (cute.find(nested, 4), cute.find(nested, 9)) == ((1, 1), None)
    assert (cute.repeat(1, 1), cute.repeat_as_tuple(1, 1)) == (1, (1,))
    assert cute.repeat_like(0, nested) == (0, (0, 0)) and cute.tuple_cat(1, nested) == (1, *nested)
    assert cute.transform_apply((1, 2), (3, 4), f=max, g=min) == 3
    assert cute.is_weakly_congruent((1, 1), nested) and not cute.is_congruent((1, 1), nested)
    assert cute.prepend_ones(nested, 3) == (1, *nested) and cute.has_underscore((1, (None,)))
    assert cute.leading_dim((1, 4, 8), (1, 8, 1)) == 2 and cute.is_major(1, (8, (1, 2)))
    assert cute.size_in_bytes(cute.Float16, L("(4,2):(1,8)")) == 24


def test_a_list_counts_as_a_tuple():
    layout = L("(4,8):(1,4)")
    assert cute.product_each([2, [3, 4]]) == cute.product_like([2, [3, 4]], [1, 1]) == (2, 12)
    assert cute.slice_([2, 3, 4], [None, 0, None]) == cute.dice([2, 3, 4], [1, None, 1]) == (2, 4)
    assert cute.get([2, 3], 1) == 3 and cute.append([2, 3], 1) == (2, 3, 1)
    assert cute.coalesce(layout, target_profile=[1, 1]) == cute.make_layout(list(layout)) == layout
    assert cute.round_up([3, 5], [2, 4]) == (4, 8) and cute.elem_less([1, 2], [2, 3])


def test_any_constant_integer_names_a_mode():
    layout = L("(4,8):(1,4)")
    for one in (np.int64(1), cute.Int32(1)):
        assert layout[one] == cute.get(layout, one) == L("8:4")
        assert cute.make_swizzle(one, 0, 2) == L("S<1,0,2>") and cute.assume(one, divby=1) == 1


def test_the_layout_of_an_argument_has_a_cosize():
    assert not cute.is_static(cute.cosize(L("(?,8):(1,?)")))


def test_a_tensor_still_goes_into_containers():
    tensor = cute.make_identity_tensor(3)
    assert list(tensor) == [0, 1, 2] and tensor in [None, tensor] and {tensor: 1}[tensor]


def test_layouts_and_errors_survive_copying():
    swizzled = L("S<3,3,3> o 0 o (8,64):(64,1)")
    assert pickle.loads(pickle.dumps(swizzled)) == copy.deepcopy(swizzled) == swizzled
    error = cute.LayoutError("wrong", fix="right")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_the_algebra_loads_no_compiler():
    script = (
        "import sys, cute; cute.composition(cute.make_layout((4, 8)), 2); cute.Int32(1) + 1;"
        "print([m for m in ('mlir', 'tvm_ffi', 'torch', 'numpy') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
