"""Each law of the algebra, by brute force. Sizes are checked too, or a short result would pass."""

from contextlib import suppress
from itertools import product

import cute
from cute.core.notation import parse
from tests.core.random_layouts import arbitrary, compact, injective, values


def is_a_layout(sequence):
    """Whether some layout has exactly these values."""
    count = len(sequence)
    return count == 1 or any(
        all(
            value == i % run * sequence[1] + sequence[i - i % run]
            for i, value in enumerate(sequence)
        )
        and is_a_layout(sequence[::run])
        for run in range(2, count + 1)
        if count % run == 0
    )


def test_printing_reads_back():
    for layout in arbitrary(0, 200):
        assert parse(str(layout)) == layout


def test_indices_and_coordinates_agree():
    for layout in arbitrary(1, 100):
        identity = cute.make_identity_layout(layout.shape)
        for index in range(cute.size(layout)):
            coord = cute.idx2crd(index, layout.shape)
            pairs = zip(*map(cute.flatten_to_tuple, (coord, layout.stride)), strict=True)
            assert layout(index) == layout(coord) == sum(c * d for c, d in pairs)
            assert cute.crd2idx(coord, layout.shape) == index and identity(index) == coord
        assert cute.cosize(layout) == max(values(layout)) + 1


def test_coalesce_keeps_the_function_and_filter_the_image():
    for layout in arbitrary(2, 500):
        merged = cute.coalesce(layout)
        assert values(merged) == values(layout) and cute.depth(merged) <= 1
        assert set(values(cute.filter(layout))) == set(values(layout))


def test_a_slice_and_its_offset_give_the_same_values():
    for layout in arbitrary(3, 200):
        last = cute.size(layout[0]) - 1
        part, offset = cute.slice_and_offset((last, *[None] * (cute.rank(layout) - 1)), layout)
        assert [offset + v for v in values(part)] == values(layout)[last :: last + 1]


def test_composition_is_exact_or_refused():
    composed = 0
    for a, b in zip(arbitrary(4, 3000), arbitrary(5, 3000, most=48), strict=True):
        with suppress(cute.LayoutError):
            result = cute.composition(a, b)
            assert values(result) == [a(value) for value in values(b)], (a, b)
            assert cute.product_like(result.shape, b.shape) == b.shape
            composed += 1
    assert composed > 1000


def test_a_refused_composition_with_one_mode_is_no_layout():
    for shape, (extent, stride) in product(
        product([2, 3, 4, 5], repeat=2), product(range(1, 9), repeat=2)
    ):
        a = cute.make_layout((*shape, 3), stride=(1, 101, 10007))
        try:
            cute.composition(a, cute.make_layout(extent, stride=stride))
        except cute.LayoutError:
            assert not is_a_layout([a(i * stride) for i in range(extent)]), (a, extent, stride)


def test_complement_fills_the_gaps_in_order():
    for layout, target in product(injective(6, 150, most=32), [1, 50, 96]):
        rest = values(cute.complement(layout, target))
        together = sorted(a + b for a in values(layout) for b in rest)
        assert rest == sorted(rest) and together == list(range(len(together))), layout
        assert len(together) >= target


def test_inverses():
    for layout in arbitrary(7, 500):
        inverse = cute.right_inverse(layout)
        assert [layout(i) for i in values(inverse)] == list(range(cute.size(inverse)))
        with suppress(cute.LayoutError):
            left = cute.left_inverse(layout)
            assert all(layout(left(value)) == value for value in values(layout)), layout
    for layout in injective(8, 200):
        assert list(map(cute.left_inverse(layout), values(layout))) == list(
            range(cute.size(layout))
        )
    for layout in compact(9, 200):
        assert cute.size(cute.right_inverse(layout)) == cute.size(layout)


def test_divides_cut_each_mode_and_round_up():
    for m, n, tile_m, tile_n in product([1, 5, 8], [6, 7], [1, 2, 3, 9], [2, 7]):
        a, tile = cute.make_layout((m, n), stride=(100, 3)), (tile_m, tile_n)
        counts = (-(-m // tile_m), -(-n // tile_n))
        assert cute.zipped_divide(a, tile).shape == (tile, counts)
        for i, j, p, q in product(*map(range, tile + counts)):
            if i + p * tile_m < m and j + q * tile_n < n:
                assert {
                    cute.logical_divide(a, tile)((i, p), (j, q)),
                    cute.zipped_divide(a, tile)((i, j), (p, q)),
                    cute.tiled_divide(a, tile)((i, j), p, q),
                    cute.flat_divide(a, tile)(i, j, p, q),
                    cute.local_tile(cute.make_tensor(0, a), tile, (p, q))[i, j],
                } == {a(i + p * tile_m, j + q * tile_n)}


def test_a_divide_by_a_layout_loses_no_element():
    divided = 0
    for a, tile in zip(injective(10, 800), injective(11, 800, most=8), strict=True):
        with suppress(cute.LayoutError):
            result = cute.logical_divide(a, tile)
            assert values(result[0]) == [a(value) for value in values(tile)]
            assert set(values(result)) >= set(values(a)), (a, tile)
            divided += 1
    assert divided > 200


def test_products_repeat_the_block():
    for block, tiler in zip(compact(12, 200, most=16), injective(13, 200, most=12), strict=True):
        expected = [b + t * cute.size(block) for t in values(tiler) for b in values(block)]
        for multiply in (
            cute.logical_product,
            cute.zipped_product,
            cute.tiled_product,
            cute.flat_product,
        ):
            assert values(multiply(block, tiler)) == expected
        blocked, raked = cute.blocked_product(block, tiler), cute.raked_product(block, tiler)
        assert sorted(values(blocked)) == sorted(values(raked)) == sorted(expected)
        assert values(blocked[0][0]) == values(raked[0][1]) == values(block[0])


def test_max_common_layout():
    for a, b in zip(compact(14, 400, most=24), compact(15, 400, most=24), strict=True):
        common = values(cute.max_common_layout(a, b))
        assert list(map(a, common)) == list(map(b, common)) == list(range(len(common)))
        assert cute.max_common_vector(a, a) == cute.size(a)


def test_recast_covers_the_same_memory():
    for layout in compact(16, 200):
        narrow = cute.recast_layout(8, 32, layout)
        assert sorted(values(narrow)) == list(range(4 * cute.size(layout)))
        assert values(cute.recast_layout(32, 8, narrow)) == values(layout)


def test_make_layout_like_is_compact():
    for layout in arbitrary(17, 300):
        like = values(cute.filter(cute.make_layout_like(layout)))
        assert sorted(like) == list(range(cute.size(cute.filter(layout))))


def test_a_swizzle_undoes_itself_and_commutes_with_the_algebra():
    tile = cute.make_layout((8, 16), stride=(16, 1))
    for bits, base, shift in product([0, 1, 2], [0, 2], [-3, -2, 2, 3]):
        swizzle = cute.make_swizzle(bits, base, shift)
        assert all(swizzle(swizzle(i)) == i for i in range(256))
        swizzled = cute.composition(swizzle, tile)
        for change in (lambda x: cute.zipped_divide(x, (2, 4)), cute.coalesce):
            assert values(change(swizzled)) == list(map(swizzle, values(change(tile))))
        assert values(swizzled(3, None)) == [swizzled(3, j) for j in range(16)]
        assert [swizzled(i) for i in values(cute.right_inverse(swizzled))] == list(range(128))


def test_threads_share_a_tile_without_overlap():
    for threads, each in zip(compact(18, 60, most=16), compact(19, 60, most=6), strict=True):
        with suppress(cute.LayoutError):
            tiler, tv = cute.make_layout_tv(threads, each)
            assert sorted(values(tv)) == list(range(cute.size(tiler)))
        whole = cute.make_tensor(0, tuple(2 * n for n in cute.product_each(threads.shape)))
        partitions = [cute.local_partition(whole, threads, i) for i in range(cute.size(threads))]
        assert sorted(x for partition in partitions for x in partition) == list(
            range(cute.size(whole))
        )
