"""Host code that leaves a register tensor or an array raises an error, and does not crash."""

import numpy as np
import pytest

import cute
from tests.helpers import refused


def test_a_run_time_index_into_registers():
    @cute.jit
    def histogram(x):
        counts, neighbour = (cute.make_rmem_tensor(4, cute.Int32) for _ in range(2))
        counts.fill(0), neighbour.fill(0)
        for i in range(cute.size(x)):
            counts[x[i]] += 1
        return counts[3] + neighbour[x[0]]

    assert histogram(np.int32([0, 3, 3])) == 2
    for index in (4, -1, 10**8):
        with refused(cute.MemoryAccessError, "outside a register tensor"):
            histogram(np.int32([0, index]))


def test_registers_that_a_branch_chooses_with_no_array():
    @cute.jit
    def pick(first, row):
        a, b = (cute.make_rmem_tensor((2, 4), cute.Float32) for _ in range(2))
        a.fill(1), b.fill(2)
        chosen = cute.make_tensor(a.iterator if first else b.iterator, a.layout)
        return chosen[None, row].load()[1]

    assert (pick(True, 3), pick(False, 0)) == (1, 2)
    with refused(cute.MemoryAccessError, "outside a register tensor"):
        pick(True, 10**8)


def test_a_predicated_copy():
    @cute.jit
    def take(x, start, count):
        values, wanted = (cute.make_rmem_tensor(4, each) for each in (cute.Int32, cute.Boolean))
        values.fill(0)
        for i in range(4):
            wanted[i] = i < count
        atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), cute.Int32)
        cute.copy(atom, cute.make_tensor(x.iterator + start, 4), values, pred=wanted)
        return values[0] + values[1] + values[2] + values[3]

    x = np.int32([1, 2, 3])
    assert (take(x, 1, 2), take(x, 10**9, 0)) == (5, 0)
    for start, count in ((1, 3), (10**9, 1)):
        with refused(cute.MemoryAccessError, "none of the call's arrays"):
            take(x, start, count)


@pytest.mark.parametrize("start", [1, 10**9])
def test_a_swizzled_vector(start):
    @cute.jit
    def fill(x, start):
        layout = cute.make_composed_layout(cute.make_swizzle(1, 1, 1), 0, cute.make_layout(8))
        cute.make_tensor(x.iterator + start, layout).fill(1)

    fill(x := np.zeros(8, np.int32), 0)
    assert x.all()
    with refused(cute.MemoryAccessError, "none of the call's arrays"):
        fill(x, start)


def test_registers_that_are_allocated_in_a_branch():
    @cute.jit
    def pick(first, i):
        total = 0
        if first:
            inner = cute.make_rmem_tensor(4, cute.Int32)
            inner.fill(10)
            total = inner[i]
        a, b = (cute.make_rmem_tensor(4, cute.Int32) for _ in range(2))
        a.fill(1), b.fill(2)
        return total + cute.make_tensor(a.iterator if first else b.iterator, 4)[i]

    assert (pick(True, 1), pick(False, 3)) == (11, 2)
    with refused(cute.MemoryAccessError, "outside a register tensor"):
        pick(True, 4)
