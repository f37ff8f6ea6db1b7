"""Layouts: functions from coordinates to offsets, and the algebra that combines them.

All of this is plain Python, and needs no device. The same calls work inside a kernel.
"""

import cute

# A layout is a shape and a stride. The offset is the sum of each coordinate times its stride.
row_major = cute.make_layout((4, 6), stride=(6, 1))
print("a row-major matrix:", row_major)
assert row_major(2, 3) == 2 * 6 + 3 * 1

# With no stride given, the first mode is the fastest.
column_major = cute.make_layout((4, 6))
assert column_major.stride == (1, 4)

# One integer also names an element. It counts through the shape, first mode fastest.
assert [row_major(index) for index in range(6)] == [0, 6, 12, 18, 1, 7]

# `size` counts coordinates, and `cosize` the memory that they span. Padding sets them apart.
padded = cute.make_layout((4, 6), stride=(8, 1))
assert (cute.size(padded), cute.cosize(padded)) == (24, 30)

# Modes nest. This is still a 4 x 6 matrix, but each of its 2 x 3 blocks is contiguous.
blocked = cute.make_layout(((2, 2), (3, 2)), stride=((3, 12), (1, 6)))
print("a matrix of blocks:", blocked)
for row in range(4):
    print("   ", *(f"{blocked(row, column):2}" for column in range(6)))
assert blocked(3, 4) == blocked((1, 1), (1, 1)) == 22

# `coalesce` finds the simplest layout with the same offset for each index.
assert cute.coalesce(column_major) == cute.make_layout(24)

# `composition(a, b)` is the function a(b(coordinate)): `b` picks out indices of `a`.
diagonal = cute.composition(cute.make_layout(24, stride=10), cute.make_layout(4, stride=7))
assert [diagonal(index) for index in range(4)] == [0, 70, 140, 210]

# A composition that no layout can express is refused, never rounded.
try:
    cute.composition(row_major, cute.make_layout(6))
except cute.LayoutError as error:
    print("refused:", error.message)
else:
    raise AssertionError("the offsets 0, 6, 12, 18, 1, 7 have no layout")
