import pytest

import cute
from tests import vectors

NAMES = {name: getattr(cute, name) for name in cute.core.__all__}
NAMES["L"] = lambda shape, stride: cute.make_layout(shape, stride=stride)


@pytest.mark.parametrize("row", vectors.load("algebra.jsonl"))
def test_agrees_with_cpp_cute(row):
    if row["want"] == "error":
        with pytest.raises(cute.LayoutError):
            eval(row["expr"], NAMES)
    else:
        assert vectors.canonical(eval(row["expr"], NAMES)) == vectors.canonical(row["want"])
