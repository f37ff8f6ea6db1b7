"""Tiling and partitioning: giving each block a tile, and each thread its partition of one.

A tensor is a start and a layout. This one starts at the integer 0, so each element is its own
offset, and we can see who gets what without running a kernel.
"""

import cute

matrix = cute.make_tensor(0, cute.make_layout((8, 12), stride=(12, 1)))


def offsets(tensor):
    return [tensor[index] for index in range(cute.size(tensor))]


# Dividing by a tile gives two modes: the position within a tile, and which tile.
tiles = cute.zipped_divide(matrix, (4, 6))
print("(within a tile, which tile):", tiles.layout)
assert tiles.shape == ((4, 6), (2, 2))

# None keeps a mode whole. A block takes one tile, and `local_tile` is short for just that.
tile = cute.local_tile(matrix, (4, 6), (1, 1))
assert offsets(tile) == offsets(tiles[None, (1, 1)])
assert tile[0, 0] == matrix[4, 6]

# A thread does the opposite: it takes one position in every repeat of the threads' own layout.
threads = cute.make_layout((2, 3), stride=(3, 1))
partitions = [offsets(cute.local_partition(tile, threads, thread)) for thread in range(6)]
for thread, partition in enumerate(partitions):
    print(f"thread {thread} has", partition)
assert partitions[0] == [54, 78, 57, 81] and partitions[1] == [55, 79, 58, 82]
assert sorted(offset for partition in partitions for offset in partition) == sorted(offsets(tile))

# For wide accesses, a thread needs neighbours. A thread-value layout says which values it has.
shape, thread_value = cute.make_layout_tv(threads, cute.make_layout((2, 2), stride=(2, 1)))
by_thread = cute.composition(tile, thread_value)
assert shape == (4, 6) and offsets(by_thread[1, None]) == [56, 57, 68, 69]

# A tile that does not divide the matrix is legal, and the last ones hang over the edge. To learn
# which elements are real, tile a tensor of coordinates in the same way.
coordinates = cute.local_tile(cute.make_identity_tensor(matrix.shape), (5, 5), (1, 2))
inside = [at for at in offsets(coordinates) if cute.elem_less(at, matrix.shape)]
print("the real part of a corner tile:", inside)
assert inside == [(row, column) for column in (10, 11) for row in (5, 6, 7)]
