"""Whether the elements of arrays share memory."""

from __future__ import annotations

from cute.runtime.dlpack import Array


def _steps(array: Array) -> list[tuple[int, int]]:
    """The stride in bits and the extent of each mode longer than 1, from the smallest stride up."""
    size = array.dtype.memory_bits
    pairs = zip(array.strides, array.shape, strict=True)
    return sorted([(abs(stride) * size, extent) for stride, extent in pairs if extent > 1])


def repeats_elements(array: Array) -> bool:
    """Whether two coordinates may name one element, as in a broadcast view."""
    covered = array.dtype.memory_bits
    for stride, extent in _steps(array) if 0 not in array.shape else ():
        if stride < covered:
            return True
        covered += stride * (extent - 1)
    return False


def _bounds(array: Array) -> tuple[int, int]:
    size = array.dtype.memory_bits
    low = high = 8 * array.address
    for stride, extent in zip(array.strides, array.shape, strict=True):
        reach = stride * (extent - 1) * size
        low, high = (low + reach, high) if reach < 0 else (low, high + reach)
    return low, high + size


def may_overlap(a: Array, b: Array) -> bool:
    """Whether two arrays may share an element. Disjoint column blocks of one matrix do not."""
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    if a_high <= b_low or b_high <= a_low or 0 in a.shape + b.shape:
        return False
    a_steps, b_steps = _steps(a), _steps(b)
    if not (a_steps and b_steps and a_steps[-1][0] == b_steps[-1][0] > 0):
        return True
    pitch = a_steps[-1][0]
    a_row, b_row = (
        a_high - a_low - pitch * (a_steps[-1][1] - 1),
        b_high - b_low - pitch * (b_steps[-1][1] - 1),
    )
    return not a_row <= (b_low - a_low) % pitch <= pitch - b_row
