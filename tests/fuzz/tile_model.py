"""The tile language in NumPy, and the arrays that its random programs take.

Those programs compute only integers that their types hold exactly, so one `int64` serves for all.
The exception is `Program.write_rounded_output`, which gets real floats from `cute.Float32`.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from types import SimpleNamespace

import numpy as np

LIMITS = {
    "Boolean": (0, 1),
    "Float8E5M2": (-8, 8),
    "Float8E4M3FN": (-16, 16),
    "BFloat16": (-256, 256),
    "Float16": (-2048, 2048),
    "TFloat32": (-2048, 2048),
    "Int8": (-128, 127),
    "Uint8": (0, 255),
    "Int16": (-(2**15), 2**15 - 1),
    "Uint16": (0, 2**16 - 1),
    **dict.fromkeys(("Float32", "Float64", "Int32", "Int64"), (-(2**22), 2**22)),
    **dict.fromkeys(("Uint32", "Uint64"), (0, 2**22)),
}
"""The integers that a program may give each type."""

STORAGE = {name: name.lower() for name in LIMITS} | {
    "Boolean": "bool",
    "TFloat32": "float32",
    "Float8E5M2": "float8_e5m2",
    "Float8E4M3FN": "float8_e4m3fn",
}
MARGIN = 64
NIBBLE_VALUES = {
    "Int4": np.array([*range(8), *range(-8, 0)]),
    "Uint4": np.arange(16),
    "Float4E2M1FN": np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel(),
}


def item_bytes(dtype):
    return max((bits for bits in (16, 32, 64) if dtype.endswith(str(bits))), default=8) // 8


@dataclass
class Argument:
    """A view of a buffer with margins, which must come back unchanged."""

    name: str
    dtype: str
    shape: tuple
    strides: tuple
    offset: int
    low: int
    high: int
    form: str
    """How it is passed: "bare", "aligned", "static" or "dynamic"."""

    def buffer(self, random):
        span = sum(
            (extent - 1) * step for extent, step in zip(self.shape, self.strides, strict=True)
        )
        return random.integers(self.low, self.high + 1, span + 1 + self.offset + MARGIN)

    def view(self, buffer):
        steps = [each * buffer.itemsize for each in self.strides]
        return np.lib.stride_tricks.as_strided(buffer[self.offset :], self.shape, steps)


class Tile(np.ndarray):
    def to(self, dtype):
        if dtype is np.float32:
            return self.astype(dtype)
        return as_tile(self != 0 if dtype is bool else self.astype(np.int64))

    def bitcast(self, dtype, axis=-1):
        """From `Uint16` to `Uint8`, and from `Uint8` to the other types."""
        x = np.moveaxis(np.asarray(self), axis, -1)
        if dtype == "Float8E8M0FNU":
            x = 2 ** (x - 127)
        elif dtype == "Uint16":
            x = x[..., ::2] + 256 * x[..., 1::2]
        else:
            parts = divmod(x, 256 if dtype == "Uint8" else 16)[::-1]
            x = np.stack(parts, -1).reshape(*x.shape[:-1], -1)
            x = NIBBLE_VALUES[dtype][x] if dtype in NIBBLE_VALUES else x
        return as_tile(np.moveaxis(x, -1, axis))

    def broadcast_to(self, shape):
        return as_tile(np.broadcast_to(self, shape))

    def argmax(self, axis=None, keepdims=False):
        return as_tile(np.asarray(self).argmax(axis, keepdims=keepdims))

    def argmin(self, axis=None, keepdims=False):
        return as_tile(np.asarray(self).argmin(axis, keepdims=keepdims))


def as_tile(x):
    return np.asarray(x).view(Tile)


def _coordinates(memory, at, spans, mask, end=None):
    """The coordinates of the elements that are accessed, and which of the tile's those are."""
    spans = (None,) * (memory.ndim - len(spans)) + tuple(spans)
    shape = tuple(each for each in spans if each is not None)
    grids, coordinates = iter(np.indices(shape, sparse=True)), []
    for start, span in zip(at, spans, strict=True):
        grid = 0 if span is None else next(grids)
        if np.ndim(start) == 1 and span is not None:
            start = start.reshape(grid.shape)
        coordinates.append(np.broadcast_to(start if np.ndim(start) else start + grid, shape))
    wanted = np.broadcast_to(True if mask is None else mask, shape).astype(bool)
    for coordinate, extent in zip(coordinates, memory.shape, strict=True):
        wanted = wanted & (coordinate >= 0) & (coordinate < extent)
    for coordinate, start, bound in zip(coordinates, at, end or (), strict=False):
        if bound is not None:
            wanted = wanted & (coordinate < bound) & (np.ndim(start) > 0 or start >= 0)
    return tuple(coordinate[wanted] for coordinate in coordinates), wanted


def load(memory, at, spans, mask=None, fill=0, end=None):
    coordinates, wanted = _coordinates(memory, at, spans, mask, end)
    found = np.full(wanted.shape, fill, np.int64)
    found[wanted] = memory[coordinates]
    return as_tile(found)


def store(memory, x, at, spans, mask=None, end=None):
    coordinates, wanted = _coordinates(memory, at, spans, mask, end)
    memory[coordinates] = np.broadcast_to(x, wanted.shape)[wanted]


def _atomic(function, memory, x, at, spans=None, mask=None, **_):
    spans = x.shape if spans is None else spans
    old, (coordinates, wanted) = (
        load(memory, at, spans, mask),
        _coordinates(memory, at, spans, mask),
    )
    function.at(memory, coordinates, np.broadcast_to(x, wanted.shape)[wanted])
    return old


def _swap(memory, expected, x, at, mask=None, **_):
    old = load(memory, at, x.shape, mask)
    store(memory, x if expected is None else np.where(old == expected, x, old), at, x.shape, mask)
    return old


def _scaled(x, factors):
    if factors is None:
        return x.astype(float)
    return x * np.kron(factors, np.ones(np.floor_divide(x.shape, factors.shape)))


def _gemm(a, b, acc=None, warps=None, scale_a=None, scale_b=None, metadata=None):
    if metadata is not None:
        stored = np.arange(a.shape[1])
        positions = metadata[:, stored // 8] >> stored % 8 * 2 & 3
        dense = np.zeros((len(a), len(b)))
        np.put_along_axis(dense, stored // 2 * 4 + positions, a, 1)
        a = dense
    product = (_scaled(a, scale_a) @ _scaled(b, scale_b)).astype(np.int64)
    return as_tile(product + (0 if acc is None else acc))


def _im2col(images, at, shape, filter, stride, padding, dilation):
    padded = np.pad(images, [(0, 0), *((each, each) for each in padding), (0, 0)])
    taps = np.unravel_index(at[1], filter)
    axes = zip(taps, padded.shape[1:-1], filter, stride, dilation, strict=True)
    parts = (slice(t * gap, n - (size - 1 - t) * gap, step) for t, n, size, step, gap in axes)
    return load(padded[(slice(None), *parts)].reshape(-1, images.shape[-1]), at[::2], shape)


def _indices(layout):
    """The column-major index of each (thread, value)."""
    threads, values = (
        np.array([np.dot(at[::-1], stride) for at in product(*map(range, shape[::-1]))])
        for shape, stride in zip(*layout, strict=True)
    )
    return threads[:, None] + values


def _from_threads(values, shape, layout):
    flat = np.zeros(prod(shape), np.int64)
    flat[_indices(layout)] = values
    return as_tile(flat.reshape(shape, order="F"))


def _full(shape, value, dtype=None):
    return as_tile(np.full(shape, value, np.int64))


def _scan(combine, tiles, axis, reverse=False):
    made = [np.array(each) for each in tiles]
    rows = [np.moveaxis(each, axis, 0)[:: -1 if reverse else 1] for each in made]
    for at in range(1, len(rows[0])):
        totals = combine([each[at - 1] for each in rows], [each[at] for each in rows])
        for each, total in zip(rows, totals, strict=True):
            each[at] = total
    return tuple(map(as_tile, made))


def _argsort(x, axis, descending):
    keys = np.asarray(x, np.int64)
    return as_tile(np.argsort(-keys if descending else keys, axis, stable=True))


def _topk(x, k, axis, largest):
    order = _argsort(x, axis, largest).take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


def _take_along_axis(x, indices, axis):
    inside = indices.clip(0, x.shape[axis] - 1)
    return np.take_along_axis(x, inside, axis) * (inside == indices)


def _histogram(x, bins, mask=True):
    counted = np.broadcast_to(mask, x.shape).astype(bool) & (x >= 0) & (x < bins)
    return as_tile(np.bincount(x[counted], minlength=bins))


def philox(seed, offsets):
    offsets = np.asarray(offsets, np.uint64)
    words = [offsets % 2**32, offsets >> 32, offsets * 0, offsets * 0]
    for n in range(10):
        key = (int(seed) + n * 0x9E3779B9) % 2**32, ((int(seed) >> 32) + n * 0xBB67AE85) % 2**32
        a, b = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [b >> 32 ^ words[1] ^ key[0], b % 2**32, a >> 32 ^ words[3] ^ key[1], a % 2**32]
    return [as_tile(each.astype(np.int64)) for each in words]


TILE = SimpleNamespace(
    scan=_scan,
    reduce=lambda combine, tiles, axis: [x.take(-1, axis) for x in _scan(combine, tiles, axis)],
    cumsum=lambda x, axis, reverse: _scan(lambda p, q: [p[0] + q[0]], [x * 1], axis, reverse)[0],
    sort=lambda x, axis, descending: _topk(x, x.shape[axis], axis, descending)[0],
    argsort=_argsort,
    topk=_topk,
    concatenate=lambda tiles, axis: as_tile(np.concatenate(tiles, axis)),
    stack=lambda tiles, axis=0: as_tile(np.stack(tiles, axis)),
    split=np.split,
    flip=np.flip,
    take_along_axis=_take_along_axis,
    histogram=_histogram,
    elementwise=lambda function, *tiles: function(*map(as_tile, np.broadcast_arrays(*tiles))),
    inline_ptx=lambda _, write_only_types, read_only_args: 1 - read_only_args[0],
    mul_hi=lambda a, b: a * b >> 32,
    sigmoid=lambda x: (np.tanh(x / 2) + 1) / 2,
    mean=np.mean,
    randint=lambda seed, offsets: philox(seed, offsets)[0],
    rand=lambda seed, offsets: (philox(seed, offsets)[0] >> 8) / 2**24,
    load=load,
    store=store,
    atomic_add=partial(_atomic, np.add),
    atomic_max=partial(_atomic, np.maximum),
    atomic_min=partial(_atomic, np.minimum),
    atomic_and=partial(_atomic, np.bitwise_and),
    atomic_or=partial(_atomic, np.bitwise_or),
    atomic_xor=partial(_atomic, np.bitwise_xor),
    atomic_cas=_swap,
    atomic_exch=lambda memory, *rest, **options: _swap(memory, None, *rest, **options),
    gemm=_gemm,
    im2col=_im2col,
    full=_full,
    shared=lambda shape, dtype: _full(shape, -99),
    iota=lambda extent: as_tile(np.arange(extent)),
    where=lambda *operands: as_tile(np.where(*operands)),
    maximum=np.maximum,
    minimum=np.minimum,
    pipelined=lambda *bounds, **_: range(*bounds),
    pin=lambda x, layout: x,
    to_threads=lambda x, layout: as_tile(x.ravel("F")[_indices(layout)]),
    from_threads=_from_threads,
)


def namespace(threads, block):
    """The names that a kernel's source uses. The list `block` has the position of the block."""
    arch = SimpleNamespace(
        block_idx=lambda: block, thread_idx=lambda: (np.arange(threads)[:, None], 0, 0)
    )
    allocator = SimpleNamespace(allocate_tensor=lambda _, layout, **more: _full(layout[0], -99))
    cute = SimpleNamespace(
        arch=arch,
        **dict.fromkeys(("Float16", "BFloat16", "Float32"), np.float32),
        **{name: name for name in (*NIBBLE_VALUES, "Uint8", "Uint16", "Float8E8M0FNU")},
        floor=np.floor,
        kernel=lambda f: f,
        jit=lambda f: f,
        make_layout=lambda shape, stride: (shape, stride),
        utils=SimpleNamespace(SmemAllocator=lambda: allocator),
    )
    return {"cute": cute, "tile": TILE, **dict.fromkeys(LIMITS, int), "Boolean": bool}
