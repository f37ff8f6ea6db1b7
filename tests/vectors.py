"""Reference results computed with C++ CuTe, kept beside the checkout in ../shared/vectors."""

import json
from pathlib import Path

import pytest

import cute
from cute.core.notation import parse

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "vectors"


def load(name, op=None):
    path = FOLDER / name
    if not path.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{path} is absent"))]
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return [
        pytest.param(row, id=f"{row['op']}-{line}")
        for line, row in enumerate(rows, 1)
        if op in (None, row["op"])
    ]


def canonical(value):
    """How `value` prints, apart from the strides of modes of extent 1, which are arbitrary."""
    if isinstance(value, str):
        value = parse(value)
    if isinstance(value, cute.Layout):
        stride = cute.transform_leaf(lambda s, d: 0 if s == 1 else d, value.shape, value.stride)
        return str(cute.make_layout(value.shape, stride=stride))
    if isinstance(value, tuple):
        return f"({','.join(map(canonical, value))})"
    return cute.pretty_str(value)
