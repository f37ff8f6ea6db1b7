"""Block scaling: which formats exist, and where the scale factors lie in each memory.

Each `block` neighbouring elements along K share a one-byte scale factor. The layouts here take an
element's coordinate, so they have a stride of 0 within a block. In global and shared memory the
factors come in chunks of 512 bytes: four for each of 128 rows.
"""

from __future__ import annotations

from typing import Any

from cute.core import leaves, tuples
from cute.core.layout import Layout, concatenate, unchecked_layout
from cute.core.numeric import DType, Float4E2M1FN, Float8E4M3FN, Float8E8M0FNU, Uint8
from cute.core.tuples import Tree
from cute.errors import LayoutError
from cute.isa.mma import MmaRecord
from cute.isa.nvidia import tmem
from cute.isa.nvidia.targets import TMEM_LANES

CHUNK_ROWS, CHUNK_FACTORS = 128, 4
CHUNK_BYTES = CHUNK_ROWS * CHUNK_FACTORS
_ROWS = Layout((32, 4), (16, 4))


def scaled_kind(mma: MmaRecord, scale: DType, block: int) -> str:
    """PTX's `.kind` of a block-scaled MMA. 4-bit operands are packed if K is over 32."""
    is_packed = mma.a is mma.b is Float4E2M1FN and mma.k > 32
    mma.check_supported(
        (scale, block) == (Float8E8M0FNU, 32)
        or (is_packed and block == 16 and scale in (Float8E8M0FNU, Float8E4M3FN)),
        "scale blocks of 32 by Float8E8M0FNU; or blocks of 16 packed 4-bit floats by that or by "
        "Float8E4M3FN.",
    )
    return "mxf8f6f4" if not is_packed else "mxf4" if block == 32 else "mxf4nvf4"


def chunk(block: int) -> Layout:
    """(row, k) -> byte, for one chunk."""
    return concatenate([_ROWS, Layout((block, CHUNK_FACTORS), (0, 1))])


def global_layout(shape: Tree, block: int) -> Layout:
    """(row, k, batch, ...) -> byte, for an operand of `shape`. Chunks run along K first."""
    rows, depth, *batches = tuples.product_each(shape)
    along_k = leaves.ceil_div(depth, block * CHUNK_FACTORS)
    along_rows = leaves.ceil_div(rows, CHUNK_ROWS)
    # Products of run-time extents are counted in chunks, so the strides' divisor stays known.
    chunks = Layout((along_k, along_rows, *batches))
    k_step, row_step, *steps = (leaves.mul(step, CHUNK_BYTES) for step in chunks.stride)
    rows_of_chunk, k_of_chunk = chunk(block)
    return concatenate(
        [
            concatenate([rows_of_chunk, unchecked_layout(along_rows, row_step)]),
            concatenate([k_of_chunk, unchecked_layout(along_k, k_step)]),
            *(unchecked_layout((1, n), (0, step)) for n, step in zip(batches, steps, strict=True)),
        ]
    )


def shared_modes(rows: int, depth: int, mma_k: int, block: int) -> tuple[Layout, Layout, Layout]:
    """A tile's factors in shared memory: along its rows, one MMA's K, and the MMAs along K."""
    per_mma, chunks = mma_k // block, -(-rows // CHUNK_ROWS)
    if depth % (block * CHUNK_FACTORS) or CHUNK_FACTORS % per_mma:
        raise LayoutError(
            f"a tile with K = {depth}, of MMAs with K = {mma_k}, has no whole chunks of "
            f"{CHUNK_FACTORS} scale factors for blocks of {block}",
            fix=f"make the tile's K a multiple of {block * CHUNK_FACTORS}.",
        )
    mmas = (CHUNK_FACTORS // per_mma, depth // (block * CHUNK_FACTORS))
    return (
        concatenate([_ROWS, Layout(chunks, CHUNK_BYTES)]),
        Layout((block, per_mma), (0, 1)),
        Layout(mmas, (per_mma, chunks * CHUNK_BYTES)),
    )


def shared_layout(rows: int, depth: int, mma_k: int, block: int) -> Layout:
    """((row, k), 1, MMA along K) -> byte, for one stage of a tcgen05 MMA's A or B."""
    along_rows, within, mmas = shared_modes(rows, depth, mma_k, block)
    return concatenate([concatenate([along_rows, within]), Layout(1, 0), mmas])


def tmem_layout(shared_shape: Any, *, split_rows: bool = False) -> Layout:
    """Where tcgen05.mma reads the factors that have the shape of a `shared_layout`.

    Each warp's lanes hold a copy of them all. With `split_rows`, as for B in a pair of blocks with
    M = 128, two warps hold the first half of the rows and two the second.
    """
    (rows, (block, per_mma)), *repeats = shared_shape
    count, lanes = int(tuples.product(rows)), TMEM_LANES
    if split_rows:
        along = Layout(((32, count // 64), 2, 2), ((1, 4 * lanes), 64, 32))
    else:
        along = Layout(((32, count // 32), 4), ((1, 4 * lanes), 32))
    atom = concatenate([along, Layout((block, per_mma), (0, lanes))])
    return tmem.tiled(atom, tuple(repeats), Uint8)
