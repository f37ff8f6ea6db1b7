"""`cute.profile`. On the CPU the events are a GPU's, but their times mean nothing."""

import json
from collections import Counter
from xml.etree import ElementTree

import pytest
import torch

import cute
from cute import tile
from tests.tile.support import numbers


@cute.kernel
def kernel(a, b, c):
    acc = tile.zeros((64, 64))
    for k in tile.pipelined(a.shape[1] // 64 - cute.arch.block_idx()[0]):
        left = tile.load(a, (0, 64 * k), (64, 64))
        acc = tile.gemm(left, tile.load(b, (0, 64 * k), (64, 64)).T, acc)
    tile.store(c, acc, (cute.arch.block_idx()[0], 0, 0))


@cute.jit
def multiply(a, b, c):
    kernel(a, b, c).launch(grid=2, block=128)


def arrays(device="cpu"):
    given = numbers(64, 320), numbers(64, 320, seed=1), torch.zeros(2, 64, 64)
    return [each.to(device) for each in given]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_role_has_its_events_by_line(device, tmp_path):
    a, b, c = arrays(device)
    timeline = cute.profile(multiply, a, b, c, block=1)
    assert torch.equal(c[0], a.float() @ b.float().T)

    counts = Counter((x.role, x.warp, x.name) for x in timeline.events)
    assert [counts["compute", warp, "MMA"] for warp in range(4)] == [4] * 4
    assert counts["load", 4, "copy"] == 8 and not counts["load", 4, "MMA"]
    assert all("tile.gemm" in x.line.quote()[0] for x in timeline.events if x.name == "MMA")
    times = [time for x in timeline.events if x.warp == 0 for time in (x.start, x.end)]
    assert times == sorted(times) and times[0] < times[-1] and not timeline.is_truncated

    timeline.save(tmp_path / "trace.json")
    spans = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(each["ph"] == "X" for each in spans) == len(timeline.events)
    timeline.save(tmp_path / "trace.svg")
    titles = ElementTree.parse(tmp_path / "trace.svg").findall(".//{*}title")
    assert len(titles) == len(timeline.events)
    assert "load, as the mean of 1 warps" in str(timeline)
    with pytest.raises(cute.ArgumentError, match="cannot be saved"):
        timeline.save(tmp_path / "trace.png")


@pytest.mark.slow
def test_a_full_buffer_keeps_the_first_events():
    timeline = cute.profile(multiply, *arrays(), max_events=3)
    assert timeline.is_truncated and max(Counter(x.warp for x in timeline.events).values()) == 3


@pytest.mark.slow
def test_a_function_has_timers_only_while_it_is_profiled():
    function = cute.compile(multiply, *arrays())
    assert {x.role for x in cute.profile(function, *arrays()).events} == {""}
    assert "clock" not in function.ptx


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": 2}, "recorded no"),
        ({"block": -1}, "not a position"),
        ({"max_events": 0}, "cannot"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(cute.ArgumentError, match=message):
        cute.profile(multiply, *arrays(), **options)
