"""Random tile kernels whose extents do not spread over the block, so the compiler pads them."""

from math import gcd, prod

from tests.fuzz.tile_primitives import WithPrimitives
from tests.fuzz.tile_programs import MAX_RANK, MAX_VALUES, Program

EXTENTS = (1, 3, 4, 5, 9, 17, 24, 31, 33, 40, 50, 63, 72, 100, 127, 200, 360, 1001)
VALUES_BEFORE_PADDING = 12


class WithAnyExtents:
    def _extent(self):
        return self.random.choice(EXTENTS) if self.chance(0.7) else super()._extent()

    def fits(self, shape):
        is_small = prod(shape) <= min(VALUES_BEFORE_PADDING * self.threads, 4096)
        return is_small and len(shape) <= MAX_RANK

    def pinned(self, shape, dtype):
        """A pin prevents padding, so it is only for tiles that need none."""
        is_small = prod(shape) // gcd(prod(shape), self.threads) <= MAX_VALUES
        return super().pinned(shape, dtype) if is_small else self.load(shape, dtype)


class AnyExtents(WithAnyExtents, Program):
    pass


class AnyExtentsWithPrimitives(WithAnyExtents, WithPrimitives):
    pass
