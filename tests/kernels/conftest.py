from tests.kernels.products import matrix, tiled  # noqa: F401
