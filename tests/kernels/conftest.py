from tests.kernels.attending import heads, machine  # noqa: F401
from tests.kernels.products import matrix, tiled  # noqa: F401
