"""A 2D convolution as an implicit GEMM, of (N, H, W, C) images by (K, R, S, C) filters."""

import torch

import cute
from cute import tile


@cute.kernel
def convolution_kernel(
    x, w, y, window: cute.Constexpr, shape: cute.Constexpr, stages: cute.Constexpr
):
    (m, n, k), (size, stride, padding), (i, j, _) = shape, window, cute.arch.block_idx()
    acc, chunks = tile.zeros((n, m)), cute.ceil_div(x.shape[3], k)
    for step in tile.pipelined(size * size * chunks, stages=stages):
        tap, channel = step // chunks, step % chunks * k
        at = (i * m, tap, channel)
        patches = tile.im2col(x, at, (m, k), filter=size, stride=stride, padding=padding)
        weights = tile.load(w, (j * n, tap // size, tap % size, channel), (n, None, None, k))
        acc = tile.gemm(weights, patches.T, acc)
    tile.store(y, acc.T.to(y.element_type), (i * m, j * n))


@cute.jit
def convolution(
    x,
    w,
    y,
    window: cute.Constexpr,
    shape: cute.Constexpr = (128, 64, 64),
    stages: cute.Constexpr = 4,
    options: cute.Constexpr = (),
):
    """`y` has a row for each output pixel. `window` is the filter's size, stride and padding."""
    grid = cute.ceil_div(y.shape[0], shape[0]), cute.ceil_div(y.shape[1], shape[1])
    kernel = convolution_kernel(*map(tile.aligned, (x, w, y)), window, shape, stages)
    kernel.launch(grid=grid, block=2 * shape[1], **dict(options))


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, w = torch.randn(3, 13, 10, 72).half(), torch.randn(48, 3, 3, 72).half()
    for stride, padding in ((1, 1), (2, 0)):
        images, filters = (each.permute(0, 3, 1, 2).float() for each in (x, w))
        expected = torch.conv2d(images, filters, None, stride, padding).permute(0, 2, 3, 1)
        y = torch.empty(expected.shape, device=device)
        convolution(x.to(device), w.to(device), y.flatten(0, 2), (3, stride, padding))
        torch.testing.assert_close(y.cpu(), expected, atol=1e-3, rtol=1e-3)
    print("the convolution is right")
