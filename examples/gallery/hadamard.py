"""The fast Walsh-Hadamard transform of each row, as used to spread outliers before quantizing.

Each butterfly pairs elements by a flip. The compiler makes that a choice of registers, a shuffle
or a pass through shared memory, according to which threads hold the pair.
"""

import torch

import cute
from cute import tile


@cute.kernel
def hadamard_kernel(x, y, width: cute.Constexpr):
    at = (cute.arch.block_idx()[0], 0)
    row = tile.load(x, at, (width,)).to(cute.Float32)
    for level in cute.range_constexpr(width.bit_length() - 1):
        pairs = row.reshape(-1, 2, 1 << level)
        row = tile.flip(pairs, 1) + tile.where(tile.iota(2)[:, None] == 0, pairs, -pairs)
    tile.store(y, (row.reshape(width) * width**-0.5).to(y.element_type), at)


@cute.jit
def hadamard(x, y, width: cute.Constexpr):
    assert x.shape[1] == width
    hadamard_kernel(tile.aligned(x), tile.aligned(y), width).launch(grid=x.shape[0], block=128)


if __name__ == "__main__":
    x = torch.randn(8, 1024, device="cuda" if torch.cuda.is_available() else "cpu")
    hadamard(x, y := torch.empty_like(x), 1024)
    matrix = torch.ones(1, 1, dtype=torch.float64)
    for _ in range(10):
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    torch.testing.assert_close(y.cpu(), (x.cpu().double() @ matrix / 32).float())
    print("the Hadamard transform is right")
