"""SwiGLU and its gradient. Each row of `x` holds the gates, and then as many values.

Only the build runs this file.
"""

import cute
from cute import tile

BLOCK, THREADS = 1024, 128
DTYPES = (cute.Float32, cute.BFloat16)
ARCHITECTURES = ("sm_80", "sm_90a")


def halves(x):
    layout = cute.make_layout((x.shape[0], x.shape[1] // 2), stride=x.stride)
    return [cute.make_tensor(x.iterator + start, layout) for start in (0, x.shape[1] // 2)]


def load(*tensors):
    """The position of this block's tile, and that tile of each tensor."""
    row, column, _ = cute.arch.block_idx()
    at = (row, column * BLOCK)
    return at, *(tile.load(each, at, (BLOCK,)).to(cute.Float32) for each in tensors)


def grid(y):
    return y.shape[0], cute.ceil_div(y.shape[1], BLOCK)


@cute.kernel
def forward_kernel(gates, values, y):
    at, gate, value = load(gates, values)
    tile.store(y, (gate / (1 + cute.exp(-gate)) * value).to(y.element_type), at)


@cute.kernel
def backward_kernel(gates, values, dy, dgates, dvalues):
    at, gate, value, gradient = load(gates, values, dy)
    sigmoid = 1 / (1 + cute.exp(-gate))
    slope = sigmoid * (1 + gate * (1 - sigmoid))
    tile.store(dgates, (gradient * value * slope).to(dy.element_type), at)
    tile.store(dvalues, (gradient * gate * sigmoid).to(dy.element_type), at)


@cute.jit
def forward(x, y):
    forward_kernel(*halves(x), y).launch(grid=grid(y), block=THREADS)


@cute.jit
def backward(x, dy, dx):
    backward_kernel(*halves(x), dy, *halves(dx)).launch(grid=grid(dy), block=THREADS)


def matrices(dtype, vector):
    """Fakes of `x` and `y`, whose rows hold whole, aligned vectors of that many elements."""
    rows, columns = cute.sym_int(), cute.sym_int(divisibility=2 * vector)
    options = {"stride_order": (1, 0), "assumed_align": vector * dtype.width // 8}
    return [
        cute.runtime.make_fake_compact_tensor(dtype, (rows, width), **options)
        for width in (columns, columns // 2)
    ]


def variants(function, arguments):
    """On a GPU, a call gets 16-byte vectors if its tensors allow, and single elements if not."""
    return {
        "cpu": [cute.compile(function, *arguments(*matrices(dtype, 1))) for dtype in DTYPES],
        "cuda": [
            cute.compile[cute.GPUArch(arch)](function, *arguments(*matrices(dtype, vector)))
            for dtype in DTYPES
            for vector in (1, 128 // dtype.width)
            for arch in ARCHITECTURES
        ],
    }


def bundles():
    return {
        "swiglu_forward": variants(forward, lambda x, y: (x, y)),
        "swiglu_backward": variants(backward, lambda x, y: (x, y, x)),
    }
